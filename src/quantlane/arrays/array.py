"""`Array`, a strided view of device memory. Arithmetic is in `quantlane.ops`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantlane.arrays.dlpack import export_array, to_dlpack_device
from quantlane.devices import Block, Buffer, BufferView, Device, get_device
from quantlane.devices.buffers import (
    ELEMENT_TYPES,
    compute_contiguous_strides,
    get_dtype_name,
    to_dtype,
)


class Array(BufferView):
    """An n-dimensional device array. Indexing and reshaping return views, as in NumPy."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dimensions = zip(self.shape, self.strides, compute_contiguous_strides(self.shape))
        return all(
            size <= 1 or stride == contiguous_stride
            for size, stride, contiguous_stride in dimensions
        )

    def require(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        """Raise unless the array has `shape` and `dtype`, and its last axis has unit stride."""
        if self.dtype != dtype:
            raise TypeError(f"{name} must be {np.dtype(dtype)}, not {self.dtype}")
        if self.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {self.shape}")
        if self.size and shape[-1] > 1 and self.strides[-1] != 1:
            raise ValueError(
                f"{name} must be contiguous along its last axis, got strides {self.strides}"
            )

    def restride(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Array":
        """Return an unchecked view of the same buffer, offset by `shift` elements."""
        return Array(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def __getitem__(self, index: Any) -> "Array":
        """Return a view. `index` may contain integers, slices, None and an ellipsis."""
        axis_indices = list(index) if isinstance(index, tuple) else [index]
        indexed_axis_count = sum(
            axis_index is not None and axis_index is not Ellipsis for axis_index in axis_indices
        )
        if indexed_axis_count > self.ndim:
            raise IndexError(
                f"too many indices for an array of shape {self.shape}: got {indexed_axis_count}, "
                f"expected at most ndim = {self.ndim}"
            )
        ellipsis_position = next(
            (i for i, axis_index in enumerate(axis_indices) if axis_index is Ellipsis),
            len(axis_indices),
        )
        full_slices = [slice(None)] * (self.ndim - indexed_axis_count)
        axis_indices[ellipsis_position : ellipsis_position + 1] = full_slices
        axes = zip(self.shape, self.strides)
        shape = []
        strides = []
        element_offset = 0
        for axis_index in axis_indices:
            size, stride = (1, 0) if axis_index is None else next(axes)
            if axis_index is None or isinstance(axis_index, slice):
                index_range = range(size)[axis_index or slice(None)]
                shape.append(len(index_range))
                strides.append(stride * index_range.step)
                element_offset += stride * index_range.start if index_range else 0
            else:
                element_offset += stride * range(size)[operator.index(axis_index)]
        return self.restride(shape, strides, element_offset)

    def transpose(self, *axes: int) -> "Array":
        permutation = [axis % self.ndim for axis in axes] or list(reversed(range(self.ndim)))
        if sorted(permutation) != list(range(self.ndim)):
            raise ValueError(f"axes is {axes}, expected a permutation of {self.ndim} axes")
        return self.restride(
            [self.shape[i] for i in permutation], [self.strides[i] for i in permutation]
        )

    def broadcast_to(self, shape: Sequence[int]) -> "Array":
        if np.broadcast_shapes(self.shape, tuple(shape)) != tuple(shape):
            raise ValueError(
                f"cannot broadcast {self.shape} to {tuple(shape)}: each axis size must be 1 or "
                "equal the target size"
            )
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self.restride(shape, [0] * (len(shape) - self.ndim) + strides)

    def reshape(self, *shape: int) -> "Array":
        """Return a view with `shape`, in which one size may be -1."""
        reshaped_view = self.try_reshape(*map(operator.index, shape))
        if reshaped_view is None:
            raise ValueError(
                f"cannot reshape a view with strides {self.strides} to {shape} without a copy"
            )
        return reshaped_view

    def try_reshape(self, *shape: int) -> "Array | None":
        """Return a view with `shape`, or None if that requires a copy."""
        if shape == self.shape:
            return self
        if self.is_contiguous and min(shape, default=0) >= 0 and math.prod(shape) == self.size:
            return self.restride(shape, compute_contiguous_strides(shape))
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape  # validates and resolves -1
        try:
            reshaped_view = self.to_numpy_view().reshape(shape, copy=False)
        except ValueError:
            return None
        return self.restride(
            shape, [stride // self.dtype.itemsize for stride in reshaped_view.strides]
        )

    def view(self, dtype: DTypeLike) -> "Array":
        """Reinterpret the bytes of a contiguous array as a flat array of `dtype`."""
        view_dtype = resolve_element_dtype(dtype)
        byte_offset = self.offset * self.dtype.itemsize
        if (
            not self.is_contiguous
            or byte_offset % view_dtype.itemsize
            or self.nbytes % view_dtype.itemsize
        ):
            raise ValueError(
                f"cannot view {self} as {view_dtype}: the array must be contiguous, with an "
                "offset and "
                f"size that are multiples of {view_dtype.itemsize} bytes, got strides "
                f"{self.strides}, byte offset {byte_offset} and nbytes {self.nbytes}"
            )
        element_count = self.nbytes // view_dtype.itemsize
        return Array(
            self.buffer, view_dtype, (element_count,), (1,), byte_offset // view_dtype.itemsize
        )

    def to_numpy_view(self) -> np.ndarray:
        """Return a NumPy view of the same addresses. Access the data only for a CPU array."""
        return np.asarray(_ArrayInterface(self)).view(self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Return a copy in host memory."""
        if copy is False:
            raise ValueError("copy=False is not supported: conversion to NumPy always copies")
        if self.size == 0:
            return np.empty(self.shape, dtype or self.dtype)
        start_index, end_index = self.get_extent()
        itemsize = self.dtype.itemsize
        data = self.device.read(
            self.buffer, start_index * itemsize, (end_index - start_index) * itemsize
        )
        strides = [stride * itemsize for stride in self.strides]
        host_array = np.ndarray(
            self.shape, self.dtype, data.data, (self.offset - start_index) * itemsize, strides
        )
        return np.asarray(host_array, dtype, order="C")

    def __dlpack_device__(self) -> tuple[int, int]:
        return to_dlpack_device(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export the memory as a DLPack capsule, without a copy."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                f"DLPack export cannot copy or change device (copy={copy}, dl_device={dl_device}): "
                "use np.asarray for a host copy"
            )
        return export_array(self, self.to_numpy_view(), stream, max_version)

    def fill_from(self, values: ArrayLike) -> None:
        """Copy host `values` into this contiguous array. Graphs do not record this write."""
        if self.buffer.is_readonly:
            raise ValueError(f"cannot fill {self}, which is read-only")
        host_array = np.ascontiguousarray(values, self.dtype)
        if not self.is_contiguous or host_array.size != self.size:
            raise ValueError(
                f"cannot fill {self} from {host_array.size} values: expected a contiguous array "
                f"and {self.size} values (is_contiguous={self.is_contiguous})"
            )
        if host_array.size:
            data = host_array.reshape(-1).view(np.uint8)
            self.device.write(self.buffer, self.offset * self.dtype.itemsize, data)


class _ArrayInterface:
    def __init__(self, array: Array) -> None:
        itemsize = array.dtype.itemsize
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"<u{itemsize}",
            "shape": array.shape,
            "strides": tuple(stride * itemsize for stride in array.strides),
            "data": (
                array.address + (0 if array.buffer.block.address else 1 << 40),
                array.buffer.is_readonly,
            ),
        }


def resolve_element_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    numpy_dtype = to_dtype(dtype)
    if get_dtype_name(numpy_dtype) not in ELEMENT_TYPES:
        raise TypeError(f"dtype must be one of {', '.join(ELEMENT_TYPES)}, not {numpy_dtype}")
    return numpy_dtype


def empty(
    shape: Sequence[int], dtype: DTypeLike, device: str | Device, *, persistent: bool = False
) -> Array:
    """Allocate an uninitialized array. `persistent` bypasses the pool, for weights and caches."""
    element_dtype = resolve_element_dtype(dtype)
    shape = tuple(map(operator.index, shape))
    nbytes = math.prod(shape) * element_dtype.itemsize
    buffer = get_device(device).allocate(nbytes, persistent=persistent)
    return create_contiguous_view(buffer, element_dtype, shape)


def create_contiguous_view(
    buffer: Buffer, dtype: np.dtype[Any], shape: tuple[int, ...], byte_offset: int = 0
) -> Array:
    """Return a contiguous view of `buffer` that starts at `byte_offset`."""
    return Array(
        buffer, dtype, shape, compute_contiguous_strides(shape), byte_offset // dtype.itemsize
    )


def zeros(shape: Sequence[int], dtype: DTypeLike, device: str | Device) -> Array:
    return upload_array(np.zeros(shape, dtype), get_device(device))


def upload_array(host_array: np.ndarray, device: Device) -> Array:
    """Copy `host_array` to a new contiguous array on `device`."""
    array = empty(
        host_array.shape, host_array.dtype, device, persistent=device.is_capturing_for_replay
    )
    array.fill_from(host_array)
    return array


def wrap_external_memory(
    owner: object,
    address: int,
    dtype: DTypeLike,
    shape: Sequence[int],
    strides: Sequence[int],
    device: Device,
) -> Array:
    """Wrap the memory at `address` in an Array that keeps `owner` alive."""
    buffer = Buffer(device, Block(owner, 0, address))
    return Array(buffer, resolve_element_dtype(dtype), tuple(shape), tuple(strides))
