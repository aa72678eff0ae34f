"""Tensor parallelism: each rank of a `torch.distributed` group stores one shard of a weight."""

import operator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from quantlane.arrays import QuantizedTensor
from quantlane.files import GGUFFile
from quantlane.formats import get_format
from quantlane.torch.modules import Linear, PackedModule
from quantlane.torch.storage import pack_weight

Device = str | torch.device


def compute_shard_boundaries(size: int, world_size: int, alignment: int = 1) -> list[int]:
    """Split `size` into near-equal aligned shards. Rank r gets `result[r]:result[r + 1]`."""
    size, world_size, alignment = map(operator.index, (size, world_size, alignment))
    if alignment < 1 or size % alignment or not 1 <= world_size <= size // alignment:
        raise ValueError(
            f"cannot shard size {size} across {world_size} ranks in multiples of {alignment}"
        )
    return [size // alignment * rank // world_size * alignment for rank in range(world_size + 1)]


def shard(
    weight: QuantizedTensor, by: str, rank: int, ranks: int, *, multiple: int = 1
) -> QuantizedTensor:
    """Return the shard of `rank`, split by "rows" or by "columns" (at block boundaries)."""
    data = weight.to_bytes()
    return _extract_shard(
        data, weight.format_key, weight.shape, by, rank, ranks, multiple, weight.device.name
    )


def load_shard(
    file: GGUFFile,
    name: str,
    by: str,
    rank: int,
    ranks: int,
    *,
    multiple: int = 1,
    device: Device = "cpu",
) -> QuantizedTensor:
    """Load the shard of `rank` from the tensor `name`, copying only that shard. See `shard`."""
    data = file.raw(name)
    info = file.tensors[name]
    weight = _extract_shard(data, info.format, info.shape, by, rank, ranks, multiple, device)
    file.release(name)
    return weight


def _extract_shard(
    data: np.ndarray,
    format: str,
    shape: tuple[int, ...],
    shard_axis: str,
    rank: int,
    world_size: int,
    alignment: int,
    device: Device,
) -> QuantizedTensor:
    if shard_axis not in ("rows", "columns"):
        raise ValueError(f"by must be 'rows' or 'columns', got {shard_axis!r}")
    if len(shape) < 2 or not 0 <= rank < world_size:
        raise ValueError(
            f"no shard {rank} of {world_size} for weight shape {shape}: "
            "expected 0 <= rank < ranks and at least 2 axes"
        )
    rank = operator.index(rank)
    block_format = get_format(format)
    block_size = block_format.block_size
    *leading_dims, row_count, column_count = shape
    block_count = column_count // block_size
    blocks = data.reshape(*leading_dims, row_count, block_count, block_format.block_bytes)
    if shard_axis == "rows":
        start, stop = compute_shard_boundaries(row_count, world_size, alignment)[rank : rank + 2]
        shard_shape = (*leading_dims, stop - start, column_count)
        return pack_weight(blocks[..., start:stop, :, :], format, shard_shape, device)
    alignment = _align_to_block_size(format, alignment)
    start, stop = compute_shard_boundaries(column_count, world_size, alignment)[rank : rank + 2]
    shard_blocks = blocks[..., start // block_size : stop // block_size, :]
    return pack_weight(shard_blocks, format, (*leading_dims, row_count, stop - start), device)


def _align_to_block_size(format: str, alignment: int) -> int:
    return int(np.lcm(get_format(format).block_size, alignment))


class _ShardedLinear(Linear):
    """One rank's shard of a linear layer. `source` is the full weight or (file, tensor name)."""

    def __init__(
        self,
        source: QuantizedTensor | tuple[GGUFFile, str],
        bias: Any,
        shard_axis: str,
        group: Any,
        multiple: int,
        device: Device | None,
        **options: Any,
    ) -> None:
        rank = dist.get_rank(group)
        world_size = dist.get_world_size(group)
        full_weight: Any
        if isinstance(source, QuantizedTensor):
            full_weight = source
            weight = shard(source, shard_axis, rank, world_size, multiple=multiple)
            weight = weight if device is None else weight.to(str(device))
        else:
            weight = load_shard(
                *source, shard_axis, rank, world_size, multiple=multiple, device=device or "cpu"
            )
            full_weight = source[0].tensors[source[1]]
        if bias is not None and tuple(bias.shape) != full_weight.shape[:1]:
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}, expected unsharded {full_weight.shape[:1]}"
            )
        if shard_axis == "rows":
            boundaries = compute_shard_boundaries(full_weight.shape[0], world_size, multiple)
            bias = None if bias is None else bias[boundaries[rank] : boundaries[rank + 1]]
        else:
            multiple = _align_to_block_size(weight.format_key, multiple)
            boundaries = compute_shard_boundaries(full_weight.shape[-1], world_size, multiple)
        super().__init__(weight, bias, **options)
        self.group = group
        self.multiple = multiple
        self.shard_boundaries = boundaries
        self.shard_start, self.shard_stop = boundaries[rank : rank + 2]

    unpack = PackedModule.unpack  # raises, because nn.Linear would omit the collectives

    def extra_repr(self) -> str:
        shard_range = f"{self.shard_start}:{self.shard_stop}"
        return f"{super().extra_repr()}, shard={shard_range} of {self.shard_boundaries[-1]}"


