"""Tensors without data that represent a packed weight in `layer.weight` and `parameters()`.

Pickled layers reference `quantlane.torch.stand_ins.Placeholder.of`, so that path must not change.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from quantlane.errors import QuantlaneError


class PackedWeightError(QuantlaneError, RuntimeError):
    """Raised on an attempt to read or modify a packed weight as a float tensor."""


def raise_packed_weight_error(operation: object) -> NoReturn:
    raise PackedWeightError(
        f"a packed weight cannot be merged into, modified, trained or read ({operation}). "
        "Keep adapters unmerged, or merge them into the original model. `layer.dequantize()` "
        "returns a float copy of the weight, and `layer.unpack()` a float layer."
    )


class PackedWeight(Tensor):
    """A tensor with the shape, dtype and device of a packed weight, but no data."""

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise_packed_weight_error(f"setting `{name}`")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Disable torch's fused fast paths, which read `weight` without calling its module."""
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].shape, args[0].dtype, args[0].device)
        raise_packed_weight_error(func)


class _BytesPerWeight(float):
    def __rmul__(self, element_count: Any) -> Any:
        return round(element_count * float(self))

    __mul__ = __rmul__


class Placeholder(nn.Parameter):
    """An empty, frozen parameter that reports the element count and bytes of a packed weight.

    Optimizers and DDP ignore it because it is empty, like a partitioned ZeRO-3 parameter.
    """

    ds_shape: tuple[int, ...]  # ZeRO-3's attribute for the full shape, which PEFT reads
    packed_bytes: int

    @classmethod
    def of(cls, shape: Sequence[int], nbytes: int, empty_tensor: Tensor) -> Self:
        placeholder = cls(empty_tensor, requires_grad=False)
        placeholder.ds_shape = tuple(shape)
        placeholder.packed_bytes = nbytes
        return placeholder

    def numel(self) -> int:
        return math.prod(self.ds_shape)

    nelement = numel

    def element_size(self) -> Any:
        return _BytesPerWeight(self.packed_bytes / max(self.numel(), 1))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed_bytes

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and value.numel():
            raise_packed_weight_error("setting `data`")
        # Unfreezing a model must leave its packed weights frozen.
        super().__setattr__(name, False if name == "requires_grad" else value)

    def requires_grad_(self, mode: bool = True) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.of, (self.ds_shape, self.packed_bytes, self.data)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.of(self.ds_shape, self.packed_bytes, self.data.clone())
