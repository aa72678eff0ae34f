"""Multi-head latent attention (MLA): the KV cache holds one latent vector per token for all heads.

Keys and values are never expanded. Instead, each query is projected into the latent space, and the
attention output is projected back.
"""

from functools import partial

import numpy as np

from quantlane.arrays import Array
from quantlane.files import GGUFFile, TensorInfo
from quantlane.files.tensor_types import NUMPY_DTYPES
from quantlane.models.config.fields import count, optional_count
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, KVCacheSpec, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, split_columns
from quantlane.models.rope import load_rope
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import attention
from quantlane.ops.fused import RmsNormParams, apply_head_projection

_LATENT_NORM_EPS = 1e-6  # for the latent norms, independent of `rms_norm_eps`


class LatentAttentionConfig(ModelConfig):
    kv_lora_rank = count("attention.kv_lora_rank")
    q_lora_rank = optional_count("attention.q_lora_rank")
    rotary_dim = count("rope.dimension_count")
    # Newer files store the latent sizes in these keys, and the head sizes in the `_mla` keys.
    key_length = count("attention.key_length")
    value_length = count("attention.value_length")
    head_dim = optional_count("attention.key_length_mla", lambda self: self.key_length)
    v_head_dim = optional_count("attention.value_length_mla", lambda self: self.value_length)

    @property
    def qk_nope_head_dim(self) -> int:
        if self.head_dim <= self.rotary_dim:
            raise self.make_error(
                "rope.dimension_count", f"must be less than head_dim = {self.head_dim}"
            )
        return self.head_dim - self.rotary_dim


class LatentAttention:
    def __init__(self, config: LatentAttentionConfig, weights: WeightLoader) -> None:
        head_count = config.num_attention_heads
        kv_lora_rank = config.kv_lora_rank
        nope_dim = config.qk_nope_head_dim
        hidden_size = config.hidden_size
        rope_dim = config.rotary_dim
        value_head_dim = config.v_head_dim
        if kv_lora_rank % 8 or kv_lora_rank > 512:
            raise config.make_error("attention.kv_lora_rank", "must be a multiple of 8, up to 512")
        if rope_dim % 8 or rope_dim > 64:
            raise config.make_error("rope.dimension_count", "must be a multiple of 8, up to 64")
        self._head_count = head_count
        self._nope_dim = nope_dim
        self._scale = config.attention_multiplier
        self._split_sizes = [config.q_lora_rank, kv_lora_rank, rope_dim]

        query_dim = head_count * config.head_dim
        latent_row_counts = {"attn_kv_a_mqa": kv_lora_rank + rope_dim}
        self._query_norm = None
        if q_lora_rank := config.q_lora_rank:
            latent_row_counts = {"attn_q_a": q_lora_rank} | latent_row_counts
            self._query_norm = RmsNormParams(
                weights.load_vector("attn_q_a_norm.weight", q_lora_rank), _LATENT_NORM_EPS
            )
            self._query_proj = weights.build_linear({"attn_q_b": query_dim}, q_lora_rank)
        else:
            self._query_proj = weights.build_linear({"attn_q": query_dim}, hidden_size)
        self._latent_proj = weights.build_linear(latent_row_counts, hidden_size)
        self._key_norm = RmsNormParams(
            weights.load_vector("attn_kv_a_norm.weight", kv_lora_rank), _LATENT_NORM_EPS
        )
        if weights.has_tensor("attn_k_b.weight"):
            self._key_up_proj = weights.build_linear(
                {"attn_k_b": kv_lora_rank}, nope_dim, expert_count=head_count
            )
            self._value_up_proj = weights.build_linear(
                {"attn_v_b": value_head_dim}, kv_lora_rank, expert_count=head_count
            )
        else:
            kv_b_info = weights.register_tensor(
                "attn_kv_b.weight", (head_count * (nope_dim + value_head_dim), kv_lora_rank)
            )
            # Quantized blocks cannot be transposed, so the small key matrix is dequantized.
            format = "F32" if kv_b_info.format in ("F32", "BF16") else "F16"
            extract_keys = partial(_extract_key_weights, head_count, nope_dim, format)
            extract_values = partial(_extract_value_weights, head_count, nope_dim)
            self._key_up_proj = weights.build_converted_linear(
                kv_b_info, format, (head_count, kv_lora_rank, nope_dim), extract_keys
            )
            self._value_up_proj = weights.build_converted_linear(
                kv_b_info,
                kv_b_info.format,
                (head_count, value_head_dim, kv_lora_rank),
                extract_values,
            )
        self._output_proj = weights.build_linear(
            {"attn_output": hidden_size}, head_count * value_head_dim
        )
        self._rope = load_rope(config, weights.with_prefix(""))
        self._variant = attention.Variant()
        cache_spec = KVCacheSpec(
            1, rope_dim + kv_lora_rank, kv_lora_rank, self._variant.window_size, is_latent=True
        )
        self.needs = LayerStateSpec(config.layer, self._rope, cache_spec)

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        lora_indices = context.lora_indices
        latent_outputs = self._latent_proj(x, lora_indices, norm=fusion.norm)
        q, latent, k_rope = split_columns(latent_outputs, self._split_sizes)
        query_input = q if self._query_norm else x
        q = self._query_proj(query_input, lora_indices, norm=self._query_norm or fusion.norm)
        q = q.reshape(len(x), self._head_count, -1)
        precision = self._output_proj.precision
        key_projection = self._key_up_proj.get_projection(lora_indices)
        attention_output = attention.attend(
            apply_head_projection(q[:, :, : self._nope_dim], key_projection, precision),
            latent[:, None],
            latent[:, None],
            context.batch,
            context.kv_caches[self.needs.layer_index],
            self._variant,
            scale=self._scale,
            rope=context.rope_caches[self._rope],
            latent=attention.LatentInputs(
                q[:, :, self._nope_dim :], k_rope[:, None], *self._key_norm
            ),
        )
        attention_output = attention_output.reshape(len(x), self._head_count, -1)
        value_projection = self._value_up_proj.get_projection(lora_indices)
        values = apply_head_projection(attention_output, value_projection, precision)
        return self._output_proj.add_to_residual(
            fusion.residual, values.reshape(len(x), -1), fusion.scale, lora_indices
        )


def _extract_key_weights(
    head_count: int, nope_dim: int, format: str, file: GGUFFile, kv_b_info: TensorInfo
) -> np.ndarray:
    kv_weights = file.read(kv_b_info.name).reshape(head_count, -1, kv_b_info.shape[-1])
    key_weights = kv_weights[:, :nope_dim].swapaxes(1, 2)
    return np.ascontiguousarray(key_weights, NUMPY_DTYPES[format]).view(np.uint8)


def _extract_value_weights(
    head_count: int, nope_dim: int, file: GGUFFile, kv_b_info: TensorInfo
) -> np.ndarray:
    rows = file.raw(kv_b_info.name).reshape(head_count, kv_b_info.shape[0] // head_count, -1)
    return np.ascontiguousarray(rows[:, nope_dim:])
