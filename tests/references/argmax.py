"""The NumPy reference implementation of argmax."""

import numpy as np


def argmax(
    x: np.ndarray, axis: int = -1, *, ties: str = "first", ignore_nan: bool = False
) -> np.ndarray:
    rows = np.moveaxis(np.asarray(x, np.float64), axis, -1)
    is_nan = np.isnan(rows)
    is_max = rows == np.where(is_nan, -np.inf, rows).max(-1, keepdims=True)
    if not ignore_nan:
        is_max = np.where(is_nan.any(-1, keepdims=True), is_nan, is_max)
    index = is_max.argmax(-1)
    if ties == "last":
        index = np.where(is_max.any(-1), rows.shape[-1] - 1 - is_max[..., ::-1].argmax(-1), 0)
    return np.asarray(index, np.int32)
