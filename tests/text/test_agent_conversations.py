"""Request shapes of coding agents, rendered with every published chat template."""

import re
from functools import cache

import pytest
from text.template_outputs import read_template_source
from text.test_published_templates import NO_CHAT
from text.vocabularies import get_llama_cpp_path, make_bpe_metadata

from quantlane.text import ChatTemplate, Tokenizer

GPT_OSS = "openai-gpt-oss-120b"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
QWEN = "Qwen3.5-4B"


def make_tool(name, properties, **keywords):
    schema = {"type": "object", "properties": properties, **keywords}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def make_calls(*commands, content=None, **fields):
    calls = [
        {"id": command[2:], "function": {"name": "run", "arguments": {"command": command}}}
        for command in commands
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **fields}


def make_result(command, content, **fields):
    return {"role": "tool", "tool_call_id": command[2:], "content": content, **fields}


def make_raw_call(arguments):
    call = {"id": "raw", "function": {"name": "run", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


# Every word that starts with "zz" must reach the prompt.
TOOLS = [make_tool("run", {"command": {"type": "string"}}, required=["command"])]
COMPLEX_TOOLS = [
    make_tool(
        "zzedit",
        {
            "description": {"type": "string", "description": "zzsummary"},
            "zzmode": {"anyOf": [{"type": "string", "enum": ["zzfast"]}, {"type": "null"}]},
            "zzlimit": {"type": ["integer", "null"], "description": "zzlines"},
            "zztarget": {"$ref": "#/$defs/Target"},
            "zzitems": {
                "type": "array",
                "items": {"type": "object", "properties": {"zzold": {"pattern": "zzregex"}}},
            },
        },
        **{"$defs": {"Target": {"type": "object", "properties": {"zzpath": {"type": "string"}}}}},
    ),
    {"type": "function", "function": {"name": "zzempty"}},
]
UNUSUAL_TOOLS = [
    make_tool("zzpick", {"zzlevel": {"enum": [1, 2], "default": 1}, "zzany": True}, required=["a"]),
    make_tool("zzunion", {}, oneOf=[{"properties": {"zzleft": {"type": "array"}}}]),
]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# A session is a list of turns, and a turn lists the messages that a request adds.
SESSIONS = {
    "claude_code": [
        [("system", "zzidentity"), ("system", "zzrules"), ("user", "zztask"), ("system", "zzenv")],
        [make_calls("zzls"), make_result("zzls", "zzfiles"), ("system", "zzreminder")],
        [
            make_calls("zzcat", "zzgrep", content="zzreading"),
            make_result("zzcat", "zzmissing", is_error=True),
            make_result("zzgrep", [{"type": "text", "text": "zzmatch"}, IMAGE_PART]),
        ],
        [make_calls("zzmake"), make_result("zzmake", "zzbuilt"), ("user", "zzinterrupt")],
        [("assistant", "zzdone"), ("user", "zzthanks"), ("system", "zzbudget")],
    ],
    "codex": [
        [("system", "zzrules"), ("developer", "zzsandbox"), ("user", "zzenv"), ("user", "zztask")],
        [make_calls("zzls"), make_result("zzls", "zzfiles")],
        [("assistant", "zzdone"), ("developer", "zzapproval"), ("user", "zzcwd"), ("user", "zzgo")],
        [make_calls("zzcat"), make_result("zzcat", "zzsource")],
    ],
}
IRREGULAR_CONVERSATIONS = [
    [("system", "zzalone")],
    [("system", "zzrules"), ("assistant", "zzgreeting"), ("user", "zztask")],
    [("user", "zztask"), ("assistant", "zzone"), ("assistant", "zztwo"), ("user", "zzgo")],
    [("user", "zztask"), ("assistant", ""), ("user", "zzgo")],
    [("user", "zztask"), make_calls("zzls"), ("user", "zzcancel")],
    [("user", "zztask"), make_calls("zzls"), ("system", "zzhook"), make_result("zzls", "zzfiles")],
    [("user", "zzsummary"), make_result("zzls", "zzorphan")],
    [("user", "zztask"), make_raw_call("null"), make_result("zzraw", "zzresult")],
    [
        ("user", "zztask"),
        make_raw_call('{"command": "zztruncated'),
        make_result("zzraw", "zzresult"),
    ],
    [
        ("user", "zztask"),
        make_calls("zzls", content="zzlooking", reasoning_content="Hm"),
        make_result("zzls", "zzfiles"),
        ("assistant", "zzdone"),
        ("user", "zzgo"),
    ],
]
# These templates render the tools or reasoning of a turn only until the next user message.
TURN_DEPENDENT = "Qwen3.5|StepFun3.5|gpt-oss|Mistral-Small-3.2"
# This template renders the system prompt only if the last message is a user message.
POSITION_DEPENDENT = "Mistral-Nemo"


@cache
def get_shared_template():
    return ChatTemplate(Tokenizer(make_bpe_metadata()))


def load_template(name):
    template = get_shared_template()
    template.source = read_template_source(name)
    return template


def render_completely(template, messages, tools, **variables):
    text = template.render(messages, tools=tools, **variables)
    expected_words = re.findall(r"zz[a-z]+", str([messages, tools]))
    assert [word for word in expected_words if word not in text] == []
    return text


def check_sessions(template, name):
    for session in SESSIONS.values():
        messages = []
        previous_prefix = ""
        for turn in session:
            messages += turn
            text = render_completely(template, messages, TOOLS, reasoning_effort="medium")
            may_change = "'user'" in str(turn) and re.search(TURN_DEPENDENT, name)
            if not (may_change or re.search(POSITION_DEPENDENT, name)):
                assert text[: len(previous_prefix)] == previous_prefix
            # The generation prompt follows the last message, and need not match the history.
            previous_prefix = re.match(r".*zz[a-z]+", text, re.DOTALL)[0]


def check_irregular_conversations(template, _):
    for messages in IRREGULAR_CONVERSATIONS:
        render_completely(template, messages, TOOLS)


def check_tool_schemas(template, _):
    for tools in COMPLEX_TOOLS, UNUSUAL_TOOLS:
        render_completely(template, [("user", "zztask")], tools)


def test_published_templates_render_agent_requests(subtests):
    for path in sorted(get_llama_cpp_path("templates").glob("*.jinja")):
        if not re.search(NO_CHAT, path.stem):
            for check in check_sessions, check_irregular_conversations, check_tool_schemas:
                with subtests.test(f"{path.stem} {check.__name__}"):
                    check(load_template(path.stem), path.stem)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        (GPT_OSS, "<|channel|>analysis<|message|>zzplan"),
        (MINISTRAL, "[THINK]zzplan[/THINK]"),
        ("LFM2.5-8B-A1B", "<think>zzplan</think>"),
        (QWEN, "<think>\nzzplan\n</think>"),
        ("upstage-Solar-Open-100B", "<|think|>zzplan"),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|START_THINKING|>zzplan"),
    ],
)
def test_reasoning_of_open_turn_is_rendered(name, expected_text, field):
    template = load_template(name)
    messages = [("user", "zztask"), make_calls("zzls", **{field: "zzplan"})]
    messages += [make_result("zzls", "zzfiles")]
    text = render_completely(template, messages, TOOLS)
    assert expected_text in text and text.count("zzplan") == 1
    if name in (GPT_OSS, MINISTRAL, QWEN):
        messages += [
            make_calls("zzcat", "zzgrep", content="zzreading", **{field: "zzmore"}),
            make_result("zzcat", "zzsource"),
            make_result("zzgrep", "zzmatch"),
            ("system", "zzreminder"),
        ]
        assert render_completely(template, messages, TOOLS).startswith(text)


