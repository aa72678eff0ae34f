"""One client cannot stall or starve another."""

import asyncio
import json
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from served_models import TOOLS, open_connection, send_request
from server.test_process import CHAT_ROUTE, SHORT_REQUEST, serve_in_process

from quantlane.server import create_app, http_protocol, middleware, validation
from quantlane.server.errors import APIError
from quantlane.text import TextStream

ROUTE = f"/llm{CHAT_ROUTE}"
LARGE_REQUEST = SHORT_REQUEST | {"n": 128, "max_tokens": 400, "top_logprobs": 20, "stream": True}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_upload(url, sent_bytes):
    """Send the first `sent_bytes` of a longer body."""
    with closing(open_connection(url)) as connection:
        connection.request("POST", ROUTE, b" " * sent_bytes, {"Content-Length": str(1 << 20)})
        yield connection


def test_unread_stream_is_aborted_after_send_timeout(local_model, monkeypatch):
    monkeypatch.setattr(middleware, "_SEND_TIMEOUT_SECONDS", 0.2)
    app = create_app({"m": local_model}, max_queue=1)
    with serve_in_process(app) as url, closing(open_connection(url)) as connection:
        connection.request("POST", ROUTE, json.dumps(LARGE_REQUEST))
        assert connection.getresponse().status == 200
        wait_until(lambda: not app.state.service.queue_size)
        assert send_request(url, ROUTE, SHORT_REQUEST).status == 200
        assert 'status="499"} 1' in send_request(url, "/llm/metrics").body


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("data", [b"\r\n", b"GET /llm/health HTTP/1.1\r\nHost: 127."])
def test_incomplete_headers_time_out(data, is_reused, local_model, monkeypatch):
    app = create_app({"m": local_model})
    with serve_in_process(app) as url, closing(open_connection(url)) as connection:
        if is_reused:
            connection.request("POST", ROUTE, json.dumps(SHORT_REQUEST))
            assert json.load(connection.getresponse())["choices"]
        monkeypatch.setattr(http_protocol, "_HEADER_TIMEOUT_SECONDS", 0.5)
        connection.send(data)
        assert connection.sock.recv(1) == b""


def test_large_choice_count_does_not_exhaust_queue_or_batch_slots(local_model):
    app = create_app({"m": local_model}, max_queue=128)
    with serve_in_process(app) as url, closing(open_connection(url)) as connection:
        connection.request("POST", ROUTE, json.dumps(LARGE_REQUEST))
        response = connection.getresponse()
        response.read(100_000)
        assert app.state.service.queue_size == 16
        stats = local_model.stats
        assert stats.running + stats.waiting <= local_model.max_batch // 2
        body = send_request(url, ROUTE, SHORT_REQUEST | {"n": 128}).body
        assert [choice["index"] for choice in body["choices"]] == list(range(128))


def test_stalled_upload_does_not_occupy_queue_slot(local_model):
    with serve_in_process(create_app({"m": local_model}, max_queue=1)) as url, ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(start_upload(url, 10))
        assert send_request(url, ROUTE, SHORT_REQUEST).status == 200


def test_stalled_upload_times_out(local_model, monkeypatch):
    monkeypatch.setattr(middleware, "_UPLOAD_TIMEOUT_SECONDS", 0.1)
    with serve_in_process(create_app({"m": local_model})) as url, start_upload(url, 10) as upload:
        response = upload.getresponse()
        assert (response.status, response.will_close) == (408, True)


def test_total_upload_limit_rejects_only_large_bodies(local_model, monkeypatch):
    monkeypatch.setattr(middleware, "_MAX_TOTAL_UPLOAD_BYTES", 3000)
    monkeypatch.setattr(middleware, "_SMALL_UPLOAD_BYTES", 1000)
    large_request = SHORT_REQUEST | {"padding": " " * 1000}
    with serve_in_process(create_app({"m": local_model})) as url:
        with start_upload(url, 3000):
            wait_until(lambda: send_request(url, ROUTE, large_request).status == 429)
            assert send_request(url, ROUTE, SHORT_REQUEST).status == 200
        wait_until(lambda: send_request(url, ROUTE, large_request).status == 200)


@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS}, {"stop": "END", "stream": True}], ids=["tools", "stop"]
)
def test_parsing_runs_off_the_event_loop(fields, local_model, monkeypatch):
    started_event = threading.Event()
    resume_event = threading.Event()
    original_push = TextStream.push

    def push_after_resume(stream, token_id):
        if stream.is_expensive:
            with pytest.raises(RuntimeError, match="no running event loop"):
                asyncio.get_running_loop()
            started_event.set()
            resume_event.wait(60)
        return original_push(stream, token_id)

    monkeypatch.setattr(TextStream, "push", push_after_resume)
    with serve_in_process(create_app({"m": local_model})) as url, ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_request, url, ROUTE, SHORT_REQUEST | fields)
        assert started_event.wait(60)
        assert send_request(url, ROUTE, SHORT_REQUEST).status == 200
        assert not future.done()
        resume_event.set()
        assert future.result().status == 200


def test_excess_json_values_are_rejected_before_parsing():
    body = b'{"a": [%b0]}' % (b"[]," * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(APIError) as exc_info:
            validation.parse_body(body, validation.BaseRequest)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert exc_info.value.status_code == 413 and peak_bytes < 2 * len(body)


def test_json_value_count_is_exact(monkeypatch):
    rng = random.Random(0)

    def generate_value(depth):
        """Return a random JSON value and its count of nested values."""
        if depth == 4 or rng.random() < 0.3:
            return "".join(rng.choices(',[]{}"\\ ', k=4)), 0
        children = [generate_value(depth + 1) for _ in range(rng.randrange(4))]
        values = [value for value, _ in children]
        container = rng.choice([values, dict(enumerate(values))])
        return container, sum(1 + value_count for _, value_count in children)

    for _ in range(200):
        value, value_count = generate_value(0)
        body = json.dumps({"a": value}, indent=rng.choice([None, 1])).encode()
        monkeypatch.setattr(validation, "MAX_JSON_VALUE_COUNT", value_count + 1)
        validation.parse_body(body, validation.BaseRequest)
        monkeypatch.setattr(validation, "MAX_JSON_VALUE_COUNT", value_count)
        with pytest.raises(APIError):
            validation.parse_body(body, validation.BaseRequest)
