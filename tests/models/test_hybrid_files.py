"""GGUF and checkpoint variants of the latent-attention and hybrid families."""

import json
import shutil

import numpy as np
import pytest
from edited_models import EditedModel
from tiny_models import TinyModel, compute_max_kl, compute_mean_kl, get_tiny_model

from quantlane import FormatError, load_model
from quantlane.devices import get_device
from quantlane.files import open_gguf
from quantlane.models.families import plan_model
from quantlane.quantizing.convert import convert

pytestmark = pytest.mark.filterwarnings("error:the key")


def assert_matches_transformers(tiny_model, path):
    """Compare the logits of `path` with transformers, in the runner and in the torch model."""
    torch = pytest.importorskip("torch")
    qt = pytest.importorskip("quantlane.torch")
    ids = tiny_model.make_prompt()
    assert compute_max_kl(tiny_model.logits(ids), load_model(path, "cpu", 150).logits(ids)) < 1e-3
    logits = qt.from_pretrained(path, precision="exact")(torch.tensor([ids])).logits
    assert compute_max_kl(tiny_model.logits(ids), logits[0].detach().numpy()) < 1e-6


def copy_checkpoint(tiny_model, directory, **settings):
    """Copy the checkpoint with `settings` applied to config.json. None removes a setting."""
    shutil.copytree(tiny_model.directory, directory, ignore=shutil.ignore_patterns("*.gguf"))
    config = json.loads((directory / "config.json").read_text()) | settings
    config = {
        key: value for key, value in config.items() if value is not None or key not in settings
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def create_legacy_deepseek_model():
    """Return a model with merged `attn_kv_b`, as in Ollama, and in llama.cpp until April 2025."""
    tiny_model = get_tiny_model("deepseek_v3")
    edited_model = EditedModel(tiny_model.to_gguf()).set({"attention.head_count_kv": 4})
    for projection, size in ("key", 64), ("value", 48):
        edited_model.set(
            {f"attention.{projection}_length": size, f"attention.{projection}_length_mla": None}
        )
    for i, layer in enumerate(tiny_model.module.model.layers):
        del (
            edited_model.tensors[f"blk.{i}.attn_k_b.weight"],
            edited_model.tensors[f"blk.{i}.attn_v_b.weight"],
        )
        edited_model.tensors[f"blk.{i}.attn_kv_b.weight"] = (
            layer.self_attn.kv_b_proj.weight.data.numpy()
        )
    return tiny_model, edited_model


def test_merged_kv_b_tensor_matches_transformers(tmp_path):
    tiny_model, edited_model = create_legacy_deepseek_model()
    assert_matches_transformers(tiny_model, edited_model.write(tmp_path / "f32.gguf"))

    _, dequantized_model = create_legacy_deepseek_model()
    for name in (f"blk.{i}.attn_kv_b.weight" for i in range(3)):
        dequantized_model.tensors[name] = edited_model.store_as(name, "Q8_0")
    paths = (
        dequantized_model.write(tmp_path / "plain.gguf"),
        edited_model.write(tmp_path / "packed.gguf"),
    )
    logits = (
        load_model(path, "cpu", 150, "exact").logits(tiny_model.make_prompt()) for path in paths
    )
    assert compute_mean_kl(*logits) < 1e-4


def test_latent_cache_stores_one_vector_per_token():
    with open_gguf(get_tiny_model("deepseek_v3").to_gguf()) as file:
        decoder, _ = plan_model(file, get_device("cpu"))
    assert decoder.get_state_spec(64).kv_bytes_per_token == 3 * (64 + 32) * 2


def test_glm_flash_matches_transformers_with_native_and_ollama_keys(tmp_path):
    config = get_tiny_model("deepseek_v3").module.config
    names = "num_hidden_layers", "num_key_value_heads", "moe_intermediate_size", "n_routed_experts"
    settings = {name: getattr(config, name) for name in (*names, "q_lora_rank", "kv_lora_rank")}
    settings |= {"qk_nope_head_dim": 96, "qk_rope_head_dim": 32, "v_head_dim": 128}
    tiny_model = TinyModel("flash", tmp_path, ("glm4_moe_lite", "gpt-2", settings))
    assert_matches_transformers(tiny_model, tiny_model.to_gguf())

    edited_model = EditedModel(tiny_model.to_gguf()).set({"attention.head_count_kv": 4})
    edited_model.set({"attention.key_length": 128, "attention.value_length": 128})
    edited_model.set({"attention.key_length_mla": 96, "attention.value_length_mla": 64})
    edited_model.metadata = {
        k.replace("deepseek2", "glm4moelite"): v for k, v in edited_model.metadata.items()
    }
    edited_model.metadata["general.architecture"] = "glm4moelite"
    assert_matches_transformers(tiny_model, edited_model.write(tmp_path / "ollama.gguf"))


@pytest.mark.filterwarnings("ignore:config.json")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
            | {"attention_bias": True, "mlp_bias": True, "q_lora_rank": 96},
        ),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "tie_word_embeddings": False}),
        ("qwen4exp", {"ple_layer_ids": [], "indexer_compress_ratio": 8}),
        (
            "granitehybrid",
            {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
        ),
    ],
)
def test_non_default_settings_match_transformers(family, settings, tmp_path):
    tiny_model = TinyModel(family, tmp_path, **settings)
    assert_matches_transformers(tiny_model, tiny_model.to_gguf())


