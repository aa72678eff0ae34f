"""Tiny models of every family, built by transformers with random weights once per test run.

    model = get_tiny_model("qwen3")
    ids = model.make_prompt()
    assert compute_max_kl(model.logits(ids), load_model(model.to_gguf()).logits(ids)) < 1e-3

Every weight, norm and bias is large and random, so an error in any of them changes the logits.
"""

import atexit
import functools
import json
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tokenizers

from quantlane.quantizing.convert import convert

VOCABULARY_SIZE = 448  # larger than the tokenizers' vocabularies, as in real models
_BASE_SETTINGS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
_GRANITE = {
    "embedding_multiplier": 2.5,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}


def _make_rope(rope_type, theta=5e4, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta, **settings}}


# Short original contexts, so that RoPE scaling affects a prompt of 150 tokens.
_ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE = _make_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_ROPE_SCALING)
_QWEN35 |= _make_rope("default", 1e3, mrope_section=[3, 3, 2], mrope_interleaved=True)
# Doubling these weights gives peaked attention and token distributions.
_DOUBLED_WEIGHTS = ("embed_tokens", "lm_head", "q_proj", "o_proj")
_TIED = {"tie_word_embeddings": True}
_GEMMA3 = {
    "num_hidden_layers": 6,  # one period of the sliding-window pattern
    "sliding_window": 20,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
_GEMMA4 = {  # structured like the 31B model
    "num_hidden_layers": 3,
    "sliding_window": 20,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        "full_attention": _make_rope("proportional", 2e3, partial_rotary_factor=0.25)[
            "rope_parameters"
        ],
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
_GEMMA4_EXPERTS = {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96}
_GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
}
_MISTRAL3 = {"head_dim": 64, "max_position_embeddings": 256}
_MISTRAL3 |= _make_rope(
    "yarn", **_ROPE_SCALING, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
)
_PHI3 = {"original_max_position_embeddings": 32, "pad_token_id": 0} | _make_rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=np.linspace(1, 2, 12).tolist(),
    long_factor=np.linspace(1, 40, 12).tolist(),
)
_GPT_OSS = {"num_local_experts": 8, "num_experts_per_tok": 4, "head_dim": 64, "sliding_window": 20}
_GPT_OSS |= _make_rope("yarn", **_ROPE_SCALING)
_ROUTED_MOE = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
}
_GROUPED_MOE = _ROUTED_MOE | {"n_group": 4, "topk_group": 2}
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
}
_DEEPSEEK_YARN = _make_rope("yarn", mscale=0.707, mscale_all_dim=0.707, **_ROPE_SCALING)
_GLM = {"head_dim": 64, "attention_bias": True, "use_qk_norm": True}
_LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "block_multiple_of": 32,
}
_GRANITE_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
}
_NEMOTRON = {"head_dim": 64, "mamba_num_heads": 8, "mamba_head_dim": 24, "ssm_state_size": 16}
_NEMOTRON |= {"n_groups": 2, "hybrid_override_pattern": "M*-M", "mlp_bias": True}
_NEMOTRON_MOE = {"hybrid_override_pattern": "M*EM", "moe_shared_expert_intermediate_size": 96}
_QWEN4 = (
    _QWEN35
    | _QWEN_EXPERTS
    | _make_rope("default", 1e3, mrope_section=[3, 3, 2], partial_rotary_factor=0.25)
)
_QWEN4 |= {
    "shared_expert_intermediate_size": 64,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 32,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
    "indexer_n_heads": 24,  # avoids scores of 0, since transformers breaks ties arbitrarily
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}

