"""Rotary position embedding (RoPE): frequencies, and their settings in GGUF and config.json."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantlane.arrays import asarray, empty
from quantlane.devices import Device
from quantlane.errors import FormatError
from quantlane.models.config.fields import Metadata
from quantlane.models.config.hf_config import HFConfig, get_positive_float, get_section
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops.attention import RopeCache

TensorFactory = Callable[[], np.ndarray]

ROPE_FREQS_TENSOR = "rope_freqs.weight"
LONG_ROPE_TENSORS = {
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_POSITIONS_PER_CHUNK = 4096  # limits the size of the temporary float64 angle array
_NO_ROTATION_DIVISOR = 1e30  # reduces a frequency to effectively zero


@dataclass(frozen=True)
class Rope:
    """The parameters of a RoPE. Layers with equal parameters share a cos/sin cache."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's values
    magnitude: float = 1.0
    is_neox: bool = False  # value i pairs with i + len(frequencies), not with value i ^ 1
    original_context_length: int = 0
    long_frequencies: tuple[float, ...] | None = None  # used above `original_context_length`
    # Queries are scaled by 1 + beta * log(1 + position // original_context_length).
    query_scaling_beta: float = 0.0

    def get_cache_bytes(self, context_length: int) -> int:
        return 8 * context_length * len(self.frequencies)

    def build_cache(self, context_length: int, device: Device) -> RopeCache:
        cos_sin_cache = empty(
            (context_length, 2, len(self.frequencies)), np.float32, device, persistent=True
        )
        is_long_context = context_length > self.original_context_length
        frequencies = (is_long_context and self.long_frequencies) or self.frequencies
        for start in range(0, 0 if device.is_meta else context_length, _POSITIONS_PER_CHUNK):
            cache_chunk = cos_sin_cache[start : start + _POSITIONS_PER_CHUNK]
            angles = np.outer(np.arange(start, start + len(cache_chunk)), frequencies)
            cache_chunk.fill_from(
                self.magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)
            )
        if not self.query_scaling_beta:
            return RopeCache(cos_sin_cache, self.is_neox)
        query_scales = 1 + self.query_scaling_beta * np.log1p(
            np.arange(context_length) // self.original_context_length
        )
        return RopeCache(
            cos_sin_cache, self.is_neox, asarray(query_scales.astype(np.float32), device)
        )


def load_rope(config: ModelConfig, weights: WeightLoader) -> Rope:
    frequencies = _compute_base_frequencies(config)
    magnitude = config.rope_magnitude

    def scale_frequencies(name: str) -> np.ndarray:
        divisors = weights.read_tensor(name, len(frequencies))
        if not (divisors > 0).all():
            raise FormatError(f"tensor {name!r} has minimum {divisors.min()}, expected values > 0")
        scaled_frequencies: np.ndarray = frequencies / divisors
        return scaled_frequencies

    if config.uses_rope_freqs and weights.has_tensor(ROPE_FREQS_TENSOR):
        frequencies = scale_frequencies(ROPE_FREQS_TENSOR)
    if config.rope_type == "linear":
        frequencies /= config.rope_factor
    if config.rope_type == "yarn":
        ramp = _compute_yarn_ramp(config)
        frequencies *= 1 - ramp + ramp / config.rope_factor
        magnitude *= compute_yarn_mscale(config.rope_factor)
    long_frequencies = None
    if config.long_rope and any(map(weights.has_tensor, LONG_ROPE_TENSORS)):
        frequencies, scaled_frequencies = map(scale_frequencies, LONG_ROPE_TENSORS)
        long_frequencies = tuple(scaled_frequencies.tolist())
    original_context_length = config.original_max_position_embeddings
    query_scaling_beta = config.llama_4_scaling_beta
    return Rope(
        tuple(frequencies.tolist()),
        magnitude,
        config.neox,
        original_context_length,
        long_frequencies,
        query_scaling_beta,
    )


def flatten_rope_config(hf_config: HFConfig) -> HFConfig:
    """Move `rope_scaling` or `rope_parameters` to the top level, with transformers' precedence."""
    section_name = "rope_scaling" if hf_config.get("rope_scaling") else "rope_parameters"
    rope_parameters = get_section(hf_config, section_name)
    if hf_config.get("original_max_position_embeddings"):
        rope_parameters.pop("original_max_position_embeddings", None)
    return hf_config | {"rope_type": rope_parameters.get("type", "default")} | rope_parameters


def derive_rope_metadata(config: ModelConfig, hf_config: HFConfig) -> Metadata:
    """Return the RoPE metadata for a flattened `hf_config`.

    Some scaling types are stored as tensors instead: see `get_rope_tensor_factories`.
    """
    rope_type = hf_config["rope_type"]
    rotary_fraction = get_positive_float(hf_config, "partial_rotary_factor", 1)
    metadata: Metadata = {"rope.dimension_count": int(config.head_dim * rotary_fraction)}
    if rope_type == "linear":
        metadata |= {
            "rope.scaling.type": rope_type,
            "rope.scaling.factor": get_positive_float(hf_config, "factor"),
        }
    if rope_type == "yarn":
        original_context_length = _get_original_context_length(config, hf_config)
        factor = get_positive_float(
            hf_config, "factor", config.max_position_embeddings / original_context_length
        )
        # transformers' attention factor replaces YaRN's own magnitude, while GGUF's multiplies it.
        magnitude = default_mscale = compute_yarn_mscale(factor)
        if hf_config.get("mscale") and hf_config.get("mscale_all_dim"):
            magnitude = compute_yarn_mscale(factor, get_positive_float(hf_config, "mscale"))
            mscale_all_dim = get_positive_float(hf_config, "mscale_all_dim")
            magnitude /= compute_yarn_mscale(factor, mscale_all_dim)
        attention_factor = get_positive_float(hf_config, "attention_factor", magnitude)
        metadata |= {
            "rope.scaling.type": rope_type,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original_context_length,
            "rope.scaling.attn_factor": attention_factor / default_mscale,
            "rope.scaling.yarn_beta_fast": hf_config.get("beta_fast") or None,
            "rope.scaling.yarn_beta_slow": hf_config.get("beta_slow") or None,
            "rope.scaling.yarn_truncate": hf_config.get("truncate"),
        }
    return metadata


