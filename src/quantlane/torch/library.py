"""The operators in `torch.ops.quantlane`, with their fake kernels and backward functions.

Each operator takes a weight as three arguments: its interleaved words, its format and its shape.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quantlane import ops
from quantlane.ops.call import validate_ids
from quantlane.ops.matmul import backward
from quantlane.ops.matmul.backward import compute_bias_gradient
from quantlane.torch.launch import run_operation, to_quantized_tensor
from quantlane.torch.threads import use_torch_threads

Shape = list[int]

_library = torch.library.Library("quantlane", "DEF")  # type: ignore[no-untyped-call]
_WEIGHT_SCHEMA = "Tensor words, str format, SymInt[] shape"


def _define_operator(
    schema: str, kernel: Callable[..., Tensor], fake_kernel: Callable[..., Tensor], *tags: Any
) -> Any:
    """Register an operator directly: `torch.library.custom_op` adds Python overhead per call."""
    name = _library.define(f"{schema} -> Tensor", tags=(torch.Tag.pt2_compliant_tag, *tags))  # type: ignore[no-untyped-call]
    if name not in ("embedding", "dequantize"):  # these two have no differentiable inputs
        kernel = _reject_forward_ad(kernel)
        fake_kernel = _reject_forward_ad(fake_kernel)
    _library.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"quantlane::{name}", fake_kernel, lib=_library)
    return getattr(torch.ops.quantlane, name).default


def _reject_forward_ad(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make `kernel` raise under forward-mode AD, where torch would return zero tangents."""

    def call_kernel(*args: Any) -> Tensor:
        if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            raise NotImplementedError(
                "torch.ops.quantlane has no forward-mode derivatives: call the layers or "
                "`ql.linear` outside torch.compile"
            )
        return kernel(*args)

    return call_kernel


def _validate_ndim(shape: Shape, expected_ndim: int) -> None:
    if len(shape) != expected_ndim:
        raise ValueError(f"weight has shape {tuple(shape)}, expected {expected_ndim} axes")


def _linear_kernel(
    x: Tensor, words: Tensor, format: str, shape: Shape, bias: Tensor | None, precision: str
) -> Tensor:
    _validate_ndim(shape, 2)
    inputs = (x,) if bias is None else (x, bias)
    return run_operation(ops.linear, words, format, shape, inputs, precision=precision)


def _expert_linear_kernel(
    x: Tensor,
    words: Tensor,
    format: str,
    shape: Shape,
    ids: Tensor,
    bias: Tensor | None,
    precision: str,
) -> Tensor:
    _validate_ndim(shape, 3)
    validate_ids("ids", ids, -1, shape[0])  # a launch cache hit skips the operation's own check
    inputs = (x, ids) if bias is None else (x, ids, bias)
    return run_operation(ops.expert_linear, words, format, shape, inputs, precision=precision)


def _grouped_linear_kernel(
    x: Tensor, words: Tensor, format: str, shape: Shape, offsets: Tensor, precision: str
) -> Tensor:
    with use_torch_threads(), torch.no_grad():
        weight = to_quantized_tensor(words, format, shape)
        result: Tensor = ops.grouped_linear(x, weight, offsets, precision=precision)
    return result


def _embedding_kernel(
    ids: Tensor, words: Tensor, format: str, shape: Shape, dtype: torch.dtype
) -> Tensor:
    _validate_ndim(shape, 2)
    validate_ids("ids", ids, 0, shape[0])
    return run_operation(ops.embedding, words, format, shape, (ids,), out_dtype=dtype)


def _dequantize_kernel(words: Tensor, format: str, shape: Shape, dtype: torch.dtype) -> Tensor:
    values = words.new_empty(shape, dtype=dtype)
    with use_torch_threads():
        ops.dequantize(to_quantized_tensor(words, format, shape), out=values)
    return values


def _input_gradient_kernel(
    grad: Tensor, words: Tensor, format: str, shape: Shape, ids: Tensor | None, precision: str
) -> Tensor:
    _validate_ndim(shape, 2 if ids is None else 3)
    if grad.shape[-1] != shape[-2] or (ids is not None and ids.shape != grad.shape[:-1]):
        raise ValueError(
            f"grad has shape {tuple(grad.shape)}, expected a last axis of {shape[-2]} "
            "and, if ids is given, leading axes equal to ids.shape"
            f" = {None if ids is None else tuple(ids.shape)}"
        )
    weight = to_quantized_tensor(words, format, shape)
    with use_torch_threads():
        return backward.compute_input_gradient(grad, weight, ids, precision).to(grad.dtype)