# name: (transformers' model type, tokenizer type, config settings)
_MODEL_SPECS = {
    "llama": ("llama", "sentencepiece", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", "llama-bpe", _LLAMA3_ROPE | _TIED),
    "llama-linear-rope": ("llama", "smollm", _make_rope("linear", factor=4.0)),
    "mistral": ("mistral", "sentencepiece", {"head_dim": 64, "sliding_window": None}),
    "mixtral": ("mixtral", "sentencepiece", _EXPERTS),
    "granite": ("granite", "gpt-2", _GRANITE),
    "granitemoe": ("granitemoe", "gpt-2", _GRANITE | _EXPERTS | _TIED),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 64} | _TIED),
    "qwen3-yarn": ("qwen3", "qwen2", {"head_dim": 32} | _make_rope("yarn", **_ROPE_SCALING)),
    "qwen3moe": ("qwen3_moe", "qwen2", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", "qwen35", _QWEN35),
    "qwen35moe": (
        "qwen3_5_moe_text",
        "qwen35",
        _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "gemma3": ("gemma3_text", "gemma", _GEMMA3),
    "gemma4": ("gemma4_text", "gemma", _GEMMA4),
    "gemma4moe": ("gemma4_text", "gemma", _GEMMA4 | _GEMMA4_EXPERTS | {"enable_moe_block": True}),
    "gemma4small": ("gemma4_text", "gemma", _GEMMA4 | _GEMMA4_SMALL),
    "mistral3": ("ministral3", "llama-bpe", _MISTRAL3),
    "phi": ("phi3", "sentencepiece", _PHI3),  # llama.cpp special-cases the model name phi3
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 4, "pad_token_id": 0}),
    "gpt_oss": ("gpt_oss", "gpt-4o", _GPT_OSS),
    "deepseek_v2": ("deepseek_v2", "gpt-2", _ROUTED_MOE | _MLA | {"q_lora_rank": None}),
    "deepseek_v3": (
        "deepseek_v3",
        "gpt-2",
        _GROUPED_MOE | _MLA | _DEEPSEEK_YARN | {"scoring_func": "sigmoid"},
    ),
    "glm4moe": ("glm4_moe", "llama-bpe", _GROUPED_MOE | _GLM),
    "qwen3next": (
        "qwen3_next",
        "qwen2",
        _QWEN35 | _QWEN_EXPERTS | _make_rope("default") | {"shared_expert_intermediate_size": 64},
    ),
    "qwen4exp": ("qwen4_exp_text", "qwen35", _QWEN4),
    "lfm2": ("lfm2", "llama-bpe", _LFM2),
    "granitehybrid": ("granitemoehybrid", "gpt-2", _GRANITE | _EXPERTS | _GRANITE_HYBRID | _TIED),
    "nemotron_h": ("nemotron_h", "llama-bpe", _NEMOTRON),
    "nemotron_h_moe": (
        "nemotron_h",
        "llama-bpe",
        _GROUPED_MOE | _NEMOTRON | _NEMOTRON_MOE | {"mlp_bias": False},
    ),
}
FAMILIES = tuple(_MODEL_SPECS)
# The published settings. llama.cpp always truncates the YaRN ramp, so its logits differ here.
_MODEL_SPECS["gpt_oss-published"] = (
    "gpt_oss",
    "gpt-4o",
    _GPT_OSS | _make_rope("yarn", **_ROPE_SCALING, truncate=False),
)

