"""The Completions API, including the requests that evaluation harnesses send."""

import numpy as np
import pytest
import scipy.special

GREEDY_REQUEST = {"model": "tiny", "temperature": 0}
# The OpenAI client deprecates this API.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PROMPT = "The naïve fox 你好 ∑"


@pytest.fixture
def create_completion(client):
    """Disable strict validation, which rejects a null first logprob and a null finish_reason."""
    lenient_client = client.copy(_extra_kwargs={"_strict_response_validation": False})
    return lambda prompt, **fields: lenient_client.completions.create(
        prompt=prompt, **GREEDY_REQUEST | fields
    )


def test_prompt_accepts_text_token_ids_and_batches(client, create_completion, local_model):
    texts = [PROMPT, "What is"]
    token_ids = [local_model.tokenizer.encode_prompt(text) for text in texts]
    expected = [completion.text for completion in local_model.generate_batch(texts, 16)]
    assert client.completions.create(prompt=PROMPT, **GREEDY_REQUEST).choices[0].text == expected[0]
    assert create_completion(token_ids[0]).choices[0].text == expected[0]
    for prompts in texts, token_ids:
        response = create_completion(prompts, n=2)
        assert [choice.text for choice in response.choices] == [expected[i // 2] for i in range(4)]
        assert response.usage.prompt_tokens == len(token_ids[0] + token_ids[1])
        assert response.usage.completion_tokens == 64
    stopped_choice = create_completion(token_ids[0], stop=expected[0][4:8]).choices[0]
    assert (stopped_choice.text, stopped_choice.finish_reason) == (
        expected[0].split(expected[0][4:8])[0],
        "stop",
    )


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("logprobs", [None, 2])
def test_stream_matches_non_streaming_response(echo, logprobs, create_completion):
    [full_choice] = create_completion(PROMPT, echo=echo, logprobs=logprobs).choices
    stream = create_completion(PROMPT, echo=echo, logprobs=logprobs, stream=True)
    chunks = [event.choices[0] for event in stream]
    assert "".join(chunk.text for chunk in chunks) == full_choice.text
    assert full_choice.text.startswith(PROMPT) == echo and chunks[-1].finish_reason == "length"
    for field in ("tokens", "text_offset") if logprobs else ():
        values = [
            value for chunk in chunks if chunk.logprobs for value in getattr(chunk.logprobs, field)
        ]
        assert values == getattr(full_choice.logprobs, field)


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
@pytest.mark.parametrize("use_token_ids", [False, True])
def test_echo_returns_prompt_logprobs(max_tokens, use_token_ids, create_completion, local_model):
    token_ids = local_model.tokenizer.encode_prompt(PROMPT)
    fields = {"max_tokens": max_tokens, "echo": True, "logprobs": 1}
    [choice] = create_completion(token_ids if use_token_ids else PROMPT, **fields).choices
    token_ids += local_model.generate_ids(token_ids, max_tokens)
    expected_logprobs = scipy.special.log_softmax(local_model.logits(token_ids)[:-1], axis=1)
    actual = choice.logprobs
    assert actual.token_logprobs[0] is actual.top_logprobs[0] is None
    expected = expected_logprobs[np.arange(len(expected_logprobs)), token_ids[1:]]
    np.testing.assert_allclose(actual.token_logprobs[1:], expected, atol=5e-3)
    max_logprobs = [max(candidates.values()) for candidates in actual.top_logprobs[1:]]
    np.testing.assert_allclose(max_logprobs, expected_logprobs.max(axis=1), atol=5e-3)
    for token, offset in zip(actual.tokens[: len(token_ids) - max_tokens], actual.text_offset):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_echo_logprobs_include_generated_eos_token(create_completion):
    [choice] = create_completion(
        [7, 8, 9], max_tokens=1, echo=True, logprobs=1, logit_bias={2: 100}
    ).choices
    assert choice.logprobs.tokens[3:] == ["</s>"]
