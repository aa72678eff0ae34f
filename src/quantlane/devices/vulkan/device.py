"""The Vulkan device. A graph is one command buffer, which each replay resubmits."""

import atexit
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quantlane.devices.buffers import Block, Buffer, MemoryPool, SharedBlock
from quantlane.devices.gpu import (
    TRANSFER_CHUNK_BYTES,
    Adapter,
    GpuDevice,
    GpuLimits,
    build_scalar_layout,
    compute_2d_grid,
    pack_scalars,
)
from quantlane.devices.launches import UPLOAD_KERNEL, Launch
from quantlane.devices.vulkan.api import VulkanError, ffi, lib
from quantlane.devices.vulkan.memory import Heap
from quantlane.devices.vulkan.pipelines import PipelineBuilder
from quantlane.devices.vulkan.queue import (
    COMPUTE_BARRIER,
    FULL_BARRIER,
    HOST_READ_BARRIER,
    CommandBuffer,
    Queue,
)
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.lang.gpu.memory_analysis import filter_memories, find_written_arguments
from quantlane.lang.gpu.renderer import get_entry_point_name
from quantlane.lang.gpu.spirv.memory import get_push_constant_bytes
from quantlane.lang.trace import Program
from quantlane.process import defer_signals


class _VulkanKernel(NamedTuple):
    pipeline: Any
    written_indices: list[int]
    table_addresses: list[int]  # device addresses of the constant tables
    layout: struct.Struct  # binary layout of the kernel arguments
    push_constant_bytes: int  # size of the argument prefix that is passed as push constants