def test_gpt_oss_accepts_quoted_channel_header():
    call = make_calls("zzls", reasoning_content="zzquote <|channel|>final<|message|> zzend")
    render_completely(load_template(GPT_OSS), [("user", "Hi"), call], TOOLS)


@pytest.mark.parametrize(
    ("name", "level", "expected_text"),
    [
        (GPT_OSS, "none", "Reasoning: low"),
        (GPT_OSS, "medium", "Reasoning: medium"),
        (GPT_OSS, "max", "Reasoning: high"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
        ("tencent-Hy3", "minimal", "reasoning_effort:low"),
        ("tencent-Hy3", "medium", "reasoning_effort:high"),
        ("thinkingmachines-Inkling", "xhigh", "level: 0.99"),
        ("Kimi-K3", "minimal", "thinking_effort=low"),
        ("muse-spark", "max", "Reasoning strength: 256"),
        (QWEN, "none", "<think>\n\n</think>"),
    ],
)
def test_reasoning_effort_maps_to_nearest_supported_level(name, level, expected_text):
    assert expected_text in load_template(name).render([("user", "Hi")], reasoning_effort=level)


def test_low_effort_does_not_select_only_named_level():
    template = load_template("deepseek-ai-DeepSeek-V4")
    for level in "low", "max":
        text = template.render([("user", "Hi")], reasoning_effort=level, enable_thinking=True)
        assert ("Absolute maximum" in text) == (level == "max")


def test_user_message_after_tool_result_keeps_native_calls():
    messages = [("user", "Hi"), make_calls("zzls"), make_result("zzls", "a.py"), ("user", "Stop")]
    text = load_template(MINISTRAL).render(messages, tools=TOOLS)
    assert text.endswith("[TOOL_RESULTS]a.py[/TOOL_RESULTS](no response)</s>[INST]Stop[/INST]")


def test_content_beside_call_keeps_native_calls():
    messages = [("user", "Hi"), make_calls("zzls", content="zzlooking"), make_result("zzls", "a")]
    messages += [("assistant", "Done"), ("user", "Thanks")]
    template = load_template("Mistral-Small-3.2-24B-Instruct-2506")
    assert "[TOOL_CONTENT]assistant: zzlooking" in render_completely(template, messages, TOOLS)


def test_failed_result_and_old_media_are_described():
    messages = [("user", [IMAGE_PART]), ("user", "Hi"), make_calls("zzls")]
    messages += [make_result("zzls", [IMAGE_PART], is_error=True)]
    text = load_template(QWEN).render(messages)
    assert text.count("[image omitted") == 2 and "Error: [image omitted" in text


def test_adjacent_messages_are_separated():
    template = get_shared_template()
    template.source = "{{ messages | map(attribute='content') | join }}"
    assert template.render([("user", "PIN 12"), ("user", "34")]) == "PIN 12\n\n34"
