"""End-to-end tests of F32 and quantized models on every device. Only one test requires torch."""

import numpy as np
import pytest
from numpy_models import VOCABULARY_SIZE, ReferenceModel, write_random_model
from tiny_models import compute_max_kl, get_tiny_model

from quantlane import load_model

PROMPT, OTHER_IDS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(2, 70)).tolist()
FORMAT_MIXES = {"F32": ["F32"], "K-quants": ["Q4_K", "Q6_K"], "I-quants": ["IQ4_XS", "IQ2_XS"]}
DEFAULT_GPU_CASES = [("llama", "K-quants"), ("llama", "I-quants")]
CASES = [
    pytest.param(*case, marks=() if case in DEFAULT_GPU_CASES else pytest.mark.many_kernels)
    for case in [
        *DEFAULT_GPU_CASES,
        ("llama", "F32"),
        ("qwen3moe", "K-quants"),
        ("qwen35", "K-quants"),
    ]
]


class Int8Reference(ReferenceModel):
    """A reference that quantizes activations to int8, with one scale per token."""

    def linear(self, x, w, name):
        scale = np.abs(x).max(-1, keepdims=True) / 127
        return super().linear(np.rint(x / scale) * scale, w, name)


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2", "qwen3", "qwen3moe", "qwen35"])
def test_numpy_reference_matches_transformers(family):
    tiny_model = get_tiny_model(family)
    assert (
        compute_max_kl(
            tiny_model.logits(PROMPT), ReferenceModel(tiny_model.to_gguf()).logits(PROMPT)
        )
        < 1e-8
    )


@pytest.mark.parametrize(("architecture", "mix"), CASES)
def test_logits_and_greedy_tokens_match_reference(architecture, mix, device, tmp_path):
    """Prefill takes one full and one partial chunk, and is followed by decode steps."""
    path = write_random_model(tmp_path / "model.gguf", architecture, FORMAT_MIXES[mix])
    model = load_model(path, device, context=80, precision="exact", chunk=64)
    completion = list(model.generate_ids(PROMPT, 10))
    expected = ReferenceModel(path).logits(PROMPT + completion)
    assert compute_max_kl(expected, model.logits(PROMPT + completion)) < 1e-4
    assert completion == expected[len(PROMPT) - 1 : -1].argmax(-1).tolist()


@pytest.mark.many_kernels
@pytest.mark.parametrize("chunk", [64, 1])
@pytest.mark.parametrize("mix", ["K-quants", "I-quants"])
def test_fast_precision_error_is_comparable_to_int8_reference(mix, chunk, device, tmp_path):
    path = write_random_model(tmp_path / "model.gguf", "llama", FORMAT_MIXES[mix])
    logits = load_model(path, device, context=80, chunk=chunk).logits(PROMPT)
    expected = ReferenceModel(path).logits(PROMPT)
    int8_kl = compute_max_kl(expected, Int8Reference(path).logits(PROMPT))
    assert compute_max_kl(expected, logits) < 3 * int8_kl


@pytest.mark.many_kernels
@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_prefix_cache_hit_matches_reference_with_quantized_weights(
    architecture, precision, device, tmp_path
):
    path = write_random_model(tmp_path / "model.gguf", architecture, FORMAT_MIXES["K-quants"])
    model = load_model(path, device, 128, precision, chunk=16)
    reference = ReferenceModel(path)
    first_completion = list(model.generate_ids(PROMPT, 6))
    for prompt in (
        PROMPT + first_completion + OTHER_IDS[:9],
        PROMPT + first_completion + OTHER_IDS[:9] + OTHER_IDS[20:25],
    ):
        generation = model.generate_ids(prompt, 6)
        completion = list(generation)
        assert generation.usage.computed_prompt_tokens <= 10
        logits = reference.logits(prompt + completion)[len(prompt) - 1 : -1]
        logit_gap = logits.max(-1) - logits[range(6), completion]  # rounding may flip a near tie
        assert logit_gap.max() < (0.1 if precision == "fast" else 0.01)
