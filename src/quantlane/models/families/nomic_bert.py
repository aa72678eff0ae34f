"""Nomic BERT: RoPE instead of learned position embeddings, a gated MLP, and no linear biases."""

from quantlane.models.config.fields import Metadata, factor
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.families.bert import Bert
from quantlane.models.family import Family
from quantlane.models.weights.tensor_mapping import Origin

# Early releases use GPT-2's setting names.
_LEGACY_CONFIG_NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
_UNSUPPORTED_OPTIONS = """
    causal prenorm parallel_block use_rms_norm qkv_proj_bias mlp_fc1_bias mlp_fc2_bias
    rotary_emb_interleaved rotary_emb_scale_base moe_every_n_layers
"""


class NomicBert(Bert):
    architecture = "nomic-bert"
    model_types = ("nomic_bert",)
    config_defaults = Bert.config_defaults | {
        "vocab_size": 30528,
        "max_position_embeddings": 2048,
        "rope_theta": 1000.0,
    }
    config_supported = (
        Family.config_supported
        | dict.fromkeys(_UNSUPPORTED_OPTIONS.split(), (False,))
        | {"activation_function": ("swiglu",), "rotary_emb_fraction": (1,)}
    )
    layer_prefix = "model.layers.{}."
    layer_tensors = {
        "attn_qkv": "attn.Wqkv",  # merged in checkpoints, split in the transformers model
        **{f"attn_{projection}": f"self_attn.{projection}_proj" for projection in "qkv"},
        "attn_output": "self_attn.o_proj",
        "attn_output_norm": Origin("post_attention_layernorm", bias=True),
        **{f"ffn_{projection}": f"mlp.{projection}_proj" for projection in ("gate", "up", "down")},
        "layer_output_norm": Origin("post_mlp_layernorm", bias=True),
    }
    checkpoint_names = Bert.checkpoint_names | {
        r"\.encoder\.layers\.": ".layers.",
        r"\.emb_ln\.": ".embeddings.LayerNorm.",
        r"\.attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.fc11\.": ".up_proj.",
        r"\.fc12\.": ".gate_proj.",
        r"\.fc2\.": ".down_proj.",
        r"\.norm1\.": ".post_attention_layernorm.",
        r"\.norm2\.": ".post_mlp_layernorm.",
    }

    activation = "silu"
    gated_feed_forward = True
    uses_rope = True
    neox = True
    rope_theta = factor("rope.freq_base", 1000.0)

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        legacy_settings = {
            name: config[legacy_name]
            for legacy_name, name in _LEGACY_CONFIG_NAMES.items()
            if config.get(legacy_name)
        }
        return super().complete(legacy_settings | config)

    def derived_keys(self, config: HFConfig) -> Metadata:
        return Family.derived_keys(self, config) | super().derived_keys(config)
