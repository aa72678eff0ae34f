"""Alternative and omitted config.json settings have the same meaning as in transformers."""

import json
import shutil

import numpy as np
import pytest
from tiny_models import FAMILIES, TinyModel, compute_max_kl, get_tiny_model

from quantlane import load_model
from quantlane.models.families import MODEL_TYPES
from quantlane.quantizing.convert import convert

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
qt = pytest.importorskip("quantlane.torch")

IDS = np.random.default_rng(0).integers(400, size=90).tolist()
ABSENT = object()
ORIGINAL_CONTEXT = {"original_max_position_embeddings": 64}
FULL = "full_attention"
SLIDING = "sliding_attention"
SLIDING_WINDOW_CONFIG = {"use_sliding_window": True, "sliding_window": 20}
PUBLISHED_GEMMA4 = {"per_layer_config": ABSENT, "global_head_dim": 64}
PHI3 = {"short_factor": [1] * 12, "long_factor": list(range(1, 13))}


def make_legacy_rope_config(**rope):
    return {"rope_parameters": ABSENT, "rope_theta": 3e3, "rope_scaling": rope or None}


def make_yarn_config(**rope):
    return make_legacy_rope_config(**{"type": "yarn", "factor": 4, **ORIGINAL_CONTEXT} | rope)


# Family, changes to config.json, and the setting named in the expected warning.
VARIANTS = [
    (
        "qwen4exp",
        {"layer_types": ["linear_attention", "qwen_sparse_attention", "linear_attention"]},
        None,
    ),
    ("llama", make_legacy_rope_config(), None),
    ("llama", make_legacy_rope_config(type="linear", factor=3), None),
    ("llama", make_legacy_rope_config(type="dynamic", rope_type="linear", factor=3), None),
    # The next two cases add a legacy key to a config that has rope_parameters.
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3}}, None),
    ("llama", {"rope_theta": 50.0}, None),
    # Llama ignores these keys.
    ("llama", {"sliding_window": 20, "num_experts": 4, "logits_scaling": 3}, None),
    ("llama", {"hidden_act": "swish", "head_dim": None, "tie_word_embeddings": True}, None),
    (
        "granite",
        make_legacy_rope_config(
            rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4
        ),
        None,
    ),
    ("qwen2", make_yarn_config(), None),
    ("qwen2", make_yarn_config(original_max_position_embeddings=32, beta_fast=None), None),
    (
        "qwen2",
        make_legacy_rope_config(type="yarn", factor=4) | {"max_position_embeddings": 128},
        None,
    ),
    ("qwen2", make_yarn_config() | {"original_max_position_embeddings": 16}, None),
    ("qwen2", make_yarn_config(factor=None) | {"max_position_embeddings": 512}, None),
    ("qwen2", make_yarn_config(attention_factor=0.8), None),
    ("qwen2", make_yarn_config(mscale=0.7), None),
    ("qwen2", make_yarn_config(mscale=2.0, mscale_all_dim=0.5), None),
    ("qwen2", make_yarn_config(beta_fast=3.0), "beta_fast"),
    ("qwen2", make_yarn_config(beta_slow=0.1), "beta_slow"),
    ("qwen2", make_yarn_config(truncate=False), "truncate"),
    (
        "qwen35",
        make_legacy_rope_config(rope_type="yarn", factor=4, **ORIGINAL_CONTEXT)
        | {"partial_rotary_factor": 0.5},
        None,
    ),
    ("mistral", {"sliding_window": 32}, "sliding_window"),
    ("mistral", {"sliding_window": 20, "layer_types": [FULL, SLIDING]}, "sliding_window"),
    ("mixtral", {"sliding_window": 20}, "sliding_window"),
    ("mixtral", {"num_local_experts": ABSENT, "num_experts": 8}, None),
    ("qwen2", {"sliding_window": 20, "max_window_layers": 0, "layer_types": ABSENT}, None),
    (
        "qwen2",
        SLIDING_WINDOW_CONFIG | {"max_window_layers": 1, "layer_types": ABSENT},
        "sliding_window",
    ),
    (
        "qwen2",
        SLIDING_WINDOW_CONFIG | {"max_window_layers": ABSENT, "layer_types": ABSENT},
        "sliding_window",
    ),
    ("qwen3", SLIDING_WINDOW_CONFIG | {"layer_types": [SLIDING, FULL]}, "sliding_window"),
    ("qwen3moe", SLIDING_WINDOW_CONFIG | {"max_window_layers": 1}, "sliding_window"),
    ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ("qwen3moe", {"num_local_experts": ABSENT, "num_experts": 8}, None),
    ("qwen35", {"layer_types": ABSENT, "full_attention_interval": 2}, None),
    (
        "gemma3",
        make_legacy_rope_config(rope_type="linear", factor=8) | {"rope_local_base_freq": 50},
        None,
    ),
    ("gemma3", make_legacy_rope_config(rope_type="yarn", factor=4, **ORIGINAL_CONTEXT), None),
    ("gemma3", {"layer_types": ABSENT, "sliding_window_pattern": 3}, None),
    ("gemma3", {"query_pre_attn_scalar": 40}, "query_pre_attn_scalar"),
    ("gemma4", PUBLISHED_GEMMA4 | {"num_global_key_value_heads": 1}, None),
    ("gemma4", {"layer_types": [SLIDING] * 3}, None),  # the last layer always has full attention
    ("gemma4small", PUBLISHED_GEMMA4 | {"num_global_key_value_heads": 1, "num_experts": 8}, None),
    ("mistral3", {"sliding_window": 20}, "sliding_window"),
    (
        "mistral3",
        make_yarn_config(beta_fast=3.0, llama_4_scaling_beta=0.5, mscale=1, mscale_all_dim=0.5),
        None,
    ),
    ("phi", make_legacy_rope_config(type="su", **PHI3) | {"partial_rotary_factor": 0.75}, None),
    (
        "phi",
        make_legacy_rope_config(
            type="longrope", attention_factor=1.3, partial_rotary_factor=0.75, **PHI3
        ),
        None,
    ),
    # The prompt fits the original context, so short_factor applies.
    ("phi", {"original_max_position_embeddings": 90, "sliding_window": 2**18}, None),
    ("phi", make_legacy_rope_config() | {"sliding_window": 20}, "sliding_window"),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}, "no_rope_layers"),
    ("smollm3", {"no_rope_layers": ABSENT, "no_rope_layer_interval": 2}, "no_rope_layers"),
    ("smollm3", SLIDING_WINDOW_CONFIG | {"layer_types": ABSENT}, "sliding_window"),
    ("gpt_oss", make_yarn_config(truncate=False) | {"layer_types": [FULL, SLIDING]}, None),
]
# Suffixes of the keys that transformers requires to build a model with matching weight shapes.
SHAPE_KEY_SUFFIXES = (
    "_size",
    "_heads",
    "_dim",
    "_layers",
    "_experts",
    "_bias",
    *("per_layer_config", "per_layer_input", "k_eq_v", "moe_block", "wide_mlp"),
    *("_rank", "_group", "_groups", "_state"),
    *("dense_replace", "qk_norm", "multiple_of", "block_type"),
    *("hc_count", "lowrank", "layer_ids", "per_ngram", "_base", "_parts", "gate_type"),
    *("_budget", "_ratio"),
    "layer_types",
    "pad_token_id",
    "tie_word_embeddings",
)


