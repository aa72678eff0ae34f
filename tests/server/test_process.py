"""The server process: startup, metrics, shutdown, and disconnected or slow clients."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from unittest import mock

import pytest
from edited_models import EditedModel
from served_models import GREETING_MESSAGES, SERVER_FLAGS, open_connection, send_request

import quantlane as ql
from quantlane.cli import main
from quantlane.devices import get_device
from quantlane.loading import open_model
from quantlane.loading.context_length import get_max_context_length

CHAT_ROUTE = "/v1/chat/completions"
SHORT_REQUEST = {"messages": GREETING_MESSAGES, "max_tokens": 3, "temperature": 0}
LONG_REQUEST = SHORT_REQUEST | {"max_tokens": 16000}
GENERATED_TOKENS_METRIC = 'quantlane_tokens_total.*kind="generated"'
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture(scope="module")
def long_context_server(model_paths, start_server):
    """A server that uses the model's full context length."""
    with start_server(f"long={model_paths['tiny']}", *SERVER_FLAGS) as (server, _):
        yield server


@contextmanager
def serve_in_process(app):
    """Serve `app` at /llm of a parent application, in-process so that tests can patch the model."""
    import fastapi
    import uvicorn

    from quantlane.server.http_protocol import HeaderTimeoutProtocol

    parent_app = fastapi.FastAPI()
    parent_app.mount("/llm", app)
    server = uvicorn.Server(uvicorn.Config(parent_app, log_config=None, http=HeaderTimeoutProtocol))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(server.run, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True


def test_model_list_tokenize_and_metrics_routes_respond(
    server, client, anthropic_client, local_model
):
    for model_list in client.models.list(), anthropic_client.models.list():
        assert [model.id for model in model_list] == ["tiny", "tuned", "scripted"]
    assert anthropic_client.models.retrieve("scripted").max_input_tokens == 512
    text = "naïve ∑<|im_end|>"
    token_ids = send_request(server.url, "/tokenize", {"content": text}).body["tokens"]
    assert token_ids == local_model.tokenizer.encode(text)
    assert send_request(server.url, "/detokenize", {"tokens": token_ids}).body == {"content": text}
    fields = {"content": "∑<s>", "with_pieces": True, "parse_special": False}
    tokens = send_request(server.url, "/tokenize", fields).body["tokens"]
    pieces = [token["piece"] for token in tokens]
    assert pieces == [[0xE2], [0x88], [0x91], "<", "s", ">"]

    counters = (
        GENERATED_TOKENS_METRIC,
        f'requests_total{{route="{CHAT_ROUTE}",status="200"',
        "first_token_seconds_count",
    )
    initial_values = list(map(server.sum_metrics, counters))
    send_request(server.url, CHAT_ROUTE, SHORT_REQUEST)
    assert [
        server.sum_metrics(name) - initial_value
        for name, initial_value in zip(counters, initial_values)
    ] == [3, 1, 1]
    assert server.sum_metrics('quantlane_pages{model="tiny",state="cached"}') > 0


def test_printed_curl_example_succeeds(long_context_server):
    _, address, _, body = shlex.split(long_context_server.process.stdout.readline())
    route = address.removeprefix(long_context_server.url)
    fields = json.loads(body) | {"max_tokens": 2}
    assert send_request(long_context_server.url, route, fields).body["model"] == "long"


def test_default_context_length_is_limited_by_memory(long_context_server, model_paths, monkeypatch):
    assert (
        send_request(long_context_server.url, "/v1/models/long").body["max_input_tokens"] == 16384
    )
    monkeypatch.setattr(type(get_device("cpu")), "free_memory", lambda _: 16e6)
    with open_model(model_paths["tiny"]) as file:
        single_model_length = get_max_context_length(file, "cpu", "F16", 1)
        two_model_length = get_max_context_length(file, "cpu", "F16", 2)
        assert two_model_length < single_model_length < 16384
        assert ql.load_model(file, "cpu", single_model_length).context == single_model_length


@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"n": 6}, {"n": 6, "stream": True}], ids=str
)
def test_client_disconnect_frees_sequences(fields, long_context_server):
    server = long_context_server
    initial_token_count = server.sum_metrics(GENERATED_TOKENS_METRIC)
    initial_disconnect_count = server.sum_metrics('status="499"')
    with closing(open_connection(server.url)) as connection:
        connection.request("POST", CHAT_ROUTE, json.dumps(LONG_REQUEST | fields))
        server.wait_until(lambda: server.sum_metrics('state="running"'))
    server.wait_until_idle()
    assert (
        server.sum_metrics('status="499"') == initial_disconnect_count + 1
        and server.sum_metrics(GENERATED_TOKENS_METRIC) - initial_token_count < 16000
    )


