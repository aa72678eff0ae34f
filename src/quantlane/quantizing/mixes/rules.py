"""llama-quantize's mixes: base formats and per-tensor override rules."""

from collections.abc import Callable
from typing import NamedTuple


class Mix(NamedTuple):
    file_type: int  # the value of general.file_type
    format: str


MIXES = {
    "F32": Mix(0, "F32"),
    "F16": Mix(1, "F16"),
    "BF16": Mix(32, "BF16"),
    "Q8_0": Mix(7, "Q8_0"),
    "Q6_K": Mix(18, "Q6_K"),
    "Q5_1": Mix(9, "Q5_1"),
    "Q5_K_M": Mix(17, "Q5_K"),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q5_0": Mix(8, "Q5_0"),
    "Q4_1": Mix(3, "Q4_1"),
    "Q4_K_M": Mix(15, "Q4_K"),
    "Q4_K_S": Mix(14, "Q4_K"),
    "Q4_0": Mix(2, "Q4_0"),
    "IQ4_NL": Mix(25, "IQ4_NL"),
    "IQ4_XS": Mix(30, "IQ4_XS"),
    "NVFP4": Mix(39, "NVFP4"),
    "MXFP4": Mix(38, "MXFP4"),
    "MXFP4_MOE": Mix(38, "MXFP4"),
    "Q3_K_L": Mix(13, "Q3_K"),
    "Q3_K_M": Mix(12, "Q3_K"),
    "Q3_K_S": Mix(11, "Q3_K"),
    "IQ3_M": Mix(27, "IQ3_S"),
    "IQ3_S": Mix(26, "IQ3_S"),
    "IQ3_XS": Mix(22, "IQ3_S"),
    "IQ3_XXS": Mix(23, "IQ3_XXS"),
    "Q2_K": Mix(10, "Q2_K"),
    "Q2_K_S": Mix(21, "Q2_K"),
    "IQ2_M": Mix(29, "IQ2_S"),
    "IQ2_S": Mix(28, "IQ2_XS"),
    "IQ2_XS": Mix(20, "IQ2_XS"),
    "IQ2_XXS": Mix(19, "IQ2_XXS"),
    "IQ1_M": Mix(31, "IQ1_M"),
    "IQ1_S": Mix(24, "IQ1_S"),
    "Q2_0": Mix(41, "Q2_0"),
    "Q1_0": Mix(40, "Q1_0"),
    "TQ2_0": Mix(37, "TQ2_0"),
    "TQ1_0": Mix(36, "TQ1_0"),
}
IMPORTANCE_REQUIRED_FORMATS = {"IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"}
MIX_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that are not block-aligned. Ternary weights use F16, which is lossless unlike Q4_0.
FALLBACK_FORMATS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "TQ2_0": "F16", "TQ1_0": "F16"}
FALLBACK_FORMATS |= dict.fromkeys(["Q3_K", "Q2_K", "Q2_0", "Q1_0"], "Q4_0")
FALLBACK_FORMATS |= {mix.format: "IQ4_NL" for mix in MIXES.values() if mix.format.startswith("IQ")}
FALLBACK_FORMATS |= {"NVFP4": "IQ4_NL"}

# A matrix belongs to the first category whose pattern matches. A tied embedding counts as "head".
CATEGORY_PATTERNS = {
    "head": r"^output\.weight",
    "embedding": r"^(per_layer_)?token_embd\.weight",
    "value": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "attention output": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
    "other": "",
}


class TensorContext(NamedTuple):
    """The properties of a matrix and its model that rule predicates can test."""

    name: str
    column_count: int
    category_index: int  # index among the matrices of the same category
    category_size: int
    layer_index: int
    layer_count: int
    gqa_group_size: int  # query heads per KV head
    expert_count: int
    architecture: str
    has_importance: bool


class Rule(NamedTuple):
    format: str
    mixes: str = " ".join(MIXES)
    predicate: Callable[[TensorContext], bool] = lambda tensor: True


