"""Accumulates the second moments of each weight matrix's inputs over a calibration text."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantlane.errors import FormatError
from quantlane.formats.encoding import BlockEncoder
from quantlane.models.layers import Layer
from quantlane.ops.quantize.error_feedback import ErrorFeedback
from quantlane.quantizing.layerwise import LayerwiseModel

# Inputs are buffered because alternating between NumPy's and quantlane's thread pools is slow.
_MAX_BUFFERED_VALUES = 1 << 24
_MIN_IMPORTANCE_RATIO = 1e-4  # floor of each column's importance, relative to the mean
# Correlations estimated from few samples are mostly noise, so the Hessian's diagonal is scaled by
# 1 + _BASE_DAMPING + _SAMPLE_DAMPING * column_count / (sample_count + 1).
_BASE_DAMPING = 0.1
_SAMPLE_DAMPING = 0.3
# Fraction of the median importance added to every column, since other texts activate other columns.
_PRIOR_WEIGHT = 0.3


class SecondMoments:
    """Per-expert sums of `x * x` [E, K], or with `use_full_matrix` of `x xᵀ` [E, K, K].

    A dense matrix has E = 1. `sample_counts[E]` is the number of input rows `x` per expert.
    """

    def __init__(self, expert_count: int, column_count: int, use_full_matrix: bool) -> None:
        self.sums = np.zeros((expert_count, *[column_count] * (1 + use_full_matrix)), np.float32)
        self.sample_counts = np.zeros(expert_count, np.int64)
        self._buffered_inputs: list[Sequence[np.ndarray]] = []
        self._feedback_cache: dict[object, ErrorFeedback] = {}

    def add_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        self._buffered_inputs.append(inputs)
        self.sample_counts += [len(x) for x in inputs]
        buffered_value_count = sum(x.size for batch in self._buffered_inputs for x in batch)
        if buffered_value_count > _MAX_BUFFERED_VALUES:
            self.flush_inputs()

    def flush_inputs(self) -> None:
        for sums, expert_inputs in zip(self.sums, zip(*self._buffered_inputs)):
            x = np.concatenate(expert_inputs)
            sums += x.T @ x if sums.ndim == 2 else np.einsum("nk,nk->k", x, x)
        self._buffered_inputs.clear()

    def pool_experts(self) -> None:
        """Add the moments of all experts to each expert, weighted as `column_count` samples."""
        column_count = self.sums.shape[1]
        pooled_weight = np.float32(column_count / max(self.sample_counts.sum(), 1))
        self.sums += self.sums.sum(axis=0) * pooled_weight

    def compute_importance(self, expert_index: int) -> np.ndarray:
        sums = self.sums[expert_index]
        sample_count = self.sample_counts[expert_index]
        squared_sums = sums.diagonal() if sums.ndim == 2 else sums
        floor = (squared_sums.mean() or 1) * (_MIN_IMPORTANCE_RATIO + 1 / (sample_count + 1))
        return np.asarray(squared_sums + floor, np.float32)

    def get_error_feedback(self, expert_index: int, encoder: BlockEncoder) -> ErrorFeedback:
        key = (
            expert_index,
            encoder.format.block_size,
            encoder.sub_block_size,
            encoder.levels.group_size,
        )
        if key not in self._feedback_cache:
            damped_hessian = self.sums[expert_index].copy()
            importance = self.compute_importance(expert_index)
            importance += _PRIOR_WEIGHT * np.median(importance)
            sample_count = self.sample_counts[expert_index]
            damping = _BASE_DAMPING + _SAMPLE_DAMPING * len(damped_hessian) / (sample_count + 1)
            np.fill_diagonal(damped_hessian, importance * (1 + damping))
            self._feedback_cache[key] = ErrorFeedback.from_hessian(
                damped_hessian / importance.mean(), encoder
            )
        return self._feedback_cache[key]


LayerMoments = dict[tuple[str, ...], SecondMoments]  # keyed by the tensors that share an input


def iter_layer_moments(
    model: LayerwiseModel, chunks: np.ndarray, use_full_matrix: bool
) -> Iterator[tuple[Layer | None, LayerMoments]]:
    """Yield `(layer, moments)` while each layer is loaded, then `(None, LM head moments)`."""
    chunk_activations = [model.embed_tokens(chunk) for chunk in chunks]
    layer_moments = LayerMoments()

    def record_inputs(names: tuple[str, ...], inputs: Sequence[np.ndarray]) -> None:
        if names not in layer_moments:
            layer_moments[names] = SecondMoments(len(inputs), inputs[0].shape[1], use_full_matrix)
        layer_moments[names].add_inputs(inputs)

    def finalize_moments() -> LayerMoments:
        for names, moments in layer_moments.items():
            moments.flush_inputs()
            # The gate and up projections of all experts have the same input space.
            if use_full_matrix and "_exps" in names[0] and "down" not in names[0]:
                moments.pool_experts()
            if not np.isfinite(moments.sums).all():
                raise FormatError(f"the inputs of {names[0]} are not finite: check the weights")
        return layer_moments

    for layer in model.iter_layers():
        for i, activations in enumerate(chunk_activations):
            chunk_activations[i] = model.run_layer(layer, activations, record_inputs)
        yield layer, finalize_moments()
        layer_moments.clear()
    for activations in chunk_activations:
        record_inputs((model.head_name,), [model.compute_head_inputs(activations)])
    yield None, finalize_moments()


def warn_about_unused_experts(sample_counts: Mapping[str, np.ndarray]) -> None:
    """Warn if an expert received no tokens. `sample_counts` maps tensors to per-expert counts."""
    unused_counts = {
        name: int((expert_counts == 0).sum())
        for name, expert_counts in sample_counts.items()
        if not expert_counts.all()
    }
    if unused_counts:
        most_affected_name = max(unused_counts, key=unused_counts.__getitem__)
        warnings.warn(
            f"{sum(unused_counts.values())} expert matrices received no tokens "
            f"({unused_counts[most_affected_name]} in {most_affected_name}), so they have no input "
            "statistics: use a longer or more varied text",
            stacklevel=2,
        )
