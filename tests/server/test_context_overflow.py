"""An oversized prompt gets the error that each agent client matches."""

import json
import re

import pytest
from fastapi.testclient import TestClient

from quantlane.server import create_app

LITELLM_SUBSTRING = "this model's maximum context length is"
CLAUDE_CODE_PATTERN = re.compile(r"prompt is too long[^0-9]*(\d+)\s*tokens?\s*>\s*(\d+)")
ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]


@pytest.fixture
def send_prompt(local_model):
    def send_repeated_text(route, repeat_count, **fields):
        text = "∑ " * repeat_count
        fields |= {"messages": [{"role": "user", "content": text}], "input": text}
        fields |= {"prompt": text} if route == "/v1/completions" else {}
        return client.post(route, json=fields | {"max_tokens": 1})

    client = TestClient(create_app({"m": local_model}))
    return send_repeated_text


@pytest.mark.parametrize("route", ROUTES)
def test_error_has_token_counts_and_known_phrases(route, send_prompt):
    response = send_prompt(route, 200)
    message = response.json()["error"]["message"]
    token_count, context_length = map(int, CLAUDE_CODE_PATTERN.match(message).groups())
    assert response.status_code == 400 and token_count > context_length == 512
    assert f"{LITELLM_SUBSTRING} 512 tokens" in message.lower()


@pytest.mark.parametrize("route", ROUTES)
def test_prompt_rejected_before_tokenization_has_known_phrases(route, send_prompt):
    message = send_prompt(route, 100_000).json()["error"]["message"]
    assert message.startswith("prompt is too long") and LITELLM_SUBSTRING in message


def test_responses_stream_reports_overflow_as_failed_event(send_prompt):
    response = send_prompt("/v1/responses", 200, stream=True)
    last_event = json.loads(response.text.rpartition("data: ")[2])
    assert response.status_code == 200 and last_event["type"] == "response.failed"
    assert last_event["response"]["error"]["code"] == "context_length_exceeded"
    for route in "/v1/chat/completions", "/v1/messages":
        assert send_prompt(route, 200, stream=True).status_code == 400
