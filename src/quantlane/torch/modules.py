"""Layers with packed, frozen weights. Inputs and biases are differentiable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from quantlane import ops
from quantlane.arrays import QuantizedTensor
from quantlane.arrays.interop import is_torch_transform_active
from quantlane.ops.matmul.dispatch import is_exact_precision
from quantlane.torch import library
from quantlane.torch.launch import replay_linear
from quantlane.torch.stand_ins import PackedWeight, PackedWeightError, raise_packed_weight_error
from quantlane.torch.storage import Storage
from quantlane.torch.threads import use_torch_threads


class PackedModule(nn.Module):
    """Base class of packed layers. Its `Storage` is moved, cast and saved like a parameter."""

    packed: Storage
    _weight_ndim = 2

    def __init__(self, weight: QuantizedTensor | Storage, *, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # nn.Linear and nn.Embedding would allocate float weights
        if not isinstance(weight, Storage):
            weight = Storage(weight, dtype or torch.get_default_dtype())
        if len(weight.shape) != self._weight_ndim:
            class_name = type(self).__name__
            raise ValueError(
                f"{class_name} weight has shape {weight.shape}, expected {self._weight_ndim} axes"
            )
        vars(self)["packed"] = weight  # avoids registering it as a submodule
        self._parameters["weight"] = weight.get_placeholder()

    @property
    def weight(self) -> Tensor:
        storage = self.packed
        if torch.compiler.is_compiling():
            return self.dequantize()  # dead code in the graph if only dtype or shape is used
        return PackedWeight(storage.shape, storage.dtype, storage.words.device)

    @property
    def W_q(self) -> Tensor:
        """Alias of `weight` under HQQ's name, which makes PEFT call `dequantize`."""
        return self.weight

    def dequantize(self) -> Tensor:
        """Return a dequantized copy of the weight."""
        values: Tensor = library.dequantize(*self._get_weight_operands(), self.packed.dtype)
        return values

    def unpack(self) -> nn.Module:
        """Return the equivalent `torch.nn` layer with a trainable, dequantized weight."""
        raise PackedWeightError(f"cannot unpack {type(self).__name__}: no torch.nn equivalent")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise_packed_weight_error("setting `weight`")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._parameters["weight"] = self.packed.get_placeholder()

    def _get_weight_operands(self) -> tuple[Tensor, str, tuple[int, ...]]:
        """Return the weight as the operators' `words`, `format` and `shape` arguments."""
        placeholder = self._parameters["weight"]
        storage = self.packed
        if not torch.compiler.is_compiling() and (placeholder is None or placeholder.shape != (0,)):
            raise_packed_weight_error("replacing `weight`")  # for example by `functional_call`
        return storage.words, storage.format_key, storage.shape

    @contextmanager
    def _remove_placeholder(self) -> Iterator[None]:
        self._parameters["weight"] = None
        try:
            yield
        finally:
            self._parameters["weight"] = self.packed.get_placeholder()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        converted_tensor = fn(self.packed.make_prototype())
        self.packed.move_to_device(converted_tensor.device)
        self.packed.dtype = converted_tensor.dtype
        with self._remove_placeholder():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.packed.to_bytes()
        # The shape does not identify the format: Q4_0 and Q4_K rows have the same byte size.
        # The name is stored as a tensor, because safetensors drops everything else.
        destination[f"{prefix}weight_format"] = torch.tensor(
            list(self.packed.format.encode()), dtype=torch.uint8, device="cpu"
        )
        with self._remove_placeholder():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weight_key = f"{prefix}weight"
        remaining_state = {name: value for name, value in state_dict.items() if name != weight_key}
        stored_format = local_metadata.get("format")  # where earlier versions stored the name
        if (format_name := remaining_state.pop(f"{prefix}weight_format", None)) is not None:
            stored_format = bytes(format_name.tolist()).decode()
        with self._remove_placeholder():
            super()._load_from_state_dict(
                remaining_state,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
            if weight_key in state_dict:
                self._load_weight(weight_key, state_dict[weight_key], stored_format, error_msgs)
            else:
                missing_keys.append(weight_key)

    def _load_weight(
        self, key: str, data: Tensor, stored_format: str | None, error_msgs: list[str]
    ) -> None:
        storage = self.packed
        format = stored_format or storage.format
        if (format, data.dtype, data.shape) != (storage.format, torch.uint8, storage.byte_shape):
            error_msgs.append(
                f"{key} must be {storage.format} blocks as uint8 {storage.byte_shape}, "
                f"not {stored_format or 'values'} as {data.dtype} {tuple(data.shape)}"
            )
        else:
            storage.load_bytes(data, data.device if storage.words.is_meta else storage.words.device)


class _MatmulModule(PackedModule):
    def __init__(
        self,
        weight: QuantizedTensor | Storage,
        bias: Any = None,
        *,
        precision: str = "fast",
        dtype: torch.dtype | None = None,
    ) -> None:
        is_exact_precision(precision)
        if bias is not None and not isinstance(bias, Tensor):
            bias = torch.tensor(bias)
        if bias is not None and not bias.is_floating_point():
            raise TypeError(f"bias must be None or have a floating-point dtype, got {bias.dtype}")
        super().__init__(weight, dtype=dtype or (None if bias is None else bias.dtype))
        storage = self.packed
        self.precision = precision
        self.out_features, self.in_features = storage.shape[-2:]
        if bias is not None:
            if bias.shape != storage.shape[:-1]:
                raise ValueError(
                    f"bias must be of shape {storage.shape[:-1]}, got {tuple(bias.shape)}"
                )
            is_parameter = isinstance(bias, nn.Parameter)
            device = storage.words.device
            if not is_parameter or (bias.device, bias.dtype) != (device, storage.dtype):
                values = bias.detach().to(device, storage.dtype, copy=True)
                bias = nn.Parameter(values, bias.requires_grad or not is_parameter)
        self.register_parameter("bias", bias)

    def _run_matmul(self, operator_name: str, x: Tensor, *extra_args: Any) -> Tensor:
        """Call a custom operator, or its `ops` function under `torch.func` or forward AD."""
        x = apply_autocast(x)
        weight_operands = self._get_weight_operands()
        if torch.compiler.is_compiling() or not is_torch_transform_active():
            operator = getattr(library, operator_name)
            return cast(Tensor, operator(x, *weight_operands, *extra_args, self.precision))
        with use_torch_threads():
            function = getattr(ops, operator_name)
            weight = self.packed.to_quantized_tensor()
            return cast(Tensor, function(x, weight, *extra_args, precision=self.precision))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.packed.format}, precision={self.precision}"
        )


