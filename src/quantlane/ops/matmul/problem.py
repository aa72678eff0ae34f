"""The device-independent description of a matmul, which every backend accepts.

The named tuples hold Arrays on the host. Inside a kernel they hold Tensors, and their methods are
traced. This fuses norms, biases, residuals and gates into every backend with the same code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from quantlane.arrays import Array, QuantizedTensor
from quantlane.lang import (
    Index,
    Team,
    Tensor,
    Value,
    as_value,
    ceil_div,
    fma,
    grid_position,
    select,
    sqrt,
)
from quantlane.ops.elementwise import ACTIVATIONS, Activation, transform_up_projection
from quantlane.ops.matmul.lora_update import LoraUpdate
from quantlane.ops.matmul.routing import Routing

_EPILOGUE_BLOCK_COLUMNS = 1024  # output columns per workgroup


class RmsNormParams(NamedTuple):
    """The parameters of an RMS norm over the last axis."""

    weight: Any
    eps: Any


class Prologue(NamedTuple):
    """The input of a matmul: the rows of `x`, with an optional RMS norm."""

    x: Any
    norm: RmsNormParams | None = None

    def compute_norm_scale(self, thread_group: Team, row: Index) -> Value | float:
        """Return the inverse RMS of `row`, a factor to apply before or after the matmul."""
        if self.norm is None:
            return 1.0
        sum_of_squares = thread_group.variable()
        for column in thread_group.columns(self.x.shape[1]):
            value = thread_group.load(self.x, row, column)
            sum_of_squares.set(fma(value, value, sum_of_squares))
        return self.compute_inverse_rms(thread_group.sum(sum_of_squares))

    def compute_inverse_rms(self, sum_of_squares: Value) -> Value:
        assert self.norm is not None
        return 1.0 / sqrt(sum_of_squares / self.x.shape[1] + self.norm.eps)

    def load_activations(
        self, row: Index, column: Index, lane_count: int, is_ragged: bool = False
    ) -> Value:
        """Load activations times the norm's weight. `compute_norm_scale` is not applied."""
        value: Value = self.x.load(row, column, lanes=lane_count, ragged=is_ragged)
        if self.norm is not None:
            value *= self.norm.weight.load(column, lanes=lane_count, ragged=is_ragged)
        return value


