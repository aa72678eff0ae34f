"""The NumPy reference implementation of triangular solve, in float64."""

import numpy as np


def solve_triangular(
    a: np.ndarray, b: np.ndarray, *, lower: bool, unit_diagonal: bool = False
) -> np.ndarray:
    a = a.astype(np.float64)
    n = a.shape[-1]
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = np.broadcast_to(b, batch_shape + b.shape[-2:]).astype(np.float64)
    for i in range(n) if lower else reversed(range(n)):
        row = slice(i, i + 1)
        solved_rows = slice(0, i) if lower else slice(i + 1, n)
        x[..., row, :] -= a[..., row, solved_rows] @ x[..., solved_rows, :]
        if not unit_diagonal:
            x[..., row, :] /= a[..., row, row]
    return x
