"""The OpenCL backend, on pyopencl. A graph holds one pre-bound kernel object per launch."""

import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl

from quantlane.devices.buffers import Block, Buffer
from quantlane.devices.cache import load_or_compile
from quantlane.devices.gpu import Adapter, GpuDevice, GpuLimits, build_scalar_layout, pack_scalars
from quantlane.devices.launches import Launch
from quantlane.errors import DeviceError
from quantlane.lang.gpu.intel import IntelOpenCl
from quantlane.lang.gpu.matrices import MatrixShape
from quantlane.lang.gpu.renderer import get_entry_point_name
from quantlane.lang.gpu.targets import Gpu, NvidiaOpenCl, OpenCl
from quantlane.lang.trace import Program
from quantlane.process import WeakSet

_INTEL_EXTENSIONS = "cl_intel_subgroups", "cl_intel_required_subgroup_size", "cl_khr_fp16"
_XMX_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"
BUILD_OPTIONS = ["-cl-std=CL1.2", "-w"]
# The status code for a failed allocation depends on the driver, and pyopencl raises a different
# exception class for each status code.
_OUT_OF_MEMORY_CODES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class _BoundKernel(NamedTuple):
    kernel: Any  # with its arguments set
    global_size: tuple[int]
    local_size: tuple[int]


def find_adapters() -> list[Adapter]:
    devices = []
    with suppress(cl.Error):  # OpenCL reports an empty platform or device list as an error
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += [
                    device
                    for device in platform.get_devices()
                    if device.available and device.compiler_available
                ]
    if not devices:
        raise DeviceError("no OpenCL device was found: install your GPU vendor's OpenCL driver")
    # Deduplicate, because a driver may be registered twice.
    devices = list({device.int_ptr: device for device in devices}.values())
    devices.sort(
        key=lambda device: (bool(device.type & cl.device_type.CPU), -_get_core_count(device))
    )
    return [
        Adapter(
            device.name.strip(),
            bool(device.type & cl.device_type.CPU),
            device,
            "XMX" * _has_xmx(device),
        )
        for device in devices
    ]


def _get_intel_subgroup_size(device: Any) -> int:
    """Return the minimum subgroup size of an Intel GPU, or 0 for any other device."""
    extensions = set(device.extensions.split())
    if not device.type & cl.device_type.GPU or not extensions.issuperset(_INTEL_EXTENSIONS):
        return 0
    # pyopencl cannot query subgroup sizes. These extensions imply 16-wide vector engines.
    return 16 if extensions & {"cl_intel_subgroup_2d_block_io", f"{_XMX_EXTENSION}_tf32"} else 8


def _has_xmx(device: Any) -> bool:
    return _XMX_EXTENSION in device.extensions.split() and _get_intel_subgroup_size(device) > 0


