"""Invertible mappings from the parameters of a transformers model to GGUF tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Permutation = NDArray[np.intp]
# Takes the model config and the indices in ascending order, and returns the permuted indices.
PermutationFunction = Callable[[Any, Permutation], Permutation]


class TensorTransform(NamedTuple):
    """Arithmetic that GGUF folds into the stored values, and its inverse."""

    to_gguf: Callable[[NDArray[Any]], NDArray[Any]]
    from_gguf: Callable[[NDArray[Any]], NDArray[Any]]


IDENTITY = TensorTransform(lambda values: values, lambda values: values)
PLUS_ONE = TensorTransform(lambda weight: weight + 1, lambda weight: weight - 1)
NEGATED_EXP = TensorTransform(lambda log_decay: -np.exp(log_decay), lambda decay: np.log(-decay))


class RowSegments(NamedTuple):
    """A selection of rows from a parameter of `group_count` groups, each split into segments."""

    group_count: int
    segment_sizes: tuple[int, ...]
    # The selected segments, in output order. Each is gathered from all groups before the next.
    segment_indices: tuple[int, ...]
    is_transposed: bool = False  # each group's rows become the columns of a matrix

    @property
    def total_row_count(self) -> int:
        return self.group_count * sum(self.segment_sizes)

    @property
    def row_indices(self) -> Permutation:
        grouped_indices = np.arange(self.total_row_count).reshape(self.group_count, -1)
        segments = np.split(grouped_indices, np.cumsum(self.segment_sizes), axis=1)
        return np.concatenate([segments[i].ravel() for i in self.segment_indices])


class Origin(NamedTuple):
    """An entry of a family's tensor map that needs more than a parameter name."""

    name: str
    rows: PermutationFunction | None = None
    columns: PermutationFunction | None = None
    transform: TensorTransform = IDENTITY
    bias: bool | str = False  # whether the module has a bias, or the config.json flag for it
    half_index: int | None = None  # 0 or 1: which half of each expert's rows
    quantize: bool = True  # False keeps a matrix in F32, like every vector
    is_interleaved: bool = False  # experts are stored transposed, with their halves interleaved
    # Selects this tensor's rows from the model config, if several tensors share the parameter.
    part: Callable[[Any], RowSegments] | None = None

    def to_mapped_tensor(self, family: Any, name: str, shape: tuple[int, ...]) -> "MappedTensor":
        """Return the mapping of the GGUF tensor `name`, without row and column permutations."""
        row_segments = self.part and self.part(family)
        shared_fields = self.transform, self.half_index, self.quantize, self.is_interleaved
        return MappedTensor(name, self.name, shape, None, None, *shared_fields, row_segments)


class MappedTensor(NamedTuple):
    """The resolved mapping of one GGUF tensor, which is computed as:

    `transform.to_gguf(parameters[parameter_name][row_permutation][:, column_permutation])`

    `np.argsort` inverts a permutation. The parameter may have additional axes of length 1.
    """

    name: str
    parameter_name: str
    shape: tuple[int, ...]
    row_permutation: Permutation | None = None
    column_permutation: Permutation | None = None
    transform: TensorTransform = IDENTITY
    half_index: int | None = None
    should_quantize: bool = True
    is_interleaved: bool = False
    row_segments: RowSegments | None = None


TensorMap = dict[str, str | Origin]


def permute_rope_rows(family: Any, row_indices: Permutation) -> Permutation:
    """Permute query or key rows so that RoPE pairs adjacent values instead of a head's halves."""
    if family.neox:
        return row_indices
    return row_indices.reshape(-1, 2, family.head_dim // 2).swapaxes(1, 2).ravel()


def map_mtp_tensors(norm_transform: TensorTransform = IDENTITY) -> TensorMap:
    """Return the tensors that an MTP layer has in addition to those of a regular layer."""
    return {
        "nextn.embed_tokens": "embed_tokens",
        "nextn.enorm": Origin("enorm", transform=norm_transform),
        "nextn.hnorm": Origin("hnorm", transform=norm_transform),
        "nextn.eh_proj": "eh_proj",
        "nextn.shared_head_norm": Origin("shared_head.norm", transform=norm_transform),
        "nextn.shared_head_head": "shared_head.head",
    }


def map_expert_tensors(module: str, router: str) -> TensorMap:
    return {
        "ffn_gate_inp": Origin(f"{module}.{router}", quantize=False),
        "ffn_gate_exps.weight": Origin(f"{module}.experts.gate_up_proj", half_index=0),
        "ffn_up_exps.weight": Origin(f"{module}.experts.gate_up_proj", half_index=1),
        "ffn_down_exps.weight": f"{module}.experts.down_proj",
    }
