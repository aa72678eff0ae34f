"""Conversion of checkpoint layouts, the conversion cache, and rejection of invalid input."""

import io
import json
import shutil
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file, save_file
from tiny_models import CHAT_TEMPLATE, FAMILIES, TEXT, TinyModel, get_tiny_model

from quantlane.errors import FormatError, QuantlaneError
from quantlane.models.weights.tensor_mapping import MappedTensor
from quantlane.quantizing.convert import checkpoint, convert, open_cached_conversion
from quantlane.text import Tokenizer

DOWN_PROJ_NAME = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def copy_checkpoint(tmp_path):
    def copy_family_checkpoint(family="llama"):
        ignore = shutil.ignore_patterns("*.gguf")
        return shutil.copytree(get_tiny_model(family).directory, tmp_path / family, ignore=ignore)

    return copy_family_checkpoint


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def edit_tensors(model_directory, modify_tensors):
    tensors = load_file(model_directory / "model.safetensors")
    tensors = {name: tensor.copy() for name, tensor in tensors.items()}
    modify_tensors(tensors)
    save_file(tensors, model_directory / "model.safetensors")


def convert_checkpoint(model_directory, format="F32"):
    return convert(model_directory, model_directory.parent / "out.gguf", format, False, force=True)


def read_gguf_contents(path):
    reader = gguf.GGUFReader(path)
    metadata = {
        key: field.contents() for key, field in reader.fields.items() if key != "general.name"
    }
    return metadata | {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}


def assert_conversion_unchanged(model_directory):
    assert read_gguf_contents(convert_checkpoint(model_directory)) == read_gguf_contents(
        get_tiny_model(model_directory.name).to_gguf()
    )


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen35moe"])
def test_output_is_independent_of_tensor_slice_size(family, copy_checkpoint, monkeypatch):
    get_tiny_model(family).to_gguf()
    monkeypatch.setattr(checkpoint, "SLICE_WEIGHT_COUNT", 7 * 128)
    assert_conversion_unchanged(copy_checkpoint(family))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3moe", "qwen35moe"])
def test_fused_float32_experts_produce_identical_output(family, copy_checkpoint):
    model_directory = copy_checkpoint(family)
    parameters = get_tiny_model(family).module.state_dict()  # includes both names of a tied matrix
    arrays = {name: parameter.numpy().copy() for name, parameter in parameters.items()}
    save_file(arrays, model_directory / "model.safetensors")
    assert_conversion_unchanged(model_directory)


def test_sharded_checkpoint_ignores_adapter_file(copy_checkpoint):
    model_directory = copy_checkpoint("mixtral")
    (model_directory / "model.safetensors").unlink()
    get_tiny_model("mixtral").module.save_pretrained(model_directory, max_shard_size="1MB")
    save_file({"lora": np.ones(3)}, model_directory / "adapter.safetensors")
    assert_conversion_unchanged(model_directory)
    shard = sorted(model_directory.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FormatError, match=f"{shard.name} is missing"):
        convert_checkpoint(model_directory)


def test_float16_source_converts_losslessly(copy_checkpoint):
    model_directory = copy_checkpoint()
    edit_tensors(
        model_directory,
        lambda tensors: tensors.update(
            {DOWN_PROJ_NAME: np.full((128, 160), 1 + 2**-10, np.float16)}
        ),
    )
    assert set(
        np.frombuffer(
            read_gguf_contents(convert_checkpoint(model_directory))["blk.1.ffn_down.weight"], "f4"
        )
    ) == {1 + 2**-10}


@pytest.mark.parametrize("family", [name for name in FAMILIES if "rope" in name or "yarn" in name])
def test_legacy_rope_settings_produce_identical_output(family, copy_checkpoint):
    model_directory = copy_checkpoint(family)
    rope = dict(get_tiny_model(family).module.config.rope_parameters)
    rope["type"] = rope.pop("rope_type")
    theta = rope.pop("rope_theta")
    update_json(
        model_directory / "config.json", rope_parameters=None, rope_scaling=rope, rope_theta=theta
    )
    assert_conversion_unchanged(model_directory)


