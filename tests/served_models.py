"""Model files for the server tests, and a minimal HTTP client."""

import http.client
import json
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from edited_models import EditedModel
from scripted_models import write_scripted_model
from tiny_models import get_tiny_model

SERVER_FLAGS = ["--device", "cpu", "-t", 1, "--precision", "exact", "--chunk", 16, "--max-batch", 4]
GREETING_MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]

# The "scripted" model generates the reasoning "Hm, so." and the content "Well, é.". If it has
# tools, it then calls f(a=1) and g(a=2).
DELIMITERS = "[THINK]", "[/THINK]", "<|tool_call|>"
_SCRIPTED_CHUNKS = ["[THINK]", "Hm,", " so.", "[/THINK]", "Well,", " é.", "<|tool_call|>"]
_SCRIPTED_CHUNKS += [
    '[{"name": "f", ',
    '"arguments": {"a": 1}}',
    ', {"name": "g", "arguments": {"a": 2}}]',
]
# The template renders every request field, so equal outputs imply equal prompts.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }}"
    "{{ tool.function.parameters | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.id }}{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %}{{ m.tool_call_id }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ mood }}"
    "{{ 'Think!' if enable_thinking }}{% endif %}"
)


def write_models(directory):
    """Write the models, and return their paths by name. Greedy "tiny" never generates EOS."""
    tiny_model = EditedModel(get_tiny_model("qwen2").to_gguf())
    tiny_model.metadata["tokenizer.chat_template"] = TEMPLATE
    tiny_model.tensors["output.weight"][:5] = 0
    template = f"{{# {DELIMITERS} #}}{TEMPLATE}"
    return {
        "tiny": tiny_model.write(directory / "tiny.gguf"),
        "scripted": write_scripted_model(
            directory / "scripted.gguf", _SCRIPTED_CHUNKS, template, DELIMITERS
        ),
    }


class HttpResponse(NamedTuple):
    status: int
    body: Any
    headers: Any


def open_connection(url):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)


def send_request(url, route, body=None, method=None, **headers):
    """Send a request and parse a JSON response. Underscores in header names become hyphens."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(open_connection(url)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), route, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        is_json = "json" in response.getheader("content-type", "")
    return HttpResponse(response.status, json.loads(text) if is_json else text, response.headers)
