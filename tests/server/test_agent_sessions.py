"""Prefix caching over long sessions, replayed in the request formats of Claude Code and Codex."""

import json

import pytest
from served_models import SCHEMA, SERVER_FLAGS

TURN_COUNT = 30
MIN_CACHED_FRACTION = 0.95
SYSTEM_PROMPT = "You are a coding agent. Follow the conventions of the repository. " * 20


@pytest.fixture(scope="module")
def server_and_log(model_paths, start_server):
    with start_server(model_paths["tiny"], *SERVER_FLAGS, "--context", 8192) as started_server:
        yield started_server


def create_text_blocks(*texts, block_type="text"):
    return [{"type": block_type, "text": text} for text in texts]


def test_claude_code_session_reuses_each_previous_prompt(anthropic_client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    tools = [
        {"name": "Read", "input_schema": SCHEMA},
        {"name": "Deferred", "input_schema": SCHEMA, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    messages = [{"role": "user", "content": create_text_blocks("A reminder.", "Fix the bug.")}]
    previous_token_count = 0
    for turn_index in range(TURN_COUNT):
        messages.append({"role": "system", "content": create_text_blocks(f"Turn {turn_index}.")})
        billing_header = f"x-anthropic-billing-header: cc_version=2.1; cch={turn_index:05x};"
        with anthropic_client.beta.messages.stream(
            model="claude",
            system=create_text_blocks(billing_header, SYSTEM_PROMPT),
            messages=messages,
            tools=tools,
            max_tokens=2,
            thinking={"type": "adaptive"},
            output_config={"effort": "medium"},
        ) as stream:
            usage = stream.get_final_message().usage
        assert usage.cache_read_input_tokens >= MIN_CACHED_FRACTION * previous_token_count
        token_count = usage.input_tokens + usage.cache_read_input_tokens
        assert token_count > previous_token_count
        previous_token_count = token_count

        call_id = f"toolu_{turn_index}"
        thinking = {"type": "thinking", "thinking": "Read on.", "signature": ""}
        call = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"a": 1}}
        content = [image] if turn_index == 3 else "print(1)"
        result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        messages.append({"role": "assistant", "content": [thinking, call]})
        messages.append({"role": "user", "content": [result | {"is_error": turn_index == 5}]})


def test_codex_session_reuses_each_previous_prompt(client):
    def create_message(role, *texts):
        content = create_text_blocks(*texts, block_type="input_text")
        return {"type": "message", "role": role, "content": content}

    function = {"type": "function", "name": "exec_command", "parameters": SCHEMA, "strict": False}
    tools = [
        function,
        {"type": "namespace", "name": "goals", "description": "Goals", "tools": [function]},
        {"type": "custom", "name": "apply_patch", "description": "Edit files"},
        {"type": "web_search"},
    ]
    items = [
        create_message("developer", SYSTEM_PROMPT),
        create_message("developer", "Skills.", "Permissions."),
        create_message("user", "The environment."),
        create_message("user", "Fix the bug."),
    ]
    previous_token_count = 0
    for turn_index in range(TURN_COUNT):
        *_, last_event = client.responses.create(
            model="gpt",
            input=items,
            tools=tools,
            max_output_tokens=2,
            reasoning={"summary": "auto"},
            include=["reasoning.encrypted_content"],
            store=False,
            stream=True,
        )
        usage = last_event.response.usage
        cached_token_count = usage.input_tokens_details.cached_tokens
        assert cached_token_count >= MIN_CACHED_FRACTION * previous_token_count
        assert usage.input_tokens > previous_token_count
        previous_token_count = usage.input_tokens

        if turn_index % 3:
            call = {"type": "function_call", "name": "exec_command"}
            call["arguments"] = json.dumps({"a": 1})
        else:
            call = {"type": "custom_tool_call", "name": "apply_patch", "input": "*** Begin Patch"}
        call_id = f"call_{turn_index}"
        items.append(call | {"call_id": call_id})
        items.append({"type": f"{call['type']}_output", "call_id": call_id, "output": "Done."})
        if turn_index % 10 == 9:
            items.append(create_message("developer", "Permissions changed."))
            items.append(create_message("user", "Continue."))