def test_stalled_client_is_paused_without_losing_output(long_context_server):
    server = long_context_server
    request = LONG_REQUEST | {"stream": True, "top_logprobs": 20, "max_tokens": 5000}
    request["stream_options"] = {"include_usage": True}
    with closing(open_connection(server.url)) as connection:
        connection.request("POST", CHAT_ROUTE, json.dumps(request))
        response = connection.getresponse()
        response.read(5000)
        server.wait_until(lambda: not server.sum_metrics("^quantlane_sequences"))
        assert server.sum_metrics("^quantlane_queue") == 1
        assert send_request(server.url, CHAT_ROUTE, SHORT_REQUEST).status == 200
        assert b'"completion_tokens":5000' in response.read()


def test_slow_preprocessing_does_not_block_other_requests(local_model, monkeypatch):
    from quantlane.server import create_app

    started_semaphore = threading.Semaphore(0)
    resume_event = threading.Event()
    original_chat = local_model.chat

    def block_slow_chat(messages, *arguments, **options):
        if "slow" in str(messages[0]["content"]):
            started_semaphore.release()
            resume_event.wait(60)
        return original_chat(messages, *arguments, **options)

    monkeypatch.setattr(local_model, "chat", block_slow_chat)
    slow_request = SHORT_REQUEST | {"messages": [{"role": "user", "content": "slow"}]}
    with serve_in_process(create_app({"m": local_model})) as url, ThreadPoolExecutor(50) as pool:
        futures = [
            pool.submit(send_request, url, f"/llm{CHAT_ROUTE}", slow_request) for _ in range(50)
        ]
        assert all(started_semaphore.acquire(timeout=60) for _ in futures)
        assert send_request(url, f"/llm{CHAT_ROUTE}", SHORT_REQUEST).status == 200
        assert not any(future.done() for future in futures)
        resume_event.set()
        assert {future.result().status for future in futures} == {200}


def test_abandoned_worker_threads_count_toward_thread_limit(local_model):
    from quantlane.server.errors import APIError
    from quantlane.server.registry import ModelService

    service = ModelService({"m": local_model}, max_queue_size=1)
    thread_limit = 10
    started_semaphore = threading.Semaphore(0)
    resume_event = threading.Event()

    def block_until_resumed():
        started_semaphore.release()
        resume_event.wait(60)

    async def abandon_calls():
        for _ in range(thread_limit):
            task = asyncio.create_task(service.run_in_thread(block_until_resumed))
            assert await asyncio.to_thread(started_semaphore.acquire, timeout=60)
            task.cancel()
            await asyncio.wait([task])
        with pytest.raises(APIError) as exc_info:
            await service.run_in_thread(int)
        assert exc_info.value.status_code == 429
        resume_event.set()
        async with asyncio.timeout(60):
            while True:
                with suppress(APIError):
                    return await service.run_in_thread(lambda: "accepted")
                await asyncio.sleep(0.01)

    assert asyncio.run(abandon_calls()) == "accepted"


