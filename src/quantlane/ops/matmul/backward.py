"""The backward pass of the matmuls, which dequantizes the weight in slices of rows."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from quantlane.arrays import QuantizedTensor
from quantlane.ops.dequantize import dequantize

# Weight elements dequantized per slice. A GPU needs larger slices to amortize the kernel launches.
SLICE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}


def compute_input_gradient(
    grad: Tensor, weight: QuantizedTensor, ids: Tensor | None, precision: str
) -> Tensor:
    """Return `grad[..., M] @ weight`, using experts `ids[...]` if set, as float32 [..., K]."""
    flat_grad = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    with torch.autocast(grad.device.type, enabled=False):
        if ids is None:
            grad_input = _multiply_weight(flat_grad, weight, precision)
        else:
            grad_input = _multiply_experts(flat_grad, weight, ids.flatten(), precision)
    return grad_input.view(*grad.shape[:-1], weight.shape[-1])


def _multiply_weight(grad: Tensor, weight: QuantizedTensor, precision: str) -> Tensor:
    """Return `grad[N, M] @ weight[M, K]` as float32."""
    # Most CPUs multiply 16-bit floats far more slowly than float32.
    dtype = grad.dtype if grad.is_cuda and precision == "fast" else torch.float32
    grad_input = grad.new_zeros((len(grad), weight.shape[-1]), dtype=torch.float32)
    for start_row, weight_slice in _iter_dequantized_slices(weight, dtype, grad.device):
        grad_slice = grad[:, start_row : start_row + len(weight_slice)].to(dtype)
        if dtype == torch.float32:
            grad_input.addmm_(grad_slice, weight_slice)
        else:
            grad_input += grad_slice @ weight_slice
    return grad_input


def _multiply_experts(grad: Tensor, weight: QuantizedTensor, ids: Tensor, precision: str) -> Tensor:
    """Return `grad[n] @ weight[ids[n]]` for each n as float32, or zeros if the id is invalid."""
    expert_count = weight.words.shape[0]
    shape = weight.shape[-2:]
    grad_input = grad.new_zeros((len(grad), shape[-1]), dtype=torch.float32)
    sorted_ids, sorted_rows = ids.long().sort(stable=True)
    boundary_ids = torch.arange(expert_count + 1, device=ids.device)
    expert_offsets = torch.searchsorted(sorted_ids, boundary_ids).tolist()
    for expert_id, (start, stop) in enumerate(pairwise(expert_offsets)):
        if start < stop:
            expert_words = weight.words[expert_id : expert_id + 1]
            expert_weight = QuantizedTensor(expert_words, weight.format_key, shape)
            row_indices = sorted_rows[start:stop]
            grad_input[row_indices] = _multiply_weight(grad[row_indices], expert_weight, precision)
    return grad_input


def compute_bias_gradient(grad: Tensor, shape: Sequence[int], ids: Tensor | None) -> Tensor:
    """Return the float32 gradient of a bias [M], or of a bias [E, M] indexed by `ids`."""
    if ids is None:
        return grad.float().sum_to_size(shape)
    expert_ids = torch.arange(shape[0], device=grad.device)
    expert_mask = expert_ids[:, None] == ids.to(grad.device).flatten()
    with torch.autocast(grad.device.type, enabled=False):
        return expert_mask.float() @ grad.flatten(0, 1).float()


def _iter_dequantized_slices(
    weight: QuantizedTensor, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[int, Tensor]]:
    """Yield (start row, values) for each slice of rows. All slices share one scratch buffer."""
    row_count, column_count = weight.shape
    rows_per_tile = weight.layout.rows_per_tile
    tiles_per_slice = max(SLICE_ELEMENTS[device.type] // max(column_count, 1) // rows_per_tile, 1)
    rows_per_slice = tiles_per_slice * rows_per_tile
    scratch_shape = (min(rows_per_slice, row_count), column_count)
    scratch = torch.empty(scratch_shape, dtype=dtype, device=device)
    for start_row in range(0, row_count, rows_per_slice):
        values = scratch[: min(rows_per_slice, row_count - start_row)]
        dequantize(weight.row_slice(start_row, start_row + len(values)), out=values)
        yield start_row, values
