"""Quantization levels (the unscaled values of codes), and the nearest-level search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from quantlane.lang import (
    Pointer,
    Value,
    as_value,
    f32,
    fold,
    i32,
    maximum,
    minimum,
    rint,
    select,
    target,
    total,
)

_MAX_SUBVECTOR_COUNT = 256  # maximum number of distinct half-entries in a codebook


@dataclass(frozen=True, eq=False)
class ScalarLevels:
    """Scalar quantization: each weight's code is an index into `values`."""

    values: Sequence[float]
    group_size = 1  # number of weights that are quantized jointly
    shifts = (0.0,)

    @property
    def range_and_max_gap(self) -> tuple[float, float, float]:
        """The minimum level, the maximum level, and the largest gap between adjacent levels."""
        sorted_levels = sorted(self.values)
        max_gap = max(upper - lower for lower, upper in pairwise(sorted_levels))
        return sorted_levels[0], sorted_levels[-1], max_gap

    def find_nearest(self, weight: Value) -> tuple[Value, Value]:
        """Return the level nearest to `weight`, and its code."""
        if isinstance(values := self.values, range) and values.step == 1:
            level = minimum(maximum(rint(weight), values[0]), values[-1])
            return level, level.to(i32) - values[0]
        sorted_levels = sorted(set(values))
        midpoints = [(lower + upper) / 2 for lower, upper in pairwise(sorted_levels)]
        sorted_codes = [values.index(level) for level in sorted_levels]
        codes = target().staircase(weight, midpoints, sorted_codes)
        return target().staircase(weight, midpoints, sorted_levels), codes.to(i32)