def test_sliding_window_is_stored_with_warning(copy_checkpoint):
    model_directory = copy_checkpoint("mistral")
    update_json(model_directory / "config.json", sliding_window=4096)
    with pytest.warns(UserWarning, match=r"sliding_window = 4096 .* llama\.cpp ignores"):
        metadata = read_gguf_contents(convert_checkpoint(model_directory))
    assert (metadata["llama.attention.sliding_window"], metadata["llama.context_length"]) == (
        4096,
        16384,
    )


def test_routers_convolutions_and_norms_are_stored_as_float32():
    def get_formats(format):
        tensors = gguf.GGUFReader(get_tiny_model("qwen35moe").to_gguf(format)).tensors
        names = ("ffn_up_exps", "ffn_gate_inp", "ssm_conv1d", "attn_norm")
        formats_by_name = {tensor.name: tensor.tensor_type.name for tensor in tensors}
        return [formats_by_name[f"blk.0.{name}.weight"] for name in names]

    assert get_formats("Q8_0") == ["Q8_0", "F32", "F32", "F32"]
    assert get_formats("Q6_K") == ["Q8_0", "F32", "F32", "F32"]


def test_fallback_warning_reports_fraction_and_block_size(tmp_path):
    tiny_model = TinyModel("qwen2", tmp_path, intermediate_size=256)
    aligned_fraction = (
        2 * 128 * 256 / tiny_model.module.num_parameters()
    )  # only ffn_down has row length 256
    with pytest.warns(
        UserWarning, match=rf"{1 - aligned_fraction:.0%} .* Q8_0: row length 128 .* size 256"
    ):
        convert(tiny_model.directory, tmp_path / "a.gguf", "Q6_K", progress=False, pure=True)


def test_peak_memory_is_below_tensor_size(copy_checkpoint):
    model_directory = copy_checkpoint("qwen3")
    row_count = 1 << 16
    table = np.ones((row_count, 128), ml_dtypes.bfloat16)
    edit_tensors(
        model_directory, lambda tensors: tensors.update({"model.embed_tokens.weight": table})
    )
    tensor = MappedTensor("token_embd.weight", "model.embed_tokens.weight", table.shape)
    tracemalloc.start()
    value_sum = sum(
        int(values.sum())
        for values in checkpoint.Checkpoint(model_directory, {}).iter_slices(tensor)
    )
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert value_sum == table.size
    assert peak_bytes < table.nbytes / 2


