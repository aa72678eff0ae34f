"""The WebGPU device. A graph is encoded as one compute pass."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import wgpu

from quantlane.devices.buffers import Block, Buffer, BufferView, MemoryPool
from quantlane.devices.gpu import (
    TRANSFER_CHUNK_BYTES,
    Adapter,
    GpuDevice,
    GpuLimits,
    build_scalar_layout,
    compute_2d_grid,
    pack_scalars,
    try_run_cleanup,
)
from quantlane.devices.launches import Launch
from quantlane.devices.webgpu import native
from quantlane.devices.webgpu.adapters import detect_target, list_subgroup_features
from quantlane.errors import DeviceError
from quantlane.lang.gpu.memory_analysis import filter_memories, find_written_arguments
from quantlane.lang.gpu.renderer import get_entry_point_name
from quantlane.lang.gpu.wgsl import make_binding_writable
from quantlane.lang.trace import Program
from quantlane.process import defer_signals, register_finalizer

_BufferUsage = wgpu.BufferUsage
_BINDING_ALIGNMENT = 256  # the largest binding offset alignment that an adapter may require
_SCALAR_BYTES = 1024  # uniform buffer bytes reserved per launch


class _Shader(NamedTuple):
    source: str
    entry_name: str
    written_indices: list[int]
    offset_indices: list[int]  # index of each array's offset in the scalar arguments
    tables: list[Block]
    layout: struct.Struct
    pipelines: dict[tuple[int, ...], tuple[Any, Any]]  # keyed by the writable array indices


class WebGpuDevice(GpuDevice):
    def __init__(self, name: str, adapter: Adapter, limits: GpuLimits) -> None:
        handle = adapter.handle
        error_types = (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError)
        super().__init__(name, adapter, limits.restrict_target(detect_target(handle)), error_types)
        with self.lock, self.driver:
            self._device = handle.request_device_sync(
                required_features=list_subgroup_features(handle), required_limits=handle.limits
            )
            self._scalar_buffer = self._create_uniform_buffer(1)
        self._unsubmitted_graphs: list[tuple[Any, ...]] = []
        self._staging_pool = MemoryPool(max_bytes=2 * TRANSFER_CHUNK_BYTES)
        device_limits = self._device.limits
        self._max_buffer_bytes = device_limits["max-buffer-size"]
        self._max_groups = min(
            device_limits["max-compute-workgroups-per-dimension"], limits.max_groups
        )
        self._max_binding_bytes = (
            min(device_limits["max-storage-buffer-binding-size"], limits.max_binding) // 16 * 16
        )
        self.max_binding = self._max_binding_bytes - _BINDING_ALIGNMENT

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        # wgpu-native can report a failed allocation as a validation error, with no error code.
        return isinstance(error, wgpu.GPUOutOfMemoryError) or any(
            phrase in str(error).lower() for phrase in ("not enough memory", "out of memory")
        )

    def try_block(self, nbytes: int) -> Block | None:
        if nbytes > self._max_buffer_bytes:
            return None
        usage = _BufferUsage.STORAGE | _BufferUsage.COPY_SRC | _BufferUsage.COPY_DST
        try:
            return Block(native.create_buffer(self._device, nbytes, usage), nbytes)
        except wgpu.GPUError as error:
            if self.is_out_of_memory(error):
                return None
            raise

    def room(self) -> str:
        return f"the maximum buffer size is {self._max_buffer_bytes:,} bytes"

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        with self.lock, self.driver:
            # Writes must be 4-byte aligned, so pad unaligned ends with the existing bytes.
            if prefix_bytes := offset % 4:
                offset -= prefix_bytes
                data = np.concatenate([self.read(buffer, offset, prefix_bytes), data])
            if suffix_bytes := -data.size % 4:
                data = np.concatenate([data, self.read(buffer, offset + data.size, suffix_bytes)])
            for chunk_offset in range(0, data.size, TRANSFER_CHUNK_BYTES):
                chunk = data[chunk_offset : chunk_offset + TRANSFER_CHUNK_BYTES]
                native.write_buffer(self._device, buffer.block.handle, offset + chunk_offset, chunk)
                if chunk.size >= 1 << 20:  # wgpu frees its staging copy only after a submission
                    self.synchronize()

    read = GpuDevice.read_in_chunks

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        prefix_bytes = offset % 4
        aligned_data = np.empty(-(-(prefix_bytes + nbytes) // 4) * 4, np.uint8)
        with self.lock, self.driver:
            staging_buffer = self._staging_pool.allocate(
                self, aligned_data.size, self._allocate_mappable
            )
            source = buffer.block.handle
            staging_handle = staging_buffer.block.handle
            submission_id = native.copy_to_staging(
                self._device, source, offset - prefix_bytes, aligned_data.size, staging_handle
            )

        def wait_for_result() -> np.ndarray:
            with self.lock, self.driver:
                native.read_staging_buffer(
                    self._device, staging_buffer.block.handle, submission_id, aligned_data
                )
            return aligned_data[prefix_bytes : prefix_bytes + nbytes]

        return wait_for_result

    def synchronize(self) -> None:
        with self.lock, self.driver:
            self._flush_unsubmitted_graphs()
            native.submit_commands(self._device)
            native.wait_until_idle(self._device)

    def compile(self, program: Program, source: str) -> _Shader:
        argument_indices = [node.payload for node in program.scalars]
        offset_indices = [
            argument_indices.index(memory.argument_index + 1)
            for memory in filter_memories(program, "argument")
        ]
        tables = self.upload_tables(program)
        layout = build_scalar_layout(program, "i")
        written_indices = find_written_arguments(program)
        return _Shader(
            source,
            get_entry_point_name(program),
            written_indices,
            offset_indices,
            tables,
            layout,
            {},
        )

    def run(self, launch: Launch) -> None:
        with self.lock, self.driver:
            dispatches = self._build_dispatches([launch], self._scalar_buffer)
            native.submit_commands(self._device, native.encode_dispatches(self._device, dispatches))

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        with self.lock, self.driver:
            self._flush_unsubmitted_graphs()
            uniform_buffer = self._create_uniform_buffer(len(launches))
            dispatches = self._build_dispatches(launches, uniform_buffer)
        encoded_buffers: list[Any] = []

        def replay_dispatches(keepalive: object = launches) -> None:
            with self.lock, self.driver:
                if encoded_buffers:
                    command_buffer = encoded_buffers.pop()
                else:
                    command_buffer = native.encode_dispatches(self._device, dispatches)
                native.submit_commands(self._device, command_buffer)
                # Encode the next replay while the GPU executes this one.
                encoded_buffers.append(native.encode_dispatches(self._device, dispatches))

        register_finalizer(
            replay_dispatches,
            partial(self._release_graph, encoded_buffers, uniform_buffer, len(launches)),
        )
        return replay_dispatches

    def _release_graph(self, *graph_resources: Any) -> None:
        self._unsubmitted_graphs.append(graph_resources)
        try_run_cleanup(self.lock, self.driver, self._flush_unsubmitted_graphs)

    def _flush_unsubmitted_graphs(self) -> None:
        """Submit the pre-encoded command buffers of released graphs, with zero workgroup counts.

        wgpu never frees an unsubmitted command buffer, or the buffers that it references.
        """
        while self._unsubmitted_graphs:
            command_buffers, uniform_buffer, launch_count = self._unsubmitted_graphs.pop()
            if command_buffers:
                native.write_buffer(
                    self._device, uniform_buffer, 0, bytes(max(launch_count, 1) * _SCALAR_BYTES)
                )
                native.submit_commands(self._device, *command_buffers)

    def _allocate_mappable(self, nbytes: int) -> Block:
        usage = _BufferUsage.MAP_READ | _BufferUsage.COPY_DST
        return Block(native.create_buffer(self._device, nbytes, usage), nbytes)

    def _create_uniform_buffer(self, launch_count: int) -> Any:
        nbytes = max(launch_count, 1) * _SCALAR_BYTES
        return native.create_buffer(
            self._device, nbytes, _BufferUsage.UNIFORM | _BufferUsage.COPY_DST
        )

    def _build_dispatches(
        self, launches: Sequence[Launch], uniform_buffer: Any
    ) -> list[native.Dispatch]:
        dispatches = []
        uniform_data = bytearray()
        for kernel, workgroup_count, arrays, launch_scalars in launches:
            shader: _Shader = kernel.code
            binding_ranges = []
            scalars = list(launch_scalars)
            for view, scalar_index in zip(arrays, shader.offset_indices):
                binding_offset, binding_bytes = self._get_binding_range(view)
                binding_ranges.append((view.buffer.block.handle, binding_offset, binding_bytes))
                scalars[scalar_index] -= binding_offset // view.dtype.itemsize
            binding_ranges += [(table.handle, 0, table.nbytes) for table in shader.tables]
            binding_ranges.append((uniform_buffer, len(uniform_data), _SCALAR_BYTES))
            packed_scalars = pack_scalars(shader.layout, [workgroup_count, *scalars])
            uniform_data += packed_scalars.ljust(_SCALAR_BYTES, b"\0")
            grid = compute_2d_grid(workgroup_count, self._max_groups)
            pipeline, layout = self._get_pipeline(shader, arrays)
            dispatches.append(
                native.create_dispatch(self._device, pipeline, layout, binding_ranges, *grid)
            )
        if uniform_data:
            native.write_buffer(self._device, uniform_buffer, 0, uniform_data)
        return dispatches

    def _get_binding_range(self, view: BufferView) -> tuple[int, int]:
        """Return the byte offset and size of a binding that covers `view`."""
        block_bytes = view.buffer.block.nbytes
        if block_bytes <= self._max_binding_bytes:
            return 0, block_bytes
        start_index, end_index = view.get_extent()
        start_byte = start_index * view.dtype.itemsize
        end_byte = end_index * view.dtype.itemsize
        binding_offset = min(start_byte, block_bytes - 16)
        binding_offset -= binding_offset % _BINDING_ALIGNMENT
        if end_byte - binding_offset > self._max_binding_bytes:
            raise DeviceError(
                f"an array spans {end_byte - start_byte:,} bytes, but the maximum binding size "
                f"on {self} is {self.max_binding:,} bytes"
            )
        return binding_offset, min(block_bytes - binding_offset, self._max_binding_bytes)

    def _get_pipeline(self, shader: _Shader, arrays: list[BufferView]) -> tuple[Any, Any]:
        written_blocks = [arrays[i].buffer.block for i in shader.written_indices]
        writable_indices = tuple(
            [i for i, view in enumerate(arrays) if view.buffer.block in written_blocks]
        )
        if writable_indices not in shader.pipelines:
            source = shader.source
            for i in writable_indices:
                source = make_binding_writable(source, i)
            with defer_signals():
                shader.pipelines[writable_indices] = native.create_pipeline(
                    self._device, source, shader.entry_name
                )
        return shader.pipelines[writable_indices]
