"""Argument validation, device transfer and result conversion, shared by all operations."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, asarray, copy_array, empty
from quantlane.arrays.interop import (
    NUMPY,
    QUANTLANE,
    get_array_library,
    to_numpy_dtype,
    validate_no_grad,
)
from quantlane.devices import Device, get_dtype_name

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
INTEGER_DTYPES = ("int32", "int64")
_MAX_GPU_ELEMENTS = 2**31  # GPU kernels use 32-bit element indices


class OpCall:
    """One call of an operation on `device`, which defaults to the device of the first input."""

    def __init__(self, device: Device | None = None) -> None:
        self._device = device
        self._library = QUANTLANE
        self._inputs: dict[str, Array] = {}
        self._result_device: Device | None = None  # the first input's device
        self._result: Any = None
        self._pending_copies: list[tuple[Array, Array]] = []

    @property
    def device(self) -> Device:
        assert self._device is not None
        return self._device

    def add_input(self, name: str, x: Any, dtypes: Sequence[str] = FLOAT_DTYPES) -> Array:
        """Validate `x` and return it as an Array on `self.device`.

        A CPU array is copied to the device. An array on any other device raises ValueError.
        """
        array = self._to_array(name, x, dtypes)
        if self._result_device is None:
            self._library = get_array_library(x)
            self._result_device = array.device
            self._device = self._device or array.device
        self._inputs[name] = array
        self._validate_device(name, array)
        return array if array.device is self._device else asarray(array, self._device)

    def forbid_overlap(self, name: str, array: Array) -> None:
        """Make `prepare_output` reject an `out` that overlaps `array`."""
        self._inputs[name] = array

    def resolve_output_dtype(
        self, out_dtype: Any, out: Any, default_dtype: Any = np.float32
    ) -> np.dtype[Any]:
        """Return `out_dtype` if set, else the dtype of `out` if set, else `default_dtype`."""
        if out_dtype is None:
            out_dtype = getattr(out, "dtype", default_dtype)
        dtype = to_numpy_dtype(out_dtype)
        if get_dtype_name(dtype) not in FLOAT_DTYPES:
            raise TypeError(
                "the output dtype (out_dtype or out.dtype) must be float32, float16 or bfloat16, "
                f"not {dtype}"
            )
        return dtype

    def prepare_output(
        self, out: Any, shape: Sequence[int], dtype: Any, kernel_shape: Sequence[int] | None = None
    ) -> Array:
        """Return the array that the kernel writes, reshaped to `kernel_shape` if that is set.

        The array is `out` or a new result array. If the kernel cannot write to the result directly,
        return a staging array, which `finalize_result` copies to the result.
        """
        shape = tuple(shape)
        dtype = to_numpy_dtype(dtype)
        if out is None:
            result_device = self.device
            if self._library is not QUANTLANE and self._result_device is not None:
                result_device = self._result_device
            self._result, array = self._library.allocate_array(shape, dtype, result_device)
        else:
            array = self._validate_out(out, shape, dtype)
            self._result = out
            get_array_library(out).mark_modified(out)
            self._library = QUANTLANE  # so that `out` is returned without conversion
        self._validate_device("the result", array)
        kernel_output = array if kernel_shape is None else array.try_reshape(*kernel_shape)
        if kernel_output is None or array.device is not self._device:
            staging_array = empty(shape, dtype, self.device)
            self._pending_copies.append((staging_array, array))
            return staging_array if kernel_shape is None else staging_array.reshape(*kernel_shape)
        return kernel_output

    def finalize_result(self) -> Any:
        for staging_array, array in self._pending_copies:
            if staging_array.device is array.device:
                copy_array(staging_array, array)
            else:
                array.to_numpy_view()[...] = np.asarray(staging_array)
        return self._library.export_result(self._result)

    def _to_array(self, name: str, x: Any, dtypes: Sequence[str]) -> Array:
        if isinstance(x, np.integer | np.float64) or not hasattr(x, "dtype"):
            if not isinstance(x, list | tuple | range | Real):
                raise TypeError(f"{name} must be an array, not {type(x).__name__}")
            x = np.asarray(x)  # Python numbers have no fixed width: cast to a supported dtype
            if x.dtype.kind in "iuf" and (dtypes[0] in FLOAT_DTYPES or x.size == 0):
                x = x.astype(dtypes[0])
            elif x.dtype.kind in "iu":
                x = x.astype(np.int64)
        try:
            is_supported_dtype = get_dtype_name(to_numpy_dtype(x.dtype)) in dtypes
        except TypeError:
            is_supported_dtype = False
        if not is_supported_dtype:
            raise TypeError(f"{name} must be {' or '.join(dtypes)}, not {x.dtype}")
        validate_no_grad(name, x)
        return get_array_library(x).wrap_array(x)

    def _validate_device(self, name: str, array: Array) -> None:
        if array.device is not self._device and array.device != "cpu":
            raise ValueError(f"{name} is on {array.device}, expected {self._device} or cpu")
        if not self.device.target.is_gpu:
            return
        element_count = max(array.size, array.get_extent()[1])
        if element_count >= _MAX_GPU_ELEMENTS:
            raise ValueError(
                f"{name} spans {element_count} elements, expected fewer than 2^31 on {self._device}"
            )

    def _validate_out(self, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if not get_array_library(out).is_writable(out):
            raise ValueError(
                f"out must be a writable, aligned array, got {_describe_unwritable(out)}"
            )
        array = self._to_array("out", out, [get_dtype_name(dtype)])
        if array.shape != shape:
            raise ValueError(f"out has shape {array.shape}, expected {shape}")
        if _has_internal_overlap(array):
            raise ValueError(
                "out must not have elements that share memory with each other, "
                f"got shape {array.shape} with element strides {array.strides}"
            )
        for name, input_array in self._inputs.items():
            if has_overlap(array, input_array):
                raise ValueError(
                    f"out overlaps {name} in memory, expected disjoint arrays "
                    f"(out has shape {array.shape}, {name} has shape {input_array.shape})"
                )
        return array


def validate_weight(w: Any, ndim: int | None = None) -> QuantizedTensor:
    if not isinstance(w, QuantizedTensor):
        raise TypeError(
            f"w must be a QuantizedTensor, not {type(w).__name__}; create w with ql.quantize"
        )
    if ndim is not None and w.ndim != ndim:
        raise ValueError(f"w has shape {w.shape}, expected {ndim} axes")
    return w


def get_host_values(x: Any) -> np.ndarray | None:
    """Return `x` as a NumPy array, or None if reading it would synchronize with a GPU."""
    if get_array_library(x) is NUMPY:
        return np.asarray(x)
    array = get_array_library(x).wrap_array(x)
    return array.to_numpy_view() if array.device == "cpu" else None


def validate_ids(name: str, ids: Any, min_id: int, stop_id: int) -> None:
    values = get_host_values(ids)
    if values is not None and values.size and not min_id <= values.min() <= values.max() < stop_id:
        invalid_id = values.min() if values.min() < min_id else values.max()
        raise ValueError(f"{name} must be from {min_id} to {stop_id - 1}, not {invalid_id}")


def has_overlap(a: Array, b: Array) -> bool:
    if a.device is not b.device:
        return False
    if not a.device.target.has_addresses and a.buffer.block is not b.buffer.block:
        return False
    try:
        return bool(np.shares_memory(a.to_numpy_view(), b.to_numpy_view(), max_work=10_000))
    except np.exceptions.TooHardError:
        return True


def _describe_unwritable(out: Any) -> str:
    """Return the reason why `ArrayLibrary.is_writable` rejects `out`, as a noun phrase."""
    if isinstance(out, np.ndarray):
        return "an unaligned array" if out.flags.writeable else "a read-only array"
    if get_array_library(out) is NUMPY:
        return f"an object of type {type(out).__name__}"
    return "a read-only array"


def _has_internal_overlap(array: Array) -> bool:
    max_offset = 0
    axes = [(abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1]
    for stride, size in sorted(axes):
        if stride <= max_offset:
            return array.size > 0
        max_offset += stride * (size - 1)
    return False
