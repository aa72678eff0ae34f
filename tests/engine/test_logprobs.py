"""Log-probabilities, scores and penalties, against transformers' logits."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import log_softmax
from tiny_models import VOCABULARY_SIZE, get_tiny_model

import quantlane as ql
from quantlane.engine.runner.model_runner import ModelRunner
from quantlane.ops.sampling import logits as ops

PROMPT = np.random.default_rng(4).integers(5, 400, 70).tolist()


def load_tiny_model(family="llama", device="cpu", **options):
    return ql.load_model(
        get_tiny_model(family).to_gguf(), device, 256, "exact", chunk=48, **options
    )


def compute_reference_logprobs(family, ids):
    return log_softmax(get_tiny_model(family).logits(ids).astype(np.float64), axis=1)


def assert_logprobs(rows, ids, token_logprobs, top_logprobs, top_count):
    assert token_logprobs == pytest.approx(rows[np.arange(len(ids)), ids], abs=0.02)
    for row, actual in zip(rows, top_logprobs, strict=True):
        assert list(actual.values()) == pytest.approx(np.sort(row)[::-1][:top_count], abs=0.02)
        assert list(actual.values()) == pytest.approx(row[list(actual)], abs=0.02)


@pytest.mark.smoke
@pytest.mark.parametrize(("vocab_size", "top_count"), [(3, 3), (5001, 0), (5001, 7)])
def test_compute_logprobs_matches_log_softmax(vocab_size, top_count, device):
    logits = np.round(np.random.default_rng(0).normal(-50, 9, (3, vocab_size))).astype(np.float32)
    logits[1, 1] = -np.inf
    tokens = np.int32([0, 2, vocab_size - 1])
    actual = np.asarray(
        ops.compute_logprobs(*(ql.asarray(x, device) for x in (logits, tokens)), top_count)
    )
    ids = np.column_stack(
        [tokens, np.argsort(-logits, kind="stable")[:, :top_count]]
    )  # ties keep index order
    assert (actual[..., 0] == ids).all()
    expected = np.take_along_axis(log_softmax(logits.astype(np.float64), axis=1), ids, 1)
    np.testing.assert_allclose(actual[..., 1], expected, atol=2e-5)


@pytest.mark.smoke
def test_token_masks_and_logit_adjustments_match_numpy(device):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (3, 4999)).astype(np.float32)
    allowed_mask = rng.random((2, 5024)) < 0.5
    masks = np.packbits(allowed_mask, axis=1, bitorder="little").view(np.int32)
    processed_logits = ops.apply_token_masks(
        ql.asarray(logits, device), masks, np.int32([1, ops.UNMASKED, 0])
    )
    ops.adjust_logits(processed_logits, np.float32([[1, 4998, 20, 2, 1], [1, 0, -20, 2, 0]]))
    logits[[2, 0]] = np.where(allowed_mask[:, :4999], logits[[2, 0]], -np.inf)
    logits[1, -1] = (logits[1, -1] + 20) / 2 - 1
    logits[1, 0] = (logits[1, 0] - 20) * 2
    np.testing.assert_allclose(processed_logits, logits, rtol=1e-6)


@pytest.mark.many_kernels
@pytest.mark.parametrize("draft", [None, "ngram"])
def test_logprobs_are_independent_of_sampling_params(draft, device):
    model = load_tiny_model(device=device, draft=draft)
    repetition_bias = {7: 30.0, 8: 29.0}
    settings = [
        {"logprobs": 5},
        {},
        {"logprobs": 0, "temperature": 2.0, "seed": 1, "presence_penalty": 3.0},
        {"logprobs": 2, "logit_bias": repetition_bias, "frequency_penalty": 0.3},
    ]
    generations = [
        model.generate_ids(PROMPT[i:], 30, **options) for i, options in enumerate(settings)
    ]
    list(zip(*generations))
    for i, (generation, options) in enumerate(zip(generations, settings)):
        completion = generation.result()
        if "logprobs" not in options:
            assert completion.logprobs is completion.top_logprobs is None
            continue
        rows = compute_reference_logprobs("llama", PROMPT[i:] + completion.token_ids)[-31:-1]
        assert_logprobs(
            rows,
            completion.token_ids,
            completion.logprobs,
            completion.top_logprobs,
            options["logprobs"],
        )
    assert bool(completion.usage.accepted_tokens) == bool(draft)


def test_deltas_include_logprobs():
    generation = load_tiny_model().generate("The quick", 12, logprobs=2)
    deltas = list(generation.deltas())
    completion = generation.result()
    assert [x for delta in deltas for x in delta.logprobs] == completion.logprobs
    assert [x for delta in deltas for x in delta.top_logprobs] == completion.top_logprobs
    assert len(completion.logprobs) == len(completion.token_ids) == 12


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_are_returned_for_cached_prompt(max_tokens):
    model = load_tiny_model()
    list(model.generate_ids(PROMPT, 1))
    for completion in model.generate_batch(
        [PROMPT] * 2, max_tokens, logprobs=3, prompt_logprobs=True
    ):
        rows = compute_reference_logprobs("llama", PROMPT)[:-1]
        assert_logprobs(
            rows, PROMPT[1:], completion.prompt_logprobs, completion.prompt_top_logprobs, 3
        )
        assert len(completion.token_ids) == len(completion.logprobs) == max_tokens


@pytest.mark.many_kernels
@pytest.mark.parametrize("family", ["llama", "qwen35"])
@pytest.mark.parametrize("length", [1, 5, 65])
def test_score_prefills_prompt_once(family, length, device, monkeypatch):
    model = load_tiny_model(family, device, max_batch=3)
    prompt = PROMPT[:length]
    continuations = [[9], [9, 8, 7], [], PROMPT[:60], [VOCABULARY_SIZE - 1, 3], [9]]
    scheduled_requests = []
    execute = ModelRunner.execute

    def record_requests(self, step):
        scheduled_requests.extend(step.requests)
        return execute(self, step)

    monkeypatch.setattr(ModelRunner, "execute", record_requests)
    scores = model.score(prompt, continuations)
    for score, continuation in zip(scores, continuations, strict=True):
        rows = compute_reference_logprobs(family, prompt + continuation)[length - 1 : -1]
        assert score == pytest.approx(
            rows[np.arange(len(continuation)), continuation].sum(), rel=1e-3
        )
    assert scores.dtype == np.float32
    computed_count = sum(request.token_count for request in scheduled_requests)
    assert computed_count == length - 1 + sum(map(len, continuations))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_score_adds_no_special_tokens_to_continuation(family):
    model = load_tiny_model(family)
    prompt_ids = model.tokenizer.encode_prompt("The")
    full_ids = model.tokenizer.encode_prompt("The quick fox")
    expected = model.score(prompt_ids, [full_ids[len(prompt_ids) :]])
    model.reset()  # a cached prefix would change the chunks, and thus the rounding
    assert model.score("The", [" quick fox"]) == expected
    assert model.score("The", []).shape == (0,)


@pytest.mark.parametrize("last_n", [64, 3, 0, -1])
def test_penalties_match_llama_cpp_and_openai_definitions(last_n):
    tiny_model = get_tiny_model("llama")
    bias = {7: 4.0, 8: 3.0, 9: 5.0, PROMPT[-1]: 6.0, 11: -np.inf}
    options = {"repeat_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
    output_ids = list(
        load_tiny_model().generate_ids(PROMPT, 40, logit_bias=bias, repeat_last_n=last_n, **options)
    )
    assert max(Counter(output_ids).values()) > 2
    for index, logits in enumerate(tiny_model.logits(PROMPT + output_ids)[len(PROMPT) - 1 : -1]):
        logits[list(bias)] += list(bias.values())
        text = PROMPT + output_ids[:index]
        for token in set(text if last_n < 0 else text[len(text) - last_n :]):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token, occurrence_count in Counter(output_ids[:index]).items():
            logits[token] -= 0.4 + 0.2 * occurrence_count
        assert logits[output_ids[index]] > logits.max() - 0.01


@pytest.mark.parametrize(
    ("invalid_options", "message"),
    [
        ({"logprobs": -1}, "logprobs must be at least 0"),
        ({"logprobs": True}, "logprobs must be an integer"),
        ({"logprobs": 101}, "at most 100"),
        ({"logit_bias": {VOCABULARY_SIZE: 1}}, "is out of range"),
        ({"logit_bias": {"7": 1}}, "map token ids"),
        ({"logit_bias": {7: float("nan")}}, "NaN"),
        ({"repeat_penalty": 0}, "repeat_penalty must be between"),
        ({"repeat_penalty": 1e-40}, "repeat_penalty must be between"),
        ({"repeat_penalty": 1e40}, "repeat_penalty must be between"),
        ({"presence_penalty": float("inf")}, "finite"),
        ({"frequency_penalty": "1"}, "a number"),
    ],
)
def test_invalid_options_raise(invalid_options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_tiny_model().generate_ids(PROMPT, **invalid_options)
