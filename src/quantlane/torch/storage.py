"""The storage of a packed weight in a torch tensor."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from quantlane.arrays import QuantizedTensor
from quantlane.devices import get_device
from quantlane.formats import get_format
from quantlane.ops.launch_cache import get_layout_key
from quantlane.torch.launch import to_quantized_tensor
from quantlane.torch.stand_ins import Placeholder
from quantlane.torch.threads import use_torch_threads


class Storage(nn.Module):
    """The interleaved words of a weight and its nominal float dtype. Tied layers share one.

    The interleaving is device-specific, so `words` cannot be copied between devices. It is
    therefore not a parameter or buffer, and moves and pickles go through the GGUF byte layout.

    Storage is never registered as a submodule. It subclasses nn.Module because torch.compile
    guards every attribute of a plain object on each call, but skips an unmodified module.
    """

    __setattr__ = object.__setattr__  # type: ignore[assignment]  # skips parameter registration

    def __init__(self, weight: QuantizedTensor, dtype: torch.dtype) -> None:
        if not isinstance(weight, QuantizedTensor):
            type_name = type(weight).__name__
            raise TypeError(f"weight must be a QuantizedTensor, got {type_name}: see ql.quantize")
        super().__init__()
        self.format = weight.format
        self.shape = weight.shape
        self.dtype = dtype
        self.format_key = weight.format_key
        self._set_words(_to_torch_words(weight))
        self._placeholder = Placeholder.of(self.shape, self.nbytes, self.make_prototype())

    @classmethod
    def from_bytes(cls, data: Tensor, format: str, shape: Sequence[int], prototype: Tensor) -> Self:
        """Unpickle onto the device and dtype of `prototype`, which `map_location` can remap."""
        weight = pack_weight(data.cpu().numpy(), format, shape, prototype.device)
        return cls(weight, prototype.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.to_bytes(), self.format, self.shape, self.make_prototype())

    @property
    def byte_shape(self) -> tuple[int, ...]:
        block_format = get_format(self.format_key)
        row_bytes = self.shape[-1] // block_format.block_size * block_format.block_bytes
        return *self.shape[:-1], row_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.byte_shape)

    def make_prototype(self) -> Tensor:
        """Return an empty tensor with the device and dtype of this weight."""
        return self.words.new_empty(0, dtype=self.dtype)

    def get_placeholder(self) -> Placeholder:
        """Return the placeholder parameter. Tied layers share it, so it is counted once."""
        if (self._placeholder.device, self._placeholder.dtype) != (self.words.device, self.dtype):
            self._placeholder = Placeholder.of(self.shape, self.nbytes, self.make_prototype())
        return self._placeholder

    def to_quantized_tensor(self) -> QuantizedTensor:
        """Return a QuantizedTensor view of the weight, without copying."""
        return to_quantized_tensor(self.words, self.format_key, self.shape)

    def to_bytes(self) -> Tensor:
        """Return the weight in GGUF byte layout on the host, as uint8 [..., row, byte]."""
        if self.words.is_meta:
            return self.words.new_empty(self.byte_shape, dtype=torch.uint8)
        return torch.from_numpy(self.to_quantized_tensor().to_bytes().reshape(self.byte_shape))

    def load_bytes(self, data: Tensor, device: torch.device) -> None:
        """Replace the weight with `data`, which is in GGUF byte layout, packed for `device`."""
        weight = pack_weight(data.cpu().numpy(), self.format_key, self.shape, device)
        self._set_words(_to_torch_words(weight))

    def move_to_device(self, device: torch.device) -> None:
        if device == self.words.device:
            return
        if device.type == "meta":
            self._set_words(self.words.to(device))
        elif self.words.is_meta:  # `to_empty`, before a state dict is loaded
            self.load_bytes(torch.zeros(self.byte_shape, dtype=torch.uint8, device="cpu"), device)
        else:
            self.load_bytes(self.to_bytes(), device)

    def _set_words(self, words: Tensor) -> None:
        self.words = words
        self.layout = get_layout_key(words, [])


def resolve_device(device: str | torch.device) -> torch.device:
    """Validate `device`, and add the current CUDA device index if it has none."""
    torch_device = torch.device(device)
    if torch_device.type not in ("cpu", "cuda"):
        raise ValueError(f"packed layers run on the CPU or on CUDA, not on {torch_device}")
    if torch_device.type == "cpu":
        return torch.device("cpu")
    if torch_device.index is None and torch.cuda.is_available():
        torch_device = torch.device("cuda", torch.cuda.current_device())
    get_device(str(torch_device))  # raises a descriptive error if the device is unavailable
    return torch_device


def pack_weight(
    data: np.ndarray, format: str, shape: Sequence[int], device: str | torch.device
) -> QuantizedTensor:
    with use_torch_threads():
        return QuantizedTensor.from_bytes(data, format, shape, str(resolve_device(device)))


def _to_torch_words(weight: QuantizedTensor) -> Tensor:
    if not weight.device.name.startswith(("cpu", "cuda")):
        raise ValueError(f'weight is on {weight.device}, expected cpu or cuda: use .to("cpu")')
    with torch.inference_mode(False):  # inference tensors cannot be saved for backward
        words = torch.from_dlpack(weight.words).view(torch.int32).contiguous()  # type: ignore[attr-defined]
        if words.is_cuda:
            # Copy into torch's allocator, for its memory statistics and stream-ordered frees.
            words = words.clone()
            # Matmul kernels prefetch weights before their grid dependency wait.
            torch.cuda.synchronize(words.device)
            # Without a static address, CUDA graphs would copy the words on every replay.
            torch._dynamo.mark_static_address(words, guard=False)
    return words