_O200K = "|".join(  # as in gpt-oss's tokenizer.json
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TEXT = (
    "The quick brown fox jumps over the lazy dog, and then it's gone. What is the capital of "
    "France? The user asks and the assistant answers: 3333+777 = 4110, in 2024 or 1999.\n\n"
    "    def total(rows):\n\treturn sum(rows)  # we'll see, THEY'RE naïve 你好，世界 🦙🦙 नमस्ते\n"  # noqa: RUF001
)


def compute_kl_per_position(expected, actual):
    """Return KL(expected || actual) at each position, from two arrays of logits."""
    assert np.shape(expected) == np.shape(actual)
    log_p = scipy.special.log_softmax(np.asarray(expected, np.float64), -1)
    log_q = scipy.special.log_softmax(np.asarray(actual, np.float64), -1)
    return np.sum(np.exp(log_p) * (log_p - log_q), axis=-1)


def compute_mean_kl(expected, actual):
    return float(compute_kl_per_position(expected, actual).mean())


def compute_max_kl(expected, actual):
    """Return the maximum KL. A mean would hide an error at a chunk or window boundary."""
    return float(compute_kl_per_position(expected, actual).max())


class TinyModel:
    """A bf16 safetensors checkpoint in `directory`. `module` is the float32 transformers model."""

    def __init__(self, family, directory, model_spec=None, **settings):
        torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        transformers.logging.disable_progress_bar()
        model_type, tokenizer_type, base_settings = model_spec or _MODEL_SPECS[family]
        config = transformers.AutoConfig.for_model(
            model_type, **json.loads(json.dumps(_BASE_SETTINGS | base_settings | settings))
        )
        self.family = family
        self.directory = Path(directory)
        self.module = transformers.AutoModelForCausalLM.from_config(config).eval()
        rng = np.random.default_rng(zlib.crc32(family.encode()))
        parameters = dict(self.module.named_parameters())
        parameters |= {
            name: buffer
            for name, buffer in self.module.named_buffers()
            if name.endswith(("bias", "scalar"))
        }
        for name, parameter in parameters.items():
            values = make_random_weights(name, parameter.shape, config, rng)
            parameter.data = torch.from_numpy(values).to(torch.bfloat16)
        self.module.generation_config.eos_token_id = [2, 4]
        self.module.save_pretrained(directory)
        for parameter in parameters.values():
            parameter.data = parameter.data.float()

        self.tokenizer = train_tokenizer(tokenizer_type)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer,
            bos_token="<s>",
            eos_token="</s>",
            chat_template=CHAT_TEMPLATE,
        ).save_pretrained(directory)

    def make_prompt(self, length=150):
        return np.random.default_rng(length).integers(VOCABULARY_SIZE, size=length).tolist()

    def logits(self, token_ids):
        """Return transformers' float32 logits, `[len(token_ids), VOCABULARY_SIZE]`."""
        import torch

        with torch.no_grad():
            ids = torch.tensor([list(token_ids)])
            return self.module(ids, use_cache=False).logits[0].numpy()

    def to_gguf(self, format="F32"):
        """Convert with quantlane and return the path. F32 holds exactly the weights of `module`."""
        path = self.directory / f"{self.family}-{format}.gguf"
        return path if path.exists() else convert(self.directory, path, format, progress=False)


@functools.cache
def get_tiny_model(family):
    """Return the family's model, which all tests share. Copy its directory before modifying it."""
    directory = tempfile.mkdtemp(prefix=f"tiny-{family}-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return TinyModel(family, directory)


def make_random_weights(name, shape, config, rng):
    normal = rng.standard_normal(tuple(shape))
    if name.endswith("A_log"):  # per-head decay rates, from fast to almost none
        return rng.permutation(np.linspace(-4.5, 0, len(normal)))
    if name.endswith("sinks"):  # comparable to the attention scores
        return 4 + normal
    # gpt-oss stores experts transposed. The gate_up scale makes activations exceed the clamp.
    if config.model_type == "gpt_oss" and name.endswith("_proj"):
        return (4 if "gate_up" in name else 0.1) * normal / np.sqrt(shape[1])
    if config.model_type == "gpt_oss" and name.endswith("router.weight"):  # top 4 of 8 experts
        return 5 * normal / np.sqrt(shape[-1])
    if name.endswith("bias"):
        return normal if name.endswith(("q_proj.bias", "k_proj.bias")) else 0.3 * normal
    if name.endswith(("scalar", "per_expert_scale")):
        return rng.uniform(0.3, 1.5, normal.shape)
    if name.endswith("router.scale"):  # Gemma 4 divides router.scale by sqrt(hidden_size)
        return 4 * np.sqrt(len(normal)) * rng.uniform(0.5, 1.5, normal.shape)
    # Gemma 4 does not scale attention scores, so q_norm includes 1 / sqrt(head_dim).
    if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
        return rng.uniform(1, 3, normal.shape) / np.sqrt(len(normal))
    # out_proj follows a sigmoid gate, so it needs a larger gain.
    if config.model_type == "qwen4_exp_text" and "out_proj" in name:
        return 2.5 * normal / np.sqrt(shape[-1])
    if ".ple.norm_" in name or "hc_norm" in name:  # hc_norm compensates for gates near 0.5
        return rng.uniform(-0.5, 0.5, normal.shape) + ("hc_norm" in name)
    if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "norm_f.weight")):
        has_unit_offset = config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4", "gemma3"))
        has_unit_offset &= "linear_attn" not in name
        # Without random signs, a tied LM head would always predict the input token.
        is_final_norm = name in ("model.norm.weight", "model.embedding_norm.weight")
        signs = np.sign(normal) if is_final_norm else 1
        return signs * rng.uniform(0.5, 1.5, normal.shape) - has_unit_offset
    # In these routers the k-th expert has a large weight, so a near tie would change the logits.
    # They therefore read only hidden dimensions that no layer writes, which have no rounding error.
    if hasattr(config, "n_routed_experts"):
        if name.endswith(".gate.weight"):
            normal *= 2 * (np.arange(shape[-1]) < 16)
        if re.search(r"\.(o|out|down)_proj", name):
            normal[..., :16, :] = 0
    # Large router logits give the k-th expert a small weight, so a near tie has little effect.
    is_router = name.endswith((".gate.weight", ".router.weight"))
    gain = 3 if is_router else 2 if any(substring in name for substring in _DOUBLED_WEIGHTS) else 1
    return gain * normal / np.sqrt(shape[-1])


