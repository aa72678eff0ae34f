"""Conversion of activations to the records of a GPU microkernel."""

from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Index,
    Pointer,
    Team,
    Tensor,
    Value,
    ceil_div,
    grid_position,
    grid_shape,
    loop,
    minimum,
    select,
    total,
)
from quantlane.ops.matmul.gpu.microkernels import Microkernel
from quantlane.ops.matmul.problem import Prologue

# Rows of prepared activations are padded to a multiple of this many columns.
_COLUMN_ALIGNMENT = 256


class ActivationSlice(NamedTuple):
    """The consecutive activations of one token that one thread converts."""

    microkernel: Microkernel
    column: Value
    values: list[Value]
    norm_weights: list[Value]  # empty without a norm
    in_bounds_mask: list[Value]  # columns outside the row are treated as zeros

    @staticmethod
    def from_prologue(
        prologue: Prologue, row: Index, column: Value, microkernel: Microkernel, is_aligned: bool
    ) -> "ActivationSlice":
        """Load the slice at `column`. Set `is_aligned` if the row length is a multiple of 32."""
        columns_per_thread = microkernel.columns_per_thread
        column_count = prologue.x.shape[1]

        def load_values(tensor: Tensor, *index: Index) -> list[Value]:
            if is_aligned and tensor.aligned:
                start_column = minimum(column, column_count - columns_per_thread)
                return tensor.at(*index, start_column).read(columns_per_thread)
            return [
                tensor[(*index, minimum(column + i, column_count - 1))]
                for i in range(columns_per_thread)
            ]

        norm_weights = [] if prologue.norm is None else load_values(prologue.norm.weight)
        in_bounds_mask = [
            column + (0 if is_aligned else i) < column_count for i in range(columns_per_thread)
        ]
        values = load_values(prologue.x, row)
        return ActivationSlice(microkernel, column, values, norm_weights, in_bounds_mask)

    @property
    def sum_of_squares(self) -> Value:
        masked_values = zip(self.values, self.in_bounds_mask)
        return total([select(is_in_bounds, x * x, 0.0) for x, is_in_bounds in masked_values])

    def stage_record(self, record: Pointer, norm_scale: Value | float = 1.0) -> None:
        """Write this slice of `record`. All threads of the subgroup must call this."""
        microkernel = self.microkernel
        x_values = self.values
        if self.norm_weights:
            x_values = [x * norm_scale * weight for x, weight in zip(x_values, self.norm_weights)]
        record_column = self.column & microkernel.record_columns - 1
        slice_index = record_column // microkernel.columns_per_thread
        microkernel.stage_activations(x_values, self.in_bounds_mask, record, slice_index)


def get_prepared_row_words(column_count: int, microkernel: Microkernel) -> int:
    padded_column_count = int(ceil_div(column_count, _COLUMN_ALIGNMENT)) * _COLUMN_ALIGNMENT
    return padded_column_count // microkernel.record_columns * microkernel.record_words


def prepare_activations(prologue: Prologue, microkernel: Microkernel) -> Array:
    """Return the normalized activations as `microkernel` records: uint32 [token, word]."""
    row_count, column_count = prologue.x.shape
    device = prologue.x.device
    row_words = get_prepared_row_words(column_count, microkernel)
    records = empty((row_count, row_words), np.uint32, device)
    columns_per_workgroup = 256 * microkernel.columns_per_thread
    workgroups_per_row = 1 if prologue.norm else ceil_div(column_count, columns_per_workgroup)
    grid = (row_count, workgroups_per_row)
    constants = {"microkernel": microkernel, "is_aligned": column_count % 32 == 0}
    device.launch(prepare_activations_kernel, grid, prologue, records, **constants)
    return records


def prepare_activations_kernel(
    prologue: Prologue, records: Tensor, *, microkernel: Microkernel, is_aligned: bool
) -> None:
    thread_group = Team(256)
    row, column_block = grid_position()
    columns_per_thread = microkernel.columns_per_thread
    norm_scale = prologue.compute_norm_scale(thread_group, row)
    slices_per_alignment = _COLUMN_ALIGNMENT // columns_per_thread
    slice_count = ceil_div(prologue.x.shape[1], _COLUMN_ALIGNMENT) * slices_per_alignment
    start_slice = column_block * thread_group.thread_count + thread_group.thread_id
    for slice_index in loop(start_slice, slice_count, grid_shape()[1] * thread_group.thread_count):
        record_index = slice_index * columns_per_thread // microkernel.record_columns
        record = records.at(row, record_index * microkernel.record_words)
        column = slice_index * columns_per_thread
        activations = ActivationSlice.from_prologue(prologue, row, column, microkernel, is_aligned)
        activations.stage_record(record, norm_scale)
