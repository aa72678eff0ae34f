"""Autograd support: an operation either propagates torch's gradients or rejects the input."""

import sys
from collections.abc import Callable
from typing import Any

from quantlane.arrays.interop import TORCH, get_array_library, is_autograd_tracked, validate_no_grad


def should_track_gradients(out: Any, first_input: Any, *other_inputs: Any) -> bool:
    """Return whether the call must be recorded by torch's autograd.

    Autograd can record only a call that returns a newly allocated torch tensor. In any other case
    `OpCall` rejects a tracked input.
    """
    return (
        out is None
        and is_autograd_tracked(first_input, *other_inputs)
        and get_array_library(first_input) is TORCH
    )


def call_with_reference_gradients(
    reference_function: Callable[..., Any], kernel_function: Callable[..., Any], *inputs: Any
) -> Any:
    """Return the values of `kernel_function(*inputs)` with the gradients of `reference_function`.

    `reference_function(torch, *inputs)` computes the same function in torch. Both are executed.
    """
    torch = sys.modules["torch"]
    validate_no_grad("x", detach_tensor(inputs[0]))  # reject torch.func wrapper tensors
    values = kernel_function(*map(detach_tensor, inputs))
    float_inputs = [
        x if x is None else torch.as_tensor(x).to(values.device, torch.float32) for x in inputs
    ]
    with torch.autocast(values.device.type, enabled=False):
        result = reference_function(torch, *float_inputs).to(values.dtype)
    result.data.copy_(values)
    return result


def detach_tensor(x: Any) -> Any:
    return x.detach() if get_array_library(x) is TORCH else x