class Epilogue(NamedTuple):
    """The output stage: `out = residual + scale * activation(row_scales * accumulator + bias)`.

    A LoRA term is added along with the bias. The term is either computed in the epilogue from
    `lora_update`, or loaded from the precomputed `lora_output`.
    """

    out: Any  # [output row, column]
    bias: Any = None  # [matrix, weight row]
    row_scales: Any = None  # [matrix, weight row]
    # If true, the weight has two rows per output column: out = activation(gate half) * up half.
    is_gated: bool = False
    scale: Any = None
    residual: Any = None  # has the shape of `out`, and may alias it
    activation: Activation | None = None
    lora_update: LoraUpdate | None = None
    lora_output: Any = None  # [output row, weight row]

    def compute_lora_deltas(self, output_row: Index, column: Index, lane_count: int) -> list[Value]:
        """Return the LoRA term for weight row `column` and, if gated, for the matching up row."""
        rows = (column, column + self.out.shape[1])[: 1 + self.is_gated]
        if not self.lora_update:
            return []
        compute_delta = self.lora_update.compute_delta
        return [compute_delta(output_row, as_value(row), lane_count) for row in rows]

    def compute_output(
        self,
        matrix_index: Index,
        output_row: Index,
        column: Index,
        accumulators: Sequence[Value],
        lora_deltas: Sequence[Value] = (),
    ) -> Value:
        """Return the output value for one accumulator, or for a (gate, up) pair if gated.

        `lora_deltas` is computed here unless the kernel passes precomputed values.
        """

        def load_vector(tensor: Any, *index: Index) -> Value:
            vector: Value = tensor.load(*index, lanes=accumulators[0].lanes, ragged=True)
            return vector

        values = []
        lane_count = accumulators[0].lanes
        lora_deltas = lora_deltas or self.compute_lora_deltas(output_row, column, lane_count)
        weight_rows = (column, column + self.out.shape[1])
        for half_index, (value, row) in enumerate(zip(accumulators, weight_rows)):
            if self.row_scales is not None:
                value *= load_vector(self.row_scales, matrix_index, row)
            if lora_deltas:
                value += lora_deltas[half_index]
            if self.lora_output is not None:
                value += load_vector(self.lora_output, output_row, row)
            if self.bias is not None:
                value = value + load_vector(self.bias, matrix_index, row)
            values.append(value)
        value = ACTIVATIONS[self.activation](values[0]) if self.activation else values[0]
        if self.is_gated:
            value *= transform_up_projection(self.activation, values[1])
        if self.scale is not None:
            value *= self.scale
        if self.residual is None:
            return value
        return value + load_vector(self.residual, output_row, column)

    def store_output(
        self,
        matrix_index: Index,
        output_row: Index,
        column: Index,
        accumulators: Sequence[Value],
        is_skipped: Value | bool = False,
        lora_deltas: Sequence[Value] = (),
    ) -> None:
        """Store a scalar or vector output at an in-bounds `column`, or zeros if `is_skipped`."""
        value = self.compute_output(matrix_index, output_row, column, accumulators, lora_deltas)
        self.out.store(output_row, column, value=select(is_skipped, 0.0, value), ragged=True)

    def slice_columns(self, start: int, stop: int) -> "Epilogue":
        """Return the epilogue of weight rows `start:stop`. Host only, and only if not gated."""
        fields: list[Any] = [
            field[:, start:stop] if isinstance(field, Array) else field for field in self
        ]
        lora_update = self.lora_update and self.lora_update._replace(
            row_offset=self.lora_update.row_offset + start
        )
        return Epilogue(*fields)._replace(lora_update=lora_update)


class WeightAndEpilogue(NamedTuple):
    """One weight and its epilogue. If gated, each half of the rows is a whole number of tiles."""

    weight: QuantizedTensor
    epilogue: Epilogue


class MatmulProblem(NamedTuple):
    """One or more weights that multiply the same input. Backends require nonzero sizes."""

    prologue: Prologue
    routing: Routing
    subproblems: Sequence[WeightAndEpilogue]
    is_exact: bool

    @property
    def should_use_matrix_engine(self) -> bool:
        """False for few tokens or exact precision, where the portable GPU kernels are better."""
        # GGUF files store precision-sensitive weights, such as routers, in F32. Never round them.
        formats = [subproblem.weight.layout.format for subproblem in self.subproblems]
        can_round = all(format.block_size > 1 and format.name != "F32" for format in formats)
        if self.routing.is_uniform:
            has_enough_tokens = self.routing.mean_rows_per_expert > 4
        else:
            has_enough_tokens = self.routing.should_sort
        return can_round and has_enough_tokens and not self.is_exact


MatmulFunction = Callable[[MatmulProblem], None]


def apply_epilogue(accumulators: Array, epilogue: Epilogue) -> None:
    """Apply the `epilogue` of a single matrix to raw `accumulators`, in a separate kernel."""
    grid = len(accumulators), ceil_div(epilogue.out.shape[1], _EPILOGUE_BLOCK_COLUMNS)
    accumulators.device.launch(epilogue_kernel, grid, accumulators, epilogue)


def epilogue_kernel(accumulators: Tensor, epilogue: Epilogue) -> None:
    thread_group = Team()
    output_row, column_block = grid_position()
    column_count = epilogue.out.shape[1]
    for column in thread_group.columns_of(column_block, _EPILOGUE_BLOCK_COLUMNS, column_count):
        half_offsets = (0, column_count) if epilogue.is_gated else (0,)
        values = [thread_group.load(accumulators, output_row, column + i) for i in half_offsets]
        epilogue.store_output(0, output_row, column, values)
