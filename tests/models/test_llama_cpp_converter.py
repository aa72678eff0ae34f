"""GGUF files from llama.cpp's converter produce the same logits as transformers."""

import numpy as np
import pytest
from llama_cpp_converter import convert_with_llama_cpp
from tiny_models import compute_max_kl, get_tiny_model

from quantlane import load_model

FAMILIES = ["gemma3", "gpt_oss-published", "gemma4", "gemma4moe", "gemma4small"]
FAMILIES += ["mistral3", "phi", "smollm3"]
FAMILIES += ["deepseek_v2", "deepseek_v3", "glm4moe", "qwen3next", "lfm2"]
FAMILIES += ["granitehybrid", "nemotron_h", "nemotron_h_moe", "qwen4exp"]
TOKEN_IDS = np.random.default_rng(0).integers(300, size=90).tolist()


@pytest.fixture(scope="module")
def converted_paths(tmp_path_factory):
    paths = {family: tmp_path_factory.mktemp(family) / "model.gguf" for family in FAMILIES}
    convert_with_llama_cpp(
        {get_tiny_model(family).directory: path for family, path in paths.items()}
    )
    return paths


@pytest.mark.filterwarnings("error:the key")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_file_matches_transformers_in_runner_and_torch(family, converted_paths):
    logits = load_model(converted_paths[family], "cpu", len(TOKEN_IDS)).logits(TOKEN_IDS)
    expected = get_tiny_model(family).logits(TOKEN_IDS)
    assert compute_max_kl(expected, logits) < 1e-3

    torch = pytest.importorskip("torch")
    qt = pytest.importorskip("quantlane.torch")
    logits = qt.from_pretrained(converted_paths[family], precision="exact")(
        torch.tensor([TOKEN_IDS])
    ).logits
    assert compute_max_kl(expected, logits[0].detach().numpy()) < 1e-6
