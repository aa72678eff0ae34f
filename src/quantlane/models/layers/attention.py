"""Grouped-query attention, with its projections."""

import numpy as np

from quantlane.arrays import Array, asarray
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, KVCacheSpec, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, split_columns
from quantlane.models.rope import load_rope
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import attention


class Attention:
    """An attention sublayer.

    `use_qk_norm` applies an RMS norm to each query and key head. With `is_gated`, the query
    projection also produces an output gate for each head. With `use_sinks`, each head has a learned
    logit that only adds to the softmax denominator. With `kv_source_layer`, the layer reads that
    earlier layer's KV cache and computes no keys or values.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightLoader,
        *,
        use_qk_norm: bool = False,
        is_gated: bool = False,
        use_sinks: bool = False,
        use_value_norm: bool = False,
        use_keys_as_values: bool = False,
        kv_source_layer: int | None = None,
    ) -> None:
        head_count = config.num_attention_heads
        kv_head_count = config.num_key_value_heads
        head_dim = config.head_dim
        if head_count % kv_head_count:
            raise config.make_error(
                "attention.head_count_kv", f"must divide the query head count {head_count}"
            )
        if config.v_head_dim != head_dim:
            raise config.make_error(
                "attention.value_length", f"must equal the key length {head_dim}"
            )
        self._head_dim = head_dim
        self._is_gated = is_gated
        self._scale = config.attention_multiplier
        is_sliding = config.sliding_window and config.is_sliding
        self._variant = attention.Variant(causal=config.is_causal)
        if is_sliding:
            window_size = config.sliding_window
            if not config.is_causal:
                window_size = window_size // 2 + 1
            self._variant = self._variant._replace(window_size=window_size)

        self._owns_cache = kv_source_layer is None
        self._cache_layer_index = config.layer if kv_source_layer is None else kv_source_layer
        row_counts = {"attn_q": head_count * head_dim * (2 if is_gated else 1)}
        if self._owns_cache or weights.has_tensor("attn_qkv.weight"):
            kv_names = ["attn_k"] if use_keys_as_values else ["attn_k", "attn_v"]
            row_counts |= dict.fromkeys(kv_names, kv_head_count * head_dim)
        if not self._owns_cache:
            weights.skip_tensors(*(f"attn_{name}.weight" for name in ("k", "v", "k_norm")))
        self._split_sizes = list(row_counts.values())
        self._qkv_proj = weights.build_linear(
            weights.resolve_merged_rows("attn_qkv", row_counts), config.hidden_size
        )
        self._output_proj = weights.build_linear(
            {"attn_output": config.hidden_size}, head_count * head_dim
        )
        if use_sinks:
            sink_logits = weights.read_tensor("attn_sinks.weight", head_count, alias="attn_sinks")
            self._variant = self._variant._replace(sinks=asarray(sink_logits, weights.device))
        self._head_norms = None
        if use_qk_norm:
            # A layer that shares a KV cache has no key norm, so its second row is a placeholder.
            norm_projections = "qk" if self._owns_cache else "qq"
            norm_weights = np.stack(
                [
                    weights.read_tensor(f"attn_{projection}_norm.weight", head_dim)
                    for projection in norm_projections
                ]
            )
            self._head_norms = attention.HeadNorms(
                asarray(norm_weights, weights.device), config.rms_norm_eps, use_value_norm
            )
        self._rope = load_rope(config, weights.with_prefix("")) if config.uses_rope else None
        cache_spec = KVCacheSpec(kv_head_count, head_dim, head_dim, self._variant.window_size)
        self.needs = LayerStateSpec(
            config.layer, self._rope, cache_spec if self._owns_cache else None
        )

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        qkv = self._qkv_proj(
            x,
            context.lora_indices,
            full_precision_cls_rows=context.full_precision_cls_rows,
            norm=fusion.norm,
        )
        projections = split_columns(qkv, self._split_sizes)
        q, *kv_projections = (
            projection.reshape(len(x), -1, self._head_dim) for projection in projections
        )
        k = kv_projections[0] if self._owns_cache else None
        v = kv_projections[-1] if self._owns_cache else None
        gate = None
        if self._is_gated:
            gate = q[:, 1::2]
            q = q[:, ::2]
        attention_output = attention.attend(
            q,
            k,
            v,
            context.batch,
            context.kv_caches[self._cache_layer_index],
            self._get_variant(x, context, fusion),
            scale=self._scale,
            rope=context.rope_caches[self._rope] if self._rope else None,
            norms=self._head_norms,
            gate=gate,
        )
        return self._output_proj.add_to_residual(
            fusion.residual, attention_output, fusion.scale, context.lora_indices
        )

    def _get_variant(
        self, x: Array, context: ForwardContext, fusion: FusedNormResidual
    ) -> attention.Variant:
        return self._variant