def test_tokenizer_metadata_has_special_tokens_and_types(copy_checkpoint):
    model_directory = copy_checkpoint("qwen2")
    update_json(model_directory / "generation_config.json", eos_token_id=[4, 2, 7, 8])
    metadata = {
        key.rpartition("ggml.")[2]: value
        for key, value in read_gguf_contents(convert_checkpoint(model_directory)).items()
    }
    assert (metadata["pre"], metadata["normalizer.nfc"], metadata["add_bos_token"]) == (
        "qwen2",
        True,
        False,
    )
    assert [metadata[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [1, 2, 4, 7]
    assert metadata["eos_token_ids"] == [2, 4, 7, 8]
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    token_types = dict(zip(metadata["tokens"], map(gguf.TokenType, metadata["token_type"])))
    names = [token_types[token].name for token in ("<|im_end|>", "<think>", "a", "[PAD447]")]
    assert names == ["CONTROL", "USER_DEFINED", "NORMAL", "UNUSED"]


def test_sentencepiece_model_converts_to_same_token_ids(copy_checkpoint):
    llama = pytest.importorskip("peers.llama")
    model_directory = copy_checkpoint()
    (model_directory / "tokenizer.json").unlink()

    def train_model(**options):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()),
            model_writer=model,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            remove_extra_whitespaces=False,
            minloglevel=2,
            **options,
        )
        (model_directory / "tokenizer.model").write_bytes(model.getvalue())
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    sentencepiece_model = train_model(normalization_rule_name="identity")
    with llama.Llama(convert_checkpoint(model_directory), context=256) as llama_cpp_model:
        assert llama_cpp_model.tokenize(f"{TEXT} ЖЖ") == sentencepiece_model.encode(
            f"{TEXT} ЖЖ", add_bos=True
        )
    train_model()
    with pytest.raises(FormatError, match="normalization rule"):
        convert_checkpoint(model_directory)


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("llama", "model_type", "gemma", "gemma"),
        ("llama", "hidden_act", "gelu", "hidden_act"),
        ("llama", "hidden_size", "128", "hidden_size"),
        ("llama", "rms_norm_eps", None, "rms_norm_eps"),
        ("llama", "rms_norm_eps", 1e60, "rms_norm_eps"),
        ("llama3-rope", "head_dim", 2**30, "q_proj.weight has shape"),
        ("llama", "quantization_config", {"quant_method": "awq"}, "quantization_config"),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2}, "dynamic"),
        ("llama", "partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("llama", "intermediate_size", 192, "gate_proj.weight has shape"),
        ("llama", "num_hidden_layers", 1, "model.layers.1"),
        ("llama", "num_hidden_layers", 10**9, "model.layers.2"),
        ("qwen2", "rope_scaling", {"rope_type": "llama3", "factor": 2}, "llama3"),
        ("qwen3moe", "mlp_only_layers", [0], "mlp_only_layers"),
        ("qwen2", "rope_scaling", {"type": "yarn", "factor": 2, "beta_fast": "8"}, "beta_fast"),
        ("qwen3", "tie_word_embeddings", False, "lm_head"),
        ("granite", "logits_scaling", 0, "logits_scaling"),
        ("qwen3moe", "num_experts_per_tok", 9, "num_experts_per_tok"),
        ("qwen35", "layer_types", ["sliding_attention"] * 3, "sliding_attention"),
        ("qwen35", "linear_value_head_dim", 64, "linear_value_head_dim"),
    ],
)
def test_invalid_config_error_names_setting(family, key, value, message, copy_checkpoint):
    model_directory = copy_checkpoint(family)
    update_json(model_directory / "config.json", **{key: value})
    with pytest.raises(FormatError, match=message):
        convert_checkpoint(model_directory)


# Nemotron derives its layer count from its list of layer types.
@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith("nemotron")])
def test_huge_layer_count_fails_before_allocation(family, copy_checkpoint):
    model_directory = copy_checkpoint(family)
    window = {"use_sliding_window": True, "sliding_window": 20}
    update_json(
        model_directory / "config.json", num_hidden_layers=10**9, layer_types=None, **window
    )
    with pytest.raises(FormatError, match=r"lacks the tensors model\.layers\.\d\."):
        convert_checkpoint(model_directory)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("normalizer", {"type": "BertNormalizer"}, "BertNormalizer"),
        ("post_processor", {"type": "Novel"}, "Novel"),
        ("model", {"type": "WordLevel"}, "WordLevel"),
        ("model", [], "malformed"),
        ("added_tokens", [{"id": 448, "content": "<a>"}], "vocab_size is 448"),
    ],
)
def test_unsupported_tokenizer_error_names_feature(key, value, message, copy_checkpoint):
    model_directory = copy_checkpoint("qwen2")
    update_json(model_directory / "tokenizer.json", **{key: value})
    with pytest.raises(FormatError, match=message):
        convert_checkpoint(model_directory)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_file_raises_format_error(name, copy_checkpoint):
    path = copy_checkpoint() / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(FormatError, match=name):
        convert_checkpoint(path.parent)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-1e6, "convert to BF16")])
def test_failed_conversion_preserves_existing_output(value, message, copy_checkpoint, tmp_path):
    model_directory = copy_checkpoint()
    original_bytes = convert_checkpoint(model_directory).read_bytes()
    edit_tensors(model_directory, lambda tensors: tensors[DOWN_PROJ_NAME][-1].fill(value))
    with pytest.raises(FormatError, match=message):
        convert_checkpoint(model_directory, "F16")
    assert (tmp_path / "out.gguf").read_bytes() == original_bytes
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama", "out.gguf"]


