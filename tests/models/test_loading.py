"""Common GGUF variants load, and unsupported files raise errors that name the key or tensor."""

import re
import shutil

import gguf
import numpy as np
import pytest
from edited_models import EditedModel
from split_models import create_second_cpu
from tiny_models import compute_max_kl, compute_mean_kl, get_tiny_model

from quantlane import DeviceError, FormatError, load_model
from quantlane.arrays import QuantizedTensor
from quantlane.devices import get_device
from quantlane.loading import dry_run

TOKEN_IDS = np.random.default_rng(0).integers(400, size=40)


def create_edited_model(family):
    return EditedModel(get_tiny_model(family).to_gguf())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def loaded_tensors(monkeypatch):
    """The `QuantizedTensor`s that are loaded during the test, in order."""
    tensors = []
    load_bytes = QuantizedTensor.load_bytes

    def record_load(tensor, byte_arrays):
        tensors.append(tensor)
        load_bytes(tensor, byte_arrays)

    monkeypatch.setattr(QuantizedTensor, "load_bytes", record_load)
    return tensors


def assert_matches_transformers(family, path):
    logits = load_model(path, "cpu").logits(TOKEN_IDS)
    assert compute_max_kl(get_tiny_model(family).logits(TOKEN_IDS), logits) < 1e-3


@pytest.mark.parametrize("shard_number", [1, 2])
def test_sharded_file_with_metadata_only_first_shard_loads(path, shard_number):
    model = create_edited_model("llama3-rope")
    assert "output.weight" not in model.tensors
    tensors_per_shard = (len(model.tensors) + 1) // 2
    model.write(path, split_max_tensors=tensors_per_shard, small_first_shard=True)
    assert_matches_transformers(
        "llama3-rope", path.with_name(f"model-0000{shard_number}-of-00003.gguf")
    )


def test_matrices_load_largest_first_and_tied_embedding_once(loaded_tensors):
    load_model(get_tiny_model("qwen3").to_gguf(), "cpu")
    assert [matrix.shape for matrix in loaded_tensors].count((448, 128)) == 1
    assert len(loaded_tensors) == 1 + 2 * 4  # Q, K and V are fused, and so are gate and up
    sizes = [matrix.nbytes for matrix in loaded_tensors]
    assert sizes == sorted(sizes, reverse=True)


def test_progress_callback_reports_matrix_bytes():
    file = get_tiny_model("llama").to_gguf()
    calls = []
    load_model(file, "cpu", progress=lambda *counts: calls.append(counts))
    nbytes = sum(
        tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1
    )
    loaded_bytes, totals = zip(*calls)
    assert len(loaded_bytes) > 2 and (np.diff(loaded_bytes) > 0).all()
    assert {loaded_bytes[-1], *totals} == {nbytes}
    with pytest.raises(TypeError, match="progress must be a function"):
        load_model(file, "cpu", progress=True)


def test_vision_tensors_and_neutral_keys_are_ignored(tmp_path):
    model = create_edited_model("qwen35")
    model.tensors["v.blk.0.attn_q.weight"] = np.ones((8, 8), np.float32)
    model.tensors["mm.0.weight"] = np.ones(8, np.int32)
    model.set({"vision.block_count": 1, "image_token_id": 7, "attention.causal": True})
    model.set({"final_logit_softcapping": 0.0, "attention.head_count_kv": [0, 2, 0]})
    model.metadata["quantize.imatrix.file"] = "imatrix.dat"
    assert_matches_transformers("qwen35", model.write(tmp_path / ("sha256-" + 64 * "a")))


@pytest.mark.parametrize("key", ["origin", "layer_notes", "training.attention_kernel"])
def test_unknown_key_emits_warning(key, path):
    with pytest.warns(UserWarning, match=f"llama.{key}"):
        assert_matches_transformers(
            "llama", create_edited_model("llama").set({key: "somewhere"}).write(path)
        )


def test_mtp_layers_are_skipped(path):
    model = create_edited_model("qwen35").set({"block_count": 4, "nextn_predict_layers": 1})
    model.tensors["blk.3.nextn.eh_proj.weight"] = np.ones((128, 256), np.float32)
    model.tensors["blk.3.attn_norm.weight"] = np.ones(128, np.float32)
    assert_matches_transformers("qwen35", model.write(path))


