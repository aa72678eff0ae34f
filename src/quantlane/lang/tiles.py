"""Register tiles and register transposes for matmul microkernels."""

from collections.abc import Callable, Iterator, Sequence

from quantlane.lang.functions import fma, shuffle
from quantlane.lang.memory import Pointer
from quantlane.lang.types import f32
from quantlane.lang.values import Value, Variable, as_value


class RegisterTile:
    """A tile of accumulators in registers. On the CPU, each accumulator is a vector."""

    def __init__(
        self, row_count: int, column_count: int, get_initial_value: Callable[[int, int], Value]
    ) -> None:
        self.row_count = row_count
        self.column_count = column_count
        self.accumulators = {
            (i, j): Variable(get_initial_value(i, j))
            for i in range(row_count)
            for j in range(column_count)
        }

    @staticmethod
    def zeros(row_count: int, column_count: int, lane_count: int = 1) -> "RegisterTile":
        return RegisterTile(row_count, column_count, lambda i, j: as_value(0.0, f32.x(lane_count)))

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        return ((i, j, value.get()) for (i, j), value in self.accumulators.items())

    def __getitem__(self, index: tuple[int, int]) -> Variable:
        return self.accumulators[index]

    def get_row(self, row_index: int) -> list[Value]:
        return [self[row_index, j].get() for j in range(self.column_count)]

    def scale_row(self, row_index: int, factor: Value) -> None:
        for j in range(self.column_count):
            self[row_index, j].set(self[row_index, j] * factor)

    def add_outer_product(
        self, load_left: Callable[[int], Value], load_right: Callable[[int], Value]
    ) -> None:
        """Add `load_left(i) * load_right(j)` to each accumulator (i, j).

        The operands of the shorter dimension stay in registers; the others are loaded one at a
        time.
        """
        if self.column_count <= self.row_count:
            cached_operands = [load_right(j) for j in range(self.column_count)]
            for i in range(self.row_count):
                streamed_operand = load_left(i)
                for j, cached_operand in enumerate(cached_operands):
                    self[i, j].set(fma(streamed_operand, cached_operand, self[i, j]))
        else:
            cached_operands = [load_left(i) for i in range(self.row_count)]
            for j in range(self.column_count):
                streamed_operand = load_right(j)
                for i, cached_operand in enumerate(cached_operands):
                    self[i, j].set(fma(cached_operand, streamed_operand, self[i, j]))

    def add_dot_products(
        self, rows: Sequence[Sequence[Value]], columns: Sequence[Sequence[Value]]
    ) -> None:
        """Add the dot product of `rows[i]` and `columns[j]` to each accumulator (i, j)."""
        for left_operands, right_operands in zip(zip(*rows), zip(*columns)):
            self.add_outer_product(left_operands.__getitem__, right_operands.__getitem__)


def get_max_tile_width(row_count: int, vector_count: int, register_count: int) -> int:
    """Return the largest tile width that divides `vector_count` and fits in `register_count`.

    `register_count` must also cover the operands of `RegisterTile.add_outer_product`.
    """
    candidate_widths = (
        width
        for width in range(1, vector_count + 1)
        if row_count * width + min(row_count, width) < register_count
    )
    return max(width for width in candidate_widths if vector_count % width == 0)


def transpose_8x8(rows: Sequence[Value]) -> list[Value]:
    """Transpose eight 8-lane vectors, in three stages of shuffles that are fast on AVX."""
    stages = [
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    ]
    rows = list(rows)
    for row_stride, shuffle_mask, lane_offset in stages:
        for i in (i for i in range(8) if not i & row_stride):
            a = rows[i]
            b = rows[i + row_stride]
            rows[i] = shuffle(a, shuffle_mask, b)
            rows[i + row_stride] = shuffle(a, [lane + lane_offset for lane in shuffle_mask], b)
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]


def load_transposed(pointer: Pointer, row_stride: int) -> list[Value]:
    """Load an 8x8 matrix whose rows are `row_stride` elements apart, and return its columns."""
    return transpose_8x8([(pointer + i * row_stride).load(8) for i in range(8)])
