"""Request validation, size limits and access control."""

import json
import random
import socket
from contextlib import closing

import pytest
import soak
from served_models import GREETING_MESSAGES, SERVER_FLAGS, TOOLS, open_connection, send_request

CHAT_ROUTE = "/v1/chat/completions"
RESPONSES_ROUTE = "/v1/responses"
MESSAGES_ROUTE = "/v1/messages"
VALID_REQUEST = {
    "model": "tiny",
    "messages": GREETING_MESSAGES,
    "input": "Hi",
    "prompt": "Hi",
    "max_tokens": 2,
}
IMAGE_URL = "data:image/png;base64,AAAA"
APP_ORIGIN = "https://app.example"


def make_user_messages(*content_parts):
    return [{"role": "user", "content": list(content_parts)}]


def get_valid_request(route):
    return {"input": "Hi", "max_output_tokens": 2} if route == RESPONSES_ROUTE else VALID_REQUEST


@pytest.mark.parametrize(
    ("route", "fields", "expected_message"),
    [
        (
            CHAT_ROUTE,
            {
                "messages": make_user_messages(
                    {"type": "image_url", "image_url": {"url": IMAGE_URL}}
                )
            },
            "image_url",
        ),
        (CHAT_ROUTE, {"messages": [{"role": "<|im_end|>", "content": "Hi"}]}, "messages.0.role"),
        (CHAT_ROUTE, {"messages": []}, "messages"),
        (CHAT_ROUTE, {"messages": [{"role": "user"}]}, "message 0 requires a 'content' field"),
        (CHAT_ROUTE, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT_ROUTE, {"web_search_options": {}}, "web_search_options"),
        (CHAT_ROUTE, {"tools": [{"type": "shell"}]}, "'shell'"),
        (CHAT_ROUTE, {"tool_choice": "required"}, "tool_choice"),
        (
            CHAT_ROUTE,
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "h"}}},
            "'h'",
        ),
        (CHAT_ROUTE, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT_ROUTE, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT_ROUTE, {"mirostat": 2}, "mirostat"),
        (CHAT_ROUTE, {"n": 129}, "at most 128"),
        (CHAT_ROUTE, {"temperature": -1}, "temperature"),
        (CHAT_ROUTE, {"repeat_penalty": 1e-40}, "repeat_penalty"),
        (CHAT_ROUTE, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT_ROUTE, {"stop": ["x" * 257]}, "stop.0"),
        (CHAT_ROUTE, {"logit_bias": {"999999": 1}}, "999999"),
        (CHAT_ROUTE, {"grammar": "root ::= ("}, "grammar"),
        (CHAT_ROUTE, {"response_format": {"type": "json_schema"}}, "requires a schema"),
        (CHAT_ROUTE, {"json_schema": {"const": "a" * (1 << 18)}}, "at most 262,144"),
        ("/v1/completions", {"suffix": "end"}, "suffix"),
        ("/v1/completions", {"prompt": [1, 999999]}, "999999"),
        ("/v1/completions", {"prompt": ["Hi"] * 65, "n": 2}, "at most 128"),
        (
            RESPONSES_ROUTE,
            {"input": make_user_messages({"type": "input_image", "image_url": IMAGE_URL})},
            "input_image",
        ),
        (RESPONSES_ROUTE, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (RESPONSES_ROUTE, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES_ROUTE, {"tools": [{"type": "local_shell"}]}, "local_shell"),
        (
            MESSAGES_ROUTE,
            {"messages": make_user_messages({"type": "image", "source": {}})},
            "'image'",
        ),
        (MESSAGES_ROUTE, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES_ROUTE, {"max_tokens": None}, "max_tokens"),
        ("/v1/embeddings", {}, "tiny does not support the task embed"),
        ("/detokenize", {"tokens": [999999]}, "999999"),
    ],
)
def test_invalid_field_returns_400_with_field_name(route, fields, expected_message, server):
    status, body, _ = send_request(
        server.url, route, get_valid_request(route) | fields | {"stream": True}
    )
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert expected_message in body["error"]["message"]
    assert body.get("type") == ("error" if route == MESSAGES_ROUTE else None)


