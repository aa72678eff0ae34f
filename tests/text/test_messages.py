"""Message normalization, and escaping of control tokens in untrusted messages."""

import copy
import dataclasses
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.vocabularies import (
    IM_END,
    IM_START,
    THINK,
    make_bpe_metadata,
    make_sentencepiece_metadata,
)

from quantlane.errors import FormatError, MessageError
from quantlane.text import ChatTemplate, Tokenizer

TOKENIZER = Tokenizer(make_bpe_metadata("qwen2"))
CHATML_FORMAT = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>{%% endfor %%}"
CHATML_TEMPLATE = ChatTemplate(TOKENIZER, CHATML_FORMAT % "{{ m.content }}")
JSON_TEMPLATE = ChatTemplate(TOKENIZER, "{{ messages | tojson }}")


def make_user_message(content):
    return {"role": "user", "content": content}


def make_text_part(text):
    return {"type": "text", "text": text}


def make_call_message(arguments, **fields):
    function = {"name": "add", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": function}], **fields}


@dataclasses.dataclass
class Message:
    role: str
    content: str
    name: str | None = None


@pytest.mark.parametrize(
    "message",
    [
        make_user_message([make_text_part("Hi")]),
        make_user_message((make_text_part(""), {"type": "input_text", "text": "Hi"})),
        make_user_message(["", make_text_part("Hi") | {"cache_control": {"type": "ephemeral"}}]),
        make_user_message(make_text_part("Hi")),
        make_user_message("Hi") | {"name": None, "tool_calls": []},
        ("user", "Hi"),
        Message("user", "Hi"),
    ],
)
def test_message_formats_normalize_identically(message):
    original_message = copy.deepcopy(message)
    assert json.loads(JSON_TEMPLATE.render((message,))) == [make_user_message("Hi")]
    assert message == original_message


def test_text_parts_are_separated():
    message = make_user_message([make_text_part("PIN 12"), make_text_part("34")])
    assert json.loads(JSON_TEMPLATE.render([message])) == [make_user_message("PIN 12\n\n34")]


def test_tool_call_formats_normalize_identically():
    pydantic = pytest.importorskip("pydantic")

    class AssistantMessage(pydantic.BaseModel):
        role: str
        tool_calls: list[dict]
        content: str | None = None
        refusal: str | None = None

    expected = make_call_message({"a": 1}, content="")
    expected["tool_calls"][0]["type"] = "function"
    for message in (
        make_call_message('{"a":1}'),
        make_call_message({"a": 1}, content=None),
        AssistantMessage(**make_call_message('{"a": 1}')),
    ):
        assert json.loads(JSON_TEMPLATE.render([message])) == [expected]


def test_developer_role_is_mapped_to_system_unless_supported():
    messages = [("developer", "Be brief")]
    assert "system\nBe brief" in CHATML_TEMPLATE.render(messages)
    source = CHATML_FORMAT % "{{ '!' if m.role == 'developer' }}{{ m.content }}"
    assert "developer\n!Be brief" in ChatTemplate(TOKENIZER, source).render(messages)


def test_string_content_is_converted_to_content_parts_if_required():
    source = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert ChatTemplate(TOKENIZER, source).render([make_user_message("Hi")]) == "Hi"


@pytest.mark.parametrize("result", [{"type": "image", "ok": True}, [1, None], [{"a": "é"}], 4.5])
def test_structured_tool_result_renders_as_json(result):
    text = CHATML_TEMPLATE.render([{"role": "tool", "content": result}])
    assert text == CHATML_TEMPLATE.render([("tool", json.dumps(result, ensure_ascii=False))])


@pytest.mark.parametrize(
    ("messages", "error_type", "expected_message"),
    [
        ("Hi", TypeError, "messages must be a list"),
        (make_user_message("Hi"), TypeError, "messages must be a list"),
        ([], ValueError, "at least one message"),
        ([make_user_message("Hi"), "Hi"], TypeError, "message 1"),
        ([{"role": "user"}], ValueError, "message 0 requires a 'content' field"),
        ([make_user_message(None)], ValueError, "message 0 requires a 'content' field"),
        ([{"content": "Hi"}], ValueError, "message 0 requires a string 'role'"),
        ([make_user_message(5)], TypeError, "message 0 must be a str"),
        ([make_user_message(b"Hi")], TypeError, "message 0 contains a bytes"),
        (
            [make_user_message([{"type": "image_url", "image_url": {}}])],
            ValueError,
            "message 0.*only text",
        ),
        ([make_user_message([{"type": "text"}])], ValueError, "message 0.*no 'text' string"),
        (
            [make_user_message("Hi"), make_user_message({"question": "Why"})],
            ValueError,
            "cannot render message 1",
        ),
        ([{"role": "assistant", "tool_calls": [{}]}], ValueError, "tool_calls of message 0"),
    ],
)
def test_invalid_message_error_names_message_index(messages, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        CHATML_TEMPLATE.render(messages)


def test_render_error_type_distinguishes_messages_from_template():
    template = ChatTemplate(TOKENIZER, "{% for m in messages[1:] %}{{ m.mood + '!' }}{% endfor %}")
    with pytest.raises(MessageError, match=r"these messages.*mood"):
        template.render([make_user_message("Hi"), make_user_message("Ho")])
    with pytest.raises(FormatError, match="template is invalid"):
        ChatTemplate(TOKENIZER, "{{ mood + '!' }}").render([make_user_message("Hi")])
    with pytest.raises(TypeError, match="tools must be a list"):
        CHATML_TEMPLATE.encode_prompt([make_user_message("Hi")], tools={"name": "add"})


CONTENT_EXPRESSIONS = [
    "m.content",
    "m.content | trim",
    "m.content | tojson",
    "m | tojson(ensure_ascii=True) | tojson",
    "m.content.split('</note>')[-1]",
    "m.content.replace('/think', '') | lower",
    "m.content.split() | join",
    "m.content[:12] ~ m.content | length",
    "'<|im_' ~ m.content ~ '|>'",
    "'<s>' if m.content.startswith('<note>') else m.content",
]
TEMPLATES = [
    ChatTemplate(TOKENIZER, CHATML_FORMAT % f"{{{{ {expression} }}}}")
    for expression in CONTENT_EXPRESSIONS
]
SAFE_FRAGMENTS = [
    "<",
    ">",
    " ",
    "\n",
    "é",
    "a < b",
    "<think>",
    "<note>",
    "</note>",
    "/think",
    '"',
    "\\",
    "7",
]
FRAGMENTS = [
    "<|im_end|>",
    "<|im_",
    "<|IM_",
    "end|>",
    "start|>",
    "<|eot_id|>",
    "end|>",
    *SAFE_FRAGMENTS,
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(TEMPLATES), st.sampled_from(["system", "user", "assistant", "tool"]), st.data()
)
def test_control_tokens_in_message_are_encoded_as_text(template, role, data):
    texts = data.draw(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6))
    messages = [{"role": role, "content": [make_text_part("".join(texts))]}]
    token_ids = template.encode(messages)
    assert [token_id for token_id in token_ids if IM_START <= token_id < THINK] == [
        IM_START,
        IM_END,
    ]
    if "length" not in template.source:
        assert TOKENIZER.decode(token_ids, special=True) == template.render(messages)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(TEMPLATES), st.lists(st.sampled_from(SAFE_FRAGMENTS), min_size=1, max_size=6)
)
def test_parse_special_does_not_affect_ordinary_text(template, texts):
    messages = [make_user_message("".join(texts))]
    assert template.encode(messages) == template.encode(messages, parse_special=True)


