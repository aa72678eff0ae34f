"""The index of the largest element along an axis."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from quantlane.arrays import Array, copy_array, empty, reshape_array
from quantlane.devices import get_device
from quantlane.ops.argmax import cpu, gpu
from quantlane.ops.argmax.order import ArgmaxOrder
from quantlane.ops.call import OpCall
from quantlane.ops.gradients import detach_tensor
from quantlane.ops.launch_cache import call_with_launch_cache

_MAX_AXIS_LENGTH = 2**30  # so that an index past the end of the axis cannot overflow int32
_launch_cache: dict[Any, Any] = {}


def argmax(
    x: Any,
    axis: int = -1,
    *,
    ties: Literal["first", "last"] = "first",
    ignore_nan: bool = False,
    out: Any = None,
) -> Any:
    """Return the int32 index of the largest element along `axis`.

    The defaults match NumPy: ties select the first index, and NaN is greater than every number.
    With `ignore_nan`, NaNs are skipped, and an all-NaN row returns 0.
    """
    if ties not in ("first", "last"):
        raise ValueError(f"ties must be 'first' or 'last', not {ties!r}")
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be an integer, not {axis!r}")
    order = ArgmaxOrder(ties == "last", "ignore" if ignore_nan else "propagate")
    run_validated = partial(_run_argmax, detach_tensor(x), int(axis), order, out)
    if out is None and type(x) is np.ndarray:
        return call_with_launch_cache(
            _launch_cache, get_device("cpu"), run_validated, [x], axis, order
        )
    return run_validated()


def _run_argmax(x: Any, axis: int, order: ArgmaxOrder, out: Any) -> Any:
    call = OpCall()
    values = call.add_input("x", x)
    axis = normalize_axis_index(axis, values.ndim)
    if not 0 < values.shape[axis] <= _MAX_AXIS_LENGTH:
        raise ValueError(f"axis {axis} of x must have 1 to 2^30 elements, got shape {values.shape}")
    indices = call.prepare_output(out, values.shape[:axis] + values.shape[axis + 1 :], np.int32)
    if indices.size:
        _launch_argmax(values, axis, order, indices)
    return call.finalize_result()


def _launch_argmax(x: Array, axis: int, order: ArgmaxOrder, out: Array) -> None:
    backend = gpu if x.device.target.is_gpu else cpu
    outer_shape = x.shape[:axis]
    inner_shape = x.shape[axis + 1 :]
    if inner_shape:
        x = x.transpose(*range(axis), *range(axis + 1, x.ndim), axis)
    if x.ndim <= 2:  # fast path: Python overhead dominates small calls
        backend.launch_argmax(_expand_to_ndim(x, 3), _expand_to_ndim(out, 2), order)
        return
    rows = x.try_reshape(1, out.size, x.shape[-1])
    if rows is None:
        group_count = math.prod(outer_shape if inner_shape else outer_shape[:-1])
        rows = reshape_array(x, group_count, out.size // group_count, x.shape[-1])
    indices = out.try_reshape(*rows.shape[:2])
    index_buffer = empty(rows.shape[:2], np.int32, x.device) if indices is None else indices
    backend.launch_argmax(rows, index_buffer, order)
    if indices is None:
        copy_array(index_buffer.reshape(*out.shape), out)


def _expand_to_ndim(array: Array, ndim: int) -> Array:
    new_axis_count = ndim - len(array.shape)
    return array.restride(
        (1,) * new_axis_count + array.shape, (0,) * new_axis_count + array.strides
    )
