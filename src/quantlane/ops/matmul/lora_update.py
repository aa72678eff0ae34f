"""The LoRA expand step, `B @ (A @ x)`, in the form that a matmul's epilogue computes."""

from typing import Any, NamedTuple

from quantlane.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    as_value,
    f32,
    i32,
    loop,
    maximum,
    select,
    total,
    u32,
)

RANK_ALIGNMENT = 4  # ranks are padded to a multiple of this value
LORA_B_TILE_ROWS = 16  # rows of B are interleaved in tiles of this size, like weight rows
NO_ADAPTER = -1


class LoraMapping(NamedTuple):
    """Maps output rows to LoRA matrices.

    If `head_count` is set, each token has that many output rows, and each head has its own matrix.
    """

    lora_indices: Any  # [token]: the adapter index, or NO_ADAPTER
    head_count: Any = None

    def has_adapter(self, output_row: Index) -> Value:
        token_index = output_row if self.head_count is None else output_row // self.head_count
        has_adapter: Value = self.lora_indices[token_index] >= 0
        return has_adapter

    def get_matrix_index(self, output_row: Index) -> Value:
        """Return the LoRA matrix index of `output_row`, using adapter 0 if it has none."""
        if self.head_count is None:
            return maximum(self.lora_indices[output_row], 0)
        lora_index = maximum(self.lora_indices[output_row // self.head_count], 0)
        matrix_offset: Value = lora_index * self.head_count
        return matrix_offset + as_value(output_row % self.head_count)


class LoraUpdate(NamedTuple):
    """The operands of the expand step. Each row group of a fused weight has its own A."""

    shrink_output: Any  # [output row, group * rank]: A @ x, or zeros without an adapter
    lora_b: Any  # [matrix, tile, rank, LORA_B_TILE_ROWS]
    lora_mapping: LoraMapping
    group_offsets: tuple[Any, ...]  # the start row of each group except the first
    row_offset: Any = 0  # the row of B that corresponds to weight row 0

    def compute_delta(self, output_row: Index, row: Value, lane_count: int) -> Value:
        """Return the LoRA term of rows `row : row + lane_count`, which share a tile and a group."""
        rank = self.lora_b.shape[2]
        lora_b_pointer = self._get_lora_b_pointer(output_row, row)
        shrink_output = self.shrink_output.at(output_row)
        accumulator = Variable(0.0, f32.x(lane_count))
        for group_offset in self.group_offsets:
            shrink_output += select(self.row_offset + row >= group_offset, rank, 0)
        for j in loop(0, rank, RANK_ALIGNMENT, unroll=4):
            lora_b_step = lora_b_pointer + j * LORA_B_TILE_ROWS
            shrink_values = shrink_output + j
            products = [
                (lora_b_step + i * LORA_B_TILE_ROWS).load(lane_count) * shrink_values[i]
                for i in range(RANK_ALIGNMENT)
            ]
            accumulator += total(products)
        return accumulator.get()

    def prefetch_lora_b(self, output_row: Index, row: Value) -> None:
        """Prefetch a tile of B. The epilogue has no other work to hide the load latency."""
        lora_b_pointer = self._get_lora_b_pointer(output_row, row)
        tile_size = self.lora_b.shape[2] * LORA_B_TILE_ROWS
        for line_offset in loop(0, tile_size, 64 // self.lora_b.type.nbytes):
            (lora_b_pointer + line_offset).prefetch()

    def slice_rows(self, row_slice: slice) -> "LoraUpdate":
        lora_mapping = LoraMapping(self.lora_mapping.lora_indices[row_slice])
        return self._replace(shrink_output=self.shrink_output[row_slice], lora_mapping=lora_mapping)

    def _get_lora_b_pointer(self, output_row: Index, row: Value) -> Pointer:
        row = (self.row_offset + row).to(u32)
        matrix_index = self.lora_mapping.get_matrix_index(output_row)
        tile_pointer = self.lora_b.at(matrix_index, (row // LORA_B_TILE_ROWS).to(i32))
        row_pointer: Pointer = tile_pointer + row % LORA_B_TILE_ROWS
        return row_pointer
