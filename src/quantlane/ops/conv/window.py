"""The sliding window along one axis, and the register tiling that all conv kernels use."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quantlane.lang import Index, Value, Variable, fma, loop, maximum, minimum

_MAX_UNROLLED_TAPS = 15  # larger kernel sizes use a run-time loop over the taps
# With 8 accumulators and 1 input, 7 weights fill the 16 registers of AVX2.
_MAX_REGISTER_WEIGHTS = 7


@dataclass(frozen=True)
class Window:
    kernel_size: int
    stride: int
    dilation: int

    @property
    def outputs_per_thread(self) -> int:
        """The number of outputs per GPU thread along this axis, tuned on an H100.

        More outputs reuse more loads, but need more registers and so reduce occupancy.
        """
        return 8 if self.kernel_size > 5 else 4 if self.stride == 1 else 2

    def get_input_extent(self, output_count: int = 1) -> int:
        """Return the length of the input range that `output_count` consecutive outputs read."""
        return (output_count - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1

    def get_input_offsets(self, output_count: int) -> list[int]:
        """Return the sorted offsets of the inputs that `output_count` consecutive outputs read."""
        tap_offsets = range(0, self.get_input_extent(), self.dilation)
        return sorted({i * self.stride + tap for i in range(output_count) for tap in tap_offsets})

    def accumulate_window(
        self,
        accumulators: Sequence[Variable],
        load_weight: Callable[[Index], Value],
        load_inputs: Callable[[Index], Iterable[Value]],
    ) -> None:
        """Accumulate all taps into consecutive outputs, loading each shared input only once.

        `load_inputs(offset)` yields the input at `offset`. It may yield inside a `when` block to
        skip out-of-bounds inputs.
        """
        if self.kernel_size > _MAX_UNROLLED_TAPS:
            for tap in loop(self.kernel_size):
                self._accumulate_taps(
                    accumulators, [load_weight(tap)], tap * self.dilation, load_inputs
                )
            return
        for tap_start in range(0, self.kernel_size, _MAX_REGISTER_WEIGHTS):
            tap_stop = min(tap_start + _MAX_REGISTER_WEIGHTS, self.kernel_size)
            weights = [load_weight(tap) for tap in range(tap_start, tap_stop)]
            self._accumulate_taps(accumulators, weights, tap_start * self.dilation, load_inputs)

    def _accumulate_taps(
        self,
        accumulators: Sequence[Variable],
        weights: Sequence[Value],
        start: Index,
        load_inputs: Callable[[Index], Iterable[Value]],
    ) -> None:
        terms_by_offset = defaultdict(list)
        for i, accumulator in enumerate(accumulators):
            for tap, weight in enumerate(weights):
                terms_by_offset[i * self.stride + tap * self.dilation].append((accumulator, weight))
        for offset in sorted(terms_by_offset):
            for x in load_inputs(start + offset):
                for accumulator, weight in terms_by_offset[offset]:
                    accumulator.set(fma(x, weight, accumulator))


def unravel_index(flat_index: Value, *sizes: Index) -> list[Value]:
    """Convert `flat_index` to row-major indices for the shape (unbounded, *sizes)."""
    indices = []
    for size in reversed(sizes):
        quotient = flat_index // size
        indices.append(flat_index - quotient * size)
        flat_index = quotient
    return [flat_index, *reversed(indices)]


def clamp_index(index: Value, size: Value) -> Value:
    return maximum(minimum(index, size - 1), 0)
