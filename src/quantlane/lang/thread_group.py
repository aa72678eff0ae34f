"""Cooperative thread groups, for row-wise kernels that run on both CPUs and GPUs."""

from collections.abc import Callable, Iterator

from quantlane.lang.control import loop, workgroup
from quantlane.lang.functions import fold_lanes, maximum, minimum, target
from quantlane.lang.memory import Tensor
from quantlane.lang.types import Type, f32
from quantlane.lang.values import Index, Value, Variable, as_value


class Team:
    """A cooperative group: the SIMD lanes of a CPU task, or the threads of a GPU workgroup."""

    def __init__(self, threads: int = 128) -> None:
        self.lanes = target().lanes
        self._requested_thread_count = threads
        self.thread_count = min(threads, target().max_threads)
        self.thread_id: Index = workgroup(self.thread_count) if target().is_gpu else 0

    @property
    def is_first(self) -> Value:
        """Whether this is thread 0, which stores the result of a reduction."""
        return as_value(self.thread_id) == 0

    def columns(self, start: Index, stop: "Index | None" = None) -> Iterator[Value]:
        """Loop over the start column of each vector that is assigned to this thread."""
        start_column, stop_column = (0, start) if stop is None else (start, stop)
        return loop(start_column + self.thread_id, stop_column, self.lanes * self.thread_count)

    def columns_of(self, part: Value, size: int, count: Value) -> Iterator[Value]:
        """Loop like `columns` over partition `part` of `count` columns, split `size` at a time."""
        return self.columns(part * size, minimum((part + 1) * size, count))

    def load(self, tensor: Tensor, *index: Index) -> Value:
        """Load this thread's vector at `index`. Lanes past the end of the row are 0."""
        return tensor.load(*index, lanes=self.lanes, ragged=True)

    def store(self, tensor: Tensor, *index: Index, value: Value) -> None:
        tensor.store(*index, value=value, ragged=True)

    def variable(self, first: float = 0.0, scalar_type: Type = f32) -> Variable:
        return Variable(first, scalar_type.x(self.lanes))

    def reduce(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """Reduce `x` over the group, and return the scalar result in every thread."""
        # Only GPUs require a power-of-two thread count. CPUs run the check too, for portability.
        if self._requested_thread_count.bit_count() != 1:
            raise ValueError(
                f"Team has threads={self._requested_thread_count}, "
                "expected a power of two for a reduction"
            )
        return target().reduce_workgroup(combine, x) if target().is_gpu else fold_lanes(combine, x)

    def sum(self, x: Value) -> Value:
        return self.reduce(Value.__add__, x)

    def max(self, x: Value) -> Value:
        return self.reduce(maximum, x)
