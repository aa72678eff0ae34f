"""Conversion of sentence-transformers directories, in current and legacy formats."""

import json
import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_encoders import get_tiny_encoder
from tiny_models import TEXT

from quantlane import load_model
from quantlane.errors import FormatError
from quantlane.files import open_gguf
from quantlane.files.file_selection import select_safetensors_files
from quantlane.quantizing.convert import convert, open_cached_conversion


def copy_edited_encoder(name, model_directory, files):
    """Copy an encoder and edit `files`: a dict is merged, None deletes, other values replace."""
    model_directory = shutil.copytree(
        get_tiny_encoder(name).directory, model_directory, ignore=lambda *_: ["F32.gguf"]
    )
    for file, content in files.items():
        path = model_directory / file
        if isinstance(content, dict):
            content = json.loads(path.read_text()) | content
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return model_directory


def assert_conversion_unchanged(name, model_directory):
    with warnings.catch_warnings(action="error", category=UserWarning):
        path = convert(model_directory, model_directory / "again.gguf", "F32", progress=False)
    with open_gguf(path) as actual, open_gguf(get_tiny_encoder(name).to_gguf()) as expected:
        assert actual.metadata | {"general.name": name} == expected.metadata
        assert actual.tensors == expected.tensors
        assert all(
            np.array_equal(actual.raw(tensor_name), expected.raw(tensor_name))
            for tensor_name in expected.tensors
        )


def test_legacy_bert_and_pooling_names_produce_identical_output(tmp_path):
    pooling = {
        "pooling_mode": None,
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": False,
    }
    model_directory = copy_edited_encoder(
        "bert", tmp_path / "old", {"1_Pooling/config.json": pooling}
    )
    tensors = {
        "bert."
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(model_directory / "model.safetensors").items()
    }
    tensors |= {"bert.embeddings.position_ids": np.arange(9), "cls.predictions.bias": np.zeros(9)}
    save_file(tensors, model_directory / "model.safetensors")
    assert_conversion_unchanged("bert", model_directory)


def test_nomic_config_keys_produce_identical_output(tmp_path):
    config = {"model_type": "nomic_bert", "vocab_size": 448, "n_embd": 128, "n_inner": 160}
    config |= {"n_layer": 2, "n_head": 4, "n_positions": 8192, "max_trained_positions": 512}
    config |= {"activation_function": "swiglu", "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0}
    config |= {"prenorm": False, "rotary_emb_scale_base": None, "layer_norm_epsilon": 1e-12}
    files = {"config.json": json.dumps(config | {"pad_token_id": 0})}
    assert_conversion_unchanged(
        "nomic-bert", copy_edited_encoder("nomic-bert", tmp_path / "old", files)
    )


def test_reranker_is_detected_from_model_card(tmp_path):
    files = {"README.md": "---\r\nlicense: apache-2.0\r\n---\r\n# Qwen3-Reranker-0.6B\r\n"}
    assert_conversion_unchanged(
        "qwen3-reranker", copy_edited_encoder("qwen3-reranker", tmp_path / "renamed", files)
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pooling by 'max'"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "'cls and mean'"),
        ("1_Pooling/config.json", None, "config.json is missing"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "Identity or Tanh"),
        ("2_Dense/config.json", {"out_features": 7}, "has shape"),
        ("2_Dense/model.safetensors", None, "no .safetensors"),
        ("modules.json", [{"type": "a.SpladePooling", "path": ""}], "SpladePooling as module 0"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not in prompts"),
        ("sentence_bert_config.json", {"max_seq_length": "9"}, "max_seq_length is"),
        ("modules.json", "[3]", "not a list of modules"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_unsupported_pooling_config_is_rejected(tmp_path, file, content, message):
    with pytest.raises(FormatError, match=message):
        convert(
            copy_edited_encoder("bert-dense", tmp_path / "m", {file: content}), tmp_path / "m.gguf"
        )


def test_non_portable_dense_module_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"llama\.cpp cannot load"):
        convert(get_tiny_encoder("bert-dense").directory, tmp_path / "m.gguf", progress=False)


PROMPT_SETTINGS = {"default_prompt_name": "query", "prompts": {"query": "The </s> Dog: "}}


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "qwen3"])
@pytest.mark.parametrize(
    "files",
    [
        {"config_sentence_transformers.json": PROMPT_SETTINGS},
        {"sentence_bert_config.json": {"do_lower_case": True}},
        {"sentence_bert_config.json": {"max_seq_length": 12}},
        {"tokenizer_config.json": {"model_max_length": 12}},
        {"config_sentence_transformers.json": {"truncate_dim": 48}},
    ],
    ids=["prompt", "do_lower_case", "max_seq_length", "model_max_length", "truncate_dim"],
)
def test_settings_match_sentence_transformers(tmp_path, name, files):
    model_directory = copy_edited_encoder(name, tmp_path / "m", files)
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(model_directory), device="cpu")
    model = load_model(convert(model_directory, tmp_path / "m.gguf", "F32", progress=False), "cpu")
    texts = ["The LAZY Dog", "the [SEP] dog </s>", TEXT[:200], ""]
    for prompt in None, "", "the fox ":
        expected = reference.encode(texts, prompt=prompt, normalize_embeddings=True)
        actual = model.embed(texts, truncate=True, prompt=prompt, parse_special=True)
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert np.array_equal(model.embed(texts[0], parse_special=True), model.embed(texts[0]))


def test_reranker_applies_default_prompt_and_max_length(tmp_path):
    files = {
        "config_sentence_transformers.json": json.dumps(PROMPT_SETTINGS),
        "tokenizer_config.json": {"model_max_length": 32},
    }
    model_directory = copy_edited_encoder("bert-reranker", tmp_path / "m", files)
    model = load_model(convert(model_directory, tmp_path / "m.gguf", "F32", progress=False), "cpu")
    expected = get_tiny_encoder("bert-reranker").logits(
        PROMPT_SETTINGS["prompts"]["query"] + "fox", TEXT, truncation=True, max_length=32
    )
    np.testing.assert_allclose(model.rerank("fox", [TEXT], truncate=True), expected, atol=2e-3)


def test_default_prompt_excluded_from_pooling_is_rejected(tmp_path):
    files = {
        "config_sentence_transformers.json": PROMPT_SETTINGS,
        "1_Pooling/config.json": {"include_prompt": False},
    }
    with pytest.raises(FormatError, match="include_prompt"):
        convert(copy_edited_encoder("bert", tmp_path / "m", files), tmp_path / "m.gguf")


def test_pooling_change_invalidates_conversion_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path / "cache"))
    model_directory = copy_edited_encoder("bert", tmp_path / "m", {})
    old_pooling_type = open_cached_conversion(model_directory).metadata["bert.pooling_type"]
    (model_directory / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    new_pooling_type = open_cached_conversion(model_directory).metadata["bert.pooling_type"]
    assert (old_pooling_type, new_pooling_type) == (1, 2)


def test_selected_hub_files_are_sufficient_for_conversion(tmp_path):
    source = get_tiny_encoder("gemma-embedding").directory
    download_directory = tmp_path / "copy"
    names = [path.relative_to(source).as_posix() for path in source.rglob("*")]
    for name in select_safetensors_files([*names, "onnx/config.json"]):
        (download_directory / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(source / name, download_directory / name)
    assert_conversion_unchanged("gemma-embedding", download_directory)


def test_embedding_model_without_lm_head_supports_generation():
    assert load_model(get_tiny_encoder("qwen3").to_gguf(), "cpu").tasks == {"embed", "generate"}
