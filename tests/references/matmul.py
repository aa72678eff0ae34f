"""Float64 NumPy references for the matmuls, on dequantized weights."""

import numpy as np


def linear(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    for axis in range(-w.ndim, -2):
        w = np.repeat(w, x.shape[axis] // w.shape[axis], axis)
    y = x.astype(np.float64) @ w.astype(np.float64).swapaxes(-1, -2)
    return np.asarray(y if bias is None else y + bias)


def grouped_linear(x: np.ndarray, w: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    groups = zip(w, offsets, offsets[1:])
    return np.concatenate([linear(x[start:stop], weight) for weight, start, stop in groups])


def expert_linear(
    x: np.ndarray, w: np.ndarray, ids: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*ids.shape, x.shape[-1]))
    y = np.zeros((*ids.shape, w.shape[1]))
    for expert_id, expert_weight in enumerate(w):
        mask = ids == expert_id
        y[mask] = linear(rows[mask], expert_weight, None if bias is None else bias[expert_id])
    return y
