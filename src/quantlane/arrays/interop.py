"""Zero-copy adapters for the arrays of NumPy, torch, CuPy and other DLPack libraries."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from quantlane.arrays import dlpack
from quantlane.arrays.array import (
    Array,
    empty,
    resolve_element_dtype,
    upload_array,
    wrap_external_memory,
)
from quantlane.devices import Device, get_device, to_dtype
from quantlane.devices.buffers import compute_contiguous_strides
from quantlane.errors import DeviceError


class ArrayLibrary:
    """An adapter for one array library. The base class handles quantlane's own `Array`."""

    def wrap_array(self, x: Any) -> Array:
        """Return an Array that aliases the memory of `x`."""
        assert isinstance(x, Array)
        return x

    def allocate_array(
        self, shape: Sequence[int], dtype: np.dtype[Any], device: Device
    ) -> tuple[Any, Array]:
        """Allocate an uninitialized library array. Return the array and its `Array` view."""
        array = empty(shape, dtype, device)
        return array, array

    def is_writable(self, x: Any) -> bool:
        return not (isinstance(x, Array) and x.buffer.is_readonly)

    def mark_modified(self, x: Any) -> None:
        """Notify the library that `x` will be modified in place."""

    def export_result(self, result: Any) -> Any:
        """Convert an output of `allocate_array` for the caller, after its kernels are launched."""
        return result


