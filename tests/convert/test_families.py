"""For every family, llama.cpp on the converted file matches transformers on the checkpoint."""

import shutil

import gguf
import numpy as np
import pytest
from tiny_models import FAMILIES, TEXT, TinyModel, compute_mean_kl, get_tiny_model

from quantlane.quantizing.convert import convert
from quantlane.quantizing.convert.plan import ConversionPlan

Llama = pytest.importorskip("peers.llama").Llama


def compute_llama_cpp_kl(model, path):
    ids = model.make_prompt()
    with Llama(path, context=256) as llama_cpp_model:
        return compute_mean_kl(model.logits(ids), llama_cpp_model.logits(ids))


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_logits_match_transformers(family):
    model = get_tiny_model(family)
    assert compute_llama_cpp_kl(model, model.to_gguf()) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_token_ids_match_transformers(family):
    model = get_tiny_model(family)
    text = f"{TEXT}<|im_start|>user\n12345 é   <think>x<|im_end|>"
    with Llama(model.to_gguf(), context=256) as llama_cpp_model:
        assert llama_cpp_model.tokenize(text) == model.tokenizer.encode(text).ids
        assert [llama_cpp_model.is_eog_token(token_id) for token_id in (1, 2, 3, 4)] == [
            False,
            True,
            False,
            True,
        ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_sensitive_to_every_tensor(family):
    model = get_tiny_model(family)
    ids = model.make_prompt()
    expected = model.logits(ids)
    for name, parameter in model.module.named_parameters():
        if ".layers.0." in name or "layers.1.self_attn" in name or "layers" not in name:
            original_data = parameter.data
            parameter.data = original_data.roll(1, dims=0 if len(original_data) > 1 else 1)
            try:
                assert compute_mean_kl(expected, model.logits(ids)) > 3e-3, name
            finally:
                parameter.data = original_data


@pytest.mark.parametrize("family", FAMILIES)
def test_tensor_mapping_round_trips_to_transformers(family):
    model = get_tiny_model(family)
    stored_tensors = {
        tensor.name: tensor.data for tensor in gguf.GGUFReader(model.to_gguf()).tensors
    }
    parameters = model.module.state_dict()
    parameters = {name: value for name, value in parameters.items() if value.is_floating_point()}
    tensors = ConversionPlan(model.directory).tensors.values()
    assert {tensor.parameter_name for tensor in tensors} | {"lm_head.weight"} == set(parameters)
    for tensor in tensors:
        values = tensor.transform.from_gguf(stored_tensors[tensor.name])
        for axis, permutation in enumerate([tensor.row_permutation, tensor.column_permutation]):
            values = values if permutation is None else values.take(np.argsort(permutation), axis)
        expected = parameters[tensor.parameter_name]
        if row_segments := tensor.row_segments:
            values = values.swapaxes(1, 2) if row_segments.is_transposed else values
            values = values.reshape(len(row_segments.row_indices), -1)
            expected = expected[row_segments.row_indices]
        elif tensor.is_interleaved:
            if tensor.half_index is not None:
                expected = expected[..., tensor.half_index :: 2]
            expected = expected.mT if expected.ndim == 3 else expected
        elif tensor.half_index is not None:
            expected = expected.chunk(2, dim=1)[tensor.half_index]
        np.testing.assert_allclose(
            values.reshape(expected.squeeze().shape), expected.numpy().squeeze(), atol=1e-6
        )


def test_yarn_attention_factor_matches_llama_cpp(tmp_path):
    rope = get_tiny_model("qwen3-yarn").module.config.rope_parameters | {"attention_factor": 1.4}
    model = TinyModel("qwen3-yarn", tmp_path, rope_parameters=rope)
    assert compute_llama_cpp_kl(model, model.to_gguf()) < 1e-3


def test_irregular_layer_types_match_llama_cpp(tmp_path):
    layer_types = ["full_attention", "linear_attention", "linear_attention"]
    model = TinyModel("qwen35", tmp_path, layer_types=layer_types)
    assert compute_llama_cpp_kl(model, model.to_gguf()) < 1e-3


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_qwen35_vision_checkpoint_converts_text_model(family, tmp_path):
    import transformers

    model = get_tiny_model(family)
    text_config = model.module.config
    vision_config = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        text_config.model_type.removesuffix("_text"),
        text_config=text_config.to_dict(),
        vision_config=vision_config | {"out_hidden_size": text_config.hidden_size},
    )
    multimodal_model = transformers.AutoModelForImageTextToText.from_config(config)
    multimodal_model.model.language_model = model.module.model
    multimodal_model.lm_head = model.module.lm_head
    mtp_tensors = {"mtp.fc.weight": multimodal_model.lm_head.weight.data.clone()}
    multimodal_model.save_pretrained(
        tmp_path, state_dict=multimodal_model.state_dict() | mtp_tensors
    )
    shutil.copy(model.directory / "tokenizer.json", tmp_path)
    assert (
        compute_llama_cpp_kl(model, convert(tmp_path, tmp_path / "text.gguf", "F32", False)) < 1e-3
    )


def test_llama_cpp_benchmark_restores_context_depth():
    with Llama(get_tiny_model("qwen35").to_gguf(), context=256) as llama_cpp_model:
        for _ in range(3):  # 200 + 40 tokens fit the context only if each run restarts at 200
            assert llama_cpp_model.time_prompt(40, depth=200) > 0
            assert llama_cpp_model.time_generation(8, depth=200) > 0
        with pytest.raises(RuntimeError, match="full context"):
            llama_cpp_model.time_prompt(100, depth=200)
