"""Sparse attention: a small indexer selects the token groups that each query attends to."""

import numpy as np

from quantlane.arrays import Array, asarray
from quantlane.models.config.fields import count, optional_count
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, KVCacheSpec, LayerStateSpec
from quantlane.models.layers.attention import Attention
from quantlane.models.layers.residual import FusedNormResidual
from quantlane.models.layers.short_conv import ConvStateSpec
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops.attention import HeadNorms, Variant
from quantlane.ops.attention.indexer import select_groups
from quantlane.ops.short_conv import Filter, short_conv


class IndexerConfig(ModelConfig):
    indexer_n_heads = count("attention.indexer.head_count")
    indexer_head_dim = count("attention.indexer.key_length")
    indexer_budget = count("attention.indexer.top_k")  # in tokens
    indexer_compress_ratio = optional_count("attention.compress_ratios", per_layer=True)


class IndexedAttention(Attention):
    """Attention with an indexer, whose state (`indexer_state_spec`) has the key `~config.layer`."""

    def __init__(self, config: IndexerConfig, weights: WeightLoader) -> None:
        super().__init__(config, weights, use_qk_norm=True, is_gated=True)
        compress_ratio = config.indexer_compress_ratio
        self._compress_ratio = compress_ratio
        head_dim = config.indexer_head_dim
        self._top_k = config.indexer_budget // compress_ratio
        if compress_ratio not in (2, 4, 8, 16, 32, 64) or config.indexer_budget % compress_ratio:
            raise config.make_error(
                "attention.compress_ratios",
                f"must be at least 2, and divide both 64 "
                f"and indexer.top_k = {config.indexer_budget}",
            )
        if head_dim % compress_ratio or head_dim < config.rotary_dim:
            raise config.make_error(
                "attention.indexer.key_length",
                f"must be a multiple of the compression ratio {compress_ratio}, "
                f"and at least rope.dimension_count = {config.rotary_dim}",
            )
        row_counts = {
            "indexer.q_proj": config.indexer_n_heads * head_dim,
            "indexer.k_proj": head_dim,
        }
        self._indexer_proj = weights.build_linear(row_counts, config.hidden_size)
        norm_weights = np.stack(
            [
                weights.read_tensor(f"indexer.{projection}_norm.weight", head_dim)
                for projection in "qk"
            ]
        )
        self._indexer_norms = HeadNorms(asarray(norm_weights, weights.device), config.rms_norm_eps)
        self._mean_filter = Filter(
            asarray(np.full((compress_ratio, head_dim), 1 / compress_ratio, "f4"), weights.device)
        )
        cache_spec = KVCacheSpec(
            1, head_dim // compress_ratio, 0, self._variant.window_size, is_raw_f32=True
        )
        self.indexer_state_spec = LayerStateSpec(
            ~(config.layer or 0), None, cache_spec, ConvStateSpec((compress_ratio - 1, head_dim))
        )

    def _get_variant(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Variant:
        assert self._rope
        state_key = self.indexer_state_spec.layer_index
        head_dim = self._mean_filter.taps.shape[1]
        indexer_qk = self._indexer_proj(x, context.lora_indices, norm=fusion.norm)
        indexer_qk = indexer_qk.reshape(len(x), -1, head_dim)
        pooled_keys = short_conv(
            indexer_qk[:, -1], self._mean_filter, context.batch, context.recurrent_states[state_key]
        )
        block_mask = select_groups(
            indexer_qk[:, :-1],
            pooled_keys[:, None],
            context.batch,
            context.kv_caches[state_key],
            context.rope_caches[self._rope],
            self._indexer_norms,
            compression_ratio=self._compress_ratio,
            top_k=self._top_k,
        )
        return self._variant._replace(selection=block_mask)
