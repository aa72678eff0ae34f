"""The reduction step of a split-K matmul."""

from quantlane.arrays import Array
from quantlane.lang import Tensor, Variable, ceil_div, grid_position, loop, when, workgroup
from quantlane.ops.matmul.problem import Epilogue

_THREAD_COUNT = 128


def reduce_splits(partial_sums: Array, epilogue: Epilogue) -> None:
    """Sum `partial_sums` [split, output row, weight row] over splits, and apply `epilogue`."""
    grid = partial_sums.shape[1], ceil_div(epilogue.out.shape[1], _THREAD_COUNT)
    partial_sums.device.launch(reduce_split_k, grid, partial_sums, epilogue)


def reduce_split_k(partial_sums: Tensor, epilogue: Epilogue) -> None:
    """Sum the splits in a fixed order. Float atomics would make the result nondeterministic."""
    output_row, column_block = grid_position()
    column_count = epilogue.out.shape[1]
    column = column_block * _THREAD_COUNT + workgroup(_THREAD_COUNT)
    with when(column < column_count):
        accumulators = [Variable(0.0) for _ in range(1 + epilogue.is_gated)]
        for split_index in loop(partial_sums.shape[0], unroll=4):
            for half_index, accumulator in enumerate(accumulators):
                weight_row = column + half_index * column_count
                accumulator += partial_sums[split_index, output_row, weight_row]
        values = [accumulator.get() for accumulator in accumulators]
        epilogue.store_output(0, output_row, column, values)
