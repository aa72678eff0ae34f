"""Translates sampling parameters and logits edits into the arguments of the sampling kernels."""

import math

import numpy as np

from quantlane.arrays import Array
from quantlane.engine.interface import LogitsEdits
from quantlane.engine.sampling_params import SamplingParams
from quantlane.lang import ceil_div
from quantlane.ops.sampling.logits import UNMASKED, adjust_logits, apply_token_masks
from quantlane.ops.sampling.sampler import SamplingMetadata


def build_sampling_metadata(
    params: SamplingParams, state_index: int, random_value: float
) -> SamplingMetadata:
    if params.is_greedy:
        return SamplingMetadata(state_index)
    return SamplingMetadata(
        state_index,
        top_k=min(params.top_k, 1 << 24),  # exact in float32
        top_p=params.top_p,
        log_min_p=math.log(params.min_p) if params.min_p else SamplingMetadata().log_min_p,
        inverse_temperature=min(1 / params.temperature, 1e30),
        uniform_sample=1 - random_value,
    )


def apply_logits_edits(logits: Array, edits: LogitsEdits) -> Array:
    """Return an edited copy of `logits`. Log-probabilities need the original."""
    masks = list(edits.masks.values()) or [np.zeros(ceil_div(logits.shape[1], 32), np.int32)]
    mask_indices = np.full(len(logits), UNMASKED, np.int32)
    mask_indices[list(edits.masks)] = range(len(edits.masks))
    edited_logits = apply_token_masks(logits, np.stack(masks), mask_indices)
    if any(map(len, edits.adjustments)):
        adjust_logits(edited_logits, np.concatenate(edits.adjustments))
    return edited_logits