class ColumnParallelLinear(_ShardedLinear):
    """A linear layer sharded by weight rows: each rank computes a slice of the output features.

    If its output is the input of a `RowParallelLinear`, pass that layer's `multiple`.
    """

    def __init__(
        self,
        source: QuantizedTensor | tuple[GGUFFile, str],
        bias: Any = None,
        *,
        gather_output: bool = False,
        group: Any = None,
        multiple: int = 1,
        device: Device | None = None,
        **options: Any,
    ) -> None:
        super().__init__(source, bias, "rows", group, multiple, device, **options)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        result = super().forward(_Replicate.apply(input, self.group))
        return _AllGather.apply(result, self) if self.gather_output else result


class RowParallelLinear(_ShardedLinear):
    """A linear layer sharded by weight columns. The partial outputs are all-reduced."""

    def __init__(
        self,
        source: QuantizedTensor | tuple[GGUFFile, str],
        bias: Any = None,
        *,
        input_is_parallel: bool = True,
        group: Any = None,
        multiple: int = 1,
        device: Device | None = None,
        **options: Any,
    ) -> None:
        super().__init__(source, bias, "columns", group, multiple, device, **options)
        self.input_is_parallel = input_is_parallel

    def forward(self, input: Tensor) -> Tensor:
        if not self.input_is_parallel:
            if input.shape[-1] != self.shard_boundaries[-1]:
                raise ValueError(
                    f"input has shape {tuple(input.shape)}, "
                    f"expected a last axis of {self.shard_boundaries[-1]}"
                )
            input = _Replicate.apply(input, self.group)[..., self.shard_start : self.shard_stop]
        partial_output = self._run_matmul("linear", input, None)
        reduced_output: Tensor = _AllReduce.apply(partial_output, self.group)
        if self.bias is None:
            return reduced_output
        return reduced_output + self.bias.to(reduced_output.dtype)


class _Replicate(torch.autograd.Function):
    """Identity on a replicated input. The backward pass all-reduces the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        reduced_output = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(reduced_output, group=group)
        return reduced_output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Replicate.apply(grad, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _ShardedLinear) -> Tensor:
        ctx.start = layer.shard_start
        ctx.stop = layer.shard_stop
        ctx.group = layer.group
        widths = [stop - start for start, stop in pairwise(layer.shard_boundaries)]
        # gloo's all_gather requires tensors of equal size.
        padded_input = torch.nn.functional.pad(x, (0, max(widths) - x.shape[-1]))
        shards = [torch.empty_like(padded_input) for _ in widths]
        dist.all_gather(shards, padded_input, group=layer.group)
        return torch.cat([output[..., :width] for output, width in zip(shards, widths)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Replicate.apply(grad, ctx.group)[..., ctx.start : ctx.stop], None
