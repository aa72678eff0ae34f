"""Kernel launches, replayed on the same buffers (`Graph`) or on new buffers (`CachedLaunches`)."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from quantlane.devices.buffers import Buffer, BufferView, MemoryPool


class CompiledKernel(NamedTuple):
    name: str
    code: Any  # the result of `Device.compile`
    array_indices: tuple[int, ...]  # indices into the flattened runtime arguments
    scalar_indices: tuple[int, ...]


class Launch(NamedTuple):
    kernel: CompiledKernel
    cells: int  # workgroup count
    arrays: list[BufferView]
    scalars: list[float]

    def depends_on(self, upload: "Launch") -> bool:
        """Return whether this launch accesses the destination block of `upload`."""
        return any(view.buffer.block is upload.arrays[1].buffer.block for view in self.arrays)


# A pseudo-kernel for `MultiDeviceGraph`: the GPU's copy engine transfers `cells` bytes from
# `arrays[0]`, a shared block, to `arrays[1]`. The copy overlaps later launches until a launch
# accesses the destination.
UPLOAD_KERNEL = CompiledKernel("upload", None, (), ())


class NativeCalls(NamedTuple):
    """C calls as (function address, *arguments) tuples. Each function returns 0 on success."""

    calls: tuple[tuple[int, ...], ...]
    keepalive: object
    out_of_memory_code: int | None = None  # the return value that means "out of memory"


class Graph:
    """Recorded launches that one call replays on the same buffers, with their scratch pool."""

    def __init__(self, scratch_pool: MemoryPool | None = None) -> None:
        self.launches: list[Launch] = []
        self.pool = scratch_pool or MemoryPool(math.inf)
        self.replay: Callable[[], None] = _raise_not_recorded

    def add_launch(self, launch: Launch) -> None:
        launch.arrays[:] = [view.get_graph_alias() for view in launch.arrays]
        self.launches.append(launch)


def _raise_not_recorded() -> None:
    raise RuntimeError("a graph can be replayed only after its `with device.record()` block")


class LaunchLog(NamedTuple):
    launches: list[Launch]
    allocated_buffers: list[Buffer]  # scratch and output buffers that the launches allocated


class RelocatedLaunch(NamedTuple):
    code: Any
    workgroup_count: int
    # Selects this launch's block addresses from the address list of a repeat call.
    select_addresses: Callable[[list[int]], Sequence[int]]
    offsets: list[int]  # byte offset of each array in its block
    scalars: list[float]


# Reruns launches, given the new argument addresses and the array library that owns the memory.
RepeatFunction = Callable[[list[int], Any], None]


class CachedLaunches:
    """Launches in relocatable form, so that they can be repeated on other arrays.

    A repeat call supplies replacements for `argument_addresses`. The device appends
    `retained_addresses` and the address of one scratch block, which replaces `allocated_buffers`.
    All other buffers are retained and reused in place.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        argument_addresses: list[int],
        allocated_buffers: list[Buffer],
    ) -> None:
        buffers = dict.fromkeys(view.buffer for launch in launches for view in launch.arrays)
        internal_buffers = [
            buffer for buffer in buffers if buffer.block.address not in argument_addresses
        ]
        self._retained_buffers = [
            buffer for buffer in internal_buffers if buffer not in allocated_buffers
        ]
        self.retained_addresses = [buffer.block.address for buffer in self._retained_buffers]
        relocations = {
            address: (i, 0)
            for i, address in enumerate(argument_addresses + self.retained_addresses)
        }
        self.scratch_bytes = 0
        scratch_index = len(argument_addresses) + len(self.retained_addresses)
        for block in (buffer.block for buffer in internal_buffers if buffer in allocated_buffers):
            relocations[block.address] = scratch_index, self.scratch_bytes
            self.scratch_bytes += -(-block.nbytes // 256) * 256
        self.relocated_launches = []
        for kernel, workgroup_count, arrays, scalars in launches:
            block_addresses = [view.buffer.block.address for view in arrays]
            offsets = [
                relocations[block_address][1] + view.address - block_address
                for block_address, view in zip(block_addresses, arrays)
            ]
            address_indices = [relocations[address][0] for address in block_addresses]
            # The extra index makes `itemgetter` return a tuple even for a single array.
            select_addresses = itemgetter(*address_indices, 0)
            self.relocated_launches.append(
                RelocatedLaunch(kernel.code, workgroup_count, select_addresses, offsets, scalars)
            )
