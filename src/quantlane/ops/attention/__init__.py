"""Grouped-query attention over a paged KV cache, fused with QK norm and RoPE.

Every kernel takes a `Batch` of sequences, a `KVCache` and a `Variant`.
"""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.ops.attention import merge
from quantlane.ops.attention.cache import CACHE_FORMATS, PAGE_SIZE, KVCache, PageLayout
from quantlane.ops.attention.dispatch import select_backend
from quantlane.ops.attention.params import (
    AttentionParams,
    HeadNorms,
    HeadShape,
    LatentInputs,
    RopeCache,
)
from quantlane.ops.attention.softmax import LOG2_E
from quantlane.ops.attention.variant import Variant
from quantlane.ops.batch import Batch

__all__ = [
    "CACHE_FORMATS",
    "PAGE_SIZE",
    "HeadNorms",
    "KVCache",
    "LatentInputs",
    "PageLayout",
    "RopeCache",
    "Variant",
    "attend",
]
# On a GPU, a causal batch of up to this many tokens, such as draft tokens, uses the decode kernel:
# only that kernel has split-KV, and without split-KV so few queries underutilize the GPU.
_MAX_DECODE_TOKENS = 32


def attend(
    q: Array,
    k: Array | None,
    v: Array | None,
    batch: Batch,
    cache: KVCache,
    variant: Variant,
    *,
    scale: float,
    rope: RopeCache | None = None,
    norms: HeadNorms | None = None,
    gate: Array | None = None,
    latent: LatentInputs | None = None,
) -> Array:
    """Append `k` and `v` to the cache and return the attention output [tokens, heads * value_size].

    `q` and `gate` are [tokens, heads, head_size], and `k` and `v` are [tokens, kv_heads,
    head_size]: f32 views with a contiguous last axis. Query head h uses KV head h // (heads //
    kv_heads). Queries and keys are normalized before RoPE, and the output is multiplied by
    sigmoid(gate). If `k` and `v` are None, the cache must already hold the batch's tokens.

    With `latent` (MLA), `q` and `k` are the non-rotary dimensions, and the normalized `k` is also
    the value.

    The caller must keep positions within `rope` and the page table, and page ids within the cache.
    Positions and page ids cannot be validated here, because a recorded graph is replayed with other
    batches.
    """
    kv_head_count = cache.pages.shape[1]
    value_size = cache.layout.head_sizes[1]
    if q.ndim != 3 or not q.shape[1] or q.shape[1] % kv_head_count:
        raise ValueError(
            f"q has shape {q.shape}, expected [token_count, head_count, head_size] "
            f"with head_count a positive multiple of kv_head_count = {kv_head_count}"
        )
    head_shape = HeadShape(q.shape[1] // kv_head_count, rope.cos_sin_cache.shape[-1] if rope else 0)
    params = AttentionParams(
        q, k, v, float(scale) * LOG2_E, rope, norms, batch, cache, variant, head_shape, latent
    )
    _validate_params(params, gate)

    out = empty((*q.shape[:2], value_size), np.float32, q.device)
    is_short_prefill = not batch.is_decode and len(q) <= _MAX_DECODE_TOKENS
    if q.device.target.is_gpu and variant.causal and is_short_prefill:
        params = params._replace(batch=batch.to_per_token())
    needs_merge = gate is not None or variant.sinks is not None or cache.layout.is_quantized
    launch_kernel, split_kv = select_backend(params, needs_merge)
    if split_kv or needs_merge:
        max_splits = split_kv.max_splits if split_kv else 1
        partial_outputs = empty((max_splits, *out.shape), np.float32, q.device)
        lse = empty(partial_outputs.shape[:3], np.float32, q.device)
        params = params._replace(split_kv=split_kv, outputs=partial_outputs, lse=lse)
        launch_kernel(params)
        merge.launch_merge(params, gate, out)
    else:
        launch_kernel(params._replace(outputs=out[None]))
    return out.reshape(len(q), q.shape[1] * value_size)


def _validate_params(params: AttentionParams, gate: Array | None) -> None:
    token_count = len(params.batch.token_to_sequence)
    head_count = params.q.shape[1]
    kv_head_count = params.kv_head_count
    key_size, value_size = params.cache.layout.head_sizes
    rotary_pair_count = params.head_shape.rotary_pair_count
    rope = params.rope
    latent = params.latent
    context_length = len(rope.cos_sin_cache) if rope else 0
    if params.cache.layout.is_latent != (latent is not None):
        raise ValueError(
            f"latent is {'None' if latent is None else 'set'}, but cache.layout.is_latent is "
            f"{params.cache.layout.is_latent}; latent must be set if and only if is_latent is True"
        )
    key_size -= 2 * rotary_pair_count if latent else 0
    rotary_size = 2 * rotary_pair_count
    expected_shapes = {
        "latent.q_rope": (latent and latent.q_rope, (token_count, head_count, rotary_size)),
        "latent.k_rope": (latent and latent.k_rope, (token_count, kv_head_count, rotary_size)),
        "latent.norm_weight": (latent and latent.norm_weight, (key_size,)),
        "q": (params.q, (token_count, head_count, key_size)),
        "k": (params.k, (token_count, kv_head_count, key_size)),
        "v": (params.v, (token_count, kv_head_count, value_size)),
        "rope.query_scales": (rope and rope.query_scales, (context_length,)),
        "gate": (gate, (token_count, head_count, value_size)),
        "variant.sinks": (params.variant.sinks, (head_count,)),
        "norms.weights": (params.norms and params.norms.weights, (2, key_size)),
        "rope.cos_sin_cache": (rope and rope.cos_sin_cache, (context_length, 2, rotary_pair_count)),
    }
    for name, (array, shape) in expected_shapes.items():
        if array is not None:
            array.require(name, shape, np.float32)
    page_table = params.cache.page_table
    page_table.require("page_table", (len(page_table), len(params.batch.sequences)), np.int32)
    head_size = params.cache.layout.head_sizes[0]
    if rope and not 0 < rotary_size <= head_size:
        raise ValueError(
            f"rope has {rotary_pair_count} rotary pairs, "
            f"expected 1 to head_size / 2 = {head_size // 2}"
        )
    if params.variant.window_size < 1:
        raise ValueError(f"window_size is {params.variant.window_size}, expected at least 1")
