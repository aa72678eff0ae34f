"""The NumPy reference implementation of Gated DeltaNet, as a token-by-token recurrence."""

import numpy as np

from quantlane.ops.delta_net.layer import DeltaNetSizes


def _silu(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = x / (1 + np.exp(-x))
    return result


def delta_net(
    qkv: np.ndarray,
    z: np.ndarray,
    beta: np.ndarray,
    alpha: np.ndarray,
    sizes: DeltaNetSizes,
    conv_weight: np.ndarray,
    decay: np.ndarray,
    bias: np.ndarray,
    norm_weight: np.ndarray,
    eps: float,
) -> np.ndarray:
    """Return the output for an entire sequence, starting from a zero state."""
    token_count = len(qkv)
    value_head_count = sizes.value_head_count
    key_width = sizes.key_head_count * sizes.key_size
    padded_qkv = np.pad(qkv.astype(np.float64), [(sizes.conv_kernel_size - 1, 0), (0, 0)])
    conv_terms = [
        padded_qkv[i : i + token_count] * conv_weight[:, i] for i in range(sizes.conv_kernel_size)
    ]
    conv_output = _silu(np.sum(conv_terms, 0))
    q, k, v = np.split(conv_output, [key_width, 2 * key_width], 1)
    key_heads = sizes.get_key_head(np.arange(value_head_count))
    q = q.reshape(token_count, sizes.key_head_count, -1)[:, key_heads]
    k = k.reshape(token_count, sizes.key_head_count, -1)[:, key_heads]
    q, k = (x / np.sqrt(np.sum(x * x, -1, keepdims=True) + eps) for x in (q, k))
    v = v.reshape(token_count, value_head_count, -1)
    alpha = alpha.reshape(token_count, value_head_count)
    beta = beta.reshape(token_count, value_head_count)
    decay_gate = np.exp(decay * np.logaddexp(0.0, alpha + bias))
    update_gate = np.exp(-np.logaddexp(0.0, -beta))

    state = np.zeros((value_head_count, sizes.key_size, sizes.value_size))
    out = np.empty(v.shape)
    for token_index in range(token_count):
        state *= decay_gate[token_index, :, None, None]
        error = v[token_index] - np.einsum("hk,hkv->hv", k[token_index], state)
        state += np.einsum("h,hk,hv->hkv", update_gate[token_index], k[token_index], error)
        out[token_index] = np.einsum("hk,hkv->hv", q[token_index], state) / np.sqrt(sizes.key_size)
    out = out / np.sqrt(np.mean(out * out, -1, keepdims=True) + eps) * norm_weight
    gate = 1 / (1 + np.exp(-z)) if sizes.use_sigmoid_gate else _silu(z)
    result: np.ndarray = out.reshape(token_count, -1) * gate
    return result
