"""Qwen3-Next: Qwen 3.5 MoE, with Gated DeltaNet heads stored in transformers' order."""

from quantlane.arrays import Array, asarray
from quantlane.models.config.fields import Metadata, flag
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.families.qwen35 import Qwen35Moe
from quantlane.models.family import Family
from quantlane.models.forward_context import ForwardContext
from quantlane.models.layers import FusedNormResidual, GatedDeltaNet, Sublayer
from quantlane.models.layers.delta_net import DeltaNetConfig
from quantlane.models.layers.residual import split_columns
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import NEGATED_EXP, Origin, RowSegments
from quantlane.ops import elementwise


def _select_qkvz_rows(config: DeltaNetConfig, *segment_indices: int) -> RowSegments:
    """Select segments of `in_proj_qkvz`, which stores q, k, v and z for each key head in turn."""
    group_count = config.linear_num_key_heads
    key_head_dim = config.linear_key_head_dim
    group_value_dim = config.linear_value_dim // group_count
    return RowSegments(
        group_count, (key_head_dim, key_head_dim, group_value_dim, group_value_dim), segment_indices
    )


class _GroupedDeltaNet(GatedDeltaNet):
    is_grouped = True

    def _build_input_proj(self, config: DeltaNetConfig, weights: WeightLoader) -> None:
        channel_count, value_dim, head_count, _ = self._split_sizes
        self._key_head_count = config.linear_num_key_heads
        self._column_permutation = None
        row_counts = {"attn_qkv": channel_count, "attn_gate": value_dim}
        # Older files store `in_proj_qkvz` unsplit, as `ssm_in`.
        if weights.has_tensor("ssm_in.weight") and not weights.has_tensor("attn_qkv.weight"):
            row_counts = {"ssm_in": channel_count + value_dim}
            self._column_permutation = asarray(
                _select_qkvz_rows(config, 0, 1, 2, 3).row_indices.astype("i4"), weights.device
            )
        self._input_proj = weights.build_linear(
            row_counts | {"ssm_ba": 2 * head_count}, config.hidden_size
        )

    def _project_inputs(
        self, x: Array, context: ForwardContext, fusion: FusedNormResidual
    ) -> list[Array]:
        channel_count, value_dim, head_count, _ = self._split_sizes
        projections = self._input_proj(x, context.lora_indices, norm=fusion.norm)
        qkvz, beta_alpha = split_columns(projections, [channel_count + value_dim, 2 * head_count])
        if self._column_permutation is not None:
            qkvz = elementwise.gather_columns(qkvz, self._column_permutation)
        beta_alpha = beta_alpha.reshape(len(x), self._key_head_count, 2, -1)
        return [
            *split_columns(qkvz, [channel_count, value_dim]),
            beta_alpha[:, :, 0],
            beta_alpha[:, :, 1],
        ]


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"
    model_types = ("qwen3_next",)
    config_defaults = Qwen35Moe.config_defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }
    config_supported = Qwen35Moe.config_supported | {
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    layer_tensors = Qwen35Moe.layer_tensors | {
        "attn_qkv": Origin(
            "linear_attn.in_proj_qkvz", part=lambda config: _select_qkvz_rows(config, 0, 1, 2)
        ),
        "attn_gate": Origin(
            "linear_attn.in_proj_qkvz", part=lambda config: _select_qkvz_rows(config, 3)
        ),
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_conv1d": Origin("linear_attn.conv1d", quantize=False),
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": Origin("linear_attn.A_log", transform=NEGATED_EXP),
        "ssm_out": "linear_attn.out_proj",
    }
    neutral_keys = Family.neutral_keys | {"ssm.v_head_reordered": (False,)}

    ollama_norm_topk_prob = flag("norm_top_k_prob", True)
    norm_topk_prob = flag(
        "expert_weights_norm", lambda self: self.ollama_norm_topk_prob, portable=False
    )

    def attention(self, weights: WeightLoader) -> Sublayer:
        return _GroupedDeltaNet(self, weights) if self.is_recurrent else super().attention(weights)

    def variant(self) -> type[Family]:
        return Qwen3Next

    def derived_keys(self, config: HFConfig) -> Metadata:
        return super().derived_keys(config) | {"rope.dimension_sections": None}

    def to_config(self) -> HFConfig:
        config = super().to_config()
        rope_parameters = config["rope_parameters"]
        del rope_parameters["mrope_section"], rope_parameters["mrope_interleaved"]
        return config
