"""Fused projections for model code: a matmul with its norm, bias, activation and residual.

These functions do not validate their arguments, and all of them can be recorded in a graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, empty
from quantlane.formats import Layout
from quantlane.ops.elementwise import Activation
from quantlane.ops.lora import LoraWeights, apply_lora
from quantlane.ops.matmul.dispatch import is_exact_precision, matmul, matmul_pair
from quantlane.ops.matmul.problem import (
    Epilogue,
    MatmulProblem,
    Prologue,
    RmsNormParams,
    WeightAndEpilogue,
    apply_epilogue,
)
from quantlane.ops.matmul.routing import PerHeadRouting, Routing

__all__ = [
    "Projection",
    "RmsNormParams",
    "apply_head_projection",
    "apply_projection",
    "build_problem",
    "launch_projection",
]


class Projection(NamedTuple):
    """A linear layer whose output concatenates the outputs of several weights.

    `bias` and `row_scales` have shape [M], or [E, M] for E experts.
    """

    weights: Sequence[QuantizedTensor]
    bias: Array | None = None
    row_scales: Array | None = None
    gated: bool = False  # output = activation(first half of the rows) * second half
    activation: Activation | None = None  # defaults to SiLU if `gated`
    lora: LoraWeights | None = None
    # For CPU-offloaded experts: the same Projection with all of its arrays on the CPU.
    host_projection: Any = None
    # The two hooks run on the host, so they are not part of a recorded graph.
    input_observer: Callable[[Prologue, Routing], None] | None = None
    logits_hook: Callable[[Array], Array] | None = None  # transforms a router's logits

    @property
    def row_count(self) -> int:
        return sum(weight.shape[-2] for weight in self.weights)


def apply_projection(
    x: Array,
    projection: Projection,
    *,
    norm: RmsNormParams | None = None,
    scale: float = 1.0,
    residual: Array | None = None,
    precision: str = "fast",
    out: Array | None = None,
) -> Array:
    """Return `residual + scale * projection(norm(x))`. `out` may alias `residual`."""
    prologue = Prologue(x, norm)
    routing = Routing(x.device, len(x))
    return launch_projection(projection, prologue, routing, precision, scale, residual, out)


def apply_head_projection(x: Array, projection: Projection, precision: str = "fast") -> Array:
    """Multiply each head of `x` [N, H, K] by its matrix in a weight [H, M, K], giving [N, H, M]."""
    token_count, head_count, head_dim = x.shape
    routing = PerHeadRouting(x.device, token_count * head_count, head_count)
    prologue = Prologue(x.reshape(routing.output_row_count, head_dim))
    out = launch_projection(projection, prologue, routing, precision)
    return out.reshape(token_count, head_count, projection.row_count)


def launch_projection(
    projection: Projection,
    prologue: Prologue,
    routing: Routing,
    precision: str,
    scale: float = 1.0,
    residual: Array | None = None,
    out: Array | None = None,
    paired_problem: MatmulProblem | None = None,
) -> Array:
    """Launch `projection` with any `routing`, and return its output.

    `paired_problem` is an independent matmul that shares the kernel launch where possible.
    """
    if out is None:
        column_count = projection.row_count // 2 if projection.gated else projection.row_count
        out = empty((routing.output_row_count, column_count), np.float32, routing.device)
    if projection.gated and not _can_fuse_gate(projection, routing):
        ungated_projection = projection._replace(gated=False, activation=None)
        gate_up_output = launch_projection(
            ungated_projection, prologue, routing, precision, paired_problem=paired_problem
        )
        gate_only = projection._replace(bias=None, row_scales=None)
        apply_epilogue(gate_up_output, _build_epilogue(gate_only, out, scale, residual))
        return out
    problem = build_problem(projection, prologue, routing, precision, out, scale, residual)
    if paired_problem is None:
        matmul(problem)
    else:
        matmul_pair(problem, paired_problem)
    return out


def build_problem(
    projection: Projection,
    prologue: Prologue,
    routing: Routing,
    precision: str,
    out: Array,
    scale: float = 1.0,
    residual: Array | None = None,
) -> MatmulProblem:
    """Build the matmul problem of `projection`. Any LoRA down-projection is launched here."""
    weights = projection.weights
    epilogue = _build_epilogue(projection, out, scale, residual)
    row_counts = [weight.shape[-2] for weight in weights]
    if projection.input_observer:
        projection.input_observer(prologue, routing)
    if projection.lora:
        epilogue = apply_lora(epilogue, prologue, projection.lora, row_counts)
    subproblems = [WeightAndEpilogue(weights[0], epilogue)]
    if not projection.gated:
        row_offsets = np.cumsum([0, *row_counts]).tolist()
        subproblems = [
            WeightAndEpilogue(w, epilogue.slice_columns(start_row, stop_row))
            for w, start_row, stop_row in zip(weights, row_offsets, row_offsets[1:])
        ]
    return MatmulProblem(prologue, routing, subproblems, is_exact_precision(precision))


def _can_fuse_gate(projection: Projection, routing: Routing) -> bool:
    """Return whether one kernel can address both a gate row and its matching up row."""
    device = routing.device
    rows_per_tile = Layout.get_rows_per_tile(device.target)
    return (
        len(projection.weights) == 1
        and projection.weights[0].words[:1].nbytes <= device.max_binding
        and projection.row_count % (2 * rows_per_tile) == 0
    )


def _build_epilogue(
    projection: Projection, out: Array, scale: float, residual: Array | None
) -> Epilogue:
    shape = (projection.weights[0].words.shape[0], projection.row_count)

    def broadcast_rows(array: Array | None) -> Array | None:
        return None if array is None else array.broadcast_to(shape)

    bias = broadcast_rows(projection.bias)
    row_scales = broadcast_rows(projection.row_scales)
    output_scale = None if scale == 1 else float(scale)
    activation = projection.activation or ("silu" if projection.gated else None)
    return Epilogue(out, bias, row_scales, projection.gated, output_scale, residual, activation)
