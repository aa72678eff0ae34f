"""GGUF files with the metadata keys and tensor names that Ollama's converter writes."""

import numpy as np
import pytest
from edited_models import EditedModel
from tiny_models import TEXT, TinyModel, compute_max_kl, get_tiny_model

from quantlane import FormatError, load_model

TOKEN_IDS = np.random.default_rng(0).integers(400, size=40).tolist()
NO_HEAD_SIZE = dict.fromkeys(["attention.key_length", "attention.value_length"])
OMITTED_KEYS = {"vocab_size": None, "rope.dimension_count": None}
QWEN35_METADATA = {
    "vocab_size": None,
    "full_attention_interval": None,
    "attention.head_count_kv": [0, 2, 0],
    **{
        key: [3, 3, 2]
        for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")
    },
    "rope.mrope_interleaved": True,
    "ssm.v_head_reordered": True,
    "vision.block_count": 1,
    "vision_start_token_id": 7,
}
OLLAMA_METADATA = {  # overrides of the converted metadata; None removes a key
    "llama3-rope": NO_HEAD_SIZE | {"attention.layer_norm_epsilon": 1e-5},
    "mistral": {"attention.head_dim": 64, "rope.dimension_count": 128 // 4},
    "mixtral": NO_HEAD_SIZE | {"expert_feed_forward_length": None},
    "granite": NO_HEAD_SIZE | {"expert_count": 0, "expert_used_count": 0},
    "qwen2": NO_HEAD_SIZE | OMITTED_KEYS | {"rope.mrope_section": [8, 4, 4]},
    "qwen3": OMITTED_KEYS,
    "qwen3moe": OMITTED_KEYS
    | {"feed_forward_length": 160, "expert_feed_forward_length": None, "norm_top_k_prob": True},
    "gemma4moe": {"vocab_size": None, "vision.block_count": 16, "audio.conv_kernel_size": 5},
    "mistral3": {
        **dict.fromkeys(["rope.scaling.attn_factor", "attention.temperature_scale"]),
        **{f"rope.scaling.{key}": 1.0 for key in ("beta_slow", "mscale", "mscale_all_dim")},
        "rope.scaling.beta_fast": 32.0,
        "rope.scaling_beta": 0.3,
        "image_token_index": 10,
        "spatial_merge_size": 2,
        "mm.projector_bias": False,
    },
    "phi": NO_HEAD_SIZE | {"vocab_size": None, "attention.sliding_window": 262144},
    "qwen35": QWEN35_METADATA,
    "qwen35moe": QWEN35_METADATA | {"feed_forward_length": 0, "norm_top_k_prob": True},
}


@pytest.mark.filterwarnings("error:the key")
@pytest.mark.parametrize("family", OLLAMA_METADATA)
def test_ollama_file_matches_transformers_in_runner_and_torch(family, tmp_path):
    tiny_model = get_tiny_model(family)
    model = EditedModel(tiny_model.to_gguf()).set(OLLAMA_METADATA[family])
    model.tensors = {k.replace("ssm_dt.bias", "ssm_dt"): v for k, v in model.tensors.items()}
    if family == "gemma4moe":
        token_types = model.metadata["tokenizer.ggml.token_type"]
        token_types = [1 if token_type == 6 else token_type for token_type in token_types]
        for key, value in ("model", "llama"), ("pre", "gemma4"), ("token_type", token_types):
            model.metadata[f"tokenizer.ggml.{key}"] = value
        model.merge("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        model.tensors |= {name: np.ones(8, "f4") for name in ("a.blk.0.ln1.weight", "v.clamp_data")}
    if family.startswith("qwen35"):
        model.tensors |= {
            name: np.ones((8, 8), "f4") for name in ("v.blk.0.attn_q.weight", "mtp.fc.weight")
        }
    assert_matches_transformers(tiny_model, model.write(tmp_path / "blob"))


@pytest.mark.filterwarnings("error:the key")
@pytest.mark.parametrize("has_vision", [False, True])
def test_ollama_gemma3_infers_omitted_keys(has_vision, tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0} if has_vision else {"rope_type": "default"}
    settings = {"rms_norm_eps": 1e-6}
    settings |= {"final_logit_softcapping": None, "rope_parameters": {"full_attention": scaling}}
    tiny_model = TinyModel("gemma3", tmp_path, **settings)
    model = EditedModel(tiny_model.to_gguf()).set(OMITTED_KEYS)
    for key in list(model.metadata):
        if any(
            substring in key for substring in (".rope.", "epsilon", "pattern", "space", "quantlane")
        ):
            del model.metadata[key]
    legacy_metadata = {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
    vision_metadata = {"vision.block_count": 27, "mm.tokens_per_image": 256}
    model.set(
        vision_metadata if has_vision else legacy_metadata | {"final_logit_softcapping": 30.0}
    )
    for key, extra_entry in ("tokens", "<image_soft_token>"), ("scores", 0.0), ("token_type", 3):
        model.metadata[f"tokenizer.ggml.{key}"] = [
            *model.metadata[f"tokenizer.ggml.{key}"],
            extra_entry,
        ]
    assert_matches_transformers(tiny_model, model.write(tmp_path / "blob"))


@pytest.mark.filterwarnings("error:the key")
def test_ollama_gpt_oss_loads_and_legacy_layout_is_rejected(tmp_path):
    tiny_model = get_tiny_model("gpt_oss-published")
    model = EditedModel(tiny_model.to_gguf()).set(OMITTED_KEYS)
    omitted_keys = (
        "scaling.type",
        "truncate",
        "attn_factor",
        "pattern",
        "expert_feed",
        "quantlane",
    )
    model.metadata = {
        key.replace("gpt-oss", "gptoss"): value
        for key, value in model.metadata.items()
        if not any(substring in key for substring in omitted_keys)
    } | {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    for names in ("n_output", "n_out"), ("post_attention", "ffn"), ("sinks.weight", "sinks"):
        model.tensors = {name.replace(*names): values for name, values in model.tensors.items()}
    assert_matches_transformers(tiny_model, model.write(tmp_path / "blob"))

    model.tensors["blk.0.ffn_gate_up_exps.weight"] = np.ones((8, 320, 128), "f4")
    with pytest.raises(FormatError, match="pull the model again"):
        load_model(model.write(tmp_path / "legacy"), "cpu")


@pytest.mark.filterwarnings("error:the key")
@pytest.mark.parametrize(
    ("family", "architecture", "keys"),
    [
        ("mistral", "mistral3", {"rope.scaling.type": "", "rope.scaling.factor": 0.0}),
        (
            "qwen3",
            "qwen3vl",
            OLLAMA_METADATA["qwen3"] | {"vision.deepstack_visual_indexes": [8, 16]},
        ),
        ("qwen3moe", "qwen3vlmoe", OLLAMA_METADATA["qwen3moe"] | {"rope.mrope_section": [6, 5, 5]}),
    ],
)
def test_vision_language_file_runs_as_text_model(family, architecture, keys, tmp_path):
    model = EditedModel(get_tiny_model(family).to_gguf()).set(keys)
    model.metadata = {
        key.replace(f"{model.architecture}.", f"{architecture}."): value
        for key, value in model.metadata.items()
    } | {"general.architecture": architecture}
    model.tensors["v.blk.0.attn_q.weight"] = np.ones((8, 8), "f4")
    assert_matches_transformers(get_tiny_model(family), model.write(tmp_path / "blob"))


def test_empty_long_rope_tensors_are_ignored(tmp_path):
    tiny_model = TinyModel("phi", tmp_path, rope_parameters={"rope_type": "default"})
    model = EditedModel(tiny_model.to_gguf()).set({"attention.sliding_window": 0})
    model.tensors |= {f"rope_factors_{x}.weight": np.zeros(0, "f4") for x in ("long", "short")}
    assert_matches_transformers(tiny_model, model.write(tmp_path / "blob"))


def assert_matches_transformers(tiny_model, path):
    model = load_model(path, "cpu", len(TOKEN_IDS))
    expected = tiny_model.logits(TOKEN_IDS)
    assert compute_max_kl(expected, model.logits(TOKEN_IDS)) < 1e-3
    assert model.tokenizer.encode(TEXT) == tiny_model.tokenizer.encode(TEXT).ids
    assert model.tokenizer.decode(model.tokenizer.encode(TEXT)) == TEXT

    torch = pytest.importorskip("torch")
    qt = pytest.importorskip("quantlane.torch")
    logits = qt.from_pretrained(path, precision="exact")(torch.tensor([TOKEN_IDS])).logits[0]
    assert compute_max_kl(expected, logits.detach().numpy()) < 1e-6
