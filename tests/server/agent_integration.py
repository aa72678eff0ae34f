"""Agent frameworks and coding agents on a real model. Run only by `.ci/agents`."""

import asyncio
import json
import os
import socket
import subprocess

import pytest

QUESTION = "What is the weather in Paris right now?"
GENERATION_OPTIONS = {"temperature": 0, "max_tokens": 100}


@pytest.fixture(scope="module")
def server_and_log(start_server):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through .ci/agents"
    flags = "--device", "cpu", "--context", 32768, "--max-batch", 2, "--temperature", 0
    with start_server("ibm-granite/granite-3.1-1b-a400m-instruct", *flags) as started_server:
        yield started_server


@pytest.fixture(autouse=True)
def client_environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


@pytest.fixture
def get_weather():
    """A tool function. Checks at teardown that it was called once, for Paris."""
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return '{"temperature_celsius": 23, "sky": "sunny"}'

    yield get_weather
    assert cities == ["Paris"]


def test_openai_agents_finishes_tool_loop(get_weather):
    import agents

    async def run_agent():
        agent = agents.Agent(
            "assistant",
            model="granite",
            model_settings=agents.ModelSettings(**GENERATION_OPTIONS),
            tools=[agents.function_tool(get_weather)],
        )
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert "23" in asyncio.run(run_agent())


@pytest.mark.parametrize(
    "provider, options",
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {})],
)
def test_langchain_finishes_tool_loop(get_weather, provider, options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(f"{provider}:granite", **GENERATION_OPTIONS, **options)
    chunks = create_agent(model, [get_weather]).stream(
        {"messages": [("user", QUESTION)]}, stream_mode="messages"
    )
    assert "23" in "".join(chunk.text for chunk, _ in chunks if chunk.type != "tool")


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai_finishes_tool_loop(get_weather, provider):
    import pydantic_ai

    async def consume_events(context, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(
        f"{provider}:granite", tools=[get_weather], model_settings=GENERATION_OPTIONS
    )
    result = asyncio.run(agent.run(QUESTION, event_stream_handler=consume_events))
    assert "23" in result.output


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm_finishes_tool_loop(get_weather, provider):
    import litellm

    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": schema}
    messages = [{"role": "user", "content": QUESTION}]

    def generate_message():
        chunks = litellm.completion(
            f"{provider}/granite",
            messages,
            tools=[{"type": "function", "function": function}],
            stream=True,
            **GENERATION_OPTIONS,
        )
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    message = generate_message()
    [call] = message.tool_calls
    tool_result = get_weather(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": tool_result}]
    assert "23" in generate_message().content


@pytest.mark.parametrize("model_name", ["openai/granite", "anthropic/granite"])
def test_litellm_recognizes_context_overflow(model_name):
    import litellm

    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model_name, [{"role": "user", "content": QUESTION * 5000}])


@pytest.fixture
def run_coding_agent(server, tmp_path):
    def run_command(*arguments):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": "none",
        }
        command = [*arguments, "What is the capital of France? Answer in one word."]
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, cwd=tmp_path, env=environment, text=True, timeout=600
        )

    return run_command


def test_claude_code_prints_response(run_coding_agent):
    # The model is too small to answer the question within Claude Code's prompt.
    output = run_coding_agent("claude", "--max-turns", "3", "--print")
    assert output.strip() and "API Error" not in output


def test_codex_prints_response(run_coding_agent, server, tmp_path):
    config_path = tmp_path / ".codex" / "config.toml"
    config_path.parent.mkdir()
    config_path.write_text(
        f"""
        model = "granite"
        model_provider = "quantlane"
        model_context_window = 32768

        [model_providers.quantlane]
        name = "quantlane"
        base_url = "{server.url}/v1"
        """
    )
    assert "Paris" in run_coding_agent("codex", "exec", "--skip-git-repo-check")
