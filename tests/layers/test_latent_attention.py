"""Latent attention (MLA) against standard attention whose values are a suffix of the keys."""

from dataclasses import replace

import numpy as np
import pytest
from layers.random_layers import EPS, AttentionCase, RandomAttentionLayer
from references import attention as reference

from quantlane.ops.attention import KVCache, LatentInputs, PageLayout, attend


class LatentLayer(RandomAttentionLayer):
    def __init__(self, case, device, sequence_count=3):
        super().__init__(
            replace(case, value_size=case.head_size - case.rotary_size), device, sequence_count
        )
        self.layout = PageLayout.from_format(case.format, *self.layout.head_sizes, is_latent=True)
        self.cache_pages = self.layout.allocate_pages(self.page_ids.size, 1, self.device)
        self.cache_pages.fill_from(np.full(self.cache_pages.shape, 0xFFFFFFFF))
        self.norm_weight = np.linspace(0.5, 1.5, self.layout.head_sizes[1], dtype=np.float32)
        self.device_norm_weight = self.upload(self.norm_weight)

    def launch(self, x, batch, page_table):
        q, k, _, _ = self.split_projections(x)
        rotary_size = self.case.rotary_size
        latent = LatentInputs(
            q[..., :rotary_size], k[..., :rotary_size], self.device_norm_weight, EPS
        )
        cache = KVCache(self.cache_pages, page_table, self.layout)
        arguments = q[..., rotary_size:], k[..., rotary_size:], k[..., rotary_size:], batch, cache
        return attend(*arguments, scale=self.scale, latent=latent, **self.device_options)

    def compute_expected(self, sequence_index, start, stop):
        q, k, _, _ = self.split_projections(self.projections[sequence_index, :stop])
        k_rope, v = np.split(k, [self.case.rotary_size], -1)
        v = v / np.sqrt(np.mean(v * v, -1, keepdims=True) + EPS) * self.norm_weight
        k = np.concatenate([k_rope, v], -1)
        return reference.attend(q[start:], k, v, scale=self.scale, **self.options)


@pytest.mark.many_kernels
def test_latent_attention_matches_reference_at_model_sizes(device):
    LatentLayer(AttentionCase(20, 1, 576, 64, is_neox_style=False), device).check_batches()


def test_latent_attention_supports_quantized_cache(device):
    layer = LatentLayer(AttentionCase(4, 1, 96, 32, is_neox_style=False, format="Q8_0"), device)
    layer.tolerance = 1e-3  # Q8_0 has an NMSE of 3e-5 per key, which a peaked softmax amplifies
    layer.check_in_steps(70, 71)
