"""Block reuse and LRU eviction in `MemoryPool`."""

import weakref

import numpy as np

from quantlane.devices.buffers import Block, MemoryPool


def allocate_buffer(pool, nbytes):
    return pool.allocate(None, nbytes, lambda size: Block(np.empty(size, np.uint8), size))


def test_block_is_reused_only_after_buffer_is_garbage_collected():
    pool = MemoryPool(max_bytes=1024)
    first_buffer = allocate_buffer(pool, 200)
    second_buffer = allocate_buffer(pool, 256)
    block = first_buffer.block
    assert block is not second_buffer.block
    del first_buffer
    assert allocate_buffer(pool, 250).block is block


def test_full_pool_evicts_oldest_blocks():
    pool = MemoryPool(max_bytes=1024)
    buffers = [allocate_buffer(pool, size) for size in (256, 256, 256, 256, 2048, 512)]
    memory_refs = [weakref.ref(buffer.block.handle) for buffer in buffers]
    del buffers
    is_retained = [memory_ref() is not None for memory_ref in memory_refs]
    assert is_retained == [False, False, True, True, False, True]
    assert allocate_buffer(pool, 512).block.handle is memory_refs[-1]()
    pool.clear()
    assert [memory_ref() for memory_ref in memory_refs] == [None] * 6
