"""Forward- and reverse-mode derivatives of the matmuls, of any order. Imported on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlane.arrays import QuantizedTensor
from quantlane.ops.matmul.backward import compute_bias_gradient, compute_input_gradient

# Maps (input, bias, ids or offsets) to the output. The function is jointly linear in the input and
# the bias.
LinearMap = Callable[[Tensor, Any, Any], Tensor]


@dataclass
class _LinearMapPair:
    forward: LinearMap
    adjoint: LinearMap
    has_single_matrix: bool  # if true, `forward` and `adjoint` accept any leading axes


def call_with_autograd(
    operation: LinearMap,
    x: Tensor,
    w: QuantizedTensor,
    bias: Any,
    routing_indices: Any,
    get_matrix_ids: Callable[[Any], Any] | None,
    precision: str,
) -> Tensor:
    """Return `operation(x, bias, routing_indices)`, recorded by autograd.

    `get_matrix_ids(routing_indices)` returns the matrix index of each output row. `get_matrix_ids`
    is None if `w` is a single matrix.
    """
    # `apply_adjoint` captures only `shape` and `dtype`, so that the closure does not keep `x`
    # alive.
    shape = x.shape
    dtype = x.dtype

    def apply_adjoint(grad: Tensor, _: None, routing_indices: Any) -> Tensor:
        if get_matrix_ids is None:
            return compute_input_gradient(grad, w, None, precision).to(dtype)
        ids = torch.as_tensor(get_matrix_ids(routing_indices), device=grad.device)
        grad_input = compute_input_gradient(grad, w, ids, precision)
        if grad_input.ndim > len(shape):  # all experts of a token read the same row of x
            return grad_input.sum(1).to(dtype)
        return grad_input.sum_to_size(shape).to(dtype)

    if routing_indices is not None and not isinstance(routing_indices, Tensor):
        index_dtype = None if np.size(routing_indices) else torch.int32
        routing_indices = torch.tensor(np.asarray(routing_indices), dtype=index_dtype)
    linear_maps = _LinearMapPair(operation, apply_adjoint, get_matrix_ids is None)
    return _apply_matmul(x, bias, routing_indices, linear_maps)


class _MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, bias: Any, routing_indices: Any, linear_maps: Any) -> Tensor:
        result: Tensor = linear_maps.forward(x, bias, routing_indices)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, bias, routing_indices, ctx.linear_maps = inputs
        ctx.bias_shape = getattr(bias, "shape", None)
        ctx.save_for_backward(routing_indices)
        ctx.save_for_forward(routing_indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (routing_indices,) = ctx.saved_tensors
        linear_maps = ctx.linear_maps
        needs_x_grad, needs_bias_grad, *_ = ctx.needs_input_grad
        adjoint_maps = _LinearMapPair(
            linear_maps.adjoint, linear_maps.forward, linear_maps.has_single_matrix
        )
        x_grad = None
        bias_grad = None
        if needs_x_grad:
            x_grad = _apply_matmul(grad, None, routing_indices, adjoint_maps)
        if needs_bias_grad:
            bias_grad = compute_bias_gradient(grad, ctx.bias_shape, routing_indices)
        return x_grad, bias_grad, None, None

    @staticmethod
    def jvp(ctx: Any, x: Tensor, bias: Tensor | None, *_: object) -> Any:
        return _apply_matmul(x, bias, *ctx.saved_tensors, ctx.linear_maps)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        *tensors, linear_maps = args
        if linear_maps.has_single_matrix and in_dims[1] is None:
            return _apply_matmul(tensors[0].movedim(in_dims[0], 0), *args[1:]), 0
        samples = (
            [
                tensor if axis is None else tensor.select(axis, i)
                for tensor, axis in zip(tensors, in_dims)
            ]
            for i in range(info.batch_size)
        )
        return torch.stack([_apply_matmul(*sample, linear_maps) for sample in samples]), 0


_apply_matmul: Callable[..., Tensor] = _MatmulFunction.apply