@pytest.mark.parametrize(
    ("family", "published_settings"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1], "intermediate_size": None}),
        ("granitehybrid", {"layer_types": ["mamba", "attention", "mamba"]}),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M*-M"}),
    ],
)
def test_legacy_config_converts_to_same_metadata(family, published_settings, tmp_path):
    tiny_model = get_tiny_model(family)
    published_settings |= {"block_ff_dim": 160, "time_step_limit": [0.0, float("inf")]}
    path = convert(
        copy_checkpoint(tiny_model, tmp_path / "a", **published_settings),
        tmp_path / "a.gguf",
        "F32",
    )
    with open_gguf(path) as actual, open_gguf(tiny_model.to_gguf()) as expected:
        assert actual.metadata | {"general.name": ""} == expected.metadata | {"general.name": ""}


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4moe"])
def test_mtp_layers_are_skipped(family, tmp_path):
    tiny_model = get_tiny_model(family)  # skips the test if torch is not installed
    from safetensors.torch import load, save_file

    weights = (
        copy_checkpoint(tiny_model, tmp_path / "a", num_nextn_predict_layers=1)
        / "model.safetensors"
    )
    tensors = load(weights.read_bytes())  # Windows cannot replace a memory-mapped file
    save_file(tensors | {"model.layers.3.enorm.weight": tensors["model.norm.weight"] * 2}, weights)
    edited_model = EditedModel(convert(weights.parent, tmp_path / "a.gguf", "F32"))
    edited_model.set({"block_count": 4, "nextn_predict_layers": 1})
    edited_model.tensors["blk.3.nextn.enorm.weight"] = np.ones(128, np.float32)
    assert_matches_transformers(tiny_model, edited_model.write(tmp_path / "b.gguf"))


def test_qwen3next_legacy_ollama_layout_matches_transformers(tmp_path):
    tiny_model = get_tiny_model("qwen3next")
    edited_model = EditedModel(tiny_model.to_gguf()).set({"attention.head_count_kv": [0, 2, 0]})
    edited_model.set({"norm_top_k_prob": True})
    for i in 0, 2:
        del (
            edited_model.tensors[f"blk.{i}.attn_qkv.weight"],
            edited_model.tensors[f"blk.{i}.attn_gate.weight"],
        )
        qkvz_weight = tiny_model.module.model.layers[i].linear_attn.in_proj_qkvz.weight
        edited_model.tensors[f"blk.{i}.ssm_in.weight"] = qkvz_weight.data.numpy()
        edited_model.tensors[f"blk.{i}.ssm_dt"] = edited_model.tensors.pop(f"blk.{i}.ssm_dt.bias")
    assert_matches_transformers(tiny_model, edited_model.write(tmp_path / "ollama.gguf"))