@pytest.mark.parametrize("family", ["qwen2", "qwen35", "qwen35moe"])
def test_merged_tensors_match_transformers(family, path):
    model = create_edited_model(family)
    tensor_count = len(model.tensors)
    model.merge("attn_qkv_gate", "attn_qkv", "attn_gate")
    model.merge("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    model.merge("attn_qkv", "attn_q", "attn_k", "attn_v")
    model.merge("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    assert len(model.tensors) <= tensor_count - 6
    assert_matches_transformers(family, model.write(path))


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen35moe"])
def test_scale_tensors_are_applied(family, path):
    model = create_edited_model(family)
    rng = np.random.default_rng(0)
    for name, weight in list(model.tensors.items()):
        if weight.ndim > 1 and "conv" not in name and "attn_k." not in name:
            scale = rng.uniform(2, 9, weight.shape[:-2] or 1).astype(np.float32)
            model.tensors[name] = weight / scale.reshape(*weight.shape[:-2], 1, 1)
            model.tensors[name.replace(".weight", ".scale")] = scale
            model.tensors[name.replace(".weight", ".input_scale")] = scale
    assert_matches_transformers(family, model.write(path))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_mixed_float_and_quantized_matrices_match_dequantized_model(family, path):
    mixed_model = create_edited_model(family)
    dequantized_model = create_edited_model(family)
    matrices = [name for name, weight in mixed_model.tensors.items() if weight.ndim > 1]
    for index, name in enumerate(matrices):
        dequantized_model.tensors[name] = mixed_model.store_as(
            name, ["Q8_0", "F16", "BF16", "F32"][index % 4]
        )
    expected = load_model(dequantized_model.write(path), "cpu", precision="exact").logits(TOKEN_IDS)
    logits = load_model(mixed_model.write(path), "cpu", precision="exact").logits(TOKEN_IDS)
    assert compute_mean_kl(expected, logits) < 1e-5


def test_per_layer_sizes_match_transformers(path):
    """Duplicate layer 1's KV heads and zero-pad its MLP, neither of which changes the logits."""
    model = create_edited_model("qwen3")
    for projection in "kv":
        heads = model.tensors[f"blk.1.attn_{projection}.weight"].reshape(2, 64, 128)
        model.tensors[f"blk.1.attn_{projection}.weight"] = heads.repeat(2, axis=0).reshape(-1, 128)
    for projection in "gate", "up", "down":
        name = f"blk.1.ffn_{projection}.weight"
        padding = [(0, 32), (0, 0)]
        model.tensors[name] = np.pad(
            model.tensors[name], padding[:: -1 if projection == "down" else 1]
        )
    model.set({"attention.head_count_kv": [2, 4], "attention.head_count": [4, 4]})
    assert_matches_transformers("qwen3", model.set({"feed_forward_length": [160, 192]}).write(path))


def test_ungated_shared_expert_matches_llama_cpp(path):
    llama_cpp = pytest.importorskip("peers.llama")
    model = create_edited_model("granitemoe").set({"expert_shared_feed_forward_length": 160})
    for name in [name for name in model.tensors if "_exps" in name]:
        model.tensors[name.replace("_exps", "_shexp")] = model.tensors[name][0].copy()
    with llama_cpp.Llama(model.write(path), context=64) as llama:
        assert (
            compute_mean_kl(llama.logits(TOKEN_IDS), load_model(path, "cpu").logits(TOKEN_IDS))
            < 1e-3
        )


def test_generate_ids_does_not_require_tokenizer(path):
    model = create_edited_model("llama")
    model.metadata = {k: v for k, v in model.metadata.items() if "tokenizer" not in k}
    loaded_model = load_model(model.write(path), "cpu")
    assert len(list(loaded_model.generate_ids(TOKEN_IDS, 3))) == 3
    with pytest.raises(FormatError, match="vocabulary"):
        loaded_model.generate("Hi")


def test_invalid_chat_template_does_not_affect_raw_prompts(path):
    model = create_edited_model("llama")
    model.metadata["tokenizer.chat_template"] = "{% if %}"
    loaded_model = load_model(model.write(path), "cpu")
    assert "".join(loaded_model.generate("The quick", 8))
    with pytest.raises(FormatError, match="template"):
        loaded_model.chat([{"role": "user", "content": "Hi"}])


def test_safetensors_directory_is_converted_on_load(tmp_path, monkeypatch):
    monkeypatch.setattr("quantlane.quantizing.convert.get_cache_directory", lambda: tmp_path)
    tiny_model = get_tiny_model("qwen2")
    logits = load_model(tiny_model.directory, "cpu").logits(TOKEN_IDS)
    np.testing.assert_array_equal(
        logits, load_model(tiny_model.to_gguf("Q8_0"), "cpu").logits(TOKEN_IDS)
    )


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "attention.head_count_kv", [0, 2]),
        ("llama", "attention.head_count_kv", [2, 2, 2]),
        ("llama", "attention.head_count_kv", 3),
        ("llama", "attention.head_count", "four"),
        ("llama", "feed_forward_length", [160, 0]),
        ("llama", "attention.key_length", 4096),
        ("llama", "attention.value_length", 64),
        ("llama", "attention.layer_norm_rms_epsilon", None),
        ("llama", "attention.layer_norm_rms_epsilon", float("nan")),
        ("llama", "attention.causal", False),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.rope_pattern", 4),
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "logit_scale", 2.0),
        ("llama", "rope.scaling.type", "longrope"),
        ("llama", "rope.dimension_count", 33),
        ("llama", "rope.freq_base", 1.0),
        ("llama", "nextn_predict_layers", 2),
        ("granite", "rope.scaling.finetuned", False),
        ("qwen2", "attention.sliding_window", 16),
        ("qwen3", "pooling_type", 5),
        ("qwen3-yarn", "rope.scaling.yarn_log_multiplier", 0.1),
        ("mixtral", "expert_used_count", 9),
        ("mixtral", "expert_gating_func", 2),
        ("mixtral", "expert_weights_norm", False),
        ("qwen35", "rope.dimension_sections", [2, 2, 2, 2]),
        ("qwen35", "ssm.inner_size", 64),
        ("qwen35", "ssm.v_head_reordered", False),
        ("qwen35moe", "norm_top_k_prob", False),
    ],
)
def test_unsupported_metadata_error_names_key(family, key, value, path, loaded_tensors):
    with pytest.raises(FormatError, match=re.escape(key)):
        load_model(create_edited_model(family).set({key: value}).write(path), "cpu")
    assert not loaded_tensors


