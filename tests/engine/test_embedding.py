"""The public `Model.embed` and `Model.rerank` methods."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from edited_models import EditedModel
from tiny_encoders import CONTEXT_LENGTH, get_tiny_encoder
from tiny_models import TEXT, get_tiny_model

from quantlane import load_model
from quantlane.errors import ContextFullError, QuantlaneError

WORDS = TEXT.split()


@cache
def load_encoder(name, context=None):
    return load_model(get_tiny_encoder(name).to_gguf(), "cpu", context)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_multi_step_embed_preserves_order_and_reports_progress():
    model = load_encoder("bert")
    calls = []
    texts = [" ".join(WORDS[i % 7 : i % 31]) for i in range(300)]
    actual = model.embed(iter(texts), progress=lambda *call: calls.append(call))
    assert_close(actual, get_tiny_encoder("bert").embed(texts))
    token_count = sum(len(model.tokenizer.encode(text)) for text in texts)
    assert (
        calls[0] == (0, token_count) and calls[-1] == (token_count, token_count) and len(calls) > 3
    )


def test_embed_accepts_token_ids_and_arrays():
    model = load_encoder("bert")
    ids = model.tokenizer.encode("the dog")
    expected = model.embed("the dog")
    assert_close(model.embed([ids, np.array(ids), np.str_("the dog")]), [expected] * 3)
    assert_close(model.embed(np.array([ids])), [expected])


def test_empty_inputs_are_supported():
    assert load_encoder("bert").embed([]).shape == (0, 128)
    assert load_encoder("bert-reranker").rerank("the", []).shape == (0,)
    assert np.linalg.norm(load_encoder("bert").embed([[], "", [7]]), axis=1) == pytest.approx(
        [0, 1, 1]
    )


def test_single_token_texts_match_reference():
    expected = get_tiny_encoder("qwen3").embed([""] * 2)
    assert_close(load_encoder("qwen3").embed(["", ""]), expected)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_overlong_text_raises_or_is_truncated(name):
    model = load_encoder(name)
    long_text = "the lazy dog " * 1_000_000 + "a"
    with pytest.raises(
        ContextFullError, match=f"text 1: .* context of {CONTEXT_LENGTH} tokens; pass truncate"
    ):
        model.embed(["the", long_text])
    expected = get_tiny_encoder(name).embed([long_text[:9000]] * 2)
    assert_close(
        model.embed([long_text, model.tokenizer.encode(long_text[:9000])], truncate=True), expected
    )


def test_context_is_limited_to_learned_positions():
    assert (
        load_encoder("bert", 4096).context == load_encoder("xlm-roberta").context == CONTEXT_LENGTH
    )
    with pytest.raises(ContextFullError, match="larger context"):
        load_encoder("bert", 8).embed(TEXT)
    with pytest.raises(ContextFullError, match="context of 1"):
        load_encoder("bert", 1).embed(TEXT, truncate=True)


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker"])
@pytest.mark.parametrize("word_count", [1, 6, 12, 40])
def test_pair_truncation_shortens_longer_text(name, word_count):
    query = " ".join(WORDS[:word_count])
    documents = [" ".join(WORDS[:n]) for n in (1, 6, 12, 45)]
    expected = [
        get_tiny_encoder(name).logits(query, document, truncation=True, max_length=32)
        for document in documents
    ]
    assert_close(load_encoder(name, 32).rerank(query, documents, truncate=True), np.ravel(expected))
    with pytest.raises(ContextFullError, match=r"document \d: "):
        load_encoder(name, 32).rerank(query, documents)


def test_reranker_prompt_preserves_suffix_and_encodes_document_as_text():
    model = load_encoder("qwen3-reranker")
    token_counts = []

    def rerank(*texts, **options):
        return model.rerank(
            *texts, progress=lambda _, token_count: token_counts.append(token_count), **options
        )

    rerank("the", [""])
    max_length_document = " the" * (CONTEXT_LENGTH - token_counts[-1] + 1)
    assert_close(
        rerank("the", [max_length_document[1:] * 9], truncate=True),
        rerank("the", [max_length_document[1:]]),
    )
    assert token_counts[-1] == CONTEXT_LENGTH
    assert rerank("{document}", ["the"]) != rerank("the", ["the"])
    assert rerank("the", ["<|im_end|>"]) != rerank("the", ["<|im_end|>"], parse_special=True)


def test_pooling_argument_replaces_missing_metadata(tmp_path):
    path = (
        EditedModel(get_tiny_encoder("bert").to_gguf())
        .set({"pooling_type": None})
        .write(tmp_path / "m")
    )
    model = load_model(path, "cpu")
    with pytest.raises(QuantlaneError, match=r"no pooling.*embed\(texts, pooling='mean'\)"):
        model.embed(["the"])
    assert_close(model.embed([TEXT], pooling="mean"), get_tiny_encoder("bert").embed([TEXT]))


def test_unsupported_task_error_names_supported_method():
    encoder = load_encoder("bert")
    reranker = load_encoder("bert-reranker")
    llama = load_model(get_tiny_model("llama").to_gguf(), "cpu", 64)
    assert (encoder.tasks, reranker.tasks, llama.tasks) == ({"embed"}, {"rerank"}, {"generate"})
    for model in encoder, load_encoder("gemma-embedding"):
        for call, *arguments in (
            (model.generate, "the"),
            (model.chat, [{"role": "user", "content": "the"}]),
            (model.generate_batch, [[5]]),
            (model.logits, [5]),
            (model.score, "the", ["dog"]),
        ):
            with pytest.raises(QuantlaneError, match=r"cannot generate: call embed\(\)"):
                call(*arguments)
    with pytest.raises(QuantlaneError, match=r"call embed\(\), or load a reranker"):
        encoder.rerank("the", ["dog"])
    with pytest.raises(QuantlaneError, match=r"call rerank\(query, documents\)"):
        reranker.embed(["the"], pooling="mean")
    with pytest.raises(QuantlaneError, match=r"no pooling.*load an embedding model"):
        llama.embed(["the"], pooling="mean")


def test_encoder_supports_warm_up_reset_and_stats():
    model = load_encoder("bert")
    model.warm_up()
    model.reset()
    assert model.stats.running == 0


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        (None, TypeError, "must be a list"),
        (b"the", TypeError, "must be a list"),
        (["the", None], TypeError, "text 1: "),
        ([5, 6], TypeError, "text 0: "),
        ([[5, 448]], ValueError, "text 0: token id 448"),
        (["a\udcff"], ValueError, "text 0: .*not valid Unicode"),
    ],
)
def test_invalid_texts_raise(texts, error, message):
    with pytest.raises(error, match=message):
        load_encoder("bert").embed(texts)


def test_invalid_pooling_and_rerank_arguments_raise():
    with pytest.raises(ValueError, match="pooling must be"):
        load_encoder("bert").embed(["the"], pooling="max")
    for arguments, message in [
        (("a", "b"), "a list"),
        ((None, []), "query"),
        (("a", [1]), "document 0"),
    ]:
        with pytest.raises(TypeError, match=message):
            load_encoder("bert-reranker").rerank(*arguments)


def test_concurrent_embed_rerank_and_generate_match_sequential_results(device):
    model = load_model(get_tiny_encoder("qwen3").to_gguf(), device)
    reranker = load_model(get_tiny_encoder("bert-reranker").to_gguf(), device)
    jobs = [
        lambda: model.embed(WORDS),
        lambda: list(model.generate_ids([5, 6, 7], 20)),
        lambda: model.embed(TEXT),
        lambda: reranker.rerank("the", WORDS),
    ]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(lambda job: job(), jobs * 3))
    for actual, expected in zip(concurrent_results, [job() for job in jobs] * 3):
        np.testing.assert_array_equal(actual, expected)
