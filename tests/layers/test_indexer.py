"""The indexer's top-k selection against a stable sort, and attention with a block-sparse mask."""

import numpy as np
import pytest
from layers.random_layers import EPS, AttentionCase, RandomAttentionLayer, compute_row_nmse
from references import attention as reference

from quantlane.arrays import asarray
from quantlane.models.forward_context import KVCacheSpec
from quantlane.ops.attention import PAGE_SIZE, HeadNorms, KVCache, RopeCache, Variant
from quantlane.ops.attention.indexer import select_groups
from quantlane.ops.attention.variant import Selection
from quantlane.ops.batch import Batch


@pytest.mark.parametrize("compression_ratio", [2, pytest.param(16, marks=pytest.mark.many_kernels)])
def test_indexer_selects_top_k_with_ties_to_lower_index(compression_ratio, device):
    # With two heads, a quarter of the groups score 0, so the top-k threshold falls on ties.
    rng = np.random.default_rng(0)
    sequence_length = 33 * PAGE_SIZE
    top_k = 1600 // compression_ratio
    q, pooled_keys = np.split(rng.standard_normal((sequence_length, 3, 16), np.float32), [2], 1)
    angles = np.outer(np.arange(sequence_length), [1, 0.1, 0.01, 0.001])
    cos_sin_cache = np.stack([np.cos(angles), np.sin(angles)], 1, dtype=np.float32)
    weights = rng.uniform(0.5, 1.5, (2, 16)).astype(np.float32)
    norms = HeadNorms(weights, EPS)
    queries = reference.apply_norm_and_rope(
        q, 0, RopeCache(cos_sin_cache, True), norms, is_key=False
    )
    keys = reference.apply_norm_and_rope(
        pooled_keys[compression_ratio - 1 :: compression_ratio],
        0,
        RopeCache(cos_sin_cache[::compression_ratio], True),
        norms,
        is_key=True,
    )

    cache_spec = KVCacheSpec(1, 16 // compression_ratio, 0, sequence_length, is_raw_f32=True)
    layout = cache_spec.get_page_layout("F16")
    page_table = asarray(rng.permutation(33).astype(np.int32)[:, None], device)
    cache = KVCache(layout.allocate_pages(33, 1, device), page_table, layout)
    indexer_arguments = (
        cache,
        RopeCache(asarray(cos_sin_cache, device), True),
        HeadNorms(asarray(weights, device), EPS),
    )
    for start, stop in (0, 1501), (1501, 2100), (2100, 2101):
        batch = Batch.of([(stop - start, start, 0)], device)
        inputs = (asarray(x[start:stop], device) for x in (q, pooled_keys))
        mask_words = np.asarray(
            select_groups(
                *inputs, batch, *indexer_arguments, compression_ratio=compression_ratio, top_k=top_k
            ).mask_words
        )
        for position in range(stop - 1, start - 1, -37):
            complete_group_count = (position + 1) // compression_ratio
            scores = np.maximum(queries[position] @ keys[:complete_group_count, 0].T, 0).sum(0)
            expected = {
                *np.argsort(-scores, kind="stable")[:top_k],
                *range(complete_group_count, position // compression_ratio + 1),
            }
            bit_indices = np.arange(PAGE_SIZE // compression_ratio)
            bits = (mask_words[position - start, :, None] >> bit_indices & 1).ravel()
            assert {*np.flatnonzero(bits[: position // compression_ratio + 1])} == expected


def test_sparse_attention_ignores_masked_keys(device):
    layer = RandomAttentionLayer(AttentionCase(4, 2, 32, 0), device)
    mask_words = np.random.default_rng(0).integers(1, 1 << 16, (333, 6), np.int32)
    mask_words[:, 0] |= 1
    mask_words[:, 1:4] = 0  # masks entire KV splits
    for start, stop in (0, 300), (300, 302), (302, 303):
        variant = Variant(selection=Selection(asarray(mask_words[start:stop], device), 2))
        actual = np.asarray(layer.launch(*layer.make_inputs((0, start, stop)), variant=variant))
        for position in range(stop - 1, start - 1, -23):
            key_positions = np.arange(position + 1)
            key_words = mask_words[position, key_positions // PAGE_SIZE]
            is_selected = key_words >> key_positions % PAGE_SIZE // 4 & 1 > 0
            q, k, v, _ = layer.split_projections(layer.projections[0, : position + 1])
            expected = reference.attend(
                q[-1:], k[is_selected], v[is_selected], Variant(), scale=layer.scale
            )
            assert compute_row_nmse(actual[position - start, None], expected) < layer.TOLERANCE
