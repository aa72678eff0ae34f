"""The logits of every family match transformers on every device."""

import numpy as np
import pytest
from edited_models import EditedModel
from scipy.special import log_softmax
from tiny_models import FAMILIES, TinyModel, compute_max_kl, compute_mean_kl, get_tiny_model

from quantlane import load_model

# qwen35moe has almost every layer type, so GPUs run the other families only with --exhaustive.
CASES = [
    pytest.param(family, marks=() if family == "qwen35moe" else pytest.mark.many_kernels)
    for family in FAMILIES
]


@pytest.fixture(params=CASES)
def tiny_model(request):
    return get_tiny_model(request.param)


@pytest.mark.parametrize(
    "chunk",
    [512, pytest.param(1, marks=pytest.mark.many_kernels)],
    ids=["prefill", "decode"],
)
def test_logits_match_transformers(tiny_model, device, chunk):
    ids = tiny_model.make_prompt(150)
    logits = load_model(tiny_model.to_gguf(), device, context=150, chunk=chunk).logits(ids)
    assert logits.dtype == np.float32
    assert compute_max_kl(tiny_model.logits(ids), logits) < 1e-3


def test_greedy_tokens_match_transformers_argmax(tiny_model, device):
    """Prefill takes two full chunks and one partial chunk, and decode steps replay a graph."""
    prompt = tiny_model.make_prompt(301)
    completion = list(
        load_model(tiny_model.to_gguf(), device, 320, chunk=150).generate_ids(prompt, 20)
    )
    logits = tiny_model.logits(prompt + completion)[len(prompt) - 1 : -1]
    # Rounding in the f16 KV cache may flip a near tie.
    assert (logits.max(axis=1) - logits[np.arange(20), completion]).max() < 0.05


@pytest.mark.many_kernels
def test_variable_length_batch_matches_transformers(tiny_model, device):
    prompts = [tiny_model.make_prompt(length) for length in (70, 83, 131)]
    completions = load_model(tiny_model.to_gguf(), device, 150).generate_batch(prompts, 8)
    for prompt, token_ids in zip(prompts, (completion.token_ids for completion in completions)):
        logits = tiny_model.logits(prompt + token_ids)[len(prompt) - 1 : -1]
        assert (logits.max(axis=1) - logits[np.arange(len(token_ids)), token_ids] < 0.05).all()
    assert sum(len(completion.token_ids) for completion in completions) > 12


@pytest.mark.many_kernels
@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("gemma3", "F16"),
        ("gemma3", "Q8_0"),
        ("gemma4moe", "F16"),
        ("gpt_oss", "F16"),
        ("phi", "F16"),
    ],
)
def test_activations_beyond_f16_range_do_not_change_logits(family, format, device, tmp_path):
    """Scale by powers of two, which the next norm cancels and which do not affect quantization."""
    path = get_tiny_model(family).to_gguf()
    ids = get_tiny_model(family).make_prompt(60)
    baseline = EditedModel(path)
    scaled_model = EditedModel(path)
    if family.startswith("gemma"):
        scaled_names = "post_attention_norm", "post_ffw_norm", "ffn_up", "ffn_up_exps"
        gains = dict.fromkeys([*scaled_names, "token_embd"], 2**17) | {"output_norm": 2**-17}
    else:
        gains = dict.fromkeys(["token_embd", "attn_output", "ffn_down", "ffn_down_exps"], 2**17)
    for model in baseline, scaled_model:
        model.set({"attention.layer_norm_rms_epsilon": 1e-12})
    for name, values in list(baseline.tensors.items()):
        gain = np.float32(gains.get(name.split(".")[-2], 1))
        if values.ndim == 1 or name.endswith("bias"):
            scaled_model.tensors[name] = values * gain
            continue
        baseline.store_as(name, format)
        scaled_model.store_as(name, format)
        if gain != 1:
            scaled_model.tensors[name.replace(".weight", ".scale")] = np.full(
                len(values) if values.ndim == 3 else 1, gain
            )
    paths = baseline.write(tmp_path / "baseline.gguf"), scaled_model.write(tmp_path / "scaled.gguf")
    for chunk in (60, 1):
        expected, actual = (load_model(p, device, 60, chunk=chunk).logits(ids) for p in paths)
        assert compute_mean_kl(expected, actual) < 1e-4


