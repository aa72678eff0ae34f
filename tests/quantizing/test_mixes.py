"""Quantization mixes match llama-quantize's, and llama.cpp runs the converted files."""

import ctypes
import json
import os
import shutil
import warnings

import numpy as np
import pytest
from edited_models import EditedModel
from safetensors.numpy import load_file, save_file
from tiny_adapters import get_tiny_adapter
from tiny_models import TinyModel, compute_mean_kl, get_tiny_model

import quantlane as ql
from quantlane.cli.quality import imatrix
from quantlane.errors import FormatError
from quantlane.quantizing.convert import convert
from quantlane.quantizing.convert.sources import open_source
from quantlane.quantizing.mixes import plan_mix
from quantlane.quantizing.mixes.rules import IMPORTANCE_REQUIRED_FORMATS, MIXES

pytestmark = pytest.mark.filterwarnings("ignore:.*(fall back|low quality)")
# llama-quantize has no NVFP4 or MXFP4 mix, and the other excluded mixes need an importance matrix.
LLAMA_QUANTIZE_MIXES = [
    name
    for name, mix in MIXES.items()
    if name not in ("NVFP4", "MXFP4", "IQ3_XS", "Q2_K_S")
    and mix.format not in IMPORTANCE_REQUIRED_FORMATS
]
LOW_BIT_MIXES = ["IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"]


