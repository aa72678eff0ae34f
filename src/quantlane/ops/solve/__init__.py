"""Batched triangular solve, by forward substitution."""

import math
from functools import partial
from typing import Any

import numpy as np

from quantlane.arrays import Array, copy_array, empty
from quantlane.arrays.interop import is_autograd_tracked
from quantlane.devices.registry import get_cpu_device
from quantlane.ops.call import OpCall
from quantlane.ops.gradients import call_with_reference_gradients, should_track_gradients
from quantlane.ops.launch_cache import call_with_launch_cache
from quantlane.ops.solve import cpu, cpu_vector, gpu

_launch_cache: dict[Any, Any] = {}


def solve_triangular(
    a: Any, b: Any, *, lower: bool, unit_diagonal: bool = False, out: Any = None
) -> Any:
    """Return the `x[..., n, k]` that solves `a @ x == b`. Batch axes broadcast.

    Only the triangle of `a` that `lower` selects is read, excluding the diagonal if `unit_diagonal`
    is set. A zero on the diagonal produces inf or NaN only in the result of that matrix.
    """
    for name, flag in (("lower", lower), ("unit_diagonal", unit_diagonal)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if should_track_gradients(out, a, b):
        flags = {"upper": not lower, "unitriangular": bool(unit_diagonal)}
        return call_with_reference_gradients(
            lambda torch, a, b: torch.linalg.solve_triangular(a, b, **flags),
            partial(solve_triangular, lower=lower, unit_diagonal=unit_diagonal),
            *(a, b),
        )
    run_validated = partial(_run_solve_triangular, a, b, bool(lower), bool(unit_diagonal), out)
    if out is not None or is_autograd_tracked(a, b):
        return run_validated()
    return call_with_launch_cache(
        _launch_cache, get_cpu_device(), run_validated, (a, b), lower, unit_diagonal
    )


def _run_solve_triangular(a: Any, b: Any, lower: bool, unit_diagonal: bool, out: Any) -> Any:
    call = OpCall()
    matrices = call.add_input("a", a)
    rhs = call.add_input("b", b)
    x = call.prepare_output(out, _compute_output_shape(matrices, rhs), rhs.dtype)
    launch_triangular_solve(matrices, rhs, lower=lower, unit_diagonal=unit_diagonal, out=x)
    return call.finalize_result()


def launch_triangular_solve(
    a: Array, b: Array, *, lower: bool, unit_diagonal: bool = False, out: Array | None = None
) -> Array:
    """Launch `solve_triangular` without validation. A graph can record the launch."""
    if out is None:
        out = empty(_compute_output_shape(a, b), b.dtype, b.device)
    if out.size == 0:
        return out
    if out.dtype != np.float32:  # solve in f32, because later rows depend on earlier ones
        f32_output = empty(out.shape, np.float32, out.device)
        copy_array(
            launch_triangular_solve(a, b, lower=lower, unit_diagonal=unit_diagonal, out=f32_output),
            out,
        )
        return out
    a, b, x = _broadcast_batches(out.shape[:-2], a, b, out)
    if cpu_vector.is_supported(a, x):
        cpu_vector.launch_solve(a, b, x, lower, unit_diagonal)
        return out
    if not lower:  # reversing both axes turns an upper triangle into a lower one
        a = a[..., ::-1, ::-1]
        b = b[..., ::-1, :]
        x = x[..., ::-1, :]
    backend = gpu if a.device.target.is_gpu else cpu
    n = a.shape[-1]
    if n <= backend.BLOCK_SIZE:
        backend.solve_block(a, b, x, unit_diagonal)
        return out
    copy_array(b, x)
    for start in range(0, n, backend.BLOCK_SIZE):
        block = slice(start, start + backend.BLOCK_SIZE)
        trailing_rows = slice(start + backend.BLOCK_SIZE, n)
        backend.solve_block(a[..., block, block], None, x[..., block, :], unit_diagonal)
        backend.update_trailing_rows(a[..., trailing_rows, block], x[..., start:, :])
    return out


def _broadcast_batches(batch_shape: tuple[int, ...], *arrays: Array) -> list[Array]:
    """Broadcast `arrays` to `batch_shape`, flattened to one axis if all their strides allow it."""
    broadcast_arrays = [
        x if x.shape[:-2] == batch_shape else x.broadcast_to(batch_shape + x.shape[-2:])
        for x in arrays
    ]
    flat_views = [x.try_reshape(math.prod(batch_shape), *x.shape[-2:]) for x in broadcast_arrays]
    valid_views = [x for x in flat_views if x is not None]
    return valid_views if len(valid_views) == len(broadcast_arrays) else broadcast_arrays


def _compute_output_shape(a: Array, b: Array) -> tuple[int, ...]:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must have shape [..., n, n] (square matrices), got {a.shape}")
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"b must have shape [..., {a.shape[-1]}, column_count] to match a of shape "
            f"{a.shape}, got {b.shape}"
        )
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]
    except ValueError:
        raise ValueError(
            f"the batch axes of a, {a.shape[:-2]}, and of b, {b.shape[:-2]}, do not broadcast: "
            "corresponding sizes must be equal or 1"
        ) from None
