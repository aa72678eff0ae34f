"""CUDA driver API: error checking, device discovery and context management."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cu

from quantlane.devices.cuda.compiler import MIN_ARCHITECTURE, get_nvrtc_version, list_architectures
from quantlane.devices.gpu import Adapter, DriverGuard, try_run_cleanup
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.lang.gpu.targets import Cuda
from quantlane.process import register_finalizer

_CUDA_12_INSTALL_HINT = 'run: pip uninstall nvidia-cuda-nvrtc && pip install "quantlane[cuda12]"'
OUT_OF_MEMORY_CODE = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def check_result(result: tuple[Any, ...]) -> Any:
    """Return the first output of a driver call, or raise if its status is an error."""
    if result[0]:
        error_type = OutOfMemoryError if result[0] == OUT_OF_MEMORY_CODE else DeviceError
        raise error_type(f"CUDA failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


@cache
def _get_proc_address(function_name: str) -> int:
    legacy_stream_flag = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return int(
        check_result(cu.cuGetProcAddress(function_name.encode(), 12000, int(legacy_stream_flag)))
    )


def _get_attribute(cuda_device: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check_result(cu.cuDeviceGetAttribute(attribute, cuda_device)))


def _get_architecture(cuda_device: Any) -> int:
    major = _get_attribute(cuda_device, "COMPUTE_CAPABILITY_MAJOR")
    minor = _get_attribute(cuda_device, "COMPUTE_CAPABILITY_MINOR")
    return 10 * major + minor


def validate_driver_version(driver_cuda_major: int) -> None:
    """Raise unless the driver supports CUDA 12 and the major version of the installed NVRTC."""
    if driver_cuda_major < 12:
        raise DeviceError(
            "the NVIDIA driver is too old for CUDA 12: install 525 or later (the installed "
            f"driver supports CUDA {driver_cuda_major})"
        )
    if driver_cuda_major < (nvrtc_major := get_nvrtc_version()[0]):
        raise DeviceError(
            f"the NVIDIA driver is too old for CUDA {nvrtc_major}: install 580 or later, "
            f"or {_CUDA_12_INSTALL_HINT}"
        )


def _validate_architecture(architecture: int) -> None:
    if architecture < (min_architecture := min(list_architectures())):
        hint = _CUDA_12_INSTALL_HINT if architecture >= MIN_ARCHITECTURE else "try webgpu"
        raise DeviceError(
            f"the GPU has compute capability {architecture / 10}, expected "
            f"{min_architecture / 10} or higher: {hint}"
        )


def find_adapters() -> list[Adapter]:
    try:
        version = check_result(cu.cuDriverGetVersion())
    except RuntimeError:
        raise DeviceError("no NVIDIA driver was found") from None
    validate_driver_version(version // 1000)
    check_result(cu.cuInit(0))
    cuda_devices = [
        check_result(cu.cuDeviceGet(i)) for i in range(check_result(cu.cuDeviceGetCount()))
    ]
    _validate_architecture(max(map(_get_architecture, cuda_devices), default=0))
    names = [
        check_result(cu.cuDeviceGetName(256, cuda_device)).partition(b"\0")[0].decode()
        for cuda_device in cuda_devices
    ]
    return [
        Adapter(name, False, cuda_device, _get_matrix_engine(cuda_device))
        for name, cuda_device in zip(names, cuda_devices)
    ]


def _get_matrix_engine(cuda_device: Any) -> str:
    target = Cuda(architecture=_get_architecture(cuda_device))
    return "wgmma" if target.has_warpgroups else "mma.sync" if target.has_mma else ""


def detect_target(cuda_device: Any) -> Cuda:
    _validate_architecture(_get_architecture(cuda_device))
    # Reserve 1 KiB for the alignment of shared arrays.
    shared_bytes = _get_attribute(cuda_device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - 1024
    sm_count = _get_attribute(cuda_device, "MULTIPROCESSOR_COUNT")
    return Cuda(
        shared_bytes=shared_bytes, cores=sm_count, architecture=_get_architecture(cuda_device)
    )


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Allow driver calls that would otherwise invalidate a stream capture in progress."""
    relaxed_mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous_mode = check_result(cu.cuThreadExchangeStreamCaptureMode(relaxed_mode))
    try:
        yield
    finally:
        check_result(cu.cuThreadExchangeStreamCaptureMode(previous_mode))


class CudaContext(DriverGuard):
    """A context manager that activates the GPU's primary context, which other libraries share."""

    def __init__(self, name: str, cuda_device: Any, lock: Any) -> None:
        super().__init__(name, ())
        self._lock = lock
        self._context = check_result(cu.cuDevicePrimaryCtxRetain(cuda_device))
        self._handle = int(self._context)
        self._push_stack = list[bool]()
        self._pending_releases: list[tuple[Callable[[Any], Any], Any]] = []
        self.is_capturing: Callable[[], bool] = lambda: False

    def __enter__(self) -> None:
        self.validate_not_forked()
        # With torch the context is already current, and a query is cheaper than a push and pop.
        should_push = int(cu.cuCtxGetCurrent()[1] or 0) != self._handle
        if should_push:
            check_result(cu.cuCtxPushCurrent(self._context))
        self._push_stack.append(should_push)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._push_stack.pop():
            check_result(cu.cuCtxPopCurrent())

    def build_native_calls(
        self, function_name: str, *arguments: int
    ) -> tuple[tuple[int, ...], ...]:
        """Return the C calls that push the context, call `function_name`, and pop the context."""
        push_address = _get_proc_address("cuCtxPushCurrent")
        function_address = _get_proc_address(function_name)
        pop_address = _get_proc_address("cuCtxPopCurrent")
        return (push_address, self._handle), (function_address, *arguments), (pop_address, 0)

    def register_release(
        self, owner: object, release_handle: Callable[[Any], Any], handle: Any
    ) -> None:
        """Call `release_handle(handle)` after `owner` is garbage-collected."""
        register_finalizer(owner, partial(self._enqueue_release, release_handle, handle))

    def flush_releases(self) -> None:
        """Release the pending handles, unless a stream capture forbids synchronization."""
        if self._pending_releases and not self.is_capturing():
            with relax_capture_mode():
                while self._pending_releases:
                    release_handle, handle = self._pending_releases.pop()
                    check_result(release_handle(handle))

    def _enqueue_release(self, release_handle: Callable[[Any], Any], handle: Any) -> None:
        self._pending_releases.append((release_handle, handle))
        try_run_cleanup(self._lock, self, self.flush_releases)
