"""Copies between strided views on one device."""

import numpy as np

from quantlane.arrays.array import Array, empty
from quantlane.lang import Team, Tensor, Value, ceil_div, grid_position

_ELEMENTS_PER_WORKGROUP = 4096  # consecutive elements of one row


def copy_array(source: Array, target: Array) -> None:
    """Copy `source` to `target`, with broadcasting and dtype conversion."""
    source = source.broadcast_to(target.shape)
    if source.is_contiguous and target.is_contiguous:
        source = source.reshape(source.size)
        target = target.reshape(target.size)
    permutation = np.argsort(
        [
            -abs(stride) if size > 1 else -np.inf
            for size, stride in zip(target.shape, target.strides)
        ]
    )
    source = source.transpose(*permutation)
    target = target.transpose(*permutation)
    *leading_shape, column_count = target.shape
    target.device.launch(
        copy_rows,
        (*leading_shape, ceil_div(column_count, _ELEMENTS_PER_WORKGROUP)),
        source,
        target,
        column_count,
    )


def copy_rows(source: Tensor, target: Tensor, column_count: Value) -> None:
    thread_group = Team()
    *row_indices, chunk_index = grid_position()
    for column_index in thread_group.columns_of(chunk_index, _ELEMENTS_PER_WORKGROUP, column_count):
        value = thread_group.load(source, *row_indices, column_index)
        thread_group.store(target, *row_indices, column_index, value=value)


def to_contiguous(array: Array, dtype: np.dtype | type | None = None) -> Array:
    """Return `array` if it is contiguous and has `dtype`, otherwise a contiguous copy."""
    if array.is_contiguous and (dtype is None or array.dtype == dtype):
        return array
    contiguous_copy = empty(array.shape, dtype or array.dtype, array.device)
    copy_array(array, contiguous_copy)
    return contiguous_copy


def reshape_array(array: Array, *shape: int) -> Array:
    """Reshape `array`, copying only if its strides do not allow a view."""
    view = array.try_reshape(*shape)
    return to_contiguous(array).reshape(*shape) if view is None else view
