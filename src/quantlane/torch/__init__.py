"""Packed GGUF weights in PyTorch, transformers, diffusers and PEFT."""

try:
    import torch as _torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'quantlane.torch needs PyTorch: pip install "quantlane[torch]"', name=error.name
    ) from error

from quantlane.torch.layer_replacement import accelerate, quantize_model
from quantlane.torch.modules import Embedding, Experts, Linear
from quantlane.torch.parallel import ColumnParallelLinear, RowParallelLinear, load_shard, shard
from quantlane.torch.peft import unpack_trained_copies as _unpack_trained_copies
from quantlane.torch.pretrained import from_pretrained
from quantlane.torch.pretrained.tokenizer import load_tokenizer
from quantlane.torch.stand_ins import PackedWeightError

_torch.nn.modules.module.register_module_module_registration_hook(_unpack_trained_copies)  # type: ignore[arg-type]

__all__ = [
    "ColumnParallelLinear",
    "Embedding",
    "Experts",
    "Linear",
    "PackedWeightError",
    "RowParallelLinear",
    "accelerate",
    "from_pretrained",
    "load_shard",
    "load_tokenizer",
    "quantize_model",
    "shard",
]
