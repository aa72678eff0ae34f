"""Matmuls of activations and packed weights: `linear`, `grouped_linear` and `expert_linear`."""

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, reshape_array
from quantlane.arrays.interop import is_autograd_tracked
from quantlane.ops.call import (
    INTEGER_DTYPES,
    OpCall,
    get_host_values,
    validate_ids,
    validate_weight,
)
from quantlane.ops.gradients import should_track_gradients
from quantlane.ops.launch_cache import call_with_launch_cache
from quantlane.ops.matmul.dispatch import is_exact_precision, matmul
from quantlane.ops.matmul.problem import Epilogue, MatmulProblem, Prologue, WeightAndEpilogue
from quantlane.ops.matmul.routing import BatchedRouting, GroupedRouting, Routing, TopKRouting
from quantlane.process import lazy_import


def linear(
    x: Any,
    w: QuantizedTensor,
    bias: Any = None,
    *,
    precision: str = "fast",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """Return `x[..., K] @ w[M, K].T + bias[M]`, of shape [..., M]. This is ggml's MUL_MAT.

    With `w[B, M, K]` and `x[B * r, N, K]`, batch `b` uses `w[b // r]`. Further batch axes of `w`
    broadcast in the same way.
    """
    run_uncached = partial(_run_linear, x, validate_weight(w), bias, precision, out_dtype, out)
    if is_autograd_tracked(x, bias):
        if not should_track_gradients(out, x, bias):
            return run_uncached()  # raises, because the inputs require gradients
        shape = tuple(x.shape)
        return _call_with_autograd(
            lambda x, bias, _: linear(x, w, bias, precision=precision, out_dtype=out_dtype),
            *(x, w, bias, None),
            None if w.ndim == 2 else lambda _: _get_row_matrix_ids(shape, w.shape),
            precision,
        )
    if out is not None or not isinstance(precision, str) or type(out_dtype).__hash__ is None:
        return run_uncached()
    inputs = (x,) if bias is None else (x, bias)
    return call_with_launch_cache(
        w.launch_cache, w.device, run_uncached, inputs, precision, out_dtype
    )


def _run_linear(
    x: Any, w: QuantizedTensor, bias: Any, precision: str, out_dtype: Any, out: Any
) -> Any:
    call, x_array = _begin_call(x, w)
    if w.ndim < 2:
        raise ValueError(
            f"w has shape {w.shape}, expected at least 2 axes: [..., out_features, in_features]"
        )
    output_row_count = math.prod(x_array.shape[:-1])
    matrix_ids = _get_batch_matrix_ids(x_array.shape, w.shape)
    if matrix_ids is None:
        routing = Routing(w.device, output_row_count)
    else:
        routing = BatchedRouting(w.device, output_row_count, matrix_ids)
    return _launch_and_finalize(
        call, x_array, w, routing, x_array.shape[:-1], bias, precision, out_dtype, out
    )


def grouped_linear(
    x: Any,
    w: QuantizedTensor,
    offsets: Any,
    *,
    precision: str = "fast",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """Multiply rows `offsets[e]:offsets[e + 1]` of `x[N, K]` by expert `e` of `w[E, M, K]`.

    The result has shape [N, M].
    """
    if should_track_gradients(out, x):
        return _call_with_autograd(
            lambda x, _, group_offsets: grouped_linear(
                x, w, group_offsets, precision=precision, out_dtype=out_dtype
            ),
            *(x, w, None, offsets),
            lambda group_offsets: sys.modules["torch"].repeat_interleave(group_offsets.diff()),
            precision,
        )
    call, x_array = _begin_call(x, validate_weight(w, ndim=3))
    offsets_array = call.add_input("offsets", offsets, INTEGER_DTYPES)
    if x_array.ndim != 2:
        raise ValueError(f"x has shape {x_array.shape}, expected [token_count, in_features]")
    if offsets_array.shape != (w.shape[0] + 1,):
        raise ValueError(
            f"offsets has shape {offsets_array.shape}, "
            f"expected (expert_count + 1,) = ({w.shape[0] + 1},)"
        )
    host_offsets = get_host_values(offsets)
    if host_offsets is not None and (
        host_offsets[0] != 0
        or host_offsets[-1] != len(x_array)
        or (host_offsets[1:] < host_offsets[:-1]).any()
    ):
        raise ValueError(
            f"offsets must be non-decreasing from 0 to len(x) = {len(x_array)}, not {host_offsets}"
        )
    routing = GroupedRouting(w.device, len(x_array), w.shape[0], offsets_array)
    return _launch_and_finalize(
        call, x_array, w, routing, x_array.shape[:1], None, precision, out_dtype, out
    )


def expert_linear(
    x: Any,
    w: QuantizedTensor,
    ids: Any,
    bias: Any = None,
    *,
    precision: str = "fast",
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """Multiply each token by its experts `ids[T, U]` of `w[E, M, K]`. This is ggml's MUL_MAT_ID.

    `x` is [T, K], or [T, U, K] with one row per selected expert. `bias` is [E, M]. The result is
    [T, U, M], and is zero where an id is -1.
    """
    if should_track_gradients(out, x, bias):
        options: dict[str, Any] = {"precision": precision, "out_dtype": out_dtype}
        return _call_with_autograd(
            lambda x, bias, ids: expert_linear(x, w, ids, bias, **options),
            *(x, w, bias, ids),
            lambda ids: ids,
            precision,
        )
    call, x_array = _begin_call(x, validate_weight(w, ndim=3))
    expert_ids = call.add_input("ids", ids, INTEGER_DTYPES)
    if expert_ids.ndim != 2:
        raise ValueError(f"ids has shape {expert_ids.shape}, expected [token_count, top_k]")
    token_count, top_k = expert_ids.shape
    if x_array.shape[:-1] not in ((token_count,), (token_count, 1), (token_count, top_k)):
        raise ValueError(
            f"x has shape {x_array.shape}, expected [token_count, in_features] or "
            "[token_count, top_k, in_features] "
            f"for ids of shape [token_count, top_k] = {expert_ids.shape}"
        )
    validate_ids("ids", ids, -1, w.shape[0])
    repeat_count = 1 if x_array.shape[:-1] == expert_ids.shape else top_k
    flat_ids = reshape_array(expert_ids, expert_ids.size)
    routing = TopKRouting(w.device, expert_ids.size, w.shape[0], flat_ids, repeat_count)
    return _launch_and_finalize(
        call, x_array, w, routing, expert_ids.shape, bias, precision, out_dtype, out
    )


def _call_with_autograd(*args: Any) -> Any:
    return lazy_import("quantlane.ops.matmul.autograd").call_with_autograd(*args)


def _begin_call(x: Any, w: QuantizedTensor) -> tuple[OpCall, Array]:
    call = OpCall(w.device)
    x_array = call.add_input("x", x)
    call.forbid_overlap("w", w.words)
    if x_array.shape[-1:] != w.shape[-1:]:
        raise ValueError(
            f"x has shape {x_array.shape} and w has shape {w.shape}, "
            "but their last axes must have the same size"
        )
    return call, x_array


def _get_batch_matrix_ids(x_shape: tuple[int, ...], w_shape: tuple[int, ...]) -> np.ndarray | None:
    w_batch_shape = w_shape[:-2]
    x_batch_shape = x_shape[:-2]
    aligned_batch_shape = x_batch_shape[len(x_batch_shape) - len(w_batch_shape) :]
    has_indivisible_axis = any(
        x_size % w_size if w_size else x_size
        for x_size, w_size in zip(aligned_batch_shape, w_batch_shape)
    )
    if w_batch_shape and (len(x_shape) < len(w_shape) or has_indivisible_axis):
        raise ValueError(
            f"x has shape {x_shape} and w has shape {w_shape}, "
            "but x must have at least as many axes as w, and each batch axis of x must be a "
            "multiple of the corresponding axis of w"
        )
    if math.prod(w_batch_shape) == 1 or 0 in x_shape[:-1]:
        return None
    matrix_ids = np.arange(math.prod(w_batch_shape)).reshape(w_batch_shape)
    for axis, batch_count in enumerate(aligned_batch_shape[:-1]):
        matrix_ids = np.repeat(matrix_ids, batch_count // w_batch_shape[axis], axis)
    # Batches that share a matrix on the last axis are adjacent in x, so they merge into one batch.
    return np.broadcast_to(matrix_ids, (*x_batch_shape[:-1], w_batch_shape[-1])).reshape(-1)


def _get_row_matrix_ids(x_shape: tuple[int, ...], w_shape: tuple[int, ...]) -> np.ndarray:
    matrix_ids = _get_batch_matrix_ids(x_shape, w_shape)
    row_count = math.prod(x_shape[:-1])
    if matrix_ids is None:
        return np.zeros(row_count, int)
    return np.repeat(matrix_ids, row_count // len(matrix_ids))


def _launch_and_finalize(
    call: OpCall,
    x: Array,
    w: QuantizedTensor,
    routing: Routing,
    leading_shape: tuple[int, ...],
    bias: Any,
    precision: str,
    out_dtype: Any,
    out: Any,
) -> Any:
    use_exact_precision = is_exact_precision(precision)
    row_count, column_count = w.shape[-2:]
    if bias is not None:
        bias = call.add_input("bias", bias)
        expected_shape = w.shape[:-1] if isinstance(routing, TopKRouting) else (row_count,)
        if bias.shape != expected_shape:
            raise ValueError(f"bias has shape {bias.shape}, expected {expected_shape}")
        bias = bias.broadcast_to((w.words.shape[0], row_count))
    dtype = call.resolve_output_dtype(out_dtype, out, x.dtype)
    result = call.prepare_output(
        out, (*leading_shape, row_count), dtype, (routing.output_row_count, row_count)
    )
    prologue = Prologue(reshape_array(x, math.prod(x.shape[:-1]), column_count))
    subproblem = WeightAndEpilogue(w, Epilogue(result, bias))
    matmul(MatmulProblem(prologue, routing, [subproblem], use_exact_precision))
    return call.finalize_result()
