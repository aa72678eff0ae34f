"""The CUDA device: allocation, transfers, kernel launches and CUDA graphs."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from operator import add
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from quantlane.devices.buffers import Block, Buffer, MemoryPool, SharedBlock
from quantlane.devices.cpu.memory import allocate_aligned
from quantlane.devices.cuda.compiler import compile_with_cache
from quantlane.devices.cuda.driver import (
    OUT_OF_MEMORY_CODE,
    CudaContext,
    check_result,
    detect_target,
    relax_capture_mode,
)
from quantlane.devices.cuda.launcher import CudaFunction, Launcher
from quantlane.devices.cuda.streams import CudaArrayLibrary, StreamTracker, create_event
from quantlane.devices.gpu import Adapter, GpuDevice, GpuLimits
from quantlane.devices.launches import (
    UPLOAD_KERNEL,
    CachedLaunches,
    Launch,
    NativeCalls,
    RepeatFunction,
)
from quantlane.errors import DeviceError
from quantlane.lang.gpu.targets import Cuda
from quantlane.lang.trace import Program
from quantlane.process import defer_signals

# Small writes are staged in a pinned ring buffer, so that they are asynchronous.
_RING_BUFFER_BYTES = 1 << 20
_MAX_ASYNC_READ_BYTES = 4 << 20
_MAX_CACHED_SCRATCH_BYTES = 64 << 20
_MIN_PINNED_BYTES = 1 << 16  # minimum size for which `allocate_aligned` maps dedicated pages
_compile_executor = ThreadPoolExecutor(os.cpu_count(), "quantlane-nvrtc")


class _ResourceOwner:
    """An object whose garbage collection releases the driver resources registered on it."""

    event: Any = None


class CudaDevice(GpuDevice):
    target: Cuda
    driver: CudaContext
    supports_shared_blocks = True
    compiles_async = True
    warmup_seconds = 0.0  # an open context keeps the GPU at full clock speed

    def __init__(self, name: str, adapter: Adapter, limits: GpuLimits) -> None:
        super().__init__(name, adapter, limits.restrict_target(detect_target(adapter.handle)))
        self.index = int(adapter.handle)
        self.max_binding = limits.max_binding
        self.driver = CudaContext(name, adapter.handle, self.lock)
        self.pool = MemoryPool(max_bytes=1 << 30)
        self.launcher = Launcher(self.target.supports_pdl)
        self._pinned_pool = MemoryPool(max_bytes=4 * _MAX_ASYNC_READ_BYTES)
        self._ring_offset = 0
        with self.lock, self.driver, relax_capture_mode():
            self.streams = StreamTracker(self.index)
            non_blocking_flag = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._capture_stream = int(check_result(cu.cuStreamCreate(non_blocking_flag)))
            self._upload_stream = int(check_result(cu.cuStreamCreate(non_blocking_flag)))
            self._ring_buffer = self._allocate_pinned(_RING_BUFFER_BYTES)
        self._is_building_graph = False
        self._scratch: Buffer | None = None
        self.driver.is_capturing = lambda: self._is_building_graph or self.streams.is_capturing()

    def set_stream_library(self, library: CudaArrayLibrary | None) -> None:
        """Submit this thread's subsequent launches to the current stream of `library`."""
        self.streams.thread_state.library = library

    def get_stream(self) -> int:
        """Return the stream for this thread's next launch. 0 is the legacy default stream."""
        with self.lock, self.driver:
            return self.streams.acquire_stream()

    def synchronize_consumer_stream(self, stream: int) -> None:
        """Make `stream` wait for all launches submitted so far."""
        with self.lock, self.driver:
            self.streams.add_dependency(self.streams.acquire_stream(), stream)

    def allocate_scratch(self, nbytes: int) -> Buffer:
        library = self.streams.thread_state.library
        if library and not self.is_recording and self.streams.get_current_stream()[0]:
            with self.lock, self.driver:
                is_capturing = self.streams.is_capturing()
            if is_capturing:  # the captured graph would outlive an allocation from `self.pool`
                address, owner = library.allocate_scratch(nbytes + 16, self.index)
                return Buffer(self, Block(owner, nbytes, address))
        return super().allocate_scratch(nbytes)

    def build_repeat_function(self, cached_launches: CachedLaunches) -> RepeatFunction:
        return partial(self._repeat_launches, cached_launches)

    def _repeat_launches(
        self,
        cached_launches: CachedLaunches,
        addresses: list[int],
        library: CudaArrayLibrary | None,
    ) -> None:
        streams = self.streams
        launch_function = self.launcher.launch_function
        streams.thread_state.library = library
        addresses += cached_launches.retained_addresses
        with self.lock, self.driver:
            stream = streams.acquire_stream()
            if cached_launches.scratch_bytes:
                scratch = self._get_temporary_scratch(cached_launches.scratch_bytes, stream)
                addresses.append(scratch.block.address)
            for launch in cached_launches.relocated_launches:
                function, workgroup_count, select_addresses, offsets, scalars = launch
                block_addresses = select_addresses(addresses)
                argument_values = [*map(add, block_addresses, offsets), *scalars]
                launch_function(function, workgroup_count, block_addresses, argument_values, stream)

    def _get_temporary_scratch(self, nbytes: int, stream: int) -> Buffer:
        """Return scratch that is valid only for the current call. Faster than `allocate`."""
        if nbytes > _MAX_CACHED_SCRATCH_BYTES or (stream and self.streams.is_capturing()):
            return self.allocate(nbytes)
        if self._scratch is None or self._scratch.block.nbytes < nbytes:
            self._scratch = self.allocate(nbytes)
        return self._scratch

    def try_block(self, nbytes: int) -> Block | None:
        self.driver.flush_releases()
        with relax_capture_mode():
            result = cu.cuMemAlloc(min(nbytes, 1 << 62))
        if result[0] == OUT_OF_MEMORY_CODE:
            return None
        address = int(check_result(result))
        owner = _ResourceOwner()
        self.driver.register_release(owner, cu.cuMemFree, address)
        return Block(owner, nbytes, address)

    def shared_block(self, nbytes: int) -> SharedBlock:
        # Unlike cuMemHostAlloc, `allocate_aligned` uses huge pages, which CPU kernels need.
        memory = allocate_aligned(max(nbytes + 16, _MIN_PINNED_BYTES))
        owner = _ResourceOwner()
        host_address = memory.ctypes.data
        register_flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP
        with self.lock, self.driver, defer_signals(), relax_capture_mode():
            check_result(cu.cuMemHostRegister(host_address, memory.size, register_flags))
            self.driver.register_release(owner, _unregister_host_memory, memory)
            address = int(check_result(cu.cuMemHostGetDevicePointer(host_address, 0)))
        return SharedBlock(owner, nbytes, address, host_address)

    def free_memory(self) -> float:
        with self.lock, self.driver:
            return int(check_result(cu.cuMemGetInfo()))

    def room(self) -> str:
        result = cu.cuMemGetInfo()
        return f"{check_result(result):,} of {result[2]:,} bytes are free"

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        device_address = buffer.block.address + offset
        host_address = data.ctypes.data
        nbytes = data.size
        with self.lock, self.driver:
            stream = self._get_host_copy_stream()
            if nbytes > _RING_BUFFER_BYTES // 8:
                check_result(cu.cuMemcpyHtoDAsync(device_address, host_address, nbytes, stream))
                check_result(cu.cuStreamSynchronize(stream))
                return
            if self._ring_offset + nbytes > _RING_BUFFER_BYTES:
                check_result(cu.cuStreamSynchronize(stream))
                self._ring_offset = 0
            staging_address = self._ring_buffer.address + self._ring_offset
            self._ring_offset += -(-nbytes // 64) * 64
            ctypes.memmove(staging_address, host_address, nbytes)
            check_result(cu.cuMemcpyHtoDAsync(device_address, staging_address, nbytes, stream))

    def read(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        if nbytes <= _MAX_ASYNC_READ_BYTES:
            return self.read_later(buffer, offset, nbytes)()
        data = np.empty(nbytes, np.uint8)
        device_address = buffer.block.address + offset
        with self.lock, self.driver:
            stream = self._get_host_copy_stream()
            check_result(cu.cuMemcpyDtoHAsync(data.ctypes.data, device_address, nbytes, stream))
            check_result(cu.cuStreamSynchronize(stream))
        return data

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        if nbytes > _MAX_ASYNC_READ_BYTES:
            return super().read_later(buffer, offset, nbytes)
        device_address = buffer.block.address + offset
        with self.lock, self.driver:
            stream = self._get_host_copy_stream()
            staging_buffer = self._pinned_pool.allocate(self, nbytes, self._allocate_pinned)
            block = staging_buffer.block
            check_result(cu.cuMemcpyDtoHAsync(block.address, device_address, nbytes, stream))
            check_result(cu.cuEventRecord(block.handle.event, stream))

        def wait_for_result() -> np.ndarray:
            with self.lock, self.driver:
                check_result(cu.cuEventSynchronize(staging_buffer.block.handle.event))
            data = np.empty(nbytes, np.uint8)
            ctypes.memmove(data.ctypes.data, staging_buffer.block.address, nbytes)
            return data

        return wait_for_result

    def synchronize(self) -> None:
        with self.lock, self.driver:
            check_result(cu.cuStreamSynchronize(self._get_host_copy_stream()))
            self.driver.flush_releases()

    def compile(self, program: Program, source: str) -> CudaFunction:
        """Compile in a thread pool during graph recording, and otherwise at the first launch."""
        compile_binary = partial(compile_with_cache, source, self.target.architecture)
        if self.is_recording:
            return CudaFunction(program, _compile_executor.submit(compile_binary).result)
        return CudaFunction(program, cache(compile_binary))

    def _load_kernels(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            if launch.kernel is UPLOAD_KERNEL:
                continue
            function: CudaFunction = launch.kernel.code
            if function.handle is None:
                function.get_binary()  # wait for compilation without holding the lock
                with self.lock, self.driver, defer_signals():
                    function.load()

    def run(self, launch: Launch) -> None:
        if launch.kernel.code.handle is None:
            self._load_kernels([launch])
        with self.lock, self.driver:
            self.launcher.submit_launch(launch, self.streams.acquire_stream())

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        graph, owner = self._create_managed_graph(launches)

        def replay_graph(keepalive: object = owner) -> None:
            with self.lock, self.driver:
                stream = self.streams.acquire_stream()
                if self.streams.is_capturing():  # cuGraphLaunch cannot be captured
                    for launch in launches:
                        self.launcher.submit_launch(launch, stream)
                else:
                    check_result(cu.cuGraphLaunch(graph, stream))
                    self.launcher.force_serialization()

        return replay_graph

    def as_native(self, launches: Sequence[Launch]) -> NativeCalls:
        if not launches:
            calls = self.driver.build_native_calls("cuStreamSynchronize", 0)
            return NativeCalls(calls, None, int(OUT_OF_MEMORY_CODE))
        graph, owner = self._create_managed_graph(launches)
        calls = self.driver.build_native_calls("cuGraphLaunch", int(graph), 0)
        return NativeCalls(calls, (owner, launches), int(OUT_OF_MEMORY_CODE))

    def _create_managed_graph(self, launches: Sequence[Launch]) -> tuple[Any, _ResourceOwner]:
        self._load_kernels(launches)
        with self.lock, self.driver, relax_capture_mode():
            graph = self._build_graph(launches)
            owner = _ResourceOwner()
        self.driver.register_release(owner, cu.cuGraphExecDestroy, graph)
        return graph, owner

    def _build_graph(self, launches: Sequence[Launch]) -> Any:
        stream = self._capture_stream
        launcher = Launcher(self.target.supports_pdl)
        upload_stream = self._upload_stream
        pending_upload = None
        check_result(
            cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        )
        self._is_building_graph = True
        try:
            for launch in launches:
                if launch.kernel is UPLOAD_KERNEL:
                    pending_upload = launch
                    source, target = launch.arrays
                    self.streams.add_dependency(stream, upload_stream)
                    check_result(
                        cu.cuMemcpyAsync(
                            target.address, source.address, launch.cells, upload_stream
                        )
                    )
                    continue
                if pending_upload and launch.depends_on(pending_upload):
                    self.streams.add_dependency(upload_stream, stream)
                    launcher.force_serialization()
                    pending_upload = None
                launcher.submit_launch(launch, stream)
        finally:
            result = cu.cuStreamEndCapture(stream)
            self._is_building_graph = False
        graph = check_result(result)
        try:
            return check_result(cu.cuGraphInstantiate(graph, 0))
        finally:
            check_result(cu.cuGraphDestroy(graph))

    def _get_host_copy_stream(self) -> int:
        if self.streams.is_capturing():
            raise DeviceError(
                "cannot copy to or from host memory while a CUDA graph is being captured"
            )
        return self.streams.acquire_stream()

    def _allocate_pinned(self, nbytes: int) -> Block:
        owner = _ResourceOwner()
        with defer_signals(), relax_capture_mode():
            address = int(check_result(cu.cuMemHostAlloc(nbytes, 0)))
            owner.event = create_event()
            self.driver.register_release(owner, cu.cuMemFreeHost, address)
            self.driver.register_release(owner, cu.cuEventDestroy, owner.event)
        return Block(owner, nbytes, address)


def _unregister_host_memory(memory: np.ndarray) -> Any:
    return cu.cuMemHostUnregister(memory.ctypes.data)