def test_model_error_uses_each_protocol_error_format(model_paths, tmp_path):
    import anthropic
    import openai

    from quantlane.server import create_app

    edited_model = EditedModel(model_paths["tiny"])
    edited_model.tensors["output_norm.weight"][:] = float("nan")
    model = ql.load_model(edited_model.write(tmp_path / "nan.gguf"), "cpu", 512, "exact", chunk=16)
    with serve_in_process(create_app({"m": model}, "key")) as url:
        assert send_request(url, "/llm/health").status == 200
        client = openai.OpenAI(base_url=f"{url}/llm/v1", api_key="key", max_retries=0)
        anthropic_client = anthropic.Anthropic(base_url=f"{url}/llm", api_key="key", max_retries=0)
        fields = {"model": "m", "messages": GREETING_MESSAGES, "max_tokens": 3}
        with client, anthropic_client:
            with pytest.raises(openai.InternalServerError, match="NaN"):
                client.chat.completions.create(**fields, n=2)
            with pytest.raises(openai.APIError, match="NaN"):
                list(client.chat.completions.create(**fields, stream=True))
            with pytest.raises(anthropic.APIStatusError, match="NaN") as exc_info:
                list(anthropic_client.messages.create(**fields, stream=True))
            assert exc_info.value.body["error"]["type"] == "api_error"
            *_, last_event = client.responses.create(model="m", input="Hi", stream=True)
            assert (
                last_event.type == "response.failed" and "NaN" in last_event.response.error.message
            )


@posix_only
def test_sigterm_drains_requests_within_grace_period(model_paths, start_server):
    with start_server(model_paths["tiny"], *SERVER_FLAGS, "--grace", 5) as (server, read_log):
        with (
            closing(open_connection(server.url)) as short_connection,
            closing(open_connection(server.url)) as stalled_connection,
        ):
            stalled_connection.request(
                "POST", CHAT_ROUTE, json.dumps(LONG_REQUEST | {"stream": True, "top_logprobs": 20})
            )
            short_connection.request(
                "POST", CHAT_ROUTE, json.dumps(SHORT_REQUEST | {"stream": True, "max_tokens": 300})
            )
            responses = stalled_connection.getresponse(), short_connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            assert responses[1].read().endswith(b"data: [DONE]\n\n")
            assert server.process.wait(60) == 0
        assert "Traceback" not in read_log()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--allow-origin", "example.org"], "invalid origin 'example.org'"),
        (["--api-key", " "], "non-empty"),
        (["absent.gguf"], "duplicate name 'absent.gguf'"),
        (["--port", "{busy_port}"], "choose another --host or --port"),
    ],
)
def test_invalid_arguments_fail_before_loading(arguments, expected_message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SystemExit, match="1"):
        port = listener.getsockname()[1]
        main(
            [
                "serve",
                "absent.gguf",
                "--port",
                "0",
                *(argument.format(busy_port=port) for argument in arguments),
            ]
        )
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("name_prefix", ["", "name="])
def test_model_url_may_contain_equals_sign(name_prefix, monkeypatch, capsys):
    def raise_with_source(source):
        raise ValueError(f"cannot open {source}")

    address = "https://huggingface.co/me/m/resolve/main/m.gguf?download=true"
    monkeypatch.setattr("quantlane.cli.serve.open_model", raise_with_source)
    with pytest.raises(SystemExit, match="1"):
        main(["serve", name_prefix + address, "--port", "0"])
    assert f"cannot open {address}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "is_refused"),
    [
        (["--host", "0.0.0.0"], True),
        (["--host", "::"], True),
        (["--host", "0.0.0.0", "--no-auth"], False),
        (["--host", "0.0.0.0", "--api-key", "k"], False),
        (["--host", "127.0.0.2"], False),
        (["--host", "::1"], False),
        (["--host", "::ffff:127.0.0.1"], False),
        (["--host", "localhost"], False),
    ],
    ids=str,
)
def test_non_loopback_host_requires_api_key_or_no_auth(arguments, is_refused, monkeypatch, capsys):
    create_server = mock.Mock(side_effect=OSError(0, "mocked bind"))
    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.delenv("QUANTLANE_API_KEY", raising=False)
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "./absent.gguf", "--port", "0", *arguments])
    assert ("--no-auth" if is_refused else "mocked bind") in capsys.readouterr().err
    assert create_server.called != is_refused


def test_missing_serve_extra_prints_install_command():
    script = "import sys; sys.modules['fastapi'] = None; from quantlane.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, "serve", "m"], capture_output=True, text=True
    )
    assert process.stderr == 'error: the server needs fastapi: pip install "quantlane[serve]"\n'