class VulkanDevice(GpuDevice):
    supports_shared_blocks = True

    def __init__(self, name: str, adapter: Adapter, limits: GpuLimits) -> None:
        physical_device = adapter.handle
        target = physical_device.detect_target()
        if limits.portable:
            target = replace(target, max_push_constant_bytes=128, has_fp16_arithmetic=False)
        super().__init__(name, adapter, limits.restrict_target(target), (VulkanError,))
        self._push_bytes = target.max_push_constant_bytes
        with self.lock, self.driver:
            device, queue_family_index = physical_device.create_logical_device()
            self._queue = Queue(device, queue_family_index)
            self._pipelines = PipelineBuilder(
                physical_device, device, target.max_push_constant_bytes
            )
            self._device_heap = Heap(physical_device, device, is_host=False)
            self._host_heap = Heap(physical_device, device, is_host=True)
        self._staging_pool = MemoryPool(max_bytes=4 * TRANSFER_CHUNK_BYTES)
        self._last_upload_id = 0
        self._max_groups = min(
            physical_device.base_properties.limits.maxComputeWorkGroupCount[0], limits.max_groups
        )
        self.max_binding = min(self._device_heap.max_allocation_bytes, limits.max_binding)
        atexit.register(self._synchronize_at_exit)

    def _synchronize_at_exit(self) -> None:
        """Wait for pending work, because some drivers crash if they are unloaded while busy."""
        with suppress(DeviceError):
            self.driver.validate_not_forked()
            self.synchronize()

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        return isinstance(error, VulkanError) and error.is_out_of_memory

    def try_block(self, nbytes: int) -> Block | None:
        return self._device_heap.try_allocate(nbytes)

    def shared_block(self, nbytes: int) -> SharedBlock:
        with self.lock, self.driver, defer_signals():
            block = self._host_heap.try_allocate(nbytes + 16)
        if block is None:
            raise OutOfMemoryError(f"{self} cannot allocate {nbytes:,} more bytes of pinned memory")
        return SharedBlock(
            block.handle, nbytes, block.address, block.handle.mapped_array.ctypes.data
        )

    def free_memory(self) -> float:
        with self.lock, self.driver:
            return self._device_heap.get_free_bytes()

    def room(self) -> str:
        free_bytes = self._device_heap.get_free_bytes()
        total_bytes = self._device_heap.total_bytes
        max_allocation_bytes = self._device_heap.max_allocation_bytes
        return (
            f"{free_bytes:,} of {total_bytes:,} bytes are free "
            f"(at most {max_allocation_bytes:,} per allocation)"
        )

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        with self.lock, self.driver:
            for chunk_offset in range(0, data.size, TRANSFER_CHUNK_BYTES):
                chunk = data[chunk_offset : chunk_offset + TRANSFER_CHUNK_BYTES]
                staging_buffer = self._staging_pool.allocate(
                    self, chunk.size, self._host_heap.allocate_block
                )
                source = staging_buffer.block.handle
                target = buffer.block.handle
                source.mapped_array[: chunk.size] = chunk
                command_buffer = self._queue.begin_command_buffer(
                    keepalive=(staging_buffer, target)
                )
                command_buffer.record_copy(source, 0, target, offset + chunk_offset, chunk.size)
                self._queue.defer_submission(command_buffer.end_recording())
                if chunk.size >= 1 << 20:  # double buffering: at most one large copy is in flight
                    self._queue.wait_for_submission(self._last_upload_id)
                    self._last_upload_id = self._queue.submit()

    read = GpuDevice.read_in_chunks

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        if not nbytes:
            return lambda: np.empty(0, np.uint8)
        with self.lock, self.driver:
            staging_buffer = self._staging_pool.allocate(
                self, nbytes, self._host_heap.allocate_block
            )
            command_buffer = self._queue.begin_command_buffer(
                keepalive=(staging_buffer, buffer.block)
            )
            command_buffer.record_copy(
                buffer.block.handle, offset, staging_buffer.block.handle, 0, nbytes
            )
            HOST_READ_BARRIER.record(command_buffer)
            submission_id = self._queue.submit(command_buffer.end_recording())

        def wait_for_result() -> np.ndarray:
            self._wait_for_submission(submission_id)
            return np.array(staging_buffer.block.handle.mapped_array[:nbytes])

        return wait_for_result

    def synchronize(self) -> None:
        with self.lock, self.driver:
            submission_id = self._queue.submit()
        self._wait_for_submission(submission_id)

    def _wait_for_submission(self, submission_id: int) -> None:
        with self.driver:
            self._queue.wait_for_submission(submission_id)
        with self.lock, self.driver:
            self._queue.release_completed_submissions()

    def compile(self, program: Program, source: str) -> _VulkanKernel:
        table_addresses = [block.address for block in self.upload_tables(program)]
        address_count = len(filter_memories(program, "argument")) + len(table_addresses)
        layout = build_scalar_layout(program, f"{address_count}Qi")
        with self.driver:
            pipeline = self._pipelines.build_pipeline(source, get_entry_point_name(program))
        push_constant_bytes = get_push_constant_bytes(program, self._push_bytes)
        return _VulkanKernel(
            pipeline, find_written_arguments(program), table_addresses, layout, push_constant_bytes
        )

    def run(self, launch: Launch) -> None:
        with self.lock, self.driver:
            self._queue.submit(self._record_commands([launch]))

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        with self.lock, self.driver:
            command_buffer = self._record_commands(launches)

        def replay_commands(keepalive: object = launches) -> None:
            with self.lock, self.driver:
                self._queue.submit(command_buffer)

        return replay_commands

    def _record_commands(self, launches: Sequence[Launch]) -> CommandBuffer:
        kernel_launches = [launch for launch in launches if launch.kernel is not UPLOAD_KERNEL]
        push_constant_blocks, overflow_buffer = self._pack_arguments(kernel_launches)
        blocks = {view.buffer.block for launch in launches for view in launch.arrays}
        command_buffer = self._queue.begin_command_buffer(keepalive=(blocks, overflow_buffer))
        handle = command_buffer.handle
        layout = self._pipelines.layout
        dispatch_states = zip(push_constant_blocks, iter_barrier_flags(kernel_launches))
        pending_upload = None
        for launch in launches:
            if launch.kernel is UPLOAD_KERNEL:
                pending_upload = launch
                source, target = (view.buffer.block.handle for view in launch.arrays)
                FULL_BARRIER.record(command_buffer)
                command_buffer.record_copy(source, 0, target, 0, launch.cells)
                continue
            push_constants, needs_barrier = next(dispatch_states)
            if pending_upload and launch.depends_on(pending_upload):
                FULL_BARRIER.record(command_buffer)
                pending_upload = None
            elif needs_barrier:
                COMPUTE_BARRIER.record(command_buffer)
            pipeline = launch.kernel.code.pipeline
            lib.vkCmdBindPipeline(handle, lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            stage = lib.VK_SHADER_STAGE_COMPUTE_BIT
            constants_pointer = ffi.from_buffer(push_constants)
            lib.vkCmdPushConstants(handle, layout, stage, 0, len(push_constants), constants_pointer)
            lib.vkCmdDispatch(handle, *compute_2d_grid(launch.cells, self._max_groups), 1)
        if any(isinstance(block, SharedBlock) for block in blocks):
            HOST_READ_BARRIER.record(command_buffer)
        return command_buffer.end_recording()

    def _pack_arguments(self, launches: Sequence[Launch]) -> tuple[list[bytes], Buffer | None]:
        """Return each launch's push constants, and an overflow buffer for the other arguments."""
        push_constant_blocks = []
        overflow_chunks = []
        for kernel, workgroup_count, arrays, scalars in launches:
            code: _VulkanKernel = kernel.code
            addresses = [view.address for view in arrays] + code.table_addresses
            data = pack_scalars(code.layout, [*addresses, workgroup_count, *scalars])
            push_constants = data[: code.push_constant_bytes]
            overflow_chunk = data[code.push_constant_bytes :]
            push_constant_blocks.append(push_constants)
            # Pad to 8 bytes, because the next chunk may start with an address.
            overflow_chunks.append(overflow_chunk + bytes(-len(overflow_chunk) % 8))
        if not any(overflow_chunks):
            return push_constant_blocks, None
        overflow_data = np.frombuffer(b"".join(overflow_chunks), np.uint8)
        overflow_buffer = self.pool.allocate(self, overflow_data.size, self.new_block)
        self.write(overflow_buffer, 0, overflow_data)
        address = overflow_buffer.block.address
        for i, overflow_chunk in enumerate(overflow_chunks):
            push_constant_blocks[i] += struct.pack("=Q", address) if overflow_chunk else b""
            address += len(overflow_chunk)
        return push_constant_blocks, overflow_buffer


def iter_barrier_flags(launches: Sequence[Launch]) -> Iterator[bool]:
    """Yield whether each launch has a read/write hazard with a launch since the last barrier."""
    accessed_blocks: set[Block] = set()
    dirty_blocks: set[Block] = set()
    for kernel, _, arrays, _ in launches:
        blocks = [view.buffer.block for view in arrays]
        written_blocks = {blocks[i] for i in kernel.code.written_indices}
        needs_barrier = not (
            dirty_blocks.isdisjoint(blocks) and accessed_blocks.isdisjoint(written_blocks)
        )
        if needs_barrier:
            accessed_blocks = set()
            dirty_blocks = set()
        accessed_blocks.update(blocks)
        dirty_blocks.update(written_blocks)
        yield needs_barrier