def test_schema_violation_after_generation_returns_400(server):
    schema = {"const": [1, 1], "uniqueItems": True}
    status, body, _ = send_request(
        server.url, CHAT_ROUTE, VALID_REQUEST | {"json_schema": schema, "max_tokens": 20}
    )
    assert status == 400 and "uniqueItems" in body["error"]["message"]


def test_fuzzed_fields_cause_no_server_error(server):
    rng = random.Random(0)
    statuses = set()
    for _ in range(300):
        route, body = soak.generate_valid_request(rng)
        status, response_body, _ = send_request(server.url, route, soak.corrupt_body(body, rng))
        assert "server_error" not in str(response_body) and "api_error" not in str(response_body)
        statuses.add(status)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("body", "status", "expected_message"),
    [
        (b"", 400, "not valid Unicode JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"temperature": NaN}', 400, "not valid Unicode JSON"),
        (b'{"prompt": "\\ud83d"}', 400, "not valid Unicode JSON"),
        ('{"prompt": "é"}'.encode("latin-1"), 400, "Unicode"),
        (b'{"a": %b}' % (b"[" * 64 + b"]" * 64), 400, "depth of 64"),
        (b"[" * 100_000, 400, "recursion limit"),
        (b'{"a": [%b0]}' % (b"0," * 500_000), 413, "500,000 JSON values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_body_is_rejected(body, status, expected_message, server):
    response = send_request(server.url, "/v1/completions", body)
    assert response.status == status and expected_message in response.body["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_body_accepts_bom_utf16_and_form_content_type(encoding, server, local_model):
    body = '{\r\n"content": "naïve"\r\n}\r\n'.encode(encoding)
    response = send_request(
        server.url, "/tokenize", body, Content_Type="application/x-www-form-urlencoded"
    )
    assert response.body == {"tokens": local_model.tokenizer.encode("naïve")}


def test_oversized_body_returns_413(server):
    status, body, _ = send_request(server.url, MESSAGES_ROUTE, b"", Content_Length=str(17 << 20))
    assert (status, body["error"]["type"]) == (413, "request_too_large")
    assert send_request(server.url, CHAT_ROUTE, iter([b" " * (16 << 20), b" "])).status == 413
    for route in "/tokenize", f"{MESSAGES_ROUTE}/count_tokens":
        assert send_request(server.url, route, b"", Content_Length=str(3 << 20)).status == 413


def test_unknown_route_or_method_is_rejected(server):
    for route, status in ("/v1/files", 404), ("/docs", 404), (CHAT_ROUTE, 405):
        response = send_request(server.url, route)
        assert response.status == status and route in response.body["error"]["message"]


def test_request_cannot_reference_files_or_urls(server, model_paths, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": 1}')
    (grammar := tmp_path / "grammar.gbnf").write_text('root ::= "a"')
    assert (
        send_request(
            server.url, CHAT_ROUTE, VALID_REQUEST | {"model": str(model_paths["tiny"])}
        ).status
        == 404
    )
    assert (
        send_request(server.url, CHAT_ROUTE, VALID_REQUEST | {"grammar": str(grammar)}).status
        == 400
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in schema.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/":
            request = VALID_REQUEST | {"json_schema": {"$ref": address}}
            assert send_request(server.url, CHAT_ROUTE, request).status == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_disallowed_origin_or_host_returns_403(server):
    for origin in APP_ORIGIN, "null", "http://localhost:3000":
        headers = {"Origin": origin, "Content_Type": "text/plain"}
        assert send_request(server.url, CHAT_ROUTE, VALID_REQUEST, **headers).status == 403
        preflight_response = send_request(
            server.url,
            CHAT_ROUTE,
            None,
            "OPTIONS",
            Origin=origin,
            Access_Control_Request_Method="POST",
        )
        assert (
            preflight_response.status == 403
            and "access-control-allow-origin" not in preflight_response.headers
        )
    for host in "rebound.example:8080", "localhost.example", "127.0.0.1.example":
        assert send_request(server.url, "/v1/models", Host=host).status == 403
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert send_request(server.url, CHAT_ROUTE, VALID_REQUEST, **headers).status == 403
    for host in "localhost:8080", "[::1]:8080", "[::1]", "127.0.0.1", "host.docker.internal:80":
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert send_request(server.url, CHAT_ROUTE, VALID_REQUEST, **headers).status == 200


def test_prompts_are_not_logged(server, server_and_log):
    messages = [{"role": "user", "content": "swordfish"}]
    for fields in (
        {},
        {"temperature": "swordfish"},
        {"model": "swordfish"},
        {"grammar": "swordfish"},
    ):
        send_request(
            server.url, f"{CHAT_ROUTE}?q=swordfish", VALID_REQUEST | {"messages": messages} | fields
        )
    send_request(server.url, "/swordfish")
    assert not server.sum_metrics("swordfish")
    _, read_log = server_and_log
    log = read_log()
    assert f"{CHAT_ROUTE} 200: 2 tokens" in log and "swordfish" not in log


def test_api_key_allowed_origin_and_queue_limit_are_enforced(model_paths, start_server):
    flags = [*SERVER_FLAGS, "--allow-origin", f"{APP_ORIGIN}:443/", "--max-queue", 1]
    with start_server(model_paths["tiny"], *flags, QUANTLANE_API_KEY="sesame") as (
        server,
        read_log,
    ):
        url = server.url
        auth_headers = {"Authorization": "Bearer sesame"}
        for route in "/v1/models", "/metrics", "/tokenize", CHAT_ROUTE, "/health/", "/absent":
            for invalid_headers in {}, {"Authorization": "Bearer sésame"}, {"x_api_key": "sesam"}:
                assert (
                    send_request(url, route, **invalid_headers).body["error"]["code"]
                    == "invalid_api_key"
                )
        response = send_request(url, MESSAGES_ROUTE, VALID_REQUEST)
        assert (response.status, response.body["error"]["type"]) == (401, "authentication_error")
        assert send_request(url, "/health").status == 200
        assert send_request(url, MESSAGES_ROUTE, VALID_REQUEST, x_api_key="sesame").status == 200
        assert (
            send_request(url, CHAT_ROUTE, VALID_REQUEST | {"model": "gpt-4o"}, **auth_headers).body[
                "model"
            ]
            == "tiny"
        )

        preflight_headers = {
            "Access_Control_Request_Method": "POST",
            "Access_Control_Request_Headers": "authorization",
        }
        for response in (
            send_request(url, CHAT_ROUTE, None, "OPTIONS", Origin=APP_ORIGIN, **preflight_headers),
            send_request(
                url,
                CHAT_ROUTE,
                VALID_REQUEST,
                Origin=APP_ORIGIN,
                Host="app.example",
                **auth_headers,
            ),
        ):
            assert (response.status, response.headers["access-control-allow-origin"]) == (
                200,
                APP_ORIGIN,
            )
        assert (
            send_request(
                url, CHAT_ROUTE, VALID_REQUEST, Origin="https://other.example", **auth_headers
            ).status
            == 403
        )

        with closing(open_connection(url)) as connection:
            long_request = VALID_REQUEST | {
                "n": 2,
                "max_tokens": None,
                "temperature": 0,
                "stream": True,
            }
            connection.request("POST", CHAT_ROUTE, json.dumps(long_request), auth_headers)
            assert connection.getresponse().status == 200
            response = send_request(url, MESSAGES_ROUTE, VALID_REQUEST, **auth_headers)
            assert (response.status, response.body["error"]["type"]) == (429, "rate_limit_error")
            assert response.headers["retry-after"] and send_request(url, "/health").status == 200
        assert "sesame" not in read_log()
