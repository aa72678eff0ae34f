"""The CPU device. A graph is a launch table, which the thread pool executes in one native call."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np

from quantlane.devices.buffers import Block, Buffer, MemoryPool
from quantlane.devices.cpu.host import detect_processor
from quantlane.devices.cpu.jit import Jit
from quantlane.devices.cpu.memory import allocate_aligned, get_free_host_bytes
from quantlane.devices.cpu.thread_pool import WORKER_SIGNATURE, ThreadPool
from quantlane.devices.cpu.workers import WORDS_PER_LAUNCH
from quantlane.devices.device import Device
from quantlane.devices.launches import CachedLaunches, Launch, RepeatFunction
from quantlane.lang.cpu.targets import Cpu
from quantlane.lang.kernel import trace_kernel
from quantlane.lang.trace import Program
from quantlane.process import fork_lock

_CACHED_SCRATCH_BYTES = 1 << 20  # for larger calls, the overhead of the memory pool is negligible


class _NativeKernel(NamedTuple):
    address: int
    argument_layout: struct.Struct


class _LaunchTable:
    """The thread pool's input: one fixed-size entry per launch, followed by the arguments."""

    def __init__(self, calls: Sequence[tuple[_NativeKernel, int, list[Any]]]) -> None:
        argument_sizes = (code.argument_layout.size for code, *_ in calls)
        *self.argument_offsets, table_bytes = accumulate(
            argument_sizes, initial=8 * WORDS_PER_LAUNCH * len(calls)
        )
        self.memory = memory = (ctypes.c_char * table_bytes)()
        self.address = address = ctypes.addressof(memory)
        for i, ((function_address, layout), task_count, values) in enumerate(calls):
            argument_offset = self.argument_offsets[i]
            entry = function_address, address + argument_offset, task_count
            struct.pack_into("=3Q", memory, 8 * WORDS_PER_LAUNCH * i, *entry)
            layout.pack_into(memory, argument_offset, *values)
        self.is_single_threaded = all(task_count == 1 for _, task_count, _ in calls)


class CpuDevice(Device):
    target: Cpu

    def __init__(self) -> None:
        processor = detect_processor()
        description = f"{processor.model or 'baseline'} ({processor.instruction_set})"
        super().__init__("cpu", description, processor.target)
        self.pool = MemoryPool(max_bytes=128 << 20)
        self._scratch_blocks: list[Block] = []
        self.jit = Jit(processor)
        worker_program = trace_kernel(WORKER_SIGNATURE, self.target)
        address = self.jit.load_function(worker_program.name, self.target.source(worker_program))
        self.thread_pool = ThreadPool(address, self.target.shared_bytes)
        self.compile_lock = fork_lock
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.pool.reset_lock)

    def new_block(self, nbytes: int) -> Block:
        memory = allocate_aligned(nbytes)
        return Block(memory, nbytes, memory.ctypes.data)

    def free_memory(self) -> float:
        return get_free_host_bytes()

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        ctypes.memmove(buffer.block.address + offset, data.ctypes.data, data.size)

    def read(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        ctypes.memmove(data.ctypes.data, buffer.block.address + offset, nbytes)
        return data

    def compile(self, program: Program, source: str) -> _NativeKernel:
        array_count = sum(memory.address_space == "argument" for memory in program.memories)
        format_codes = (
            "f4x" if node.type and node.type.is_float else "q" for node in program.scalars
        )
        layout = struct.Struct("=" + "Q" * array_count + "".join(format_codes))
        return _NativeKernel(self.jit.load_function(program.name, source), layout)

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        calls = [
            (kernel.code, task_count, [view.address for view in arrays] + scalars)
            for kernel, task_count, arrays, scalars in launches
        ]
        table = _LaunchTable(calls)

        def replay_launches(keepalive: object = launches) -> None:
            self.thread_pool.run_launches(
                table.address,
                len(table.argument_offsets),
                is_single_threaded=table.is_single_threaded,
            )

        return replay_launches

    def build_repeat_function(self, cached_launches: CachedLaunches) -> RepeatFunction:
        """Return a function that patches array addresses into a cached launch table and runs it."""
        calls = [
            (launch.code, launch.workgroup_count, [0] * len(launch.offsets) + launch.scalars)
            for launch in cached_launches.relocated_launches
        ]
        patches = [
            (
                struct.Struct(f"={len(launch.offsets)}Q").pack_into,
                launch.select_addresses,
                launch.offsets,
            )
            for launch in cached_launches.relocated_launches
        ]
        idle_tables = list[_LaunchTable]()
        create_table = partial(_LaunchTable, calls)
        scratch_blocks = self._scratch_blocks
        allocate_scratch = partial(self.new_block, _CACHED_SCRATCH_BYTES)

        def repeat_launches(addresses: list[int], library: object) -> None:
            table = _pop_or_create(idle_tables, create_table)
            scratch = _pop_or_create(scratch_blocks, allocate_scratch)
            oversized_scratch = (
                cached_launches.scratch_bytes > _CACHED_SCRATCH_BYTES
                and self.allocate(cached_launches.scratch_bytes)
            )
            addresses += (
                *cached_launches.retained_addresses,
                (oversized_scratch.block if oversized_scratch else scratch).address,
            )
            for argument_offset, (write_addresses, select_addresses, offsets) in zip(
                table.argument_offsets, patches
            ):
                write_addresses(
                    table.memory, argument_offset, *map(add, select_addresses(addresses), offsets)
                )
            self.thread_pool.run_launches(
                table.address, len(calls), is_single_threaded=table.is_single_threaded
            )
            idle_tables.append(table)
            scratch_blocks.append(scratch)

        return repeat_launches


def _pop_or_create[T](free_list: list[T], factory: Callable[[], T]) -> T:
    """Take an item for exclusive use, because threads and signal handlers can reenter a caller."""
    try:
        return free_list.pop()
    except IndexError:
        return factory()