def test_ngram_embeddings_reset_at_eos_and_are_read_from_disk():
    tiny_model = get_tiny_model("qwen4exp")
    ids = [7, 2, 9, 2, 2, 30, 31, 32, 2]
    for chunk in 9, 2:
        logits = load_model(tiny_model.to_gguf(), "cpu", 9, chunk=chunk).logits(ids)
        assert compute_max_kl(tiny_model.logits(ids), logits) < 1e-3
    with open_gguf(tiny_model.to_gguf("Q8_0")) as file:
        _, loader = plan_model(file, get_device("cpu"))
        disk_bytes = sum(info.nbytes for info in file.tensors.values()) - loader.nbytes
        name = "per_layer_token_embd.weight"
        assert disk_bytes == file.tensors[name].nbytes
        loader.load()
        rows = file.read(name)[[800, 3]]
    np.testing.assert_array_equal(loader.disk_tables[name].read_rows(np.array([800, 3])), rows)


def test_ngram_multipliers_inconsistent_with_seed_are_rejected(tmp_path):
    directory = copy_checkpoint(get_tiny_model("qwen4exp"), tmp_path / "a", seed=5)
    with pytest.raises(FormatError, match="layer_multipliers"):
        convert(directory, tmp_path / "a.gguf")


def test_lfm2_ollama_layout_matches_transformers(tmp_path):
    tiny_model = get_tiny_model("lfm2")
    edited_model = EditedModel(tiny_model.to_gguf()).set({"feed_forward_length": 160})
    edited_model.tensors["output_norm.weight"] = edited_model.tensors.pop("token_embd_norm.weight")
    assert_matches_transformers(tiny_model, edited_model.write(tmp_path / "ollama.gguf"))


@pytest.mark.many_kernels
@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", "glm4moe", "qwen3next", "lfm2", "granitehybrid", "nemotron_h_moe", "qwen4exp"],
)
def test_activations_beyond_f16_range_match_transformers(family, device, tmp_path):
    """Scale the residual stream and the down projections' inputs by a power of two."""
    # Disable n-gram embeddings, whose convolution adds normalized values that would not scale.
    if family == "qwen4exp":
        tiny_model = TinyModel(family, tmp_path, ple_layer_ids=[])
    else:
        tiny_model = get_tiny_model(family)
    edited_model = EditedModel(tiny_model.to_gguf())
    ids = tiny_model.make_prompt(60)
    gains = {"token_embd": 2**18, "attn_output": 2**18, "ssm_out": 2**18, "out_proj": 2**18}
    gains |= {
        f"ffn_up{suffix}": 2**9 if "nemo" in family else 2**18 for suffix in ("", "_exps", "_shexp")
    }
    edited_model.tensors.setdefault("output.weight", edited_model.tensors["token_embd.weight"])
    for name, values in edited_model.tensors.items():
        edited_model.tensors[name] = values * np.float32(gains.get(name.split(".")[-2], 1))
    path = edited_model.write(tmp_path / "large.gguf")
    for chunk in 60, 1:
        logits = load_model(path, device, 60, chunk=chunk).logits(ids)
        assert compute_mean_kl(tiny_model.logits(ids), logits) < 1e-3


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v3", "expert_gating_func", 4),
        ("deepseek_v3", "expert_group_count", 5),
        ("deepseek_v3", "expert_group_used_count", 5),
        ("deepseek_v3", "attention.kv_lora_rank", 1024),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("qwen4exp", "attention.compress_ratios", [0, 3, 0]),
        ("qwen4exp", "ple.head_vocab_sizes", [1, 2]),
        ("qwen4exp", "ple.layers", [1]),
        ("lfm2", "shortconv.l_cache", 1),
        ("granitehybrid", "ssm.time_step_rank", 7),
        ("nemotron_h_moe", "moe_latent_size", 64),
    ],
)
def test_unsupported_metadata_error_names_key(family, key, value, tmp_path):
    edited_model = EditedModel(get_tiny_model(family).to_gguf()).set({key: value})
    path = edited_model.write(tmp_path / "a.gguf")
    with pytest.raises(FormatError, match=key):
        load_model(path, "cpu")