class Linear(_MatmulModule, nn.Linear):  # type: ignore[override]
    """`nn.Linear` with a packed weight. The output has the input's or autocast's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        x = apply_autocast(input)
        bias = self.bias
        storage = self.packed
        if not torch.compiler.is_compiling() and self._parameters["weight"] is storage._placeholder:
            result: Tensor | None = replay_linear(storage, x, bias, self.precision)
            if result is not None:
                return result
        return self._run_matmul("linear", x, bias)

    def unpack(self) -> nn.Module:
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        layer.weight = nn.Parameter(self.dequantize())
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.detach().clone())
        return layer.train(self.training)


class Experts(_MatmulModule):
    """A mixture-of-experts projection with a packed weight [num_experts, out, in] and a bias."""

    _weight_ndim = 3

    @property
    def num_experts(self) -> int:
        return self.packed.shape[0]

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        """Apply the experts `ids` [token_count, top_k] to `x`. An id of -1 outputs zeros.

        `x` is [token_count, in_features] or [token_count, top_k, in_features]. The result is
        [token_count, top_k, out_features].
        """
        return self._run_matmul("expert_linear", x, ids, self.bias)

    def grouped(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Apply expert e to `x[offsets[e]:offsets[e + 1]]`. `x` is [token_count, in_features]."""
        result = self._run_matmul("grouped_linear", x, offsets)
        if self.bias is None:
            return result
        biases = self.bias.repeat_interleave(offsets.diff(), 0, output_size=x.shape[0])  # type: ignore[operator]
        return result + biases.to(result.dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, {super().extra_repr()}"


class Embedding(PackedModule, nn.Embedding):  # type: ignore[override]
    """`nn.Embedding` with a packed weight. The output has the module's dtype."""

    padding_idx = max_norm = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(
        self, weight: QuantizedTensor | Storage, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(weight, dtype=dtype)
        self.num_embeddings, self.embedding_dim = self.packed.shape

    def forward(self, input: Tensor) -> Tensor:
        weight_operands = self._get_weight_operands()
        embeddings: Tensor = library.embedding(input, *weight_operands, self.packed.dtype)
        return embeddings

    def unpack(self) -> nn.Module:
        layer: nn.Module = nn.Embedding.from_pretrained(self.dequantize(), freeze=False)  # type: ignore[no-untyped-call]
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, format={self.packed.format}"


def apply_autocast(x: Tensor) -> Tensor:
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x
