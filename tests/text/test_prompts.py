"""Prompt, template and stop arguments of `generate` and `chat`."""

import subprocess
import sys

import numpy as np
import pytest
from tiny_models import get_tiny_model

from quantlane import load_model

HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def model():
    return load_model(get_tiny_model("qwen3").to_gguf(), "cpu", 256, "exact", chunk=16)


def test_template_accepts_source_string(model):
    original_source = model.template.source
    model.template = "{{ tools[0].function.name }}: {{ messages[0].content }}"
    tools = [{"type": "function", "function": {"name": "greet"}}]
    assert list(model.chat(HELLO_MESSAGES, 8, tools=tools)) == list(
        model.generate("greet: Hello", 8)
    )
    model.template = None
    assert model.template.source == original_source
    with pytest.raises(TypeError, match="template must be a str"):
        model.template = b"{{ messages }}"


def test_stop_ids_accept_torch_numpy_and_sets(model):
    torch = pytest.importorskip("torch")
    token_ids = list(model.generate_ids([5, 6, 7], 8))
    stop_id = token_ids[-1]
    expected = token_ids[: token_ids.index(token_ids[-1])]
    for stop_ids in (
        torch.tensor([stop_id]),
        [torch.tensor(stop_id)],
        np.uint16([stop_id]),
        {None, stop_id},
    ):
        assert list(model.generate_ids([5, 6, 7], 8, stop_ids=stop_ids)) == expected
    with pytest.raises(TypeError, match="stop_ids"):
        model.generate_ids([5], 8, stop_ids="<|im_end|>")


OVERSIZED_PROMPT_SCRIPT = """
import resource, sys, pytest, quantlane as ql
model = ql.load_model(sys.argv[1], "cpu", 256)
model.tokenizer.encode("warm")
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (500 << 20),) * 2)
for text in "The quick fox. " * 1_400_000, " " * 20_000_000:
    for method, prompt in (model.generate, text), (model.chat, [{"role": "user", "content": text}]):
        with pytest.raises(ql.ContextFullError, match="context of 256"):
            method(prompt)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_oversized_prompt_is_rejected_within_memory_limit():
    subprocess.run(
        [sys.executable, "-c", OVERSIZED_PROMPT_SCRIPT, get_tiny_model("qwen3").to_gguf()],
        check=True,
    )
