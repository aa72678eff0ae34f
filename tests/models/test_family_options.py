"""Tests each `Family` option with a test-only family for a transformers model that uses it."""

from typing import ClassVar
from unittest import mock

import numpy as np
import pytest
from numpy_models import VOCABULARY_SIZE, ReferenceModel, norm, write_random_model
from tiny_models import TinyModel, compute_max_kl

from quantlane import load_model
from quantlane.models.families import FAMILIES, MODEL_TYPES, register
from quantlane.models.family import Family, Norms, Origin, count, factor, flag, optional_count
from quantlane.models.layers import Attention


class Starcoder2(Family):
    """Layer norms with biases, and GELU without a gate."""

    architecture = "starcoder2"
    model_types = ("starcoder2",)
    config_defaults = Family.config_defaults | {"norm_epsilon": 1e-5, "use_bias": True}
    config_names: ClassVar = {"rms_norm_eps": "norm_epsilon"}
    config_supported: ClassVar = {"hidden_act": ("gelu_pytorch_tanh",)}
    tensors = Family.tensors | {"output_norm": Origin("model.norm", bias=True)}
    layer_tensors: ClassVar = {
        "attn_norm": Origin("input_layernorm", bias=True),
        "ffn_norm": Origin("post_attention_layernorm", bias=True),
        **{f"attn_{x}": Origin(f"self_attn.{x}_proj", bias="use_bias") for x in "qkv"},
        "attn_output": Origin("self_attn.o_proj", bias="use_bias"),
        "ffn_up": Origin("mlp.c_fc", bias="use_bias"),
        "ffn_down": Origin("mlp.c_proj", bias="use_bias"),
    }
    neox = True
    norm_kind = "layer"
    activation = "gelu_tanh"
    gated_feed_forward = False


class SmolLM3(Family):
    """Some layers have no RoPE."""

    architecture = "smollm3"
    model_types = ("smollm3",)
    config_defaults = Family.config_defaults | {"no_rope_layer_interval": 4}
    no_rope_layer_interval = count("no_rope_interval")

    @property
    def uses_rope(self):
        return (self.layer + 1) % self.no_rope_layer_interval != 0


class Glm4(Family):
    """Sandwich norms, RoPE on part of a head, and a checkpoint that merges gate and up."""

    architecture = "glm4"
    model_types = ("glm4",)
    config_defaults = Family.config_defaults | {"partial_rotary_factor": 0.5}
    layer_tensors: ClassVar = {
        **{k: v for k, v in Family.layer_tensors.items() if k not in ("ffn_gate", "ffn_up")},
        **{f"attn_{x}": Origin(f"self_attn.{x}_proj", bias=True) for x in "qkv"},
        "ffn_gate_up": "mlp.gate_up_proj",
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
    }
    attention_norms = Norms(input="attn_norm", output="post_attention_norm")
    feed_forward_norms = Norms(input="ffn_norm", output="post_ffw_norm")


class Dots1(Family):
    """A sigmoid router with a bias and a scale, and a shared expert."""

    architecture = "dots1"
    model_types = ("dots1",)
    config_defaults = Family.config_defaults | dict.fromkeys(
        [
            *("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
            *("norm_topk_prob", "routed_scaling_factor", "n_shared_experts"),
        ]
    )
    config_names: ClassVar = {"num_experts": "n_routed_experts"}
    layer_tensors = Family.layer_tensors | {
        **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }
    neox = True
    scoring_func = "sigmoid"
    router_bias = True
    norm_topk_prob = flag("expert_weights_norm", False)
    routed_scaling_factor = factor("expert_weights_scale")
    n_shared_experts = optional_count("expert_shared_count")

    @property
    def shared_expert_intermediate_size(self):
        return self.n_shared_experts * self.moe_intermediate_size

    def attention(self, weights):
        return Attention(self, weights, use_qk_norm=True)


MOE_SETTINGS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MOE_SETTINGS |= {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
FAMILY_CASES = [
    (Starcoder2, {}),
    (SmolLM3, {"no_rope_layer_interval": 2}),
    (Glm4, {"head_dim": 32}),
    (Dots1, MOE_SETTINGS | {"norm_topk_prob": True}),
    (Dots1, MOE_SETTINGS | {"norm_topk_prob": False}),
]


@pytest.fixture(autouse=True)
def _restore_family_registry():
    with mock.patch.dict(FAMILIES), mock.patch.dict(MODEL_TYPES):
        yield


@pytest.mark.many_kernels
@pytest.mark.parametrize(("family", "settings"), FAMILY_CASES)
def test_custom_family_matches_transformers(family, settings, device, tmp_path):
    register(family)
    model_spec = family.architecture, "gpt-2", settings | {"pad_token_id": 0}
    tiny_model = TinyModel(family.architecture, tmp_path, model_spec)
    ids = tiny_model.make_prompt(40)
    for chunk in 40, 1:
        logits = load_model(tiny_model.to_gguf(), device, 40, chunk=chunk).logits(ids)
        assert compute_max_kl(tiny_model.logits(ids), logits) < 1e-3


@pytest.mark.parametrize(("family", "settings"), FAMILY_CASES)
def test_custom_family_in_torch_matches_transformers(family, settings, tmp_path):
    torch = pytest.importorskip("torch")
    qt = pytest.importorskip("quantlane.torch")
    register(family)
    model_spec = family.architecture, "gpt-2", settings | {"pad_token_id": 0}
    tiny_model = TinyModel(family.architecture, tmp_path, model_spec)
    ids = tiny_model.make_prompt(40)
    logits = qt.from_pretrained(tiny_model.to_gguf(), precision="exact")(
        torch.tensor([ids])
    ).logits[0]
    assert compute_max_kl(tiny_model.logits(ids), logits.detach().numpy()) < 1e-6


@pytest.mark.many_kernels
def test_output_and_sum_norms_apply_residual_multiplier(device, tmp_path):
    class PostNorm(Family):
        architecture = "llama"
        residual_multiplier = 0.7
        attention_norms = Norms(sum="attn_norm")
        feed_forward_norms = Norms(output="ffn_norm")

    class PostNormReference(ReferenceModel):
        def block(self, x, w):
            x = norm(x + 0.7 * self.attention(x, w), self.eps) * w["attn_norm"]
            return x + 0.7 * norm(self.feed_forward(x, w), self.eps) * w["ffn_norm"]

    register(PostNorm)
    path = write_random_model(tmp_path / "model.gguf", "llama")
    ids = np.arange(40) * 7 % VOCABULARY_SIZE
    expected = PostNormReference(path).logits(ids)
    assert compute_max_kl(expected, load_model(path, device, 40).logits(ids)) < 1e-4