def get_rope_tensor_factories(config: ModelConfig, hf_config: HFConfig) -> dict[str, TensorFactory]:
    """Return a factory for each RoPE tensor that a flattened `hf_config` defines, by name."""
    if hf_config["rope_type"] == "longrope":
        return {
            name: partial(_read_long_rope_factors, config, hf_config, key)
            for name, key in LONG_ROPE_TENSORS.items()
        }
    compute_divisors = {
        "llama3": _compute_llama3_divisors,
        "proportional": _compute_proportional_divisors,
    }.get(hf_config["rope_type"])
    if compute_divisors is None:
        return {}
    return {ROPE_FREQS_TENSOR: partial(compute_divisors, config, hf_config)}


def _read_long_rope_factors(config: ModelConfig, hf_config: HFConfig, name: str) -> np.ndarray:
    values = hf_config.get(name)
    pair_count = config.rotary_dim // 2
    if not isinstance(values, list) or len(values) != pair_count:
        raise FormatError(
            f"config.json: {name} must be a list of {pair_count} numbers, got {values!r:.80}"
        )
    return np.array([get_positive_float({name: value}, name) for value in values], np.float32)


def _compute_proportional_divisors(config: ModelConfig, hf_config: HFConfig) -> np.ndarray:
    """Return Gemma 4's frequency divisors. Only the first `rotary_fraction` of pairs rotate."""
    rotary_fraction = get_positive_float(hf_config, "rotary_fraction", 1)
    rotary_pair_count = rotary_fraction * config.rotary_dim // 2
    is_rotated = np.arange(config.rotary_dim // 2) < rotary_pair_count
    factor = get_positive_float(hf_config, "factor", 1)
    return np.where(is_rotated, factor, _NO_ROTATION_DIVISOR).astype(np.float32)


def _compute_llama3_divisors(config: ModelConfig, hf_config: HFConfig) -> np.ndarray:
    """Return Llama 3.1's frequency divisors, which scale down only the low frequencies."""
    frequencies = _compute_base_frequencies(config)
    rotation_counts = frequencies * _get_original_context_length(config, hf_config) / (2 * math.pi)
    low_freq_factor = get_positive_float(hf_config, "low_freq_factor")
    high_freq_factor = get_positive_float(hf_config, "high_freq_factor")
    frequency_scales = np.interp(
        rotation_counts,
        [low_freq_factor, high_freq_factor],
        [1 / get_positive_float(hf_config, "factor"), 1],
    )
    return np.asarray(1 / frequency_scales, np.float32)


def build_rope_parameters(config: ModelConfig) -> HFConfig:
    """Return `rope_parameters` for config.json, which has a magnitude only for YaRN."""
    if config.rope_type == "yarn":
        return {
            "rope_type": "yarn",
            "factor": config.rope_factor,
            "original_max_position_embeddings": config.original_max_position_embeddings,
            "attention_factor": compute_yarn_mscale(config.rope_factor) * config.rope_magnitude,
            "beta_fast": config.beta_fast,
            "beta_slow": config.beta_slow,
            "truncate": config.truncate,
        }
    if config.rope_type == "linear" and config.rope_factor != 1:
        return {"rope_type": "linear", "factor": config.rope_factor}
    return {"rope_type": "default"}


def _compute_base_frequencies(config: ModelConfig) -> np.ndarray:
    if config.rotary_dim % 2 or config.rotary_dim > config.head_dim:
        reason = f"must be even and at most head_dim = {config.head_dim}"
        raise config.make_error("rope.dimension_count", reason)
    if config.rope_theta <= 1:
        raise config.make_error("rope.freq_base", "must be greater than 1")
    return config.rope_theta ** -(np.arange(0, config.rotary_dim, 2) / config.rotary_dim)


def _compute_yarn_ramp(config: ModelConfig) -> np.ndarray:
    """Return the YaRN interpolation weights: 0 for high frequencies, rising to 1 for low ones."""

    def find_correction_dim(rotation_count: float) -> float:
        wavelength = config.original_max_position_embeddings / (2 * math.pi * rotation_count)
        return config.rotary_dim / 2 * math.log(wavelength, config.rope_theta)

    fast_dim = find_correction_dim(config.beta_fast)
    slow_dim = find_correction_dim(config.beta_slow)
    if config.truncate:
        fast_dim = math.floor(fast_dim)
        slow_dim = math.ceil(slow_dim)
    ramp_start = max(fast_dim, 0)
    ramp_end = min(slow_dim, config.rotary_dim - 1)
    pair_indices = np.arange(config.rotary_dim // 2)
    return np.clip((pair_indices - ramp_start) / (ramp_end - ramp_start or 1e-3), 0, 1)


def compute_yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _get_original_context_length(config: ModelConfig, hf_config: HFConfig) -> int:
    name = "original_max_position_embeddings"
    return math.ceil(get_positive_float(hf_config, name, config.max_position_embeddings))