def _should_use_more_bits(layer_index: int, layer_count: int) -> bool:
    """Return True for the first and last eighth of the layers, and every third layer between."""
    return (
        not layer_count // 8 <= layer_index < 7 * layer_count // 8
        or (layer_index - layer_count // 8) % 3 == 2
    )


def _is_early_layer(tensor: TensorContext) -> bool:
    return tensor.layer_index < tensor.layer_count // 8


def _is_middle_layer(tensor: TensorContext) -> bool:
    return tensor.layer_count // 8 <= tensor.layer_index < 7 * tensor.layer_count // 8


def _has_large_gqa_group(tensor: TensorContext) -> bool:
    """Return whether the V projection is small enough that extra bits cost little."""
    return tensor.gqa_group_size >= 4


def _has_eight_experts(tensor: TensorContext) -> bool:
    return tensor.expert_count == 8


def _is_llama_70b(tensor: TensorContext) -> bool:
    return (
        tensor.architecture in ("llama", "qwen2")
        and tensor.layer_count == 80
        and _has_large_gqa_group(tensor)
    )


_LOWEST_BIT_MIXES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS"
_IQ2_S_M_MIXES = "IQ2_S IQ2_M"
_LOW_BIT_MIXES = f"{_LOWEST_BIT_MIXES} {_IQ2_S_M_MIXES}"
_MEDIUM_BIT_MIXES = "Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M Q4_K_S Q4_K_M"
_QUERY_RULES = [Rule("IQ3_XXS", "IQ3_XS"), Rule("IQ2_S", "IQ3_XXS")]

# The first rule that lists the mix and whose predicate is true applies. COMMON_RULES come first.
COMMON_RULES = [
    Rule("MXFP4", "MXFP4_MOE", lambda tensor: "exps." in tensor.name),
    Rule("Q8_0", "MXFP4_MOE"),
]
RULES_BY_CATEGORY = {
    "head": [
        Rule("Q8_0", "Q8_0"),
        Rule("Q8_0", predicate=lambda tensor: tensor.column_count % 256 > 0),
        Rule("Q5_K", f"{_LOW_BIT_MIXES} IQ3_XXS"),
        Rule("Q6_K"),
    ],
    "embedding": [
        Rule("Q2_K", _LOWEST_BIT_MIXES),
        Rule("IQ3_S", f"{_IQ2_S_M_MIXES} IQ3_XXS"),
        Rule("Q4_K", "TQ1_0 TQ2_0 Q2_0"),
    ],
    "value": [
        Rule(
            "Q4_K",
            _LOW_BIT_MIXES,
            lambda tensor: _has_large_gqa_group(tensor) or tensor.expert_count >= 4,
        ),
        Rule("Q2_K", _LOWEST_BIT_MIXES),
        Rule("IQ3_S", _IQ2_S_M_MIXES),
        Rule("Q8_0", predicate=_has_eight_experts),
        Rule(
            "Q6_K",
            "Q4_K_M Q5_K_M",
            lambda tensor: _should_use_more_bits(tensor.category_index, tensor.category_size),
        ),
        Rule("Q5_K", f"Q2_K_S {_MEDIUM_BIT_MIXES}", _is_llama_70b),
        Rule("Q5_K", "Q3_K_L"),
        Rule("Q5_K", "IQ4_NL IQ4_XS", _has_large_gqa_group),
        Rule("Q5_K", "Q4_K_S", lambda tensor: tensor.category_index < 4),
        Rule("Q5_K", "Q3_K_M", lambda tensor: tensor.category_index < 2),
        Rule("Q4_K", "Q3_K_M IQ3_M"),
        Rule("Q4_K", "Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", _has_large_gqa_group),
        Rule("Q3_K", "Q2_K"),
        Rule("IQ3_S", "IQ3_XXS", lambda tensor: not tensor.has_importance),
    ],
    "key": [
        Rule("Q4_K", _LOW_BIT_MIXES, _has_eight_experts),
        Rule("Q8_0", predicate=_has_eight_experts),
        *_QUERY_RULES,
    ],
    "query": _QUERY_RULES,
    "attention output": [
        Rule("Q5_K", f"{_LOW_BIT_MIXES} {_MEDIUM_BIT_MIXES} IQ4_NL IQ4_XS", _has_eight_experts),
        Rule("Q5_K", "Q3_K_L", lambda tensor: not _has_eight_experts(tensor)),
        Rule("Q4_K", "Q3_K_M IQ3_M"),
        Rule("Q3_K", "Q2_K"),
        Rule("IQ3_S", f"{_IQ2_S_M_MIXES} IQ3_XXS"),
        Rule("IQ2_XXS", "IQ1_S IQ1_M"),
    ],
    "up": [Rule("IQ3_XXS", "IQ3_XS", _is_middle_layer)],
    "gate": [Rule("IQ3_XXS", "IQ3_XS", _is_middle_layer)],
    "down": [
        Rule(
            "Q6_K",
            "Q4_K_M Q5_K_M",
            lambda tensor: _should_use_more_bits(tensor.layer_index, tensor.layer_count),
        ),
        Rule("Q5_1", "Q5_0", lambda tensor: _is_early_layer(tensor) and tensor.has_importance),
        Rule("Q4_1", "Q4_0", lambda tensor: _is_early_layer(tensor) and tensor.has_importance),
        Rule(
            "Q5_K",
            "IQ4_NL IQ4_XS",
            lambda tensor: _is_early_layer(tensor) and not tensor.has_importance,
        ),
        Rule("Q5_K", "Q4_K_S", _is_early_layer),
        Rule("Q5_K", "Q3_K_L"),
        Rule("Q5_K", "Q3_K_M", lambda tensor: tensor.layer_index < tensor.layer_count // 16),
        Rule("Q4_K", "Q3_K_M"),
        Rule("Q4_K", "Q2_K_S IQ3_M", _is_early_layer),
        Rule(
            "Q4_K",
            "IQ3_M",
            lambda tensor: (
                _has_eight_experts(tensor)
                and _should_use_more_bits(tensor.layer_index, tensor.layer_count)
            ),
        ),
        Rule(
            "Q4_K", "IQ3_XXS", lambda tensor: _is_early_layer(tensor) and not tensor.has_importance
        ),
        Rule("Q3_K", "IQ3_XXS", lambda tensor: not tensor.has_importance),
        Rule("Q3_K", "Q2_K"),
        Rule(
            "Q2_K",
            _LOWEST_BIT_MIXES,
            lambda tensor: tensor.category_index < tensor.layer_count // 8,
        ),
        Rule(
            "IQ3_S", _IQ2_S_M_MIXES, lambda tensor: tensor.category_index < tensor.layer_count // 8
        ),
    ],
    "other": [],
}
