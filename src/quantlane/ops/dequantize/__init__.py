"""Operations that convert quantized weights to floats: `dequantize` and `embedding`."""

from typing import Any

from quantlane.arrays import Array, QuantizedTensor, reshape_array
from quantlane.ops.call import INTEGER_DTYPES, OpCall, validate_ids, validate_weight
from quantlane.ops.dequantize.kernels import dequantize_rows, dequantize_weight


def dequantize(w: QuantizedTensor, *, out_dtype: Any = None, out: Any = None) -> Any:
    """Convert `w` to floats: a NumPy array if `w` is on the CPU, else an Array on its device."""
    call = OpCall(validate_weight(w).device)
    call.forbid_overlap("w", w.words)
    kernel_shape = w.words.shape[0], w.packed.row_count, w.shape[-1]
    dtype = call.resolve_output_dtype(out_dtype, out)
    dequantize_weight(w, call.prepare_output(out, w.shape, dtype, kernel_shape))
    result = call.finalize_result()
    return result.to_numpy_view() if out is None and w.device == "cpu" else result


def embedding(ids: Any, w: QuantizedTensor, *, out_dtype: Any = None, out: Any = None) -> Any:
    """Gather and dequantize rows of w[M, K]: ids[...] -> [..., K]. This is ggml's GET_ROWS."""
    call = OpCall(validate_weight(w, ndim=2).device)
    call.forbid_overlap("w", w.words)
    row_ids: Array = call.add_input("ids", ids, INTEGER_DTYPES)
    validate_ids("ids", ids, 0, w.shape[0])
    shape = (*row_ids.shape, w.shape[1])
    dtype = call.resolve_output_dtype(out_dtype, out)
    dequantize_rows(
        reshape_array(row_ids, row_ids.size),
        w,
        call.prepare_output(out, shape, dtype, (row_ids.size, shape[-1])),
    )
    return call.finalize_result()
