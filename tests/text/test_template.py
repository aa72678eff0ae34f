"""Chat template rendering, selection and sandbox limits."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from text.vocabularies import BOS, EOS, make_bpe_metadata, make_sentencepiece_metadata

from quantlane.errors import ContextFullError, FormatError, MessageError, QuantlaneError
from quantlane.text import ChatTemplate, Tokenizer
from quantlane.text.chat import template

HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]
ECHO_SOURCE = "{{ messages[0].content }}"


def make_template(source, **settings):
    return ChatTemplate(Tokenizer(make_bpe_metadata(**settings)), source)


@pytest.mark.parametrize("make_metadata", [make_bpe_metadata, make_sentencepiece_metadata])
@pytest.mark.parametrize("add_bos_token", [True, False])
@pytest.mark.parametrize("source_prefix", ["{{ bos_token }}", ""])
def test_bos_token_is_not_duplicated(make_metadata, add_bos_token, source_prefix):
    tokenizer = Tokenizer(make_metadata(add_bos_token=add_bos_token, add_eos_token=True))
    token_ids = ChatTemplate(tokenizer, source_prefix + ECHO_SOURCE).encode(HELLO_MESSAGES)
    assert token_ids == [BOS] * (add_bos_token or bool(source_prefix)) + tokenizer.encode(
        "Hello", False
    )
    assert tokenizer.encode_prompt("Hello").count(BOS) == add_bos_token
    assert tokenizer.encode_prompt("<s>Hello").count(BOS) == 1
    assert EOS not in token_ids


def test_render_matches_transformers():
    template_utils = pytest.importorskip("transformers.utils.chat_template_utils")
    source = """
    {% for message in messages %}
        {% if loop.index > 3 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
    {% endfor %}
    {{ strftime_now("%Y") | length }} {{ tools is none }} {{ mood | tojson(indent=2) }}
    {% if add_generation_prompt %}go{% endif %}
    """
    messages = [{"role": "user", "content": "<é> & 🦙\r\n"}] * 3 + [{"role": "user", "content": ""}]
    [expected], _ = template_utils.render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=True, mood=["calm"]
    )
    assert make_template(source).render(messages, mood=["calm"]) == expected


def test_template_receives_named_special_tokens():
    source = "{{ pad_token }} {{ unk_token }} {{ mask_token is defined }} " + ECHO_SOURCE
    chat_template = make_template(source, padding_token_id=EOS, unknown_token_id=BOS)
    assert chat_template.render(HELLO_MESSAGES) == "</s> <s> False Hello"


def test_message_omitted_by_template_raises_message_error():
    with pytest.raises(MessageError, match="drops message 1"):
        make_template(ECHO_SOURCE).render([*HELLO_MESSAGES, ("assistant", "Hi")])


HTML = "<td><b>1</b></td>" * 235_000
LARGE_SCHEMA = {"properties": {f"key{index}": {} for index in range(50_000)}}
LARGE_CALL = {"name": "add", "arguments": {"a": HTML}}


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([("user", HTML)], None),
        ([("user", "")] * 100_000, None),
        ([("user", HTML[:100])] * 4000, None),
        ([{"role": "assistant", "tool_calls": [LARGE_CALL]}], None),
        ([{"role": "assistant", "content": "Hi", "reasoning_content": HTML}], None),
        (HELLO_MESSAGES, [{"name": "add", "description": HTML}]),
        (HELLO_MESSAGES, [{"name": "add", "parameters": LARGE_SCHEMA}]),
    ],
)
def test_oversized_input_is_rejected_before_rendering(messages, tools):
    chat_template = make_template("{% invalid syntax %}")
    with pytest.raises(ContextFullError, match="context of 4096"):
        chat_template.encode_prompt(messages, tools, context_length=4096)


def test_reasoning_omitted_by_template_does_not_count_toward_context():
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    messages = [("assistant", f"<think>{HTML[:100_000]}</think>Hi"), *HELLO_MESSAGES]
    assert len(make_template(source).encode_prompt(messages, context_length=64)) < 10


def test_render_limit_exceeded_by_input_raises_message_error():
    chat_template = make_template("{{ messages[0].content * messages[0].content | length }}")
    with pytest.raises(MessageError, match="shorten them"):
        chat_template.render([("user", "x" * 2000)])


def test_invalid_or_missing_template_fails_only_at_render():
    tokenizer = Tokenizer(make_bpe_metadata() | {"tokenizer.chat_template": "{% if %}"})
    invalid_template = ChatTemplate(tokenizer)
    with pytest.raises(FormatError, match="line 1"):
        invalid_template.render(HELLO_MESSAGES)
    assert ChatTemplate(tokenizer, ECHO_SOURCE).render(HELLO_MESSAGES) == "Hello"
    with pytest.raises(FormatError, match="no chat template"):
        make_template(None).render(HELLO_MESSAGES)


DOUBLING_LOOP = "{% set n = namespace(s='x') %}{% for _ in range(30) %}{% set n.s = n.s ~ n.s %}"
NESTED_LOOPS = "{% for _ in range(99999) %}{% for _ in range(99999) %}"
linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux enforces the memory limit"
)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        (NESTED_LOOPS + "{{ 'x' * 999 }}{% endfor %}{% endfor %}", "output exceeds"),
        pytest.param("{{ 'x'.ljust(2 ** 30) }}", "memory", marks=linux_only),
        pytest.param(DOUBLING_LOOP + "{% endfor %}", "memory", marks=linux_only),
    ],
)
def test_sandbox_violation_raises_format_error(source, expected_message):
    with pytest.raises(FormatError, match=expected_message):
        make_template(source).render(HELLO_MESSAGES)


@pytest.mark.parametrize(
    "slow_source", [NESTED_LOOPS + "{% endfor %}{% endfor %}", "{{ 9 ** (9 ** 9) > 0 }}"]
)
def test_renderer_recovers_after_timeout(monkeypatch, slow_source):
    chat_template = make_template(slow_source)
    with monkeypatch.context() as patch, pytest.raises(FormatError, match="seconds"):
        patch.setattr(template, "RENDER_TIMEOUT_SECONDS", 0.2)
        chat_template.render(HELLO_MESSAGES)
    chat_template.source = ECHO_SOURCE
    assert chat_template.render(HELLO_MESSAGES) == "Hello"


def test_template_exception_message_is_escaped():
    with pytest.raises(QuantlaneError, match=r"rejected.*roles must alternate") as exc_info:
        make_template("{{ raise_exception('roles must alternate\x1b[2J\n') }}").render(
            HELLO_MESSAGES
        )
    assert str(exc_info.value).isprintable()


def test_long_messages_render_concurrently():
    chat_template = make_template(ECHO_SOURCE)
    texts = [str(index) * 1_200_000 for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(
            lambda text: chat_template.render([{"role": "user", "content": text}]), texts
        )
    assert list(actual) == texts


def test_tools_select_tool_use_template():
    sources = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = Tokenizer(make_bpe_metadata() | sources)
    tools = [{"name": "add"}]
    chat_template = ChatTemplate(tokenizer)
    assert [
        chat_template.render(HELLO_MESSAGES, tools=request_tools) for request_tools in (None, tools)
    ] == ["plain", "tools"]
    assert chat_template.encode_prompt(HELLO_MESSAGES, tools) == tokenizer.encode("tools")
    assert chat_template.encode_prompt(HELLO_MESSAGES, []) == tokenizer.encode("plain")
    assert ChatTemplate(tokenizer, "mine").render(HELLO_MESSAGES, tools=tools) == "mine"
