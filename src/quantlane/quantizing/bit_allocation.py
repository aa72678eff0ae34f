"""Selects per-tensor formats that minimize KL divergence within a size budget.

A tensor's sensitivity is measured by running a short probe text with only that tensor quantized,
and comparing the logits with the unquantized model's. Expert routing is held fixed, because any
error flips a few routing decisions, and that noise would exceed the differences between tensors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from quantlane.arrays import QuantizedTensor
from quantlane.errors import format_size
from quantlane.files.tensor_types import get_tensor_type
from quantlane.ops.dequantize import dequantize
from quantlane.ops.quantize import quantize
from quantlane.quantizing.convert.sources import ModelSource
from quantlane.quantizing.layerwise import EMBEDDING_NAME, LayerActivations, LayerwiseModel
from quantlane.quantizing.mixes import TensorFormats, compute_plan_bytes, with_format
from quantlane.quantizing.moments import SecondMoments, iter_layer_moments
from quantlane.quantizing.perplexity import compute_kl_divergences, log_softmax
from quantlane.quantizing.rounding import quantize_tensor, to_floats

# The most accurate or fastest format of each size, for row lengths divisible by 256 and by 32.
_CANDIDATE_FORMATS = (
    "Q8_0 Q6_K Q5_K Q4_K IQ4_XS IQ3_S IQ3_XXS Q2_K IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S",
    "Q8_0 Q5_1 Q5_0 Q4_1 IQ4_NL",
)
# Lower bound on a tensor's bits per weight, since a short probe can underestimate its sensitivity.
_MAX_BITS_BELOW_MEAN = 1.7
_PROBE_FORMAT = "IQ4_NL"
_PROBE_TOKEN_COUNT = 256
_SAMPLE_ROW_COUNT = 64
_PROBE_CHUNK_COUNT = 16  # maximum number of chunks used for the probes' second moments

TensorGroup = tuple[str, ...]  # names of tensors that must share a format


class FormatOption(NamedTuple):
    format: str
    nbytes: int
    divergence: float


class BitAllocator:
    """Selects the formats of `tunable_names` so that all tensors fit in `budget_bytes`."""

    def __init__(
        self,
        source: ModelSource,
        formats: TensorFormats,
        tunable_names: set[str],
        budget_bytes: int,
    ) -> None:
        self._source = source
        self._formats = formats
        self._budget_bytes = budget_bytes
        self._tunable_names = {
            name for name in tunable_names if source.tensors[name].shape[-1] % 32 == 0
        }
        weight_counts = [math.prod(source.tensors[name].shape) for name in self._tunable_names]
        fixed_formats = {
            name: format for name, format in formats.items() if name not in self._tunable_names
        }
        remaining_bytes = budget_bytes - sum(
            with_format(source.tensors[name], format).nbytes
            for name, format in fixed_formats.items()
        )
        self._min_bits = 8 * remaining_bytes / max(sum(weight_counts), 1) - _MAX_BITS_BELOW_MEAN
        self._get_remaining_bytes(
            formats | {name: self._get_candidate_formats(name)[-1] for name in self._tunable_names}
        )

    def allocate_formats(
        self, model: LayerwiseModel, chunks: np.ndarray, advance_progress: Callable[[int], None]
    ) -> TensorFormats:
        options = self._measure_sensitivity(model, chunks, advance_progress)
        selected_options = {
            tensor_group: min(group_options, key=lambda option: option.nbytes)
            for tensor_group, group_options in options.items()
        }

        def get_formats() -> TensorFormats:
            return self._formats | {
                name: candidate.format
                for tensor_group, candidate in selected_options.items()
                for name in tensor_group
            }

        remaining_bytes = self._get_remaining_bytes(get_formats())
        while upgrades := [
            (
                (current_option.divergence - candidate.divergence) / extra_bytes,
                tensor_group,
                candidate,
            )
            for tensor_group, current_option in selected_options.items()
            for candidate in options[tensor_group]
            if 0 < (extra_bytes := candidate.nbytes - current_option.nbytes) <= remaining_bytes
            and candidate.divergence < current_option.divergence
        ]:
            _, tensor_group, best_upgrade = max(upgrades)
            remaining_bytes -= best_upgrade.nbytes - selected_options[tensor_group].nbytes
            selected_options[tensor_group] = best_upgrade
        return get_formats()

    def _get_remaining_bytes(self, formats: TensorFormats) -> int:
        """Return the unused bytes of the budget. Raise ValueError if `formats` is too large."""
        if (required_bytes := compute_plan_bytes(self._source, formats)) > self._budget_bytes:
            weight_count = sum(math.prod(tensor.shape) for tensor in self._source.tensors.values())
            required_bits = 8 * required_bytes / weight_count
            raise ValueError(
                f"this model needs at least {required_bits:.2f} bits per weight "
                f"({format_size(required_bytes)}), but the size budget is "
                f"{format_size(self._budget_bytes)}"
            )
        return self._budget_bytes - required_bytes

    def _get_candidate_formats(self, name: str) -> list[str]:
        """Return the candidate formats of the tensor `name`, by decreasing bits per weight."""

        def get_bits_per_weight(format: str) -> float:
            return 8 * get_tensor_type(format).block_bytes / get_tensor_type(format).block_size

        column_count = self._source.tensors[name].shape[-1]
        compatible_formats = _CANDIDATE_FORMATS[column_count % 256 > 0].split()
        candidates = {
            format for format in compatible_formats if get_bits_per_weight(format) >= self._min_bits
        }
        return sorted(
            candidates | {self._formats[name]},
            key=lambda candidate: (-get_bits_per_weight(candidate), candidate),
        )

    def _measure_sensitivity(
        self, model: LayerwiseModel, chunks: np.ndarray, advance_progress: Callable[[int], None]
    ) -> dict[TensorGroup, list[FormatOption]]:
        """Estimate the KL divergence of each tensor group in each candidate format.

        The probe text is held out, because error feedback overfits to its calibration text.
        """
        probe_tokens = chunks[-1, :_PROBE_TOKEN_COUNT]
        chunks = chunks[: max(len(chunks) - 1, 1)]
        reference_activations = model.embed_tokens(probe_tokens)
        probe_divergences = defaultdict[TensorGroup, float](float)
        probe_activations: dict[TensorGroup, LayerActivations] = {}
        relative_errors: dict[TensorGroup, dict[str, float]] = {}
        if EMBEDDING_NAME in self._tunable_names:
            probe_embedding = self._quantize_probe(model, (EMBEDDING_NAME,), None)[EMBEDDING_NAME]
            embedding_group = (EMBEDDING_NAME,)
            probe_activations[embedding_group] = model.embed_tokens(probe_tokens, probe_embedding)
            relative_errors[embedding_group] = self._compute_relative_errors(embedding_group, None)
        chunk_stride = math.ceil(len(chunks) / _PROBE_CHUNK_COUNT)
        for layer, layer_moments in iter_layer_moments(
            model, chunks[::chunk_stride], use_full_matrix=True
        ):
            if layer is None:
                reference_logprobs = log_softmax(model.compute_logits(reference_activations))
            else:
                layer_inputs = reference_activations
                reference_activations = model.run_layer(layer, reference_activations)
                probe_activations = {
                    tensor_group: model.run_layer(layer, activations, reuse_routing=True)
                    for tensor_group, activations in probe_activations.items()
                }
            for names, moments in layer_moments.items():
                for tensor_group in self._group_tensors(names):
                    weight_overrides = self._quantize_probe(model, tensor_group, moments)
                    relative_errors[tensor_group] = self._compute_relative_errors(
                        tensor_group, moments
                    )
                    if layer is None:
                        probe_divergences[tensor_group] += _compute_mean_divergence(
                            reference_logprobs,
                            model.compute_logits(reference_activations, weight_overrides),
                        )
                    else:
                        probe_activations[tensor_group] = model.run_layer(
                            layer, layer_inputs, None, weight_overrides, reuse_routing=True
                        )
            advance_progress(1)
        for tensor_group, activations in probe_activations.items():
            probe_divergences[tensor_group] += _compute_mean_divergence(
                reference_logprobs, model.compute_logits(activations)
            )
        return {
            tensor_group: list(
                self._iter_options(
                    tensor_group, probe_divergences[tensor_group], relative_errors[tensor_group]
                )
            )
            for tensor_group in probe_divergences
        }

    def _group_tensors(self, names: tuple[str, ...]) -> list[TensorGroup]:
        """Group the tunable tensors. Gate and up projections are fused only if formats match."""
        tunable_names = tuple(name for name in names if name in self._tunable_names)
        if tunable_names and "ffn_" in tunable_names[0]:
            return [tunable_names]
        return [(name,) for name in tunable_names]

    def _quantize_probe(
        self, model: LayerwiseModel, tensor_group: TensorGroup, moments: SecondMoments | None
    ) -> dict[str, QuantizedTensor]:
        tensors = {}
        for name in tensor_group:
            slices = quantize_tensor(self._source, name, _PROBE_FORMAT, model.device, moments)
            data = np.concatenate(list(slices))
            shape = self._source.tensors[name].shape
            tensors[name] = QuantizedTensor.from_bytes(data, _PROBE_FORMAT, shape, model.device)
        return tensors

    def _compute_relative_errors(
        self, tensor_group: TensorGroup, moments: SecondMoments | None
    ) -> dict[str, float]:
        """Return each candidate's error relative to the probe format's, on sampled rows."""
        tensor_info = self._source.tensors[tensor_group[0]]
        rows = next(self._source.iter_slices(tensor_info.name))[: tensor_info.shape[-2]]
        column_count = tensor_info.shape[-1]
        row_stride = max(len(rows) // _SAMPLE_ROW_COUNT, 1)
        rows = to_floats(rows[::row_stride], tensor_info.format, column_count)
        importance = np.ones(column_count) if moments is None else moments.compute_importance(0)

        def compute_error(format: str) -> float:
            difference = dequantize(quantize(rows, format, importance=importance)) - rows
            return float((difference**2 @ importance).sum()) + 1e-30

        probe_error = compute_error(_PROBE_FORMAT)
        return {
            format: compute_error(format) / probe_error
            for format in self._get_candidate_formats(tensor_info.name)
        }

    def _iter_options(
        self,
        tensor_group: TensorGroup,
        probe_divergence: float,
        relative_errors: Mapping[str, float],
    ) -> Iterator[FormatOption]:
        for format, relative_error in relative_errors.items():
            nbytes = sum(
                with_format(self._source.tensors[name], format).nbytes for name in tensor_group
            )
            yield FormatOption(format, nbytes, probe_divergence * relative_error)


def _compute_mean_divergence(reference_logprobs: np.ndarray, logits: np.ndarray) -> float:
    return max(float(compute_kl_divergences(reference_logprobs, log_softmax(logits)).mean()), 1e-9)
