"""The configuration that the shared layers read: GGUF metadata fields and architecture options.

Attributes are named after the corresponding settings in config.json.
"""

import re
import warnings
from typing import ClassVar, Literal

from quantlane.models.config.fields import (
    MetadataFields,
    choice,
    count,
    factor,
    flag,
    number,
    optional_count,
)
from quantlane.ops.elementwise import Activation

# The first components of llama.cpp's hyperparameter keys. These keys affect the output, so a key
# that the family does not declare is an error instead of a warning.
_LLAMA_CPP_KEYS = """
    activation adapters attention attn_logit_softcapping attn_res block_size classifier
    classifier_free_guidance conv_group_size conv_kernel_size convnext decision decoder_block_count
    dense_2_feat_in dense_2_feat_out dense_3_feat_in dense_3_feat_out embedding_length_out
    embedding_length_per_layer_input embedding_scale engram expert_chunk_feed_forward_length
    expert_gating_func expert_group_count expert_group_scale expert_group_used_count
    expert_latent_length expert_shared_count expert_weights_norm expert_weights_scale
    experts_per_group features_length final_logit_sigmoid_capping final_logit_softcapping
    full_attention_interval hash_layer_count hidden_activation hrm hyper_connection
    interleave_moe_layer_step kda leading_dense_block_count logit_scale loop metis
    moe_every_n_layers moe_latent_size mudd norm_before_fc norm_before_residual num_loops ple
    pooling_type posnet post_norm_epsilon realtime_delay_tokens rescale_every_n_layers
    residual_scale rope router_hidden_size router_logit_softcapping selector_rank selector_top_k
    shortconv skip_loop_final_norm ssm swiglu_clamp swiglu_clamp_exp swiglu_clamp_shexp swin_norm
    target_hidden_size target_layers time_decay_extra_dim time_mix_extra_dim token_shift_count
    use_parallel_residual vocab_size_unpadded wkv
"""
# Keys for image and audio inputs, which do not affect text inference.
_NON_TEXT_KEY_PATTERN = re.compile(r"(vision|audio|mm|clip)\..*|.*token_id|.*deepstack.*")


class ModelConfig(MetadataFields):
    vocab_size = optional_count("vocab_size")
    hidden_size = count("embedding_length")
    intermediate_size = count("feed_forward_length", per_layer=True)
    max_position_embeddings = count("context_length")
    rms_norm_eps = number("attention.layer_norm_rms_epsilon")

    num_attention_heads = count("attention.head_count", per_layer=True)
    num_key_value_heads = count(
        "attention.head_count_kv", lambda self: self.num_attention_heads, per_layer=True
    )
    head_dim = optional_count(
        "attention.key_length",
        lambda self: self.hidden_size // self.get_layer_config(0).num_attention_heads,
    )
    v_head_dim = count("attention.value_length", lambda self: self.head_dim)
    attention_multiplier = factor("attention.scale", lambda self: self.head_dim**-0.5)

    rope_theta = factor("rope.freq_base", 1e4)
    rotary_dim = count("rope.dimension_count", lambda self: self.head_dim)
    rope_type = choice("rope.scaling.type", "linear", "yarn", "none")
    legacy_rope_factor = factor("rope.scale_linear")
    rope_factor = factor("rope.scaling.factor", lambda self: self.legacy_rope_factor)
    rope_magnitude = factor("rope.scaling.attn_factor")
    original_max_position_embeddings = optional_count(
        "rope.scaling.original_context_length", lambda self: self.max_position_embeddings
    )
    beta_fast = factor("rope.scaling.yarn_beta_fast", 32.0, portable=False)
    beta_slow = factor("rope.scaling.yarn_beta_slow", 1.0, portable=False)
    truncate = flag("rope.scaling.yarn_truncate", True, portable=False)

    num_experts = optional_count("expert_count")
    num_experts_per_tok = count("expert_used_count", per_layer=True)
    moe_intermediate_size = optional_count(
        "expert_feed_forward_length", lambda self: self.intermediate_size, per_layer=True
    )
    shared_expert_intermediate_size = optional_count("expert_shared_feed_forward_length")

    # A family overrides these options with constants or with metadata fields.
    norm_kind: Literal["rms", "layer"] = "rms"
    output_norm: str | None = "output_norm"  # the tensor name of the final norm
    activation: Activation = "silu"
    gated_feed_forward = True
    neox = False  # RoPE pairs the two halves of a head instead of adjacent values
    uses_rope = True
    is_causal = True  # if False, attention is bidirectional and a sliding window is centered
    uses_rope_freqs = True  # divide this layer's RoPE frequencies by `rope_freqs`, if present
    long_rope = False  # the file may contain LongRoPE factors
    llama_4_scaling_beta = 0.0  # scales queries by the logarithm of the position
    sliding_window = 0
    is_sliding = True  # whether this layer uses the sliding window
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob = True
    router_bias = False  # `exp_probs_b` is added to the scores for top-k expert selection
    routed_scaling_factor = 1.0
    n_group = 1  # the number of expert groups
    topk_group = 1  # the number of expert groups that are selected for each token
    embedding_multiplier = 1.0
    residual_multiplier = 1.0
    logits_scaling = 1.0  # logits are divided by this value
    final_logit_softcapping = 0.0
    # Whether the vocabulary may end with tokens that have no embedding row.
    allows_extra_tokens = False

    aliases: ClassVar[dict[str, str]] = {}  # maps canonical tensor names to stored names

    # For undeclared keys, the values that match the implemented behavior. For keys that are not
    # listed, these values are 0, False and "".
    neutral_keys: ClassVar[dict[str, tuple[object, ...]]] = {
        "attention.causal": (True,),
        "expert_gating_func": (0, 1),  # unset, or softmax
        "expert_group_count": (0, 1),
        "expert_group_used_count": (0, 1),
        "expert_shared_count": (0, 1),
        "expert_weights_norm": (True,),
        "expert_weights_scale": (0, 1),
        "hidden_activation": ("silu", "swish"),
        "logit_scale": (0, 1),
        "norm_top_k_prob": (True,),  # Ollama's name
        "rope.scaling.finetuned": (False, True),
        "rope.scaling.yarn_attn_factor": (0, 1),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        "rope.section_order": ("tyxz",),
    }
    ignored_keys: ClassVar[set[str]] = {
        "attention.layer_norm_epsilon",  # some files store it in addition to the RMS norm epsilon
        "tensor_data_layout",
        # Ollama's M-RoPE keys, which only affect image positions.
        *("mrope_sections", "mrope_interleaved", "rope.mrope_section", "rope.mrope_interleaved"),
    }

    @property
    def trained_context_length(self) -> int:
        scaled_length = self.original_max_position_embeddings * self.rope_factor
        yarn_length = int(scaled_length) if self.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, yarn_length)

    def validate_undeclared_keys(self) -> None:
        known_keys = {field.name for field in self.get_fields().values()} | self.ignored_keys
        for name, value in self.metadata.items():
            neutral_values = self.neutral_keys.get(name, (0, ""))
            if name in known_keys or _NON_TEXT_KEY_PATTERN.fullmatch(name):
                continue
            elements = value if isinstance(value, list) else [value]
            if all(element in neutral_values for element in elements):
                continue
            if name in self.neutral_keys or name.partition(".")[0] in _LLAMA_CPP_KEYS.split():
                raise self.make_error(
                    name, f"is not supported, expected {' or '.join(map(repr, neutral_values))}"
                )
            message = f"the key {self.key_prefix + name!r} is unknown and is ignored"
            warnings.warn(message, stacklevel=2)
