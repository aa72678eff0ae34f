"""The NumPy reference implementation of attention, against which all kernels are tested."""

import numpy as np

from quantlane.ops.attention.params import HeadNorms, RopeCache
from quantlane.ops.attention.variant import Variant


def apply_norm_and_rope(
    x: np.ndarray,
    start_position: int,
    rope: RopeCache | None,
    norms: HeadNorms | None,
    *,
    is_key: bool,
) -> np.ndarray:
    """Apply RMS norm and RoPE to `x[tokens, heads, head_size]`, starting at `start_position`."""
    x = x.astype(np.float64)
    if norms is not None:
        x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + norms.eps) * norms.weights[int(is_key)]
    if rope is not None:
        cos_sin_cache = rope.cos_sin_cache[start_position : start_position + len(x)]
        pair_indices = np.arange(cos_sin_cache.shape[2])
        if rope.is_neox_style:
            real_indices = pair_indices
            imaginary_indices = pair_indices + len(pair_indices)
        else:
            real_indices = 2 * pair_indices
            imaginary_indices = 2 * pair_indices + 1
        cos = cos_sin_cache[:, None, 0]
        sin = cos_sin_cache[:, None, 1]
        a = x[..., real_indices]
        b = x[..., imaginary_indices]
        x[..., real_indices] = a * cos - b * sin
        x[..., imaginary_indices] = a * sin + b * cos
        if rope.query_scales is not None and not is_key:
            x *= rope.query_scales[start_position : start_position + len(x), None, None]
    return x


def attend(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    variant: Variant,
    *,
    scale: float,
    rope: RopeCache | None = None,
    norms: HeadNorms | None = None,
    gate: np.ndarray | None = None,
) -> np.ndarray:
    """Compute attention with keys and values rounded to f16, as in the KV cache.

    `k` and `v` hold an entire sequence, and `q` and `gate` hold its last tokens.
    """
    start_position = len(k) - len(q)
    token_count, head_count, _ = q.shape
    q = apply_norm_and_rope(q, start_position, rope, norms, is_key=False)
    k = apply_norm_and_rope(k, 0, rope, norms, is_key=True)
    if norms is not None and norms.normalize_values:
        v = v / np.sqrt(np.mean(np.square(v, dtype=float), -1, keepdims=True) + norms.eps)
    k, v = (
        np.repeat(x.astype(np.float16), head_count // x.shape[1], 1).astype(float) for x in (k, v)
    )

    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    if variant.softcap is not None:
        scores = variant.softcap * np.tanh(scores / variant.softcap)
    distance = np.arange(start_position, len(k))[:, None] - np.arange(len(k))
    is_visible = (abs(distance) < variant.window_size) & ((distance >= 0) | (not variant.causal))
    scores = np.where(is_visible, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, -1, keepdims=True)
    if variant.sinks is not None:
        lse = np.logaddexp(lse, variant.sinks[:, None, None])
    out: np.ndarray = (np.exp(scores - lse) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)
    return (out if gate is None else out / (1 + np.exp(-gate))).reshape(token_count, -1)