@pytest.mark.parametrize(
    ("key", "value", "expected_name"),
    [
        ("general.architecture", "rwkv7", "rwkv7"),
        ("general.type", "adapter", "adapter"),
        ("prism.hadamard.version", 1, "prism.hadamard"),
        ("llama.embedding_length", 256, "blk.0.attn_q.weight"),
        ("llama.feed_forward_length", 128, "blk.0.ffn_gate.weight"),
        ("llama.attention.head_count_kv", 4, "blk.0.attn_k.weight"),
        ("llama.block_count", 2**31 - 1, "blk.2.attn_q.weight"),
        ("llama.block_count", 1, "blk.1."),
        ("tokenizer.ggml.tokens", ["a", "b"], "token_embd.weight"),
    ],
)
def test_metadata_inconsistent_with_tensors_is_rejected(
    key, value, expected_name, path, loaded_tensors
):
    model = create_edited_model("llama")
    model.metadata[key] = value
    with pytest.raises(FormatError, match=re.escape(expected_name)):
        load_model(model.write(path), "cpu")
    assert not loaded_tensors


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("blk.1.attn_sinks.weight", np.ones(4, np.float32)),
        ("blk.1.attn_q_norm.weight", np.ones(32, np.float32)),
        ("blk.0.attn_norm.bias", np.ones(128, np.float32)),
        ("rope_factors_long.weight", np.ones(16, np.float32)),
        ("rope_freqs.weight", np.zeros(16, np.float32)),
        ("blk.0.ffn_up.scale", np.ones(2, np.float32)),
        ("blk.0.ffn_up.weight", np.ones((128, 160), np.float32)),
        ("blk.0.ffn_up.weight", np.ones((160, 128), np.int32)),
        ("blk.0.ffn_up.weight", None),
        ("token_embd.weight", None),
    ],
)
def test_invalid_tensor_error_names_tensor(name, tensor, path, loaded_tensors):
    model = create_edited_model("llama")
    model.tensors = {k: v for k, v in (model.tensors | {name: tensor}).items() if v is not None}
    with pytest.raises(FormatError, match=re.escape(name)):
        load_model(model.write(path), "cpu")
    assert not loaded_tensors