def test_invalid_arguments_raise(copy_checkpoint, tmp_path):
    model_directory = copy_checkpoint()
    with pytest.raises(ValueError, match=r"Q9_K: choose from .*Q4_K_M"):
        convert_checkpoint(model_directory, "Q9_K")
    with pytest.raises(ValueError, match="is a directory"):
        convert(model_directory, tmp_path)
    with pytest.raises(ValueError, match="part of the model"):
        convert(model_directory, model_directory / "model.safetensors")
    with pytest.raises(QuantlaneError, match="cannot convert"):
        convert(model_directory, model_directory / "config.json" / "out.gguf")
    with pytest.raises(FormatError, match=r"no config\.json"):
        open_cached_conversion(tmp_path)


def test_conversion_cache_invalidates_on_source_change(
    copy_checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path / "cache"))
    model_directory = copy_checkpoint()
    capsys.readouterr()
    first_path = open_cached_conversion(model_directory).path
    captured_output = capsys.readouterr()
    assert "Converting" in captured_output.err and not captured_output.out

    script = (
        "import sys; from quantlane.quantizing.convert import open_cached_conversion;"
        "path = open_cached_conversion(sys.argv[1]).path;"
        "print(path.name, *{'gguf', 'rich', 'safetensors'} & set(sys.modules))"
    )
    cached_run = subprocess.run(
        [sys.executable, "-c", script, model_directory], capture_output=True, text=True
    )
    assert (cached_run.stdout.split(), cached_run.stderr) == ([first_path.name], "")

    update_json(model_directory / "config.json", rms_norm_eps=0.5)
    second_path = open_cached_conversion(model_directory).path
    assert read_gguf_contents(second_path)["llama.attention.layer_norm_rms_epsilon"] == 0.5
    assert list(first_path.parent.iterdir()) == [second_path]


@pytest.mark.parametrize("family", ["llama3-rope", "granitemoe", "qwen35"])
def test_unprefixed_tensor_names_produce_identical_output(family, copy_checkpoint):
    model_directory = copy_checkpoint(family)

    def remove_prefix(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    edit_tensors(model_directory, remove_prefix)
    assert_conversion_unchanged(model_directory)


def test_tied_embedding_loads_from_lm_head(copy_checkpoint):
    model_directory = copy_checkpoint("qwen3")

    def rename_embedding(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    edit_tensors(model_directory, rename_embedding)
    assert_conversion_unchanged(model_directory)


def test_unused_value_head_is_skipped_with_warning(copy_checkpoint):
    model_directory = copy_checkpoint()
    extra_head = {"v_head.summary.weight": np.ones((1, 128), "f4")}
    edit_tensors(model_directory, lambda tensors: tensors.update(extra_head))
    with pytest.warns(UserWarning, match="v_head"):
        assert_conversion_unchanged(model_directory)


def test_biases_disabled_in_config_are_rejected(copy_checkpoint):
    model_directory = copy_checkpoint()
    update_json(model_directory / "config.json", attention_bias=False)
    with pytest.raises(FormatError, match=r"k_proj\.bias"):
        convert_checkpoint(model_directory)


def test_qwen2_ignores_attention_bias_setting(copy_checkpoint):
    model_directory = copy_checkpoint("qwen2")
    update_json(model_directory / "config.json", attention_bias=True)
    assert_conversion_unchanged(model_directory)


@pytest.mark.parametrize("family", FAMILIES)
def test_converted_tokenizer_matches_original(family):
    model = get_tiny_model(family)
    text = f"{TEXT}<|im_start|>user\n12345   <think>x<|im_end|>"
    assert Tokenizer.from_gguf(model.to_gguf()).encode(text) == model.tokenizer.encode(text).ids
