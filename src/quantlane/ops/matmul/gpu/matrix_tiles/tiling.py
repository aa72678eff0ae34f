"""Tile size and split-K selection for the matrix-tile GEMM."""

from dataclasses import dataclass
from functools import lru_cache

from quantlane.arrays import QuantizedTensor
from quantlane.formats import Format
from quantlane.lang import as_value, ceil_div, u32
from quantlane.lang.gpu.matrices import MatrixShape
from quantlane.lang.gpu.memory_analysis import get_padded_bytes
from quantlane.lang.gpu.targets import Gpu
from quantlane.lang.kernel import Signature, trace_kernel
from quantlane.lang.trace import get_current_trace
from quantlane.ops.matmul.routing import Routing

_TOKEN_TILE_COUNTS = (1, 2, 3, 4, 6, 8)  # candidates for `block_n`, in multiples of `MatrixShape.m`
# Padding after each row in shared memory, to avoid bank conflicts.
_PADDING_WORDS = 4


@dataclass(frozen=True)
class Tiling:
    """Activations are the left operand and weights the right, so accumulators are [token, row]."""

    shape: MatrixShape
    block_m: int  # weight rows, and threads: each thread decodes one row
    block_n: int
    warps_n: int  # subgroups along N. Token tiles are assigned to them round-robin
    block_k: int  # columns per step, which are in shared memory together
    k_per_iteration: int  # a multiple of the format's block size and of `block_k`
    prefetch_distance: int  # steps between a load and its use. Divides `steps_per_iteration`

    @property
    def name(self) -> str:
        return f"{self.block_m}x{self.block_n}"

    @property
    def steps_per_iteration(self) -> int:
        return self.k_per_iteration // self.block_k

    @property
    def pitch(self) -> int:
        return self.block_k // 2 + _PADDING_WORDS

    @property
    def stage_words(self) -> int:
        return (self.block_m + self.block_n) * self.pitch

    @property
    def result_pitch(self) -> int:
        return self.block_m + _PADDING_WORDS

    @property
    def shared_words(self) -> int:
        """The size of the buffer that holds each step's operands, and later the results."""
        return max(self.stage_words, self.warps_n * self.shape.m * self.result_pitch)

    @property
    def shared_bytes(self) -> int:
        """The total size, with row and token scales, output row indices and reduction scratch."""
        return 4 * (self.shared_words + self.block_m + 2 * self.block_n + 16)


def select_tiling(weight: QuantizedTensor, routing: Routing) -> Tiling:
    token_count = routing.mean_rows_per_expert
    if not routing.is_uniform:
        # An expert often gets more rows than the mean, and a second tile decodes its weights again.
        token_count = token_count * 3 // 2
    if routing.device.is_software:  # large tiles would only increase the compile time
        token_count = min(token_count, 16)
    return _search_tiling(routing.device.target, weight.layout.format, token_count)


@lru_cache(4096)
def _search_tiling(target: Gpu, format: Format, token_count: int) -> Tiling:
    """Return the smallest tiling that covers `token_count` tokens with the fewest grouped tiles."""
    shared_budget_bytes = target.shared_bytes - _measure_codebook_bytes(format, target)
    candidates = [
        build_tiling(target, format, tile_count * target.matrix_shapes[0].m)
        for tile_count in _TOKEN_TILE_COUNTS
    ]
    candidates = [
        candidate for candidate in candidates if candidate.shared_bytes <= shared_budget_bytes
    ]
    grouped_tile_count = ceil_div(token_count, candidates[-1].block_n)
    return next(
        candidate
        for candidate in candidates
        if candidate.block_n * grouped_tile_count >= token_count
    )


def build_tiling(target: Gpu, format: Format, block_n: int) -> Tiling:
    shape = target.matrix_shapes[0]
    block_m = min(4 * target.subgroup, 128, target.max_threads)
    warps_n = 2 if block_n > 4 * shape.m and block_m > target.subgroup else 1
    return Tiling(shape, block_m, block_n, warps_n, 32, max(format.block_size, 64), 2)


def select_split_count(weight: QuantizedTensor, routing: Routing, tiling: Tiling) -> int:
    """Return the split-K count that gives every core enough workgroups."""
    target = routing.device.target
    row_count, column_count = weight.shape[-2:]
    assert isinstance(target, Gpu)
    if type(routing) is not Routing:
        return 1
    m_block_count = ceil_div(row_count, tiling.block_m)
    workgroup_count = m_block_count * ceil_div(routing.output_row_count, tiling.block_n)
    occupancy = min(target.shared_bytes // tiling.shared_bytes, 4)
    return int(max(min(occupancy * target.cores // workgroup_count, column_count // 512), 1))


@lru_cache(256)
def _measure_codebook_bytes(format: Format, target: Gpu) -> int:
    """Trace the decoder of `format`, and return the shared memory size of its codebooks."""
    codebook_sizes: list[int] = []

    def trace_decoder() -> None:
        list(format.decode_weights(lambda byte_offset: as_value(byte_offset, u32)))
        codebook_sizes.extend(
            get_padded_bytes(memory)
            for memory in get_current_trace().memories
            if memory.address_space == "shared"
        )

    trace_kernel(Signature(trace_decoder, 0, ()), target)
    return sum(codebook_sizes)
