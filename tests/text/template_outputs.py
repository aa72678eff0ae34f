"""Model outputs rendered by published chat templates, and a vocabulary with their delimiters."""

import re
from functools import cache

from text.vocabularies import get_llama_cpp_path, make_bpe_metadata

from quantlane.api.chat import ToolConfig
from quantlane.text import ChatTemplate, Tokenizer
from quantlane.text.parsing.delimiters import TOOL_CALL_FORMATS
from quantlane.text.tokenizer.vocabulary import CONTROL

TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "qwen-json",
    "Qwen-Qwen3-0.6B": "qwen-json",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "qwen-json",
    "ibm-granite-granite-4.0": "qwen-json",
    "ibm-granite-granite-4.1": "qwen-json",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen-xml",
    "LFM3": "qwen-xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "google-gemma-4-31B-it": "gemma-4",
    "openai-gpt-oss-120b": "gpt-oss",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-r1",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "Kimi-K2-Thinking": "kimi-k2",
    "GLM-4.6": "glm",
    "GLM-4.7-Flash": "glm",
    "LFM2.5-8B-A1B": "lfm",
}
_DELIMITER_PATTERN = (
    r"<[|\uff5c][^\s<>'\"{}]+[|\uff5c]>|\[/?[A-Z_]+\]|<\|\w+>|<\w+\|>|<\|\"\|>"
    r"|</?(?:tool_call|arg_\w+)>|\uff5cDSML\uff5c"
)
_END_TOKEN_PATTERN = (
    r"(<\|(im_end|eot_id|end_of_text|call\|>|return\|>|tool_response>)|</s>|<turn\|>|<\uff5cend▁of)"
    r".*"
)
USER_MESSAGES = [{"role": "user", "content": "QUESTION"}]


def make_tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


STRING_SCHEMA = {"type": "string"}
LOCATION_SCHEMA = {
    "type": "object",
    "properties": {"at": {"type": "array", "items": STRING_SCHEMA}, "far": {}},
}
TOOLS = [
    make_tool(
        "get_weather",
        ["city"],
        city=STRING_SCHEMA,
        days={"type": "integer", "minimum": 1, "maximum": 9},
        exact={"type": "boolean"},
        place=LOCATION_SCHEMA,
        unit={"type": "string", "enum": ["celsius", "kelvin"]},
        zip=STRING_SCHEMA,
    ),
    make_tool("get"),
]
ARGUMENTS = {
    "city": '  Zürich 🦙 "a, b": {[(<\n\tline',
    "days": 3,
    "exact": False,
    "place": {"at": ["x}", ""], "far": 1.5},
    "unit": "kelvin",
    "zip": "12",
}


def read_template_source(name):
    return (get_llama_cpp_path("templates") / f"{name}.jinja").read_text("utf-8")


@cache
def get_chat_template(token_type=CONTROL):
    """Return a template whose tokenizer has all delimiters as tokens of type `token_type`."""
    metadata = make_bpe_metadata()
    names = set(re.findall(_DELIMITER_PATTERN, "".join(map(read_template_source, TEMPLATES)))) | {
        "<|constrain|>"
    }
    names = sorted(names - set(metadata["tokenizer.ggml.tokens"]))
    metadata["tokenizer.ggml.tokens"] += names
    metadata["tokenizer.ggml.token_type"] += [token_type] * len(names)
    return ChatTemplate(Tokenizer(metadata))


def make_output_format(
    name, tools=TOOLS, tool_choice="auto", parallel_tool_calls=True, token_type=CONTROL, **variables
):
    template = get_chat_template(token_type)
    template.source = read_template_source(name)
    prompt = template.encode_prompt(USER_MESSAGES, tools, variables)
    return ToolConfig(tools, tool_choice, parallel_tool_calls).build_output_format(
        template, template._tokenizer, prompt
    )


def get_example_calls(name):
    calls = [("get_weather", ARGUMENTS), ("get", {})]
    return calls[:1] if TOOL_CALL_FORMATS[TEMPLATES[name]].separator is None else calls


def render_output(name, calls=(), content="", reasoning="", **variables):
    """Return the assistant message as template `name` renders it, without the end token."""
    template = get_chat_template()
    template.source = read_template_source(name)
    tool_calls = [
        {
            "id": f"abcdefgh{i}",
            "type": "function",
            "function": {"name": tool_name, "arguments": arguments},
        }
        for i, (tool_name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    message |= {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    prompt = template.render(USER_MESSAGES, tools=TOOLS, **variables).rpartition("QUESTION")[2]
    conversation = template.render([*USER_MESSAGES, message], False, tools=TOOLS, **variables)
    full_text = conversation.rpartition("QUESTION")[2]
    # The generation prompt opens a reasoning block that the history omits.
    if not full_text.startswith(prompt):
        prompt = re.split(r"<think>|<\|channel>", prompt)[0]
        full_text = re.sub("(<think>)?</think>", "", full_text)
    return re.sub(_END_TOKEN_PATTERN, "", full_text.removeprefix(prompt), flags=re.DOTALL)
