"""Speculative decoding changes the step count but not the output."""

from collections import Counter

import numpy as np
import pytest
from edited_models import EditedModel
from scipy.stats import chisquare
from tiny_models import get_tiny_model

import quantlane as ql
from quantlane.engine.sampling import Sampler
from quantlane.engine.spec_decode.policy import StepCost

RNG = np.random.default_rng(7)
PROMPTS = [RNG.integers(5, 400, length).tolist() for length in (60, 1, 120)]
REPETITION_BIAS = {"logit_bias": {7: 30.0, 8: 28.0, 9: 27.0}}  # makes the output repetitive


def load_tiny_model(family, device="cpu", **options):
    return ql.load_model(get_tiny_model(family).to_gguf(), device, 256, "exact", **options)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Lower the estimated draft cost: a draft model as slow as its target would never be used."""
    monkeypatch.setattr("quantlane.engine.spec_decode.draft_model._MIN_DRAFT_COST", -0.99)
    monkeypatch.setattr(StepCost, "estimate_cost", lambda *_: StepCost(0.03, 0))


def write_draft_model(family, directory):
    """Write a perturbed copy of the model that predicts the same token at most positions."""
    edited_model = EditedModel(get_tiny_model(family).to_gguf())
    weight = edited_model.tensors["output_norm.weight"]
    edited_model.tensors["output_norm.weight"] = np.float32(
        weight * RNG.normal(1, 0.2, len(weight))
    )
    return edited_model.write(directory / "draft.gguf")


@pytest.mark.many_kernels
@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma3"])
@pytest.mark.parametrize("proposer", ["ngram", "model"])
@pytest.mark.usefixtures("cheap_drafts")
def test_speculative_decoding_preserves_output(family, proposer, device, tmp_path):
    draft = "ngram" if proposer == "ngram" else write_draft_model(family, tmp_path)
    baseline_model = load_tiny_model(family, device)
    model = load_tiny_model(family, device, draft=draft)
    shared_options = REPETITION_BIAS if proposer == "ngram" else {}
    for options in shared_options, shared_options | {"temperature": 0.7, "seed": 3}:
        expected = [
            completion.token_ids
            for completion in baseline_model.generate_batch(PROMPTS, 100, **options)
        ]
        actual = model.generate_batch(PROMPTS, 100, **options)
        assert [completion.token_ids for completion in actual] == expected
        drafted_count, accepted_count = np.sum(
            [(d.usage.drafted_tokens, d.usage.accepted_tokens) for d in actual], 0
        )
        assert 30 < accepted_count < drafted_count

    continued_prompt = PROMPTS[0] + expected[0]  # reuses KV pages and state written while drafting
    assert list(model.generate_ids(continued_prompt, 9)) == list(
        baseline_model.generate_ids(continued_prompt, 9)
    )
    assert model.stats.pages_used == 0


@pytest.mark.usefixtures("cheap_drafts")
def test_speculative_sampling_preserves_distribution():
    tiny_model = get_tiny_model("llama")
    model = load_tiny_model("llama", draft="ngram")
    prompt = [7, 8, 7, 7, 8] * 4
    generations = [
        model.generate_ids(
            prompt, 3, temperature=2.0, seed=seed, min_p=0, top_p=1, top_k=3, **REPETITION_BIAS
        )
        for seed in range(1500)
    ]
    actual = Counter(tuple(generation) for generation in generations)
    assert sum(generation.usage.drafted_tokens for generation in generations) > 500
    sequence_probabilities = {(): 1.0}
    for _ in range(3):
        extended_probabilities = {}
        for text, prefix_probability in sequence_probabilities.items():
            logits = tiny_model.logits([*prompt, *text])[-1]
            logits[7:10] += list(REPETITION_BIAS["logit_bias"].values())
            tokens, probabilities = Sampler(2.0, 3, 1, 0).distribution(logits)
            extended_probabilities |= {
                (*text, token): prefix_probability * probability
                for token, probability in zip(tokens, probabilities)
            }
        sequence_probabilities = extended_probabilities
    assert (
        chisquare(
            [actual[text] for text in sequence_probabilities],
            1500 * np.array([*sequence_probabilities.values()]),
        ).pvalue
        > 0.01
    )


def test_drafts_respect_max_tokens_context_and_stop_ids():
    baseline_model = load_tiny_model("llama")
    model = load_tiny_model("llama", draft="ngram")
    repeat_options = {"logit_bias": {7: 90.0}}
    assert list(model.generate_ids([7] * 30, 11, **repeat_options)) == [7] * 11
    [completion] = model.generate_batch([[7] * 200], **repeat_options)
    assert (completion.token_ids, completion.finish_reason) == ([7] * 57, "length")
    penalized_options = repeat_options | {"frequency_penalty": 4.0, "stop_ids": set(range(8, 449))}
    assert list(model.generate_ids([7] * 30, **penalized_options)) == list(
        baseline_model.generate_ids([7] * 30, **penalized_options)
    )


def test_draft_length_adapts_to_acceptance_rate_and_batch_size(tmp_path):
    model = load_tiny_model("llama", draft="ngram")
    repeat_options = {"logit_bias": {7: 90.0}}
    [single_completion] = model.generate_batch([[7] * 30], 100, **repeat_options)
    assert single_completion.usage.accepted_tokens == single_completion.usage.drafted_tokens > 85
    batch_completions = model.generate_batch([[7] * 5] * 64, 20, **repeat_options)
    assert not any(completion.usage.drafted_tokens for completion in batch_completions)
    [random_completion] = model.generate_batch(
        [list(range(5, 155))], 100, temperature=9.0, top_k=0, seed=0
    )
    # A draft token costs 1/6 of a step, so drafting must stop when few are accepted.
    assert random_completion.usage.drafted_tokens < 20


def test_invalid_draft_argument_raises():
    with pytest.raises(ql.FormatError, match="vocabularies differ"):
        load_tiny_model("llama", draft=get_tiny_model("qwen3").to_gguf())
    with pytest.raises(TypeError, match="ngram"):
        load_tiny_model("llama", draft=True)
    with pytest.raises((OSError, ql.QuantlaneError), match="n-gram"):
        load_tiny_model("llama", draft="n-gram")