def assert_matches_transformers(model_directory):
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.float32
    )
    path = convert(model_directory, model_directory / "model.gguf", "F32", progress=False)
    packed_model = qt.from_pretrained(path, precision="exact")
    with torch.no_grad():
        expected = hf_model(torch.tensor([IDS])).logits[0].numpy()
        actual = packed_model(torch.tensor([IDS])).logits[0].numpy()
    assert compute_max_kl(expected, actual) < 1e-6
    assert compute_max_kl(expected, load_model(path, "cpu", len(IDS)).logits(IDS)) < 1e-3
    return path


def copy_edited_checkpoint(family, model_directory, changes):
    ignore = shutil.ignore_patterns("*.gguf")
    shutil.copytree(
        get_tiny_model(family).directory, model_directory, ignore=ignore, dirs_exist_ok=True
    )
    config = json.loads((model_directory / "config.json").read_text()) | changes
    edited_config = {name: value for name, value in config.items() if value is not ABSENT}
    (model_directory / "config.json").write_text(json.dumps(edited_config))
    return model_directory


@pytest.mark.parametrize(("family", "changes", "warning"), VARIANTS)
def test_config_variants_match_transformers(family, changes, warning, tmp_path, recwarn):
    assert_matches_transformers(copy_edited_checkpoint(family, tmp_path, changes))
    messages = [str(record.message) for record in recwarn if "llama.cpp" in str(record.message)]
    assert [warning in message for message in messages] == ([True] if warning else [])


@pytest.mark.filterwarnings("ignore:.*llama.cpp")
@pytest.mark.parametrize("family", [name for name in FAMILIES if "-" not in name])
def test_omitted_settings_match_transformers(family, tmp_path):
    config = json.loads((get_tiny_model(family).directory / "config.json").read_text())
    required_suffixes = (*SHAPE_KEY_SUFFIXES, "model_type")
    if family in ("deepseek_v2", "deepseek_v3", "glm4moe", "qwen3next", "granitehybrid"):
        required_suffixes += ("per_tok",)
    if family == "qwen4exp":
        required_suffixes += ("per_tok", "eos_token_id", "rope_parameters")
    omitted_settings = {name: ABSENT for name in config if not name.endswith(required_suffixes)}
    assert_matches_transformers(copy_edited_checkpoint(family, tmp_path, omitted_settings))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_config_defaults_match_transformers(model_type):
    config = transformers.AutoConfig.for_model(model_type).get_text_config()
    hf_defaults = vars(config) | getattr(config, "rope_parameters", {})
    for name, actual in MODEL_TYPES[model_type].config_defaults.items():
        # Some families define the default rope_theta inside rope_parameters.
        if name == "rope_theta":
            actual = MODEL_TYPES[model_type].complete({})[name]
        if actual is None:  # derived from other settings
            derived_values = (
                config.num_attention_heads,
                config.hidden_size // config.num_attention_heads,
            )
            assert hf_defaults.get(name) in (None, *derived_values), name
        elif hf_defaults.get(name) is not None or name in config.attribute_map:
            assert actual == hf_defaults.get(config.attribute_map.get(name, name)), name


@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_non_portable_attention_bias_warns(family, tmp_path):
    TinyModel(family, tmp_path, attention_bias=True)
    with pytest.warns(UserWarning, match=r"attention_bias .* llama\.cpp cannot load"):
        assert_matches_transformers(tmp_path)


@pytest.mark.filterwarnings("ignore:.*llama.cpp")
@pytest.mark.parametrize("family", ["mistral", "qwen3", "qwen3moe"])
def test_llama_cpp_ignores_extension_keys(family, tmp_path):
    llama_cpp = pytest.importorskip("peers.llama")
    model_directory = copy_edited_checkpoint(
        family, tmp_path, SLIDING_WINDOW_CONFIG | {"layer_types": [SLIDING, FULL]}
    )
    with llama_cpp.Llama(
        convert(model_directory, model_directory / "model.gguf", "F32", False), context=256
    ) as llama:
        assert compute_max_kl(get_tiny_model(family).logits(IDS), llama.logits(IDS)) < 1e-2
