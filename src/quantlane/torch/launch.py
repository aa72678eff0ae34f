"""Runs quantlane operations on torch tensors, using torch's thread pool."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from quantlane.arrays import QuantizedTensor
from quantlane.arrays.array import wrap_external_memory
from quantlane.arrays.interop import TORCH, from_torch_device, is_torch_transform_active
from quantlane.ops import linear
from quantlane.ops.launch_cache import call_with_launch_cache, replay_cached_call
from quantlane.torch.threads import call_on_torch_threads, use_torch_threads

if TYPE_CHECKING:
    from quantlane.torch.storage import Storage

# The packed words are a launch argument, so layers with the same shape share a cache entry.
_launch_cache: dict[Hashable, Any] = {}
_BASE_TENSOR_TYPES = Tensor, nn.Parameter


def to_quantized_tensor(words: Tensor, format: str, shape: Sequence[int]) -> QuantizedTensor:
    """Wrap the interleaved `words` in a QuantizedTensor without copying them."""
    if words.dtype != torch.int32 or not words.is_contiguous():
        raise ValueError(
            f"words must be a contiguous int32 tensor, got dtype {words.dtype} and strides "
            f"{words.stride()}"
        )
    view = TORCH.wrap_array(words)
    uint32_words = wrap_external_memory(
        words, view.address, np.uint32, view.shape, view.strides, view.device
    )
    return QuantizedTensor(uint32_words, format, shape)


def run_operation(
    operation: Callable[..., Any],
    words: Tensor,
    format: str,
    shape: Sequence[int],
    inputs: Sequence[Tensor],
    **options: Hashable,
) -> Tensor:
    """Return `operation(inputs[0], weight, *inputs[1:], **options)`, using the launch cache."""
    device = words.device
    for tensor in inputs:
        if tensor.device != device:
            raise ValueError(f"an input is on {tensor.device}, expected the weight's {device}")

    def run_uncached() -> Any:
        with torch.no_grad():  # the calling operator has already recorded the autograd node
            weight = to_quantized_tensor(words, format, shape)
            return operation(inputs[0], weight, *inputs[1:], **options)

    operation_key = operation, format, *shape, *options.values()
    with nullcontext() if words.is_cuda else use_torch_threads():
        result: Tensor = call_with_launch_cache(
            _launch_cache, from_torch_device(device), run_uncached, (words, *inputs), *operation_key
        )
    return result


def replay_linear(storage: "Storage", x: Tensor, bias: Tensor | None, precision: str) -> Any:
    """Replay a cached `linear` launch, without torch's dispatcher, which doubles the overhead.

    Return None on a cache miss, or if the call must go through the dispatcher.
    """
    inputs = (x,) if bias is None else (x, bias)
    if _needs_dispatcher(inputs):
        return None
    words = storage.words
    operation_key = (linear, storage.format_key, *storage.shape, precision)
    cache_key = [operation_key, storage.layout]
    addresses = [words.data_ptr()]
    if words.is_cuda:
        return replay_cached_call(_launch_cache, cache_key, addresses, inputs)
    return call_on_torch_threads(replay_cached_call, _launch_cache, cache_key, addresses, inputs)


def _needs_dispatcher(inputs: Sequence[Tensor]) -> bool:
    """Check for a tensor subclass, autograd, a mode, a tracer, the profiler or a transform."""
    for x in inputs:
        if type(x) not in _BASE_TENSOR_TYPES or (x.requires_grad and torch.is_grad_enabled()):
            return True
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or is_torch_transform_active()
    )
