"""Data-parallel operations over one attention head, with the same code for CPUs and GPUs."""

from collections.abc import Iterator

from quantlane.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    barrier,
    f32,
    loop,
    minimum,
    select,
    shared,
    shuffle,
    sum_lanes,
    target,
    thread_index,
    total,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.lang.trace import get_current_trace


class HeadThreadGroup:
    """The SIMD lanes (CPU) or `thread_count` consecutive threads (GPU) that process one head.

    A workgroup processes `group_count` heads. Surplus threads duplicate the work of the last group,
    so that every thread reaches every barrier.
    """

    def __init__(self, group_count: int = 1, thread_count: int = 32) -> None:
        self.is_gpu = target().is_gpu
        self.group_count = group_count
        self.lane_count = 1 if self.is_gpu else 8
        self.group_index: Index = 0
        self.is_active: Value | bool = True
        if self.is_gpu:
            self.thread_count = min(
                thread_count, get_current_trace().thread_count >> (group_count - 1).bit_length()
            )
            self.group_index = minimum(thread_index() // self.thread_count, group_count - 1)
            self.is_active = thread_index() < group_count * self.thread_count

    def iter_columns(self, column_count: int, step: int) -> Iterator[Value]:
        """Yield this thread's elements of `range(0, column_count, step)`, clamped to the last."""
        if not self.is_gpu:
            yield from loop(0, column_count, step)
            return
        # Unrolled at trace time, so that the loads overlap.
        for start in range(0, column_count, step * self.thread_count):
            column = thread_index() % self.thread_count * step + start
            is_in_bounds = start + step * self.thread_count <= column_count
            yield column if is_in_bounds else minimum(column, column_count - step)

    def allocate_scratch(self, float_count: int) -> Pointer:
        return shared(f32, self.group_count * float_count) + self.group_index * float_count

    def synchronize(self) -> None:
        if self.is_gpu:
            barrier()

    def sum_squares(self, row: Pointer, head_size: int) -> Value:
        sum_of_squares = Variable(0.0, f32.x(self.lane_count))
        for iteration, dim in enumerate(self.iter_columns(head_size, self.lane_count)):
            vector = (row + dim).load(self.lane_count)
            is_in_bounds = (
                not self.is_gpu
                or dim == thread_index() % self.thread_count + iteration * self.thread_count
            )
            sum_of_squares += select(is_in_bounds, vector * vector, 0.0)
        x = sum_of_squares.get()
        if not self.is_gpu:
            return sum_lanes(x)
        if self.thread_count <= gpu().subgroup:
            return gpu().reduce_neighbours(Value.__add__, x, self.thread_count)
        partial_sums = shared(f32, get_current_trace().thread_count)
        barrier()
        partial_sums[thread_index()] = x
        barrier()
        return total((partial_sums + self.group_index * self.thread_count).read(self.thread_count))

    def apply_hadamard(
        self,
        head_size: int,
        hadamard_size: int,
        source: Pointer,
        scratch: Pointer,
        destination: Pointer,
    ) -> None:
        """Apply an orthonormal Hadamard transform to each block of `hadamard_size` elements.

        The transform is its own inverse. The transform spreads a head's outliers over all elements,
        which reduces the quantization error. `source` and `scratch` are overwritten.
        """
        half_size = hadamard_size // 2
        for remaining_stages in reversed(range(half_size.bit_length())):
            self.synchronize()
            for i in self.iter_columns(head_size // 2, self.lane_count):
                a, b = load_deinterleaved(source + 2 * i, self.lane_count)
                stage_output = scratch if remaining_stages else destination
                pointer = stage_output + i // half_size * half_size + i
                scaled_sum = (a + b) * 0.5**0.5
                scaled_difference = (a - b) * 0.5**0.5
                pointer[0] = scaled_sum
                pointer[half_size] = scaled_difference
            source, scratch = scratch, source
        self.synchronize()


def load_deinterleaved(pointer: Pointer, lane_count: int) -> list[Value]:
    """Load `2 * lane_count` elements and return [even-indexed, odd-indexed] vectors."""
    if lane_count == 1:
        return [pointer[0], pointer[1]]
    interleaved_values = pointer.load(2 * lane_count)
    return [shuffle(interleaved_values, range(parity, 2 * lane_count, 2)) for parity in (0, 1)]