linear = _define_operator(
    f"linear(Tensor x, {_WEIGHT_SCHEMA}, Tensor? bias, str precision)",
    _linear_kernel,
    lambda x, words, format, shape, *_: x.new_empty((*x.shape[:-1], shape[0])),
)
expert_linear = _define_operator(
    f"expert_linear(Tensor x, {_WEIGHT_SCHEMA}, Tensor ids, Tensor? bias, str precision)",
    _expert_linear_kernel,
    lambda x, words, format, shape, ids, *_: x.new_empty((*ids.shape, shape[1])),
)
grouped_linear = _define_operator(
    f"grouped_linear(Tensor x, {_WEIGHT_SCHEMA}, Tensor offsets, str precision)",
    _grouped_linear_kernel,
    lambda x, words, format, shape, *_: x.new_empty((x.shape[0], shape[1])),
)
embedding = _define_operator(
    f"embedding(Tensor ids, {_WEIGHT_SCHEMA}, ScalarType dtype)",
    _embedding_kernel,
    lambda ids, words, format, shape, dtype: ids.new_empty((*ids.shape, shape[1]), dtype=dtype),
)
dequantize = _define_operator(
    f"dequantize({_WEIGHT_SCHEMA}, ScalarType dtype)",
    _dequantize_kernel,
    lambda words, format, shape, dtype: words.new_empty(shape, dtype=dtype),
)
input_gradient = _define_operator(
    f"input_gradient(Tensor grad, {_WEIGHT_SCHEMA}, Tensor? ids, str precision)",
    _input_gradient_kernel,
    lambda grad, words, format, shape, *_: grad.new_empty((*grad.shape[:-1], shape[-1])),
    torch.Tag.cudagraph_unsafe,  # with ids, the host reads each expert's token count
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Save the backward operands. Activations are not saved, because the weight is frozen."""
    x, words, ctx.format, ctx.shape, *extra_tensors, ctx.precision = inputs
    ctx.x_shape = x.shape
    ctx.save_for_backward(words, *extra_tensors)


def _compute_input_gradient(
    ctx: Any, grad: Tensor, words: Tensor, ids: Tensor | None
) -> Tensor | None:
    if not ctx.needs_input_grad[0]:
        return None
    result: Tensor = input_gradient(grad, words, ctx.format, ctx.shape, ids, ctx.precision)
    return result


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    words, bias = ctx.saved_tensors
    grad_bias = compute_bias_gradient(grad, bias.shape, None) if ctx.needs_input_grad[4] else None
    return _compute_input_gradient(ctx, grad, words, None), None, None, None, grad_bias, None


def _expert_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    words, ids, bias = ctx.saved_tensors
    grad_x = _compute_input_gradient(ctx, grad, words, ids)
    grad_bias = None
    if grad_x is not None:  # reduce over the top-k axis if x was broadcast along it
        grad_x = grad_x.sum(1) if len(ctx.x_shape) == 2 else grad_x.sum_to_size(ctx.x_shape)
    if ctx.needs_input_grad[5]:
        grad_bias = compute_bias_gradient(grad, bias.shape, ids)
    return grad_x, None, None, None, None, grad_bias, None


def _grouped_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    words, offsets = ctx.saved_tensors
    row_indices = torch.arange(grad.shape[0], dtype=offsets.dtype, device=grad.device)
    expert_ids = torch.searchsorted(offsets.contiguous(), row_indices, right=True) - 1
    return _compute_input_gradient(ctx, grad, words, expert_ids), None, None, None, None, None


def _input_gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Compute second derivatives: the backward of `input_gradient` is the forward matmul."""
    words, ids = ctx.saved_tensors
    weight_operands = words, ctx.format, ctx.shape
    if ids is None:
        result = linear(grad, *weight_operands, None, ctx.precision)
    else:
        flat_grad = grad.reshape(-1, grad.shape[-1])
        result = expert_linear(flat_grad, *weight_operands, ids.reshape(-1, 1), None, ctx.precision)
    return result.view(ctx.x_shape), None, None, None, None, None


for _operator, _backward in [
    (linear, _linear_backward),
    (expert_linear, _expert_linear_backward),
    (grouped_linear, _grouped_linear_backward),
    (input_gradient, _input_gradient_backward),
]:
    torch.library.register_autograd(
        _operator, _backward, setup_context=_setup_context, lib=_library
    )
