"""The published gpt-oss format: MXFP4 experts and multi-channel output."""

import json
import shutil

import numpy as np
import pytest
from tiny_models import compute_max_kl, compute_mean_kl, get_tiny_model

from quantlane import load_model
from quantlane.files import open_gguf
from quantlane.quantizing.convert import convert
from quantlane.text import Tokenizer

torch = pytest.importorskip("torch")
mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")


def test_mxfp4_converts_losslessly(tmp_path):
    from safetensors.torch import load_file, save_file

    tiny_model = get_tiny_model("gpt_oss")
    rng = np.random.default_rng(0)
    shutil.copytree(tiny_model.directory, tmp_path, dirs_exist_ok=True)
    stored_tensors = load_file(tiny_model.directory / "model.safetensors")
    values = {}
    for name in [name for name in stored_tensors if name.endswith("_proj")]:
        expert_count, column_count, row_count = stored_tensors.pop(name).shape
        shape = expert_count, row_count, column_count // 32
        codes = torch.tensor(rng.integers(256, size=(*shape, 16), dtype="u1"))
        scales = torch.tensor(rng.integers(119, 123, size=shape, dtype="u1"))
        stored_tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        values[name] = mxfp4.convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    save_file(stored_tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    path = convert(tmp_path, tmp_path / "packed.gguf", "F32", progress=False)
    with open_gguf(path) as file:
        assert file.tensors["blk.1.ffn_up_exps.weight"].format == "MXFP4"
        up = values["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].mT
        np.testing.assert_array_equal(file.read("blk.1.ffn_up_exps.weight"), up)
    ids = tiny_model.make_prompt(60)
    with torch.no_grad():
        output = torch.func.functional_call(tiny_model.module, values, torch.tensor([ids]))
    expected = output.logits[0].numpy()
    for token_budget in (60, 1):
        model = load_model(path, "cpu", 60, chunk=token_budget, precision="exact")
        assert compute_max_kl(expected, model.logits(ids)) < 1e-3
    assert compute_mean_kl(expected, load_model(path, "cpu", 60).logits(ids)) < 1e-3
    with pytest.importorskip("peers.llama").Llama(path, context=256) as llama_cpp_model:
        assert compute_mean_kl(expected, llama_cpp_model.logits(ids)) < 1e-3


def test_reasoning_end_token_does_not_stop_generation():
    with open_gguf(get_tiny_model("gpt_oss").to_gguf()) as file:
        metadata = dict(file.metadata)
    control_tokens = [
        "<|return|>",
        "<|call|>",
        "<|end|>",
        "<|start|>",
        "<|channel|>",
        "<|message|>",
    ]
    for key, values in ("tokens", control_tokens), ("token_type", [3] * 6):
        metadata[f"tokenizer.ggml.{key}"] = [*metadata[f"tokenizer.ggml.{key}"][:440], *values]
    tokenizer = Tokenizer(metadata)
    assert tokenizer.end_ids & set(range(440, 446)) == {440, 441}
    completion = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert tokenizer.decode(tokenizer.encode(f"{completion}<|return|>")) == completion
    assert max(tokenizer.encode(completion, parse_special=False)) < 440
