"""Runs the programs in examples/ with the command lines from their docstrings."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import get_tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run_example(monkeypatch, capsys):
    pytest.importorskip("transformers")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_chat_example_prints_response(run_example, torch_device):
    path = get_tiny_model("llama3-rope").to_gguf("Q8_0")
    assert run_example(
        "chat.py", path, "--say", "Hi", "--max-tokens", 8, "--device", torch_device
    ).strip()


@pytest.mark.exhaustive
def test_chat_example_runs_hub_model(run_example):
    assert "Paris" in run_example("chat.py", SMOLLM2, "--say", "What is the capital of France?")


@pytest.mark.parametrize(
    ("model", "step_count", "max_loss_ratio"),
    [(None, 6, 0.99), pytest.param(SMOLLM2, 30, 0.5, marks=pytest.mark.exhaustive)],
)
def test_lora_example_reduces_loss(
    run_example, torch_device, model, step_count, max_loss_ratio, tmp_path
):
    pytest.importorskip("peft")
    model = model or get_tiny_model("llama3-rope").to_gguf("Q8_0")
    output = run_example(
        "lora.py", model, "--steps", step_count, "--out", tmp_path, "--device", torch_device
    )
    initial_loss, final_loss = map(
        float, re.search(r"loss: (\S+) before, (\S+) after", output).groups()
    )
    assert final_loss < max_loss_ratio * initial_loss
    assert "veloria: " in output and ("Marrowgate" in output) == (model == SMOLLM2)


@pytest.mark.exhaustive
def test_tensor_parallel_example_matches_single_process():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    model_path = get_tiny_model("llama").to_gguf("Q8_0")
    command = [*torchrun, *options, EXAMPLES / "tensor_parallel.py", model_path]
    output = subprocess.check_output(command, text=True, timeout=120)
    assert "rank 0" in output
    assert "rank 1" in output
    assert float(re.search(r"relative difference .*: (\S+)", output)[1]) < 1e-5