class NumPyLibrary(ArrayLibrary):
    def wrap_array(self, x: Any) -> Array:
        host_array = np.asarray(x)
        itemsize = resolve_element_dtype(host_array.dtype).itemsize
        is_writable = self.is_writable(host_array)  # a store to the aligned copy would be lost
        if not host_array.flags.aligned:
            host_array = host_array.copy()
        strides = [stride // itemsize for stride in host_array.strides]
        array = wrap_external_memory(
            host_array,
            host_array.ctypes.data,
            host_array.dtype,
            host_array.shape,
            strides,
            get_device("cpu"),
        )
        array.buffer.is_readonly = not is_writable
        return array

    def allocate_array(
        self, shape: Sequence[int], dtype: np.dtype[Any], device: Device
    ) -> tuple[Any, Array]:
        array = empty(shape, dtype, device)  # pooled memory avoids page faults
        return array.to_numpy_view(), array

    def is_writable(self, x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.flags.writeable and x.flags.aligned


class TorchLibrary(ArrayLibrary):
    """The torch adapter. CUDA kernels use torch's current stream, so graph capture records them."""

    def wrap_array(self, x: Any) -> Array:
        if x.layout is not sys.modules["torch"].strided:
            raise ValueError(f"tensors must be dense, not {x.layout}: convert with `to_dense()`")
        if x.is_neg():
            x = x.resolve_neg()
        device: Any = from_torch_device(x.device)
        if not x.data_ptr() and 0 not in x.shape:
            raise TypeError(
                f"a {type(x).__name__} has no values in memory: data_ptr() is 0, expected a "
                "tensor with allocated storage"
            )
        if x.is_cuda:
            device.set_stream_library(self)
        return wrap_external_memory(
            x, x.data_ptr(), to_numpy_dtype(x.dtype), x.shape, x.stride(), device
        )

    def allocate_array(
        self, shape: Sequence[int], dtype: np.dtype[Any], device: Device
    ) -> tuple[Any, Array]:
        torch_dtype, tensor_device = _to_torch_dtype_and_device(dtype, device.name)
        tensor = sys.modules["torch"].empty(shape, dtype=torch_dtype, device=tensor_device)
        return tensor, wrap_external_memory(
            tensor, tensor.data_ptr(), dtype, shape, tensor.stride(), device
        )

    def mark_modified(self, x: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(x)  # lets autograd detect the write

    def get_current_stream(self, device_index: int) -> tuple[int, object]:
        # The public `current_stream` is as slow as a launch. torch streams need no owner, because
        # they are never destroyed.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(device_index), None

    def allocate_scratch(self, nbytes: int, device_index: int) -> tuple[int, object]:
        tensor, array = self.allocate_array(
            (nbytes,), np.dtype(np.uint8), get_device(f"cuda:{device_index}")
        )
        return array.address, tensor


@cache
def from_torch_device(tensor_device: Any) -> Device:
    if tensor_device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensors must be on a CPU or CUDA device, not {tensor_device}")
    return get_device("cpu" if tensor_device.type == "cpu" else str(tensor_device))


@cache
def _to_torch_dtype_and_device(dtype: np.dtype[Any], device_name: str) -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    return getattr(torch, dtype.name), torch.device(device_name)


class DlPackLibrary(ArrayLibrary):
    """The generic DLPack adapter. Results are converted with `namespace.from_dlpack`, if given."""

    def __init__(self, namespace: Any = None) -> None:
        self._namespace = namespace

    def wrap_array(self, x: Any) -> Array:
        view = dlpack.import_array(x)
        return Array(view.buffer, view.dtype, view.shape, view.strides)

    def is_writable(self, x: Any) -> bool:
        return not self.wrap_array(x).buffer.is_readonly

    def export_result(self, result: Any) -> Any:
        return result if self._namespace is None else self._namespace.from_dlpack(result)


class CuPyLibrary(ArrayLibrary):
    """The CuPy adapter. Kernels run on CuPy's current stream."""

    def wrap_array(self, x: Any) -> Array:
        device: Any = dlpack.get_array_device(x)
        device.set_stream_library(self)
        # CuPy's DLPack export corrupts negative strides.
        strides = [stride // x.dtype.itemsize for stride in x.strides]
        return wrap_external_memory(x, x.data.ptr, x.dtype, x.shape, strides, device)

    def allocate_array(
        self, shape: Sequence[int], dtype: np.dtype[Any], device: Device
    ) -> tuple[Any, Array]:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(dlpack.to_dlpack_device(device)[1]):
            result = cupy.empty(shape, dtype)
        return result, wrap_external_memory(
            result, result.data.ptr, dtype, shape, compute_contiguous_strides(shape), device
        )

    def get_current_stream(self, device_index: int) -> tuple[int, object]:
        stream = sys.modules["cupy"].cuda.get_current_stream(device_index)
        return stream.ptr, stream

    def allocate_scratch(self, nbytes: int, device_index: int) -> tuple[int, object]:
        raise DeviceError(
            f"cannot allocate {nbytes:,} bytes of scratch memory during CuPy graph capture"
        )


QUANTLANE = ArrayLibrary()
NUMPY = NumPyLibrary()
TORCH = TorchLibrary()
CUPY = CuPyLibrary()


def get_array_library(x: Any) -> ArrayLibrary:
    if isinstance(x, Array):
        return QUANTLANE
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return TORCH
    if isinstance(x, np.ndarray | np.generic) or not hasattr(x, "__dlpack__"):
        return NUMPY
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        return CUPY
    return DlPackLibrary(x.__array_namespace__() if hasattr(x, "__array_namespace__") else None)


def is_torch_transform_active() -> bool:
    """Return whether a `torch.func` transform or forward-mode AD is active. Requires torch."""
    torch = sys.modules["torch"]
    is_forward_ad_enabled = (
        torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
    )
    return bool(is_forward_ad_enabled or torch._C._are_functorch_transforms_active())


def is_autograd_tracked(*arrays: Any) -> bool:
    """Return whether autograd tracks any of `arrays`. Raise if torch is tracing."""
    torch = sys.modules.get("torch")
    for x in arrays:
        if torch and isinstance(x, torch.Tensor):
            _validate_not_tracing(torch)
            if x.requires_grad and torch.is_grad_enabled():
                return True
            if is_torch_transform_active() and (
                torch._C._are_functorch_transforms_active()
                or torch.autograd.forward_ad.unpack_dual(x).tangent is not None
            ):
                return True
    return False


def _validate_not_tracing(torch: Any) -> None:
    """Raise during tracing, which omits these kernels and would return uninitialized memory."""
    if torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    ):
        raise RuntimeError(
            "torch.jit.trace, make_fx and linearize cannot record quantlane's functions: "
            "trace the layers of quantlane.torch, outside torch.func"
        )


def validate_no_grad(name: str, x: Any) -> None:
    if not is_autograd_tracked(x):
        return
    if sys.modules["torch"]._C._are_functorch_transforms_active():
        raise ValueError(
            f"{name} cannot be used inside torch.func's transforms, which support only matmul "
            "operations on torch tensors with out=None"
        )
    raise ValueError(
        f"{name} requires grad, which would be lost: only a new torch tensor can carry gradients. "
        f"Pass `{name}.detach()` or use `torch.no_grad()` to disable gradients"
    )


def to_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Convert a NumPy dtype, a torch dtype or a dtype name to a NumPy dtype."""
    return _from_torch_dtype(dtype) if type(dtype).__module__ == "torch" else to_dtype(dtype)


@cache
def _from_torch_dtype(dtype: Any) -> np.dtype[Any]:
    return to_dtype(str(dtype).removeprefix("torch."))


def asarray(x: Any, device: str | Device | None = None) -> Array:
    """Return `x` as an Array on `device` (default: that of `x`), copying only across devices."""
    validate_no_grad("x", x)
    array = get_array_library(x).wrap_array(x)
    target_device = array.device if device is None else get_device(device)
    if target_device is array.device:
        return array
    return upload_array(
        array.to_numpy_view() if array.device == "cpu" else np.asarray(array), target_device
    )
