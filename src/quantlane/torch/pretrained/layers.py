"""Layers for tensors whose GGUF layout differs from transformers' layout.

Pickled models reference these classes and their attributes by name.
"""

from typing import Any

from torch import Tensor, cat, nn

from quantlane.models.weights.matrices import DiskEmbeddingTable
from quantlane.torch.modules import Embedding, Experts, Linear


class AdjustedLinear(Linear):
    """`scale * weight @ input[..., columns] + bias`, where either buffer may be None.

    `columns` is a permutation that is not block-aligned. `scale` is the file's `.scale` tensor.
    """

    columns: Tensor | None
    scale: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if self.columns is not None:
            input = input.index_select(-1, self.columns)
        return super().forward(input if self.scale is None else input * self.scale.to(input.dtype))

    def dequantize(self) -> Tensor:
        values = super().dequantize()
        if self.columns is not None:
            values = values[:, self.columns.argsort()]
        return values if self.scale is None else values * self.scale


class ScaledEmbedding(Embedding):
    scale: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.scale

    def dequantize(self) -> Tensor:
        return super().dequantize() * self.scale


class DiskEmbedding(nn.Module):
    """An embedding table read from disk. The empty `weight` sets the output device and dtype."""

    weight: Tensor

    def __init__(self, table: DiskEmbeddingTable, scale: float, prototype: Tensor) -> None:
        super().__init__()
        self.table = table
        self.scale = scale
        self.register_buffer("weight", prototype, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return self.weight.new_tensor(self.table.read_rows(input.cpu().numpy()) * self.scale)


class ScaledExperts(Experts):
    scale: Tensor  # [num_experts]

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        expert_inputs = x if x.ndim == 3 else x[:, None]
        return super().forward(expert_inputs * self.scale[ids, None].to(x.dtype), ids)

    def dequantize(self) -> Tensor:
        return super().dequantize() * self.scale[:, None, None]


class TransposedHeads(Experts):
    """A linear layer over weights [heads, in, out]. Blocks span `out`, so each call dequantizes."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x @ self.dequantize().to(x.dtype).transpose(0, 1).flatten(1)


class JoinedLinear(nn.Module):
    """A linear layer stored as several GGUF tensors. `order` permutes the concatenated outputs."""

    order: Tensor

    def __init__(self, layers: list[nn.Module], permutation: Tensor) -> None:
        super().__init__()
        self.parts = nn.ModuleList(layers)
        self.register_buffer("order", permutation, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return cat([layer(input) for layer in self.parts], -1).index_select(-1, self.order)


class GLU(nn.Module):
    """The gated activation of a transformers `experts` module."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.act_fn = experts.act_fn

    def forward(self, gate: Tensor | None, up: Tensor) -> Tensor:
        result: Tensor = self.act_fn(up) if gate is None else self.act_fn(gate) * up
        return result


class ClampedGLU(nn.Module):
    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.alpha: float = experts.alpha
        self.limit: float = experts.limit

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * (self.alpha * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)


class PackedMixture(nn.Module):
    """A replacement for the `experts` module of a transformers model."""

    def __init__(self, gate: Experts | None, up: Experts, down: Experts, glu: nn.Module) -> None:
        super().__init__()
        self.gate_exps = gate
        self.up_exps = up
        self.down_exps = down
        self.num_experts = down.num_experts
        self.glu = glu

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up = self.up_exps(hidden_states, top_k_index)
        gate = None if self.gate_exps is None else self.gate_exps(hidden_states, top_k_index)
        expert_outputs: Tensor = self.down_exps(self.glu(gate, up), top_k_index)
        return (expert_outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