@pytest.mark.many_kernels
@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3moe", "qwen35", "qwen35moe"])
def test_quantized_model_matches_dequantized_model(family, device, tmp_path):
    tiny_model = get_tiny_model(family)
    ids = tiny_model.make_prompt(60)
    path = tiny_model.to_gguf("Q8_0")
    expected = load_model(EditedModel(path).write(tmp_path / "f32.gguf"), "cpu").logits(ids)
    assert compute_mean_kl(expected, load_model(path, device, precision="exact").logits(ids)) < 1e-5
    # int8 activations must add about as much error as int8 weights.
    weight_rounding_kl = compute_mean_kl(tiny_model.logits(ids), expected)
    for chunk in (60, 1):
        actual = load_model(path, device, chunk=chunk).logits(ids)
        assert compute_mean_kl(expected, actual) < 3 * weight_rounding_kl


@pytest.mark.many_kernels
def test_prefill_skipping_kv_shared_layers_matches_transformers(device):
    """The KV cache that this prefill writes must also be valid for computing all logits."""
    tiny_model = get_tiny_model("gemma4small")
    model = load_model(tiny_model.to_gguf(), device, 150, chunk=64)
    prompts = [*map(tiny_model.make_prompt, (1, 9, 140))]
    for _ in range(2):  # the second iteration hits the prefix cache
        for prompt, completion in zip(prompts, model.generate_batch(prompts, 1, logprobs=1)):
            expected = log_softmax(tiny_model.logits(prompt)[-1])[completion.token_ids[0]]
            assert completion.logprobs[0] == pytest.approx(expected, abs=0.02)
    assert compute_max_kl(tiny_model.logits(prompts[2]), model.logits(prompts[2])) < 1e-3


def test_value_norm_with_quantized_shared_kv_cache_matches_transformers():
    tiny_model = get_tiny_model("gemma4small")
    ids = tiny_model.make_prompt(70)
    for chunk in (70, 1):
        model = load_model(tiny_model.to_gguf(), "cpu", 70, chunk=chunk, cache_format="Q8_0")
        assert compute_mean_kl(tiny_model.logits(ids), model.logits(ids)) < 1e-3


def test_yarn_attention_factor_matches_transformers(tmp_path):
    rope = get_tiny_model("qwen3-yarn").module.config.rope_parameters | {"attention_factor": 1.4}
    assert_matches_transformers(TinyModel("qwen3-yarn", tmp_path, rope_parameters=rope))


def test_non_periodic_delta_net_layers_match_transformers(tmp_path):
    layer_types = ["full_attention", "linear_attention", "linear_attention"]
    assert_matches_transformers(TinyModel("qwen35", tmp_path, layer_types=layer_types))


def test_sliding_window_matches_transformers(tmp_path):
    tiny_model = TinyModel("mistral", tmp_path, sliding_window=20)
    with pytest.warns(UserWarning, match="sliding_window"):
        assert_matches_transformers(tiny_model)


def test_llama3_rope_matches_transformers_at_position_9000():
    tiny_model = get_tiny_model("llama3-rope")
    ids = tiny_model.make_prompt(9001)
    logits = load_model(tiny_model.to_gguf(), "cpu", context=9001).logits(ids)
    assert compute_max_kl(tiny_model.logits(ids)[-10:], logits[-10:]) < 1e-3


def assert_matches_transformers(tiny_model, path=None):
    ids = tiny_model.make_prompt()
    logits = load_model(path or tiny_model.to_gguf(), "cpu").logits(ids)
    assert compute_max_kl(tiny_model.logits(ids), logits) < 1e-3