def train_tokenizer(tokenizer_type):
    """Train a BPE tokenizer of about 400 tokens, with the pipeline of `tokenizer_type`."""
    from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=tokenizer_type == "llama-bpe"))
    if tokenizer_type in ("sentencepiece", "gemma"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        reserved_tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
        options = {"special_tokens": reserved_tokens, "limit_alphabet": 1000}
        # Train on ASCII without newlines, so that all other characters use byte fallback.
        text = TEXT.encode("ascii", "ignore").decode().replace("\n", " ")
    else:
        tokenizer.pre_tokenizer = _build_byte_level_pre_tokenizer(tokenizer_type)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": alphabet}
        text = TEXT
        tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    tokenizer.train_from_iterator([text], trainer)

    if tokenizer_type in ("sentencepiece", "gemma"):
        tokenizer_json = json.loads(tokenizer.to_str())
        tokenizer_json["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
        tokenizer_json["added_tokens"] = tokenizer_json["added_tokens"][: len(SPECIAL_TOKENS)]
        tokenizer = tokenizers.Tokenizer.from_str(
            json.dumps(tokenizer_json | {"pre_tokenizer": None})
        )
        space_normalizers = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(space_normalizers)
        decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*decoder_steps, decoders.Strip(" ", left=1)])
    if tokenizer_type == "gemma":
        tokenizer.normalizer = space_normalizers[1]
        tokenizer.decoder = decoders.Sequence(decoder_steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    if tokenizer_type.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if tokenizer_type in ("sentencepiece", "gemma", "llama-bpe"):
        template = {"single": "<s> $A", "special_tokens": [("<s>", 1)]}
        tokenizer.post_processor = processors.TemplateProcessing(**template)
    return tokenizer


def _build_byte_level_pre_tokenizer(tokenizer_type):
    from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

    if tokenizer_type in ("gpt-2", "smollm"):
        word_splitter = ByteLevel(add_prefix_space=False)
        return (
            word_splitter
            if tokenizer_type == "gpt-2"
            else Sequence([Digits(individual_digits=True), word_splitter])
        )
    patterns = {"llama-bpe": TikTokenConverter().pattern, "qwen2": QWEN2, "qwen35": QWEN35}
    pattern = (patterns | {"gpt-4o": _O200K})[tokenizer_type]
    word_splitter = Split(tokenizers.Regex(pattern), "isolated")
    return Sequence([word_splitter, ByteLevel(add_prefix_space=False, use_regex=False)])
