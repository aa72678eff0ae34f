"""Range checks for custom formats, whose out-of-range codes would silently overflow a matmul."""

import numpy as np

from quantlane.arrays.array import zeros
from quantlane.arrays.packed import PackedWeight
from quantlane.formats import BlockFormat
from quantlane.lang import Tensor, Variable, grid_position, i32, loop, maximum, u32


def validate_code_ranges(format: BlockFormat, weight: PackedWeight) -> None:
    """Raise if a code or sub-scale of `weight`, a CPU tensor, exceeds the limits of `format`."""
    sub_scale_limit = format.max_sub_scale  # this property also validates the sub-blocks
    grid = weight.words.shape[:2]
    cpu_device = weight.words.device
    maxima = zeros((2, *grid, weight.layout.rows_per_tile), np.uint32, cpu_device)
    cpu_device.launch(compute_code_maxima, grid, weight, maxima, format=format)
    max_code, max_sub_scale = np.asarray(maxima).max((1, 2, 3), initial=0)
    if max_code > format.max_code:
        raise ValueError(
            f"{format} decodes these bytes to the code {max_code}, but the format's `largest` is "
            f"{format.max_code}: raise `largest`, or mask the codes"
        )
    if max_sub_scale > sub_scale_limit:
        raise ValueError(
            f"{format} decodes these bytes to a step of size {max_sub_scale}, but at most "
            f"{sub_scale_limit} can be summed in integers: multiply Run.step into Run.scale instead"
        )


def compute_code_maxima(weight: PackedWeight, out: Tensor, *, format: BlockFormat) -> None:
    """Store each row's maximum code in `out[0]`, and its maximum absolute sub-scale in `out[1]`."""
    layout = weight.layout
    matrix_index, tile_index = grid_position()
    max_code = Variable(0, u32.x(layout.rows_per_tile))
    max_sub_scale = Variable(0, u32.x(layout.rows_per_tile))
    for block_index in loop(weight.blocks_per_row):
        block_pointer = weight.get_block_pointer(matrix_index, tile_index, block_index)
        for sub_block in format.decode_sub_blocks(layout.create_field_reader(block_pointer)):
            for word in sub_block.words:
                for bit_offset in range(0, 32, 8):
                    max_code.set(maximum(max_code, word.bits(bit_offset, 8)))
            if sub_block.step is not None:
                max_sub_scale.set(
                    maximum(max_sub_scale, abs(sub_block.step.bitcast(i32)).bitcast(u32))
                )
    out.store(0, matrix_index, tile_index, 0, value=max_code)
    out.store(1, matrix_index, tile_index, 0, value=max_sub_scale)
