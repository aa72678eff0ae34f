import math

import numpy as np
import pytest
import synthetic_model
from synthetic_model import MODELS

from quantlane import load_model


@pytest.mark.parametrize(
    ("name", "expected_billions"),
    [
        ("8b", 8.03),
        ("30b-a3b", 30.53),
        ("qwen35", 0.75),
        ("gemma4-31b", 30.7),
        ("gemma4-26b-a4b", 25.23),
        ("gemma4-e4b", 7.52),
        ("gpt-oss-20b", 20.91),
        ("glm-4.7-flash", 29.94),
    ],
)
def test_parameter_counts_match_published_models(name, expected_billions):
    weight_count = sum(
        math.prod(tensor.shape) for tensor in synthetic_model.iter_tensors(MODELS[name])
    )
    assert round(weight_count / 1e9, 2) == expected_billions


@pytest.mark.parametrize(
    "name",
    ["1b", "30b-a3b", "qwen35", "gemma4-26b-a4b", "gemma4-e4b", "gpt-oss-20b", "glm-4.7-flash"],
)
def test_reduced_model_runs_in_quantlane_and_llama_cpp(name, tmp_path):
    llama = pytest.importorskip("peers.llama")
    shape = synthetic_model.get_config(f"{name}:{12 if 'e4b' in name else 6}")._replace(
        hidden_size=256, intermediate_size=256, vocab_size=512
    )
    shape = shape._replace(num_experts=min(shape.num_experts, 8))
    path = synthetic_model.write_model(shape, tmp_path / "model.gguf")
    with llama.Llama(path, context=256) as llama_cpp_model:
        for logits in llama_cpp_model.logits(range(8)), load_model(path, "cpu", 8).logits(range(8)):
            assert np.isfinite(logits).all()
            assert logits.std() > 0.1


def test_interrupted_model_file_is_regenerated(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setitem(
        MODELS, "tiny", synthetic_model.SyntheticConfig("llama", 1, 256, 4, 2, 64, 256, 512)
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(synthetic_model, "generate_blocks", raise_interrupt)
        synthetic_model.get_model_path("tiny", tmp_path)
    path = synthetic_model.get_model_path("tiny", tmp_path)
    assert (
        path.read_bytes()
        == synthetic_model.write_model("tiny", tmp_path / "whole.gguf").read_bytes()
    )