@pytest.mark.parametrize("type_id", [31, 156])
def test_unknown_tensor_type_error_names_tensor(type_id, path):
    name = "blk.0.ffn_up.weight"
    data = bytearray(get_tiny_model("llama").to_gguf().read_bytes())
    # The type follows the name, the rank (4 bytes) and two dimensions (8 bytes each).
    type_offset = data.index(name.encode()) + len(name) + 4 + 2 * 8
    assert data[type_offset] == gguf.GGMLQuantizationType.F32
    data[type_offset] = type_id
    path.write_bytes(data)
    with pytest.raises(FormatError, match=f"{name}.*{type_id}"):
        load_model(path, "cpu")


def test_insufficient_memory_raises_before_loading_weights(monkeypatch, loaded_tensors):
    monkeypatch.setattr(get_device("cpu"), "free_memory", lambda: 1e9)
    with pytest.raises(
        DeviceError, match=r"^[^\n]* 6\.4 GB for a context .* 1\.0 GB are free\. Try "
    ):
        load_model(get_tiny_model("llama").to_gguf(), "cpu", context=10**7)
    assert not loaded_tensors


def test_default_context_is_limited_by_trained_length(path):
    create_edited_model("llama").set({"context_length": 100}).write(path)
    assert load_model(path, "cpu").context == 100
    assert load_model(get_tiny_model("llama").to_gguf(), "cpu").context == 4096
    with pytest.warns(UserWarning, match="trained for 100"):
        assert load_model(path, "cpu", context=200).context == 200


@pytest.mark.filterwarnings("error")
def test_yarn_extends_trained_context_length(path):
    # YaRN scales context_length=64 by a factor of 4, to 256.
    create_edited_model("qwen3-yarn").set({"context_length": 64}).write(path)
    assert load_model(path, "cpu", context=256).context == 256
    with pytest.warns(UserWarning, match="trained for 256"):
        load_model(path, "cpu", context=257)


@pytest.mark.parametrize("invalid_options", [{"context": 0}, {"chunk": 1.5}, {"precision": "low"}])
def test_invalid_load_options_are_rejected(invalid_options):
    with pytest.raises((ValueError, TypeError), match=next(iter(invalid_options))):
        load_model(get_tiny_model("llama").to_gguf(), "cpu", **invalid_options)


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_first_load_precompiles_kernels_before_weights(family, device, tmp_path, monkeypatch):
    device = create_second_cpu() if device == "cpu" else device
    if device.target.is_gpu and not device.compiles_async:
        pytest.skip("requires CUDA")
    monkeypatch.setattr(device, "compiles_async", True)
    monkeypatch.setattr(device, "kernels", {})
    monkeypatch.setattr(dry_run, "_MIN_PRECOMPILE_BYTES", 0)
    path = shutil.copy(get_tiny_model(family).to_gguf("Q8_0"), tmp_path)
    precompiled_keys = set()

    def load_and_record():
        def record_kernels(loaded_bytes, total_bytes):
            precompiled_keys.update(() if precompiled_keys else device.kernels)

        return load_model(path, device, chunk=len(TOKEN_IDS), progress=record_kernels)

    completion = list(load_and_record().generate_ids(TOKEN_IDS, 3))
    late_kernel_names = {
        kernel.name for key, kernel in device.kernels.items() if key not in precompiled_keys
    }
    # These kernels are not part of a forward pass.
    assert late_kernel_names <= {"interleave_rows_F32", "interleave_rows_Q8_0", "copy_entry_kernel"}

    monkeypatch.setattr(dry_run, "PrecompileDevice", None)  # a second load skips precompilation
    assert list(load_and_record().generate_ids(TOKEN_IDS, 3)) == completion
