"""Token sampling on NumPy arrays. The engine applies the same rules on the device."""

import math
import random

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantlane.engine.sampling_params import SamplingParams
from quantlane.errors import QuantlaneError

_FULL_SORT_THRESHOLD = 64


class Sampler:
    """Filters by top-k, top-p and min-p, then samples at `temperature`, in llama.cpp's order.

    Temperature 0 is greedy. `top_k=0`, `top_p=1` and `min_p=0` disable the filters.
    """

    def __init__(
        self,
        temperature: float = 0.8,
        top_k: int = SamplingParams.top_k,
        top_p: float = SamplingParams.top_p,
        min_p: float = SamplingParams.min_p,
        seed: int | None = None,
    ) -> None:
        self.params = SamplingParams(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
        )
        self._rng = random.Random(self.params.seed)

    def sample(self, logits: ArrayLike, ids: ArrayLike | None = None) -> int:
        """Sample a token id from all logits, or from those of the candidates `ids`, in any order.

        Candidates that include the `top_k` largest logits give the same token as all logits.
        """
        candidates, probabilities = self.distribution(logits, ids)
        cumulative_probabilities = np.cumsum(probabilities)
        threshold = self._rng.random() * cumulative_probabilities[-1]
        return int(candidates[np.searchsorted(cumulative_probabilities, threshold, "right")])

    def distribution(
        self, logits: ArrayLike, ids: ArrayLike | None = None
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the token ids that pass the filters, ascending, and their probabilities."""
        logit_values = np.asarray(logits)
        if logit_values.ndim != 1 or logit_values.size == 0:
            raise ValueError(
                f"logits must be a non-empty 1-D array, got shape {logit_values.shape}"
            )
        if ids is None:
            return self._filter_logits(logit_values)
        token_ids = np.asarray(ids)
        if token_ids.shape != logit_values.shape or token_ids.dtype.kind not in "iu":
            raise ValueError(
                f"ids must be {logit_values.size} integers, one for each logit, got shape "
                f"{token_ids.shape} and dtype {token_ids.dtype}"
            )
        sort_order = np.argsort(token_ids)
        candidate_indices, probabilities = self._filter_logits(logit_values[sort_order])
        return token_ids[sort_order[candidate_indices]].astype(np.intp), probabilities

    def _filter_logits(
        self, logits: NDArray[np.floating]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        params = self.params
        max_logit = float(logits.max())  # NaN if any logit is NaN
        if not math.isfinite(max_logit):
            description = "NaN" if math.isnan(max_logit) else "infinite"
            raise QuantlaneError(
                f"the model produced {description} logits; its weights may be corrupt"
            )
        if params.is_greedy:
            return np.array([logits.argmax()]), np.ones(1)
        candidate_indices = _find_top_k_indices(logits, params.top_k or logits.size)
        shifted_logits = logits[candidate_indices].astype(np.float64) - max_logit
        if params.top_p < 1:
            nucleus_size = _compute_nucleus_size(np.exp(shifted_logits), params.top_p)
            nucleus_indices = _find_top_k_indices(shifted_logits, nucleus_size)
            candidate_indices = candidate_indices[nucleus_indices]
            shifted_logits = shifted_logits[nucleus_indices]
        if params.min_p > 0:
            min_p_mask = shifted_logits >= math.log(params.min_p)
            candidate_indices = candidate_indices[min_p_mask]
            shifted_logits = shifted_logits[min_p_mask]
        with np.errstate(over="ignore"):  # at a tiny temperature, overflow to -inf is correct
            weights = np.exp(shifted_logits / params.temperature)
        return candidate_indices, weights / weights.sum()


def _find_top_k_indices(values: NDArray[np.floating], k: int) -> NDArray[np.intp]:
    """Return the indices of the `k` largest values, ascending. Ties go to the lower index."""
    if k >= values.size:
        return np.arange(values.size)
    threshold = np.partition(values, -k)[-k]
    selection_mask = values > threshold
    tie_count = k - np.count_nonzero(selection_mask)
    selection_mask[np.flatnonzero(values == threshold)[:tie_count]] = True
    return np.flatnonzero(selection_mask)


def _compute_nucleus_size(weights: NDArray[np.float64], top_p: float) -> int:
    """Count the largest weights that sum to `top_p` of the total, by quickselect."""
    remaining_mass = top_p * weights.sum()
    nucleus_size = 0
    while weights.size > _FULL_SORT_THRESHOLD:
        pivot_index = weights.size // 2
        lower_half, upper_half = np.split(np.partition(weights, pivot_index), [pivot_index])
        if (upper_mass := upper_half.sum()) >= remaining_mass:
            weights = upper_half
        else:
            weights = lower_half
            remaining_mass -= upper_mass
            nucleus_size += upper_half.size
    cumulative_mass = np.cumsum(np.sort(weights)[::-1])
    return nucleus_size + 1 + int(np.searchsorted(cumulative_mass, remaining_mass))
