"""The copies of the embedding and the LM head that PEFT saves in an adapter."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_adapters import get_tiny_adapter
from tiny_models import get_tiny_model

import quantlane as ql
from quantlane.quantizing.convert import convert

FAMILY = "llama3-rope"  # has a tied LM head
HEAD_KEY = "base_model.model.lm_head.base_layer.weight"
EMBEDDING_KEY = "base_model.model.model.embed_tokens.weight"


@pytest.fixture(params=["load F32", "load Q8_0", "load Q4_0", "merge Q8_0", "merge checkpoint"])
def use_adapter(request, tmp_path):
    """Return a function that adds tensors to an adapter, and then loads or merges it."""
    action, format = request.param.split()
    tiny_model = get_tiny_model(FAMILY)
    base_path = tiny_model.directory if format == "checkpoint" else tiny_model.to_gguf(format)
    directory = shutil.copytree(get_tiny_adapter(FAMILY, "varied").directory, tmp_path / "adapter")
    weights_path = directory / "adapter_model.safetensors"
    original_tensors = load_file(weights_path)

    def load_or_merge_adapter(tensors):
        save_file(original_tensors | tensors, weights_path)
        if action == "load":
            return ql.load_model(base_path, "cpu", 128, adapters={"a": directory}).adapters == (
                "a",
            )
        output_path = tmp_path / "merged.gguf"
        output_path.unlink(missing_ok=True)
        return convert(base_path, output_path, "F32", False, directory).is_file()

    return load_or_merge_adapter


def get_embedding():
    return get_tiny_model(FAMILY).module.get_input_embeddings().weight.detach().numpy().copy()


def pack_head(values):
    data = ql.quantize(values, "Q8_0").to_bytes().reshape(len(values), -1)
    return {HEAD_KEY: data, f"{HEAD_KEY}_format": np.frombuffer(b"Q8_0", np.uint8)}


def test_adapter_with_unmodified_base_weights_is_accepted(use_adapter):
    values = get_embedding()
    assert use_adapter({HEAD_KEY: values, EMBEDDING_KEY: values.astype(ml_dtypes.bfloat16)})
    assert use_adapter(pack_head(values))


def test_adapter_with_modified_base_weights_is_rejected(use_adapter):
    values = get_embedding()
    values[17] = values[18]
    for tensors in {HEAD_KEY: values}, {EMBEDDING_KEY: values}, pack_head(values):
        with pytest.raises(ql.FormatError, match="differs from the model's in row 17"):
            use_adapter(tensors)
    with pytest.raises(ql.FormatError, match=r"embed_tokens\.weight has shape"):
        use_adapter({EMBEDDING_KEY: np.pad(get_embedding(), ((0, 2), (0, 0)))})
    with pytest.raises(ql.FormatError, match=r"replaces the weight of .*q_proj"):
        use_adapter({"model.layers.0.self_attn.q_proj.base_layer.weight": values})