def _get_core_count(device: Any) -> int:
    """Return the core count.

    Intel's compute units are vector engines: 16 per core at subgroup size 8, and 8 at size 16.
    """
    compute_unit_count = int(device.max_compute_units)
    subgroup_size = _get_intel_subgroup_size(device)
    if not subgroup_size:
        return compute_unit_count
    return max(compute_unit_count * subgroup_size // 128, 1)


def detect_target(device: Any, limits: GpuLimits) -> Gpu:
    target_class: type[Gpu] = OpenCl
    shared_bytes = min(device.local_mem_size, 64 << 10)
    if "cl_nv_device_attribute_query" in device.extensions:
        shared_bytes -= 128  # reserved by the driver
        compute_capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
        if compute_capability >= (6, 1) and not limits.portable:
            target_class = NvidiaOpenCl
    max_threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    if (subgroup_size := _get_intel_subgroup_size(device)) and not limits.portable:
        intel_target = IntelOpenCl(
            shared_bytes=shared_bytes,
            # The reported limit assumes a subgroup size larger than `subgroup_size`.
            max_threads=min(max_threads, 32 * subgroup_size),
            subgroup=subgroup_size,
            cores=_get_core_count(device),
            has_dot4="cl_khr_integer_dot_product" in device.extensions.split(),
            matrix_shapes=(MatrixShape(8, subgroup_size, 16),) * _has_xmx(device),
        )
        return limits.restrict_target(intel_target)
    return limits.restrict_target(
        target_class(
            shared_bytes=shared_bytes, max_threads=max_threads, cores=_get_core_count(device)
        )
    )


class _OpenClKernel(NamedTuple):
    program: Any
    entry_name: str
    kernel: Any  # reused by eager launches
    thread_count: int
    tables: list[Block]
    layout: struct.Struct


class _TrackedBuffer(cl.Buffer):  # type: ignore[misc]
    """A `cl.Buffer` subclass that supports weak references."""


class OpenClDevice(GpuDevice):
    def __init__(self, name: str, adapter: Adapter, limits: GpuLimits) -> None:
        self._device = adapter.handle
        super().__init__(name, adapter, detect_target(self._device, limits), (cl.Error,))
        self._buffers = WeakSet[_TrackedBuffer]()
        self.max_binding = min(self._device.max_mem_alloc_size, limits.max_binding)
        self._adapter = adapter
        self._limits = limits
        self.needs_self_test = isinstance(self.target, IntelOpenCl)
        with self.lock, self.driver:
            self._context = cl.Context([self._device])
            self._queue = cl.CommandQueue(self._context)

    def clone(self, *, portable: bool = False) -> Self:
        cloned_device = type(self)(
            self.name, self._adapter, replace(self._limits, portable=portable)
        )
        cloned_device.needs_self_test = False
        return cloned_device

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        # Errors that pyopencl raises itself have no status code.
        return getattr(error, "code", None) in _OUT_OF_MEMORY_CODES

    def try_block(self, nbytes: int) -> Block | None:
        if nbytes > self._device.max_mem_alloc_size:
            return None
        try:
            memory = _TrackedBuffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers allocate lazily. Write now, so that a failure is reported for this buffer.
            cl.enqueue_copy(self._queue, memory, np.zeros(4, np.uint8))
        except cl.Error as error:
            if self.is_out_of_memory(error):
                return None
            raise
        self._buffers.add(memory)
        return Block(memory, nbytes)

    def free_memory(self) -> float:
        """Estimate the free bytes. OpenCL does not report the usage of other processes."""
        with self.lock:
            return int(self._device.global_mem_size - sum(buffer.size for buffer in self._buffers))

    def room(self) -> str:
        total_bytes = self._device.global_mem_size
        max_allocation_bytes = self._device.max_mem_alloc_size
        return f"the capacity is {total_bytes:,} bytes ({max_allocation_bytes:,} per allocation)"

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        with self.lock, self.driver:
            cl.enqueue_copy(self._queue, buffer.block.handle, data, dst_offset=offset)

    def read(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        with self.lock, self.driver:
            cl.enqueue_copy(self._queue, data, buffer.block.handle, src_offset=offset)
        return data

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        data = np.empty(nbytes, np.uint8)
        memory = buffer.block.handle
        with self.lock, self.driver:
            copy_event = cl.enqueue_copy(
                self._queue, data, memory, src_offset=offset, is_blocking=False
            )
            self._queue.flush()

        def wait_for_result() -> np.ndarray:
            with self.lock, self.driver:
                copy_event.wait()
            return data

        return wait_for_result

    def synchronize(self) -> None:
        with self.lock, self.driver:
            self._queue.finish()

    def compile(self, program: Program, source: str) -> _OpenClKernel:
        with self.lock, self.driver, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            cl_program = self._build_program(source)
            entry_name = get_entry_point_name(program)
            tables = self.upload_tables(program)
            layout = build_scalar_layout(program, "i")
            return _OpenClKernel(
                cl_program,
                entry_name,
                cl.Kernel(cl_program, entry_name),
                program.thread_count,
                tables,
                layout,
            )

    def _build_program(self, source: str) -> Any:
        def build_from_source() -> Any:
            return cl.Program(self._context, source).build(BUILD_OPTIONS, cache_dir=False)

        device = self._device
        if device.platform.name == "Portable Computing Language":
            # PoCL has its own cache, and compiles twice if the binary is requested.
            return build_from_source()
        compiler_id = f"{device.platform.version} {device.name} {device.driver_version}"
        cache_key = f"{compiler_id} {BUILD_OPTIONS}\n{source}"
        binary = load_or_compile(cache_key, lambda: bytes(build_from_source().binaries[0]))
        try:
            return cl.Program(self._context, [device], [binary]).build(BUILD_OPTIONS)
        except cl.Error:
            return build_from_source()

    def run(self, launch: Launch) -> None:
        with self.lock, self.driver:
            self._enqueue_kernels([self._bind_arguments(launch.kernel.code.kernel, launch)])

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        with self.lock, self.driver:
            kernels = [
                cl.Kernel(launch.kernel.code.program, launch.kernel.code.entry_name)
                for launch in launches
            ]
            bound_kernels = [
                self._bind_arguments(kernel, launch) for kernel, launch in zip(kernels, launches)
            ]

        def replay_launches(keepalive: object = launches) -> None:
            with self.lock, self.driver:
                self._enqueue_kernels(bound_kernels)

        return replay_launches

    def _enqueue_kernels(self, bound_kernels: Sequence[_BoundKernel]) -> None:
        enqueue_kernel = cl.enqueue_nd_range_kernel
        queue = self._queue
        for kernel, global_size, local_size in bound_kernels:
            try:
                enqueue_kernel(queue, kernel, global_size, local_size)
            except cl.Error as error:  # a launch can allocate memory, e.g. for register spills
                if not self.is_out_of_memory(error):
                    raise
                self.release_cached_memory()
                enqueue_kernel(queue, kernel, global_size, local_size)
        queue.flush()

    def _bind_arguments(self, kernel: Any, launch: Launch) -> _BoundKernel:
        code: _OpenClKernel = launch.kernel.code
        blocks = [view.buffer.block for view in launch.arrays] + code.tables
        for i, block in enumerate(blocks):
            kernel.set_arg(i, block.handle)
        kernel.set_arg(len(blocks), pack_scalars(code.layout, [launch.cells, *launch.scalars]))
        return _BoundKernel(kernel, (launch.cells * code.thread_count,), (code.thread_count,))


open_adapter = OpenClDevice
