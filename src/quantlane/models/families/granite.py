"""Granite, dense or MoE: Llama with multipliers on embeddings, residuals and logits."""

from quantlane.models.config.fields import factor
from quantlane.models.families.llama import Llama, Mixtral
from quantlane.models.family import Family
from quantlane.models.weights.tensor_mapping import map_expert_tensors


class Granite(Family):
    architecture = "granite"
    model_types = ("granite",)
    config_defaults = Llama.config_defaults | {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
    config_supported = Llama.config_supported

    embedding_multiplier = factor("embedding_scale")
    residual_multiplier = factor("residual_scale")
    logits_scaling = factor("logit_scale")
    # Granite files use this key to enable RoPE.
    neutral_keys = Family.neutral_keys | {"rope.scaling.finetuned": (True,)}

    def variant(self) -> type[Family]:
        return GraniteMoe if self.num_experts else Granite


class GraniteMoe(Granite):
    architecture = "granitemoe"
    model_types = ("granitemoe",)
    config_defaults = Granite.config_defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}
    config_names = Mixtral.config_names
    layer_tensors = Granite.layer_tensors | map_expert_tensors("block_sparse_moe", router="router")
    checkpoint_names = {
        r"\.input_linear\.weight$": ".experts.gate_up_proj",
        r"\.output_linear\.weight$": ".experts.down_proj",
        r"\.router\.layer\.": ".router.",
    }
