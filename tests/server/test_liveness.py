"""Pings in idle streams, and the status of /health."""

import asyncio
import json
import signal
import socket
import threading
from contextlib import closing
from unittest import mock

import pytest
from fastapi.testclient import TestClient
from served_models import GREETING_MESSAGES, open_connection, send_request

import quantlane as ql
from quantlane.engine.runner.model_runner import ModelRunner
from quantlane.server import create_app, launcher, request_context

CHAT_ROUTE = "/v1/chat/completions"
FIELDS = {"messages": GREETING_MESSAGES, "input": "Hi", "temperature": 0}
FIELDS |= {"max_tokens": 3, "max_output_tokens": 16}


def stream_response(app, route, fields, on_chunk):
    """Call the ASGI application directly, since `TestClient` buffers the whole response."""
    messages = [{"type": "http.request", "body": json.dumps(fields | {"stream": True}).encode()}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        if message.get("body"):
            on_chunk(message["body"])

    scope = {"type": "http", "scheme": "http", "method": "POST", "path": route}
    scope |= {"headers": [], "query_string": b""}
    asyncio.run(app(scope, receive, send))


@pytest.mark.parametrize(
    ("route", "fields", "last_event"),
    [
        (CHAT_ROUTE, {}, b"[DONE]"),
        (CHAT_ROUTE, {"n": 3}, b"[DONE]"),
        ("/v1/completions", {"prompt": "Hi"}, b"[DONE]"),
        ("/v1/messages", {}, b"message_stop"),
        ("/v1/responses", {}, b"response.incomplete"),
    ],
)
def test_stream_sends_pings_while_engine_is_busy(
    route, fields, last_event, local_model, monkeypatch
):
    chunks = []
    resume_event = threading.Event()
    execute_step = ModelRunner.execute

    def execute_after_pings(runner, step):
        assert resume_event.wait(60)
        return execute_step(runner, step)

    def record_chunk(chunk):
        chunks.append(chunk)
        if len(chunks) == 4:  # only the first can be the start of the response
            resume_event.set()

    monkeypatch.setattr(request_context, "_PING_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(ModelRunner, "execute", execute_after_pings)
    stream_response(create_app({"m": local_model}), route, FIELDS | fields, record_chunk)
    assert all(b"ping" in chunk or b"in_progress" in chunk for chunk in chunks[1:4])
    assert last_event in b"".join(chunks[4:])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error_type", "expected_status"),
    [(ql.DeviceError, 503), (ql.OutOfMemoryError, 200), (ql.QuantlaneError, 200)],
)
def test_health_is_503_from_device_error_until_success(
    error_type, expected_status, stream, local_model
):
    client = TestClient(create_app({"m": local_model}))
    with mock.patch.object(ModelRunner, "execute", side_effect=error_type("injected")):
        assert "injected" in client.post(CHAT_ROUTE, json=FIELDS | {"stream": stream}).text
        client.post(CHAT_ROUTE, json=FIELDS | {"max_tokens": 0})
    assert client.get("/health").status_code == expected_status
    assert client.post(CHAT_ROUTE, json=FIELDS).status_code == 200
    assert client.get("/health").status_code == 200


def test_health_is_503_after_device_error_in_embedding(local_model, monkeypatch):
    monkeypatch.setattr(local_model, "tasks", {"embed"})
    monkeypatch.setattr(local_model, "embed", mock.Mock(side_effect=ql.DeviceError("injected")))
    client = TestClient(create_app({"m": local_model}))
    assert client.post("/v1/embeddings", json={"input": "Hi"}).status_code == 500
    assert client.head("/health").status_code == 503


def test_health_is_503_during_startup_and_other_requests_wait(local_model, monkeypatch):
    monkeypatch.setattr(launcher, "_configure_interpreter", lambda: None)
    statuses = []

    def load_app():
        connection.request("GET", "/v1/models")
        statuses.append(send_request(url, "/health").status)
        return create_app({"m": local_model})

    def check_ready_and_interrupt():
        statuses.extend([connection.getresponse().status, send_request(url, "/health").status])
        signal.raise_signal(signal.SIGINT)

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    # A background job inherits an ignored SIGINT.
    sigint_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with closing(open_connection(url)) as connection, pytest.raises(KeyboardInterrupt):
            launcher.run_server(load_app, check_ready_and_interrupt, listener, 5)
    signal.signal(signal.SIGTERM, sigterm_handler)
    signal.signal(signal.SIGINT, sigint_handler)
    assert statuses == [503, 200, 200]
