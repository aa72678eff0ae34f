"""Server defaults for sampling, reasoning and template variables, and their overrides."""

from unittest import mock

import pytest
from fastapi.testclient import TestClient
from served_models import GREETING_MESSAGES, SERVER_FLAGS, send_request

from quantlane.cli import main
from quantlane.server import create_app

CHAT_ROUTE = "/v1/chat/completions"
SAMPLING_DEFAULTS = {"temperature": 0.3, "top_k": 5, "top_p": 0.5, "min_p": 0.2}
SAMPLING_DEFAULTS |= {"repeat_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 0.5}


@pytest.fixture
def get_chat_options(local_model, monkeypatch):
    def send_chat_request(defaults, **fields):
        client = TestClient(create_app({"m": local_model}, defaults=defaults))
        body = {"messages": GREETING_MESSAGES, "max_tokens": 0} | fields
        assert client.post(CHAT_ROUTE, json=body).status_code == 200
        return local_model.chat.call_args.kwargs

    monkeypatch.setattr(local_model, "chat", mock.Mock(wraps=local_model.chat))
    return send_chat_request


def test_request_overrides_sampling_defaults_with_neutral_values(get_chat_options):
    options = get_chat_options(SAMPLING_DEFAULTS, temperature=None)
    assert options.items() >= SAMPLING_DEFAULTS.items()
    fields = dict.fromkeys(SAMPLING_DEFAULTS, 0) | {"top_p": 1, "repeat_penalty": 1}
    assert get_chat_options(SAMPLING_DEFAULTS, **fields).items() >= fields.items()


@pytest.mark.parametrize(
    ("fields", "expected_budget"),
    [
        ({}, 7),
        ({"reasoning_budget": 0}, 0),
        ({"reasoning_budget": -1}, None),
        ({"reasoning_budget_tokens": 9}, 9),
        ({"thinking_budget_tokens": 9}, 9),
        ({"thinking_token_budget": 9}, 9),
    ],
    ids=str,
)
def test_request_overrides_default_budget(fields, expected_budget, get_chat_options):
    options = get_chat_options({"reasoning_budget": 7}, **fields)
    assert options.get("reasoning_budget") == expected_budget


@pytest.mark.parametrize(
    ("default_effort", "fields", "expected_variables"),
    [
        ("low", {}, {"enable_thinking": True, "reasoning_effort": "low"}),
        ("none", {}, {"enable_thinking": False, "reasoning_effort": "none"}),
        (
            "none",
            {"reasoning_effort": "high"},
            {"enable_thinking": True, "reasoning_effort": "high"},
        ),
        ("none", {"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        (
            "none",
            {"chat_template_kwargs": {"reasoning_effort": "low"}},
            {"reasoning_effort": "low"},
        ),
        ("low", {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        (None, {"chat_template_kwargs": {"mood": "sad"}}, {"mood": "sad"}),
    ],
    ids=str,
)
def test_request_overrides_default_variables(
    default_effort, fields, expected_variables, get_chat_options
):
    defaults = {"reasoning_effort": default_effort, "chat_template_kwargs": {"mood": "calm"}}
    variables = get_chat_options(defaults, **fields)["variables"]
    assert variables == {"mood": "calm"} | expected_variables


def test_flags_apply_to_every_protocol(model_paths, start_server):
    flags = ["--temp", 0, "--reasoning-budget", 1, "--chat-template-kwargs", '{"mood": "calm"}']
    with start_server(model_paths["scripted"], *SERVER_FLAGS, "-c", 512, *flags) as (server, _):
        fields = {"messages": GREETING_MESSAGES, "max_tokens": 5}
        message = send_request(server.url, CHAT_ROUTE, fields).body["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm,", "Well, é.")
        body = send_request(server.url, "/v1/responses", {"input": "Hi"}).body
        assert body["output"][0]["content"][0]["text"] == "Hm,"
        fields["thinking"] = {"type": "adaptive"}
        body = send_request(server.url, "/v1/messages", fields).body
        assert body["content"][0]["thinking"] == "Hm,"
        default_count, overridden_count = (
            send_request(server.url, "/v1/messages/count_tokens", fields | overrides).body
            for overrides in ({}, {"chat_template_kwargs": {"mood": ""}})
        )
        assert default_count["input_tokens"] > overridden_count["input_tokens"]
        continued_messages = [*GREETING_MESSAGES, {"role": "assistant", "content": "Well"}]
        for route in CHAT_ROUTE, "/v1/messages", "/v1/completions":
            fields = {"messages": continued_messages, "prompt": "Hi", "max_tokens": 2}
            assert send_request(server.url, route, fields).status == 200


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--top-p", "2"),
        ("--temperature", "nan"),
        ("--reasoning-effort", "extreme"),
        ("--reasoning-budget", "-2"),
        ("--chat-template-kwargs", "{"),
        ("--chat-template-kwargs", "[]"),
        ("--chat-template-kwargs", '{"chat_template": ""}'),
    ],
)
def test_invalid_default_fails_before_loading(flag, value, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "./absent.gguf", "--port", "0", flag, value])
    assert f"{flag} is" in capsys.readouterr().err


def test_unknown_default_is_rejected(local_model):
    with pytest.raises(ValueError, match="temprature"):
        create_app({"m": local_model}, defaults={"temprature": 0})
