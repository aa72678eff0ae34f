"""The embeddings and rerank routes, on a server with several models."""

import numpy as np
import openai
import pytest
from served_models import GREETING_MESSAGES, SERVER_FLAGS, send_request
from tiny_encoders import get_tiny_encoder

import quantlane as ql

TEXTS = ["The quick brown fox", "naïve", "What is the capital of France?"]


@pytest.fixture(scope="module")
def server_and_log(start_server):
    names = "bert", "bert-reranker", "bert-classifier"
    sources = [f"{name}={get_tiny_encoder(name).to_gguf()}" for name in names]
    with start_server(*sources, *SERVER_FLAGS) as started_server:
        yield started_server


def test_embeddings_match_reference(client):
    def request_embeddings(texts, **fields):
        response = lenient_client.embeddings.create(model="bert", input=texts, **fields)
        assert [item.index for item in response.data] == list(range(len(response.data)))
        return np.array([item.embedding for item in response.data]), response.usage.prompt_tokens

    # The client requests base64 by default, which its own strict validation rejects.
    lenient_client = client.copy(_extra_kwargs={"_strict_response_validation": False})
    encoder = get_tiny_encoder("bert")
    expected = encoder.embed(TEXTS)
    token_ids = encoder.tokenizer(TEXTS).input_ids
    for vectors, token_count in (
        request_embeddings(TEXTS),
        request_embeddings(TEXTS, encoding_format="float"),
        request_embeddings(token_ids),
    ):
        np.testing.assert_allclose(vectors, expected, atol=2e-3)
        assert token_count == sum(map(len, token_ids))
    for single_input in TEXTS[0], token_ids[0]:
        np.testing.assert_allclose(request_embeddings(single_input)[0], expected[:1], atol=2e-3)
    expected_truncated = expected[:, :16] / np.linalg.norm(expected[:, :16], axis=1, keepdims=True)
    np.testing.assert_allclose(
        request_embeddings(TEXTS, dimensions=16)[0], expected_truncated, atol=5e-3
    )
    assert request_embeddings("fox " * 5000, extra_body={"truncate": True})[0].shape == (1, 128)
    for texts, fields, expected_message in [
        (TEXTS, {"dimensions": 129}, "embedding size of 128"),
        (["Hi", "fox " * 5000], {}, "text 1"),
        ([], {}, "input"),
        (["Hi"] * 2049, {}, "2048"),
        (["a" * 4097] * 2048, {}, "at most 8,388,608"),
    ]:
        with pytest.raises(openai.BadRequestError, match=expected_message):
            request_embeddings(texts, **fields)


def test_ids_without_special_tokens_are_rejected(client):
    token_ids = get_tiny_encoder("bert").tokenizer(TEXTS[0]).input_ids
    tiktoken_ids = [791, 4062, 14198, 39935]
    for invalid_ids in tiktoken_ids, token_ids[1:], token_ids[:-1], []:
        with pytest.raises(
            openai.BadRequestError, match=r"input\.1: .*check_embedding_ctx_length=False"
        ):
            client.embeddings.create(model="bert", input=[token_ids, invalid_ids])


def test_rerank_limit_counts_query_for_each_document(server):
    fields = {"query": "a" * 4096, "documents": ["a"] * 2048, "truncate": True}
    response = send_request(server.url, "/v1/rerank", fields)
    assert response.status == 400 and "at most 8,388,608" in response.body["error"]["message"]


def test_rerank_returns_top_documents_by_score(server):
    model = ql.load_model(get_tiny_encoder("bert-reranker").to_gguf(), "cpu", None, "exact")
    scores = model.rerank("fox", TEXTS)
    fields = {"query": "fox", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    options = {"top_n": 2, "return_documents": True}
    body = send_request(server.url, "/v1/rerank", fields | options).body
    assert body["model"] == "bert-reranker" and body["usage"]["total_tokens"] > 10
    assert body["results"] == [
        {
            "index": i,
            "relevance_score": pytest.approx(scores[i], abs=1e-3),
            "document": {"text": TEXTS[i]},
        }
        for i in np.argsort(-scores)[:2]
    ]
    assert len(send_request(server.url, "/v1/rerank", fields).body["results"]) == 3


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_with_texts_uses_tei_format(route, server):
    def request_ranking(**fields):
        return send_request(server.url, route, {"query": "fox"} | fields)

    results = request_ranking(documents=TEXTS).body["results"]
    expected = [{"index": item["index"], "score": item["relevance_score"]} for item in results]
    assert request_ranking(texts=TEXTS).body == expected
    assert request_ranking(texts=TEXTS, return_text=True, raw_scores=False).body == [
        item
        | {"score": pytest.approx(1 / (1 + np.exp(-item["score"]))), "text": TEXTS[item["index"]]}
        for item in expected
    ]
    for invalid_fields in {}, {"texts": []}, {"texts": TEXTS, "documents": TEXTS}:
        assert request_ranking(**invalid_fields).status == 400


def test_unsupported_task_is_rejected(client):
    with pytest.raises(
        openai.BadRequestError, match="bert does not support the task generate, only embed"
    ):
        client.chat.completions.create(model="bert", messages=GREETING_MESSAGES)


def test_rerank_rejects_multi_label_classifier(server):
    fields = {"model": "bert-classifier", "query": "fox", "documents": TEXTS}
    response = send_request(server.url, "/v1/rerank", fields)
    assert response.status == 400 and "returns 3 scores" in response.body["error"]["message"]