def read_tensor_formats(path):
    with ql.open_gguf(path) as file:
        return {name: tensor.format for name, tensor in file.tensors.items()}


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Return a model with enough layers for the `layer_count // 8` rules, and unaligned rows."""
    settings = {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 16, "head_dim": 8}
    return TinyModel("qwen3", tmp_path_factory.mktemp("deep"), **settings)


@pytest.fixture(scope="module")
def imatrix_path(moe_model, text_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"
    imatrix(str(moe_model.to_gguf()), str(text_path), path, chunks=1, device="cpu")
    return path


@pytest.mark.parametrize("mix", LLAMA_QUANTIZE_MIXES)
def test_tensor_formats_match_llama_quantize(mix, moe_model, deep_model, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = MIXES[mix].file_type
    options.nthread = 1
    output = tmp_path / "expected.gguf"
    for tiny_model in (
        [moe_model] if mix == "Q1_0" else [moe_model, deep_model]
    ):  # llama-quantize has no Q1_0 fallback
        names = map(os.fsencode, (path := tiny_model.to_gguf("F16"), output))
        assert llama_cpp.llama_model_quantize(*names, ctypes.byref(options)) == 0
        with open_source(path) as source:
            actual = plan_mix(source, mix)
        expected = read_tensor_formats(output)
        if mix.startswith("TQ"):  # quantlane's fallback for ternary weights is the lossless F16
            expected = {
                name: "F16" if format == "Q4_0" else format for name, format in expected.items()
            }
        assert actual == expected


@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_runs_every_mix(mix, moe_model, imatrix_path, tmp_path):
    Llama = pytest.importorskip("peers.llama").Llama
    ids = moe_model.make_prompt(40)
    imatrix = imatrix_path if mix in LOW_BIT_MIXES else None
    path = convert(moe_model.to_gguf("F16"), tmp_path / "model.gguf", mix, False, imatrix=imatrix)
    with Llama(path, context=64) as llama_cpp_model:
        actual = ql.load_model(path, "cpu", 64, "exact").logits(ids)
        assert compute_mean_kl(actual, llama_cpp_model.logits(ids)) < 0.1
    if mix.startswith(("Q8", "Q6", "Q5")):
        assert compute_mean_kl(moe_model.logits(ids), actual) < 0.5


def test_safetensors_and_gguf_sources_produce_identical_output(moe_model, tmp_path):
    sources = moe_model.directory, moe_model.to_gguf("F32")
    paths = [
        convert(source, tmp_path / f"{i}.gguf", "Q4_K_M", False) for i, source in enumerate(sources)
    ]
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_overrides_take_precedence_over_pure(moe_model, tmp_path):
    overrides = {r"blk\.1\.attn_q": "q8_0", "attn_q": "IQ4_XS"}
    path = convert(
        moe_model.directory, tmp_path / "a.gguf", "q3_k", False, pure=True, tensors=overrides
    )
    formats = read_tensor_formats(path)
    assert [formats.pop(f"blk.{i}.attn_q.weight") for i in (0, 1)] == ["IQ4_XS", "Q8_0"]
    assert set(formats.values()) == {"Q3_K", "F32"}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"nothing": "Q8_0"}, "matches no tensor"),
        ({"_norm": "Q8_0"}, "never quantized"),
        ({"(": "Q8_0"}, "not a regular expression"),
        ({"attn_q": "Q4_K_M"}, "cannot be stored as"),
    ],
)
def test_invalid_overrides_are_rejected(tensors, message, moe_model, tmp_path):
    with pytest.raises(ValueError, match=message):
        convert(moe_model.directory, tmp_path / "a.gguf", tensors=tensors)
    assert not list(tmp_path.iterdir())


def test_requantization_warns(moe_model, tmp_path):
    first_path = convert(moe_model.directory, tmp_path / "first.gguf", "Q5_K_M", False)
    with pytest.warns(UserWarning, match="Q5_K.* are requantized"):
        convert(first_path, tmp_path / "second.gguf", "Q4_0", False)
    with warnings.catch_warnings(action="error"):
        float_path = convert(first_path, tmp_path / "floats.gguf", "F32", False)
    with ql.open_gguf(first_path) as quantized_file, ql.open_gguf(float_path) as float_file:
        assert all(
            np.array_equal(quantized_file.read(name), float_file.read(name))
            for name in quantized_file.tensors
        )
        assert float_file.metadata == quantized_file.metadata | {"general.file_type": 0}


def test_split_gguf_converts_to_single_file(moe_model, tmp_path):
    EditedModel(moe_model.to_gguf()).write(tmp_path / "part.gguf", split_max_tensors=5)
    first_path, second_path, *_ = sorted(tmp_path.glob("part-*"))
    with pytest.raises(ValueError, match="part of the model"):
        convert(first_path, second_path)
    merged_path = convert(first_path, tmp_path / "one.gguf", progress=False)
    assert read_tensor_formats(merged_path) == read_tensor_formats(moe_model.to_gguf("Q8_0"))


@pytest.mark.parametrize(
    ("family", "adapter_variant"), [("llama", "all"), ("llama3-rope", "varied")]
)
def test_adapter_merges_into_gguf_source(family, adapter_variant, tmp_path):
    """The "varied" adapter targets a tied LM head."""
    tiny_model = get_tiny_model(family)
    adapter = get_tiny_adapter(family, adapter_variant)
    path = convert(tiny_model.to_gguf(), tmp_path / "merged.gguf", "F32", False, adapter.directory)
    ids = tiny_model.make_prompt(40)
    assert compute_mean_kl(adapter.logits(ids), ql.load_model(path, "cpu", 64).logits(ids)) < 1e-3


@pytest.mark.parametrize("scale", ["blk.0.attn_q.scale", "token_embd.scale", "output.scale"])
def test_adapter_merge_rejects_scaled_tensor(scale, tmp_path):
    edited_model = EditedModel(get_tiny_model("llama3-rope").to_gguf())
    edited_model.tensors[scale] = np.float32([2])
    path = edited_model.write(tmp_path / "scaled.gguf")
    adapter = get_tiny_adapter("llama3-rope", "varied")
    adapter_directory = shutil.copytree(adapter.directory, tmp_path / "adapter")
    # Remove PEFT's copy of the unscaled LM head, which a different check rejects.
    weights_path = adapter_directory / "adapter_model.safetensors"
    factors = {name: value for name, value in load_file(weights_path).items() if "lora_" in name}
    save_file(factors, weights_path)
    with pytest.raises(FormatError, match=f"cannot merge .* {scale}"):
        convert(path, tmp_path / "merged.gguf", "F32", False, adapter_directory)


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0", "BF16"])
def test_nan_error_names_tensor(mix, moe_model, tmp_path):
    model = EditedModel(shutil.copy(moe_model.to_gguf(), tmp_path / "model.gguf"))
    model.tensors["blk.1.attn_k.weight"] = np.nan * model.tensors["blk.1.attn_k.weight"]
    with pytest.raises(FormatError, match=r"blk\.1\.attn_k\.weight.* NaN"):
        convert(model.write(tmp_path / "bad.gguf"), tmp_path / "out.gguf", mix, False)
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    "options",
    [{"format": mix} for mix in LOW_BIT_MIXES] + [{"tensors": {"attn_q": "IQ1_S"}}],
    ids=str,
)
def test_low_bit_format_requires_importance_matrix(options, moe_model, tmp_path):
    with pytest.raises(ValueError, match=r"fewer than 2\.5 bits.*--calibration"):
        convert(moe_model.directory, tmp_path / "out.gguf", progress=False, **options)
    assert not list(tmp_path.iterdir())


def test_ternary_weights_do_not_require_importance_matrix(moe_model, tmp_path):
    name = "blk.0.attn_q.weight"
    model = EditedModel(moe_model.to_gguf())
    model.tensors[name] = np.sign(model.tensors[name]) / 8
    source = model.write(tmp_path / "ternary.gguf")
    path = convert(source, tmp_path / "out.gguf", "F32", False, tensors={name: "TQ2_0"})
    with ql.open_gguf(path) as file:
        assert file.tensors[name].format == "TQ2_0"
        assert np.array_equal(file.read(name), model.tensors[name])


def test_merge_is_rejected_if_lora_update_is_lost_to_rounding(tmp_path):
    tiny_model = get_tiny_model("llama")
    adapter = shutil.copytree(get_tiny_adapter("llama", "all").directory, tmp_path / "adapter")
    config_path = adapter / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"lora_alpha": 0.3}))
    source = tiny_model.to_gguf("Q4_0")
    with pytest.raises(ValueError, match=r"only \d?\d% of the LoRA update.*--format Q8_0"):
        convert(source, tmp_path / "out.gguf", "Q4_0", False, adapter)
    assert not (tmp_path / "out.gguf").exists()

    def read_weights(source, format, lora=None):
        path = convert(source, tmp_path / "out.gguf", format, False, lora, force=True)
        with ql.open_gguf(path) as file:
            return np.concatenate([file.read(name).ravel() for name in sorted(file.tensors)])

    update = read_weights(source, "F32", adapter) - read_weights(source, "F32")
    # Both suggested alternatives, Q8_0 output or the checkpoint as base, preserve the update.
    for base, format in (source, "Q8_0"), (tiny_model.directory, "Q4_0"):
        change = read_weights(base, format, adapter) - read_weights(base, format)
        assert change @ update / (update @ update) == pytest.approx(1, abs=0.1)
