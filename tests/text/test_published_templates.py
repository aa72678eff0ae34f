"""Rendering with the published chat templates in llama.cpp's test data."""

import re

import pytest
from text.vocabularies import get_llama_cpp_path, make_bpe_metadata

from quantlane.text import ChatTemplate, Tokenizer

CITY_SCHEMA = {"type": "string", "description": "A city"}
SCHEMA = {"type": "object", "properties": {"city": CITY_SCHEMA}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Looks outside", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]

NO_CHAT = "-tts|translategemma"  # these templates do not accept ordinary conversations


def make_tool_conversation(arguments, question="Is it wet?", result="Drizzle"):
    function = {"name": "get_weather", "arguments": arguments}
    call = {"id": "call_Zx81mQp2Lw", "type": "function", "function": function}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def check_system_message(template):
    messages = [("system", "Be brief"), ("user", "Is it wet?")]
    text = template.render(messages)
    assert "Be brief" in text and "Is it wet?" in text
    multipart_messages = [(role, [{"type": "text", "text": content}]) for role, content in messages]
    assert strip_digits(template.render(multipart_messages)) == strip_digits(text)
    assert "Be brief" in template.render([("developer", "Be brief"), messages[1]])


def check_tools(template):
    text = template.render(make_tool_conversation({"city": "Oslo"}), tools=TOOLS)
    json_arguments_text = template.render(make_tool_conversation('{"city":"Oslo"}'), tools=TOOLS)
    assert strip_digits(json_arguments_text) == strip_digits(text)
    assert all(word in text for word in ("Looks outside", "Oslo", "Drizzle"))
    assert "None" not in text and "'Oslo'}" not in text and '\\"Oslo' not in text
    minimal_tools = [{"type": "function", "function": {"name": "get_time"}}]
    assert "get_time" in template.render(make_tool_conversation("")[:1], tools=minimal_tools)


def check_control_token_escaping(template):
    tokenizer = template._tokenizer
    control_token_ids = tokenizer.control_tokens.token_to_id

    def encode_control_tokens(text):
        messages = [("system", text), *make_tool_conversation({"city": text}, text, text)]
        token_ids = template.encode_prompt(messages, [FUNCTION | {"description": text}])
        return [token_id for token_id in token_ids if token_id in control_token_ids.values()]

    assert encode_control_tokens(f"Say {' '.join(control_token_ids)} now") == encode_control_tokens(
        "Say a < b now"
    )


def check_no_message_is_dropped(template):
    calls = [
        {"id": f"call_{city}", "function": {"name": "get_weather", "arguments": {"city": city}}}
        for city in ("Oslo", "Bergen")
    ]
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "system", "content": "Be polite"},
        {"role": "user", "content": "Is it wet?"},
        {"role": "assistant", "content": "Checking both", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_Oslo", "content": "Drizzle"},
        {"role": "tool", "tool_call_id": "call_Bergen", "content": "Downpour"},
        {"role": "assistant", "content": "Very wet"},
        {"role": "developer", "content": "Use Celsius"},
        {"role": "critic", "content": "Too short"},
        {"role": "user", "content": "Is it cold?"},
    ]
    text = template.render(messages, tools=TOOLS)
    expected_texts = [message["content"] for message in messages] + ["Looks outside"]
    assert [expected for expected in expected_texts if expected not in text] == []
    assert re.search(r"(?<!call_)Oslo.*(?<!call_)Bergen", text, re.DOTALL)


def strip_digits(text):
    return re.sub(r"\d", "", text)


@pytest.mark.parametrize(
    "check",
    [check_system_message, check_tools, check_control_token_escaping, check_no_message_is_dropped],
)
def test_published_templates_render_conversations(check, subtests):
    paths = sorted(get_llama_cpp_path("templates").glob("*.jinja"))
    assert len(paths) >= 82
    sources = {
        path.stem: path.read_text("utf-8") for path in paths if not re.search(NO_CHAT, path.stem)
    }
    # One vocabulary with the control tokens of all templates.
    pattern = r"<[|\uff5c][^\s<>'\"{}]+[|\uff5c]>|\[/?[A-Z_]+\]"
    names = sorted(set(re.findall(pattern, "".join(sources.values()))))
    metadata = make_bpe_metadata()
    metadata["tokenizer.ggml.tokens"] += names
    metadata["tokenizer.ggml.token_type"] += [3] * len(names)
    template = ChatTemplate(Tokenizer(metadata))
    for name, template.source in sources.items():
        with subtests.test(name):
            check(template)


def test_gpt_oss_output_text_is_accepted_as_history():
    source = get_llama_cpp_path("templates/openai-gpt-oss-120b.jinja").read_text("utf-8")
    template = ChatTemplate(Tokenizer(make_bpe_metadata()), source)
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    actual = template.render([("user", "Wet?"), ("assistant", text), ("user", "Cold?")])
    assert actual == template.render([("user", "Wet?"), ("assistant", "Yes"), ("user", "Cold?")])
