"""Splitting of a matmul so that every array fits in the device's maximum buffer binding."""

from collections.abc import Iterator

from quantlane.arrays import QuantizedTensor
from quantlane.ops.matmul.gpu.microkernels import FloatDot
from quantlane.ops.matmul.gpu.staging import get_prepared_row_words
from quantlane.ops.matmul.problem import Epilogue, MatmulProblem, WeightAndEpilogue
from quantlane.ops.matmul.routing import Routing


def iter_bindable_weights(
    subproblem: WeightAndEpilogue,
) -> Iterator[tuple[WeightAndEpilogue, int | None]]:
    """Split a weight by matrices, and then by rows, into slices that each fit in one binding.

    Yield each slice with the index of its first matrix, or None if it covers all matrices.
    """
    weight, epilogue = subproblem
    words = weight.words
    max_binding_bytes = weight.device.max_binding
    if words.nbytes <= max_binding_bytes:
        yield subproblem, None
        return
    matrices_per_slice = max(max_binding_bytes // words[0].nbytes, 1)
    for matrix_offset in range(0, len(words), matrices_per_slice):
        slice_words = words[matrix_offset : matrix_offset + matrices_per_slice]
        slice_shape = (len(slice_words), *weight.shape[-2:])
        row_slices = QuantizedTensor(slice_words, weight.format_key, slice_shape).bindable_parts()
        slice_offset = matrix_offset if len(words) > 1 else None
        for start_row, weight_slice in row_slices:
            slice_epilogue = epilogue
            if len(row_slices) > 1:
                stop_row = start_row + weight_slice.packed.row_count
                slice_epilogue = epilogue.slice_columns(start_row, stop_row)
            yield WeightAndEpilogue(weight_slice, slice_epilogue), slice_offset


def iter_bindable_problems(problem: MatmulProblem) -> Iterator[MatmulProblem]:
    """Split a dense matmul by tokens if its activations or outputs exceed one binding."""
    prologue, routing, subproblems, is_exact = problem
    x = problem.prologue.x
    device = routing.device
    is_dense_batch = type(routing) is Routing and routing.output_row_count != 1
    if not is_dense_batch or device.max_binding >= 1 << 33:
        yield problem
        return
    per_token_arrays = [x]
    for _, epilogue in subproblems:
        arrays = (epilogue.out, epilogue.residual, epilogue.lora_output)
        per_token_arrays += [array for array in arrays if array is not None]
    max_row_bytes = max(abs(array.strides[0]) * array.dtype.itemsize for array in per_token_arrays)
    prepared_row_bytes = 4 * get_prepared_row_words(x.shape[1], FloatDot())
    rows_per_slice = max(device.max_binding // max(max_row_bytes, prepared_row_bytes), 1)
    for start_row in range(0, routing.output_row_count, rows_per_slice):
        row_slice = slice(start_row, start_row + rows_per_slice)
        sliced_subproblems = [
            WeightAndEpilogue(weight, _slice_epilogue_rows(epilogue, row_slice))
            for weight, epilogue in subproblems
        ]
        sliced_prologue = prologue._replace(x=x[row_slice])
        sliced_routing = Routing(device, len(sliced_prologue.x))
        yield MatmulProblem(sliced_prologue, sliced_routing, sliced_subproblems, is_exact)


def _slice_epilogue_rows(epilogue: Epilogue, row_slice: slice) -> Epilogue:
    residual = None if epilogue.residual is None else epilogue.residual[row_slice]
    lora_output = None if epilogue.lora_output is None else epilogue.lora_output[row_slice]
    lora_update = epilogue.lora_update and epilogue.lora_update.slice_rows(row_slice)
    out = epilogue.out[row_slice]
    return epilogue._replace(
        out=out, residual=residual, lora_output=lora_output, lora_update=lora_update
    )
