"""LoRA adapters, which are attached to a model's linear layers independently of its family."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, asarray
from quantlane.errors import FormatError
from quantlane.models.weights.loader import TensorLocation, WeightLoader
from quantlane.models.weights.matrices import ConvertedMatrix, FusedLinear
from quantlane.ops.lora import LoraWeights
from quantlane.ops.matmul.lora_update import (
    LORA_B_TILE_ROWS,
    RANK_ALIGNMENT,
    LoraMapping,
)


class LoraFactors(NamedTuple):
    """The float32 factors of `weight += b @ a`, optionally per head. `b` includes the scale."""

    a: np.ndarray
    b: np.ndarray


LoraAdapter = Mapping[str, LoraFactors]  # keyed by GGUF tensor name


class _LoraSlice(NamedTuple):
    """The LoRA factors of one tensor, which starts at `row_start` in a fused matrix."""

    row_start: int
    a: np.ndarray
    b: np.ndarray


class LoraManager:
    """A model's adapters, indexed in order. They are validated here and uploaded by `load()`."""

    def __init__(self, weights: WeightLoader, adapters: Mapping[str, LoraAdapter]) -> None:
        self.names = tuple(adapters)
        self._dtype = np.float32 if weights.precision == "exact" else np.float16
        self._pending_slices: dict[FusedLinear, list[list[_LoraSlice]]] = {}
        # For each tensor, the linear layers that use it and its row offset in each.
        linears_by_tensor: dict[str, list[tuple[FusedLinear, int]]] = {}
        for linear in weights.linears:
            if isinstance(linear.matrices[0], ConvertedMatrix):
                continue
            row_start = 0
            for tensor_info in linear.tensor_infos:
                linears_by_tensor.setdefault(tensor_info.name, []).append((linear, row_start))
                row_start += tensor_info.shape[-2]
        locations = get_lora_targets(weights) if adapters else {}
        for lora_id, (adapter_name, adapter) in enumerate(adapters.items()):
            for tensor_name, factors in adapter.items():
                stored_name, _, row_slice = locations[tensor_name]
                if stored_name not in linears_by_tensor:
                    raise FormatError(
                        f"adapter {adapter_name!r} targets tensor {tensor_name}, "
                        "for which LoRA is not supported"
                    )
                for linear, row_start in linears_by_tensor[stored_name]:
                    adapter_slices = self._pending_slices.setdefault(linear, [[] for _ in adapters])
                    adapter_slices[lora_id].append(
                        _LoraSlice(row_start + (row_slice.start or 0), *factors)
                    )

    def load(self) -> None:
        while self._pending_slices:
            linear, adapter_slices = self._pending_slices.popitem()
            shape = linear.matrices[0].shape
            device = linear.matrices[0].device
            head_count = shape[0] if len(shape) == 3 else None
            row_count = linear.get_projection(lora_indices=None).row_count
            a, b, row_boundaries = _stack_factors(
                adapter_slices, head_count or 1, row_count, self._dtype
            )
            arrays = asarray(a, device), asarray(b, device)
            linear.lora_factory = partial(_make_lora, *arrays, row_boundaries, head_count)


def get_lora_targets(weights: WeightLoader) -> dict[str, TensorLocation]:
    """Return the weights by canonical and by stored name, including the LM head if it is tied."""
    by_canonical_name = {
        name: location for name, location in weights.locations.items() if name.endswith(".weight")
    }
    by_stored_name = {
        location.stored_name: location
        for location in by_canonical_name.values()
        if location.row_slice == slice(None)
    }
    tied_head = {"output.weight": by_canonical_name["token_embd.weight"]}
    return tied_head | by_canonical_name | by_stored_name


def _make_lora(
    a: Array, b: Array, row_boundaries: tuple[int, ...], head_count: int | None, lora_indices: Array
) -> LoraWeights:
    return LoraWeights(a, b, row_boundaries, LoraMapping(lora_indices, head_count))


def _stack_factors(
    adapters: Sequence[Sequence[_LoraSlice]], head_count: int, row_count: int, dtype: type
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Stack the factors for `LoraWeights`, with zeros for smaller ranks and untargeted rows."""
    all_slices = [lora_slice for slices in adapters for lora_slice in slices]
    row_starts = sorted({lora_slice.row_start for lora_slice in all_slices})
    column_count = all_slices[0].a.shape[-1]
    rank = max(lora_slice.b.shape[-1] for lora_slice in all_slices)
    rank += -rank % RANK_ALIGNMENT
    a: np.ndarray = np.zeros(
        (len(adapters), len(row_starts), head_count, rank, column_count), dtype
    )
    padded_row_count = row_count + -row_count % LORA_B_TILE_ROWS
    b = np.zeros((len(adapters), head_count, padded_row_count, rank), dtype)
    for lora_id, slices in enumerate(adapters):
        for row_start, slice_a, slice_b in slices:
            row_stop = row_start + slice_b.shape[-2]
            slice_rank = slice_b.shape[-1]
            segments = slice(row_starts.index(row_start), bisect_left(row_starts, row_stop))
            a[lora_id, segments, :, :slice_rank] = slice_a
            b[lora_id, :, row_start:row_stop, :slice_rank] = slice_b
    matrix_count = len(adapters) * head_count
    b = np.ascontiguousarray(b.reshape(matrix_count, -1, LORA_B_TILE_ROWS, rank).swapaxes(2, 3))
    return a.swapaxes(1, 2).reshape(matrix_count, -1, column_count), b, tuple(row_starts[1:])
