"""Replaces the linear layers of an existing torch model with packed layers."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from quantlane.formats import get_format
from quantlane.ops import quantize
from quantlane.ops.matmul.dispatch import is_exact_precision
from quantlane.torch.modules import Linear, PackedModule
from quantlane.torch.storage import Storage, pack_weight, resolve_device
from quantlane.torch.threads import use_torch_threads

ModuleNames = dict[nn.Module, list[str]]  # a shared layer has several qualified names


def accelerate(model: nn.Module, *, precision: str = "fast") -> nn.Module:
    """Replace diffusers' GGUF layers with `qt.Linear` in place, and return `model`."""
    is_exact_precision(precision)
    layers = _find_layers(
        model, lambda layer: isinstance(layer, nn.Linear) and _is_gguf_parameter(layer.weight)
    )
    if not layers and not any(isinstance(layer, PackedModule) for layer in model.modules()):
        raise ValueError(
            "the model has no GGUF layers: load it with diffusers' GGUFQuantizationConfig, "
            "or use quantize_model"
        )

    def convert_layer(layer: Any) -> Linear:
        storage = _to_storage(layer.weight, layer.compute_dtype)
        bias = layer.bias
        if _is_gguf_parameter(bias):  # diffusers stores BF16 biases as raw bytes
            values = Linear(_to_storage(bias[None], storage.dtype)).dequantize()[0]
            bias = nn.Parameter(values, requires_grad=False)
        return Linear(storage, bias, precision=precision)

    return _replace_layers(model, layers, convert_layer)


def quantize_model(
    model: nn.Module, format: str = "Q8_0", *, precision: str = "fast", skip: Iterable[str] = ()
) -> nn.Module:
    """Quantize every `nn.Linear` to `format` in place, as a `qt.Linear`, and return `model`.

    `skip` lists glob patterns of layer names to exclude. Subclasses of `nn.Linear` are excluded
    too, because they may override `forward`.
    """
    is_exact_precision(precision)
    block_size = get_format(format).block_size
    skip_patterns = [skip] if isinstance(skip, str) else list(skip)
    layers = {
        layer: names
        for layer, names in _find_layers(model, lambda layer: type(layer) is nn.Linear).items()
        if not any(fnmatchcase(name, pattern) for name in names for pattern in skip_patterns)
        and not _is_lora_layer(names[0])
    }
    unaligned_layers = [layer for layer in layers if layer.in_features % block_size]  # type: ignore[operator]
    unaligned_names = [layers.pop(layer)[0] for layer in unaligned_layers]
    if unaligned_names:
        warnings.warn(
            f"{len(unaligned_names)} layers are not quantized, because in_features is not a "
            f"multiple of the {format} block size {block_size}: {', '.join(unaligned_names[:5])}",
            stacklevel=2,
        )

    def convert_layer(layer: Any) -> Linear:
        values = layer.weight.detach()
        with use_torch_threads():
            weight = quantize(values.float().cpu().numpy(), format, str(values.device))
        return Linear(weight, layer.bias, precision=precision, dtype=values.dtype)

    return _replace_layers(model, layers, convert_layer)


def _is_gguf_parameter(parameter: Any) -> bool:
    return hasattr(parameter, "quant_type") and hasattr(parameter, "quant_shape")


def _is_lora_layer(name: str) -> bool:
    return any(component.startswith("lora_") for component in name.split("."))


def _to_storage(parameter: Any, dtype: torch.dtype | None) -> Storage:
    data: Tensor = parameter.as_tensor().detach().cpu()
    weight = pack_weight(
        data.numpy(), parameter.quant_type.name, parameter.quant_shape, parameter.device
    )
    return Storage(weight, dtype or torch.get_default_dtype())


def _find_layers(model: nn.Module, predicate: Callable[[nn.Module], bool]) -> ModuleNames:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, such as a pipeline's transformer, "
            f"not {type(model).__name__}"
        )
    module_names: ModuleNames = defaultdict(list)
    for name, layer in model.named_modules(remove_duplicate=False):
        if predicate(layer):
            module_names[layer].append(name)
    return module_names


def _replace_layers(
    model: nn.Module, layers: ModuleNames, convert_layer: Callable[[Any], Linear]
) -> nn.Module:
    """Convert one layer at a time, so that peak memory stays near one copy of the model."""
    for layer, names in layers.items():
        if hasattr(layer, "_hf_hook") or layer.weight.is_meta:
            raise ValueError(f"layer {names[0]} is offloaded: replace layers before offloading")
        resolve_device(layer.weight.device)  # type: ignore[arg-type]
    while layers:
        layer, names = layers.popitem()
        packed_layer = convert_layer(layer).train(layer.training)
        if layer is model:
            return packed_layer
        for name in names:
            model.set_submodule(name, packed_layer)
    return model