@dataclass(frozen=True, eq=False)
class Codebook:
    """Vector quantization: each index represents 4 or 8 weights.

    `build_entries` returns all entries as [index, weight]. With a `sign_mode`, entries are
    magnitudes; "even" allows only an even number of negative signs in each eight weights. Each
    sub-block adds one of `shifts` to all its levels.
    """

    build_entries: Callable[[], np.ndarray]
    sign_mode: Literal["any", "even"] | None = None
    shifts: tuple[float, ...] = (0.0,)
    group_size = 8

    @cached_property
    def entries(self) -> np.ndarray:
        return np.asarray(self.build_entries(), np.float32)

    @property
    def entry_size(self) -> int:
        return int(self.entries.shape[1])

    @cached_property
    def _subvectors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """(unique subvectors, subvector id per entry) for the prefix and suffix halves."""
        subvector_columns = np.hsplit(self.entries, 2)
        return [
            np.unique(subvectors, axis=0, return_inverse=True) for subvectors in subvector_columns
        ]

    @cached_property
    def _reduction_plan(self) -> tuple[list[tuple[int, int]], list[np.ndarray]]:
        """The prefix id pairs to merge, and for each suffix the ids of its candidate prefixes.

        Two prefixes that share several suffixes are merged, so that they are compared only once.
        The merged pair gets the next id, and may be merged again.
        """
        (_, prefix_ids), (_, suffix_ids) = self._subvectors
        incidence_matrix = np.zeros((prefix_ids.max() + 1, suffix_ids.max() + 1), np.float32)
        merged_pairs = []
        incidence_matrix[prefix_ids.ravel(), suffix_ids.ravel()] = 1
        while (cooccurrence_counts := np.triu(incidence_matrix @ incidence_matrix.T, 1)).max() > 1:
            left_id, right_id = divmod(int(cooccurrence_counts.argmax()), len(cooccurrence_counts))
            shared_suffixes = incidence_matrix[left_id] * incidence_matrix[right_id]
            incidence_matrix = np.vstack([incidence_matrix, shared_suffixes])
            incidence_matrix[[left_id, right_id]] -= incidence_matrix[-1]
            merged_pairs.append((left_id, right_id))
        return merged_pairs, [np.flatnonzero(column) for column in incidence_matrix.T]

    @cached_property
    def index_table(self) -> np.ndarray:
        """The entry indices, as [suffix id, prefix id]."""
        (_, prefix_ids), (unique_suffixes, suffix_ids) = self._subvectors
        table = np.zeros((len(unique_suffixes), _MAX_SUBVECTOR_COUNT), np.int32)
        table[suffix_ids.ravel(), prefix_ids.ravel()] = np.arange(len(self.entries))
        return table

    def find_nearest(
        self, weights: list[Value], importances: list[Value], entries: Pointer, index_table: Pointer
    ) -> list[tuple[Value, Value]]:
        """Return the nearest level and code for 8 weights. A code is `2 * index + is_negative`."""
        signs = self._select_signs(weights, importances)
        levels_and_codes = []
        entry_size = self.entry_size
        for entry_start in range(0, len(weights), entry_size):
            weight_indices = range(entry_start, entry_start + entry_size)
            table_offset = self._find_best_entry(
                [weights[i] * signs[i] for i in weight_indices], importances[entry_start:]
            )
            entry_index = target().gather(index_table, table_offset)
            for i in weight_indices:
                level_index = entry_index * entry_size + (i - entry_start)
                level = target().gather(entries, level_index) * signs[i]
                code = 2 * entry_index + select(signs[i] < 0, as_value(1, i32), 0)
                levels_and_codes.append((level, code))
        return levels_and_codes

    def _find_best_entry(self, weights: list[Value], importances: list[Value]) -> Value:
        """Return the `index_table` offset of the minimum-cost entry, by exhaustive search.

        The search takes less than one operation per entry, because the cost of a shared prefix or
        suffix is computed once. A prefix's id is stored in the low bits of its cost, and these
        tagged costs are compared as integers.
        """

        def compute_cost(subvector: np.ndarray, weight_offset: int) -> Value:
            errors = [
                weights[weight_offset + i] - float(level) for i, level in enumerate(subvector)
            ]
            terms = [
                importance * error * error
                for importance, error in zip(importances[weight_offset:], errors)
            ]
            # adding 1e-30 avoids slow subnormal arithmetic
            return total([terms[0] + 1e-30, *terms[1:]])

        (prefixes, _), (suffixes, _) = self._subvectors
        tagged_costs = [
            compute_cost(subvector, 0).bitcast(i32) & -_MAX_SUBVECTOR_COUNT | i
            for i, subvector in enumerate(prefixes)
        ]
        merged_pairs, prefixes_by_suffix = self._reduction_plan
        for left_id, right_id in merged_pairs:
            tagged_costs.append(minimum(tagged_costs[left_id], tagged_costs[right_id]))
        min_cost = as_value(3e38)
        best_prefix = as_value(0, i32)
        best_suffix_id = as_value(0, i32)
        for suffix_id, (subvector, prefix_ids) in enumerate(zip(suffixes, prefixes_by_suffix)):
            prefix_cost = fold(minimum, [tagged_costs[i] for i in prefix_ids])
            total_cost = prefix_cost.bitcast(f32) + compute_cost(subvector, len(subvector))
            has_lower_cost = total_cost < min_cost
            min_cost = minimum(min_cost, total_cost)
            best_prefix = select(has_lower_cost, prefix_cost, best_prefix)
            best_suffix_id = select(has_lower_cost, suffix_id, best_suffix_id)
        return best_suffix_id * _MAX_SUBVECTOR_COUNT + (best_prefix & _MAX_SUBVECTOR_COUNT - 1)

    def _select_signs(self, weights: list[Value], importances: list[Value]) -> list[Value]:
        if self.sign_mode is None:
            return [as_value(1.0)] * len(weights)
        signs = [select(weight < 0, -1.0, 1.0) for weight in weights]
        if self.sign_mode == "any":
            return signs
        negative_count = total([select(weight < 0, as_value(1, i32), 0) for weight in weights])
        has_odd_parity = negative_count & 1 == 1
        min_cost = as_value(3e38, f32)
        min_cost_index = as_value(0, i32)
        for i, (weight, importance) in enumerate(zip(weights, importances)):
            cost = abs(weight) * importance
            previous_min_cost = min_cost
            min_cost = minimum(min_cost, cost)
            min_cost_index = select(cost < previous_min_cost, i, min_cost_index)
        return [
            select(has_odd_parity & (min_cost_index == i), -sign, sign)
            for i, sign in enumerate(signs)
        ]
