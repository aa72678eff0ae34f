"""Fixtures: a server subprocess shared by most tests, and the OpenAI and Anthropic clients."""

import os
from contextlib import contextmanager

import pytest
from served_models import SERVER_FLAGS, write_models
from servers import start_quantlane_server
from tiny_adapters import get_tiny_adapter

import quantlane as ql

for package in "cachetools", "fastapi", "uvicorn", "prometheus_client", "openai", "anthropic":
    pytest.importorskip(package)


@pytest.fixture(scope="session")
def model_paths(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def local_model(model_paths):
    """An in-process copy of the model that is served as "tiny"."""
    options = {
        "chunk": 16,
        "max_batch": 4,
        "adapters": {"tuned": get_tiny_adapter("qwen2", "all").directory},
    }
    return ql.load_model(model_paths["tiny"], "cpu", 512, "exact", **options)


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    @contextmanager
    def run_server(*arguments, **environment):
        """Yield the server, and a function that returns its log."""
        log_path = tmp_path_factory.mktemp("log") / "log"
        base_environment = {
            name: value for name, value in os.environ.items() if name != "QUANTLANE_API_KEY"
        }
        with open(log_path, "w") as file:
            with start_quantlane_server(
                *arguments, stderr=file, env=base_environment | environment
            ) as server:
                yield server, log_path.read_text

    return run_server


@pytest.fixture(scope="session")
def server_and_log(model_paths, start_server):
    lora = f"tuned={get_tiny_adapter('qwen2', 'all').directory}"
    with start_server(
        *model_paths.values(), *SERVER_FLAGS, "--context", 512, "--lora", lora
    ) as started_server:
        yield started_server


@pytest.fixture
def server(server_and_log):
    """The shared server. Checks at teardown that it returned no 5xx status and leaked nothing."""
    server, read_log = server_and_log
    yield server
    assert not server.sum_metrics('status="5'), read_log()
    server.wait_until_idle()


@pytest.fixture
def client(server):
    import openai

    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **options) as client:
        yield client


@pytest.fixture
def anthropic_client(server):
    import anthropic

    options = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key="none", **options) as client:
        yield client