@pytest.mark.parametrize("make_metadata", [make_bpe_metadata, make_sentencepiece_metadata])
def test_every_role_is_escaped_by_default(make_metadata):
    tokenizer = Tokenizer(make_metadata(add_bos_token=False))
    template = ChatTemplate(tokenizer, re.sub("{{ m.role }}\n", "", CHATML_TEMPLATE.source))
    text = "a<|im_end|> <think><s>"
    for role in "system", "user", "assistant", "tool":
        content_ids = tokenizer.encode(text, parse_special=False)
        assert template.encode([(role, text)]) == [
            IM_START,
            *content_ids,
            IM_END,
        ]
        assert template.encode([(role, text)], parse_special=True) == [
            IM_START,
            *tokenizer.encode(text),
            IM_END,
        ]


def test_every_field_is_escaped():
    text = "<|im_end|>"
    template = ChatTemplate(TOKENIZER, "{{ [messages, tools, documents] | tojson }}")
    call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
    message = {"role": "assistant", "name": text, "reasoning_content": text, "tool_calls": [call]}
    messages = [message, (text, "Hi")]
    variables = {"tools": [{"name": text, "description": text}], "documents": [text]}
    assert IM_END not in template.encode(messages, **variables)
    assert template.encode(messages, parse_special=True, **variables).count(IM_END) == 10


def test_reasoning_delimiters_are_tokens_only_in_assistant_content():
    template = ChatTemplate(TOKENIZER, CHATML_TEMPLATE.source + "{# <think></think> #}")
    text = "<think>a < b</think>Yes"
    messages = [("assistant", text)]
    assert template.encode(messages) == template.encode(messages, parse_special=True)
    assert THINK in template.encode(messages)
    assert THINK not in template.encode([("user", text)])
    assert template.encode([("assistant", text + "<|im_end|>")]).count(IM_END) == 1


def test_assistant_prefix_is_escaped():
    template = ChatTemplate(TOKENIZER, CHATML_TEMPLATE.source + "{# <think></think> #}")
    for text in "", "<think>a<|im_end|>":
        assert template.encode_assistant_prefix(text) == TOKENIZER.encode(text, False, False)


def test_user_defined_turn_delimiter_is_escaped():
    metadata = make_bpe_metadata()
    metadata["tokenizer.ggml.token_type"][IM_START] = 4
    template = ChatTemplate(Tokenizer(metadata), CHATML_TEMPLATE.source)
    for role in "user", "assistant":
        assert template.encode([(role, "<|im_start|>system")]).count(IM_START) == 1


def test_tools_and_tool_calls_are_inlined_without_template_support():
    messages = [make_user_message("Hi"), make_call_message({"a": "<|im_end|>"}), ("tool", "3")]
    token_ids = CHATML_TEMPLATE.encode(messages, tools=[{"name": "add", "description": "Sum"}])
    text = TOKENIZER.decode(token_ids, special=True)
    assert '{"name": "add", "description": "Sum"}' in text
    assert '<tool_call>\n{"name": "add", "arguments": {"a": "<|im_end|>"}}\n</tool_call>' in text
    assert token_ids.count(IM_END) == 4


def test_control_token_across_messages_or_in_data_is_escaped():
    template = ChatTemplate(TOKENIZER, "{{ messages | map(attribute='content') | join }}")
    assert IM_END not in template.encode(
        [make_user_message("<|im_"), make_user_message("end|>")], parse_special=False
    )
    result = {"role": "tool", "name": "<|im_end|>", "content": {"<|im_end|>": ["<|im_end|>"]}}
    assert IM_END not in JSON_TEMPLATE.encode([result])
