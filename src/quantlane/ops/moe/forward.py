"""The forward pass of a mixture of experts. Unvalidated, and recordable in a graph."""

from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.arrays.streaming import should_stream
from quantlane.arrays.transfers import transfer
from quantlane.ops.elementwise import add, apply_sigmoid_gate
from quantlane.ops.fused import Projection, build_problem, launch_projection
from quantlane.ops.matmul.dispatch import matmul
from quantlane.ops.matmul.problem import Prologue, RmsNormParams
from quantlane.ops.matmul.routing import Routing, TopKRouting
from quantlane.ops.moe import single_token
from quantlane.ops.moe.routing import SOFTMAX_ROUTER, RouterConfig, combine_experts, select_experts
from quantlane.ops.offload.host_matmul import apply_norm


class SharedExpert(NamedTuple):
    """An expert that processes every token.

    The optional `gate` projection has one row, and the expert's output is multiplied by
    `sigmoid(gate(x))`.
    """

    gate_up: Projection
    down: Projection
    gate: Projection | None = None


def fused_mixture_of_experts(
    x: Array,
    router: Projection,
    gate_up: Projection,
    down: Projection,
    *,
    top_k: int,
    router_config: RouterConfig = SOFTMAX_ROUTER,
    norm: RmsNormParams | None = None,
    scale: float = 1.0,
    residual: Array | None = None,
    precision: str = "fast",
    router_norm: RmsNormParams | None = None,
    shared_expert: SharedExpert | None = None,
) -> Array:
    """Return `residual + scale * (weighted sum of the top_k experts + shared expert)`.

    `router_config` defines the routing weights. To save kernel launches, the shared expert's
    `gate_up` is paired with the router's matmul, and its `down` with the routed `gate_up`.
    """
    device = x.device
    token_count = len(x)
    prologue = Prologue(x, norm)
    dense_routing = Routing(device, token_count)
    logits = empty((token_count, router.row_count), np.float32, device)
    router_prologue = Prologue(x, router_norm or norm)
    router_problem = build_problem(router, router_prologue, dense_routing, precision, logits)
    shared_down_problem = None
    if shared_expert is None:
        matmul(router_problem)
    else:
        hidden_states = launch_projection(
            shared_expert.gate_up, prologue, dense_routing, precision, paired_problem=router_problem
        )
        if shared_expert.gate is not None:
            gate_logits = launch_projection(shared_expert.gate, prologue, dense_routing, precision)
            apply_sigmoid_gate(hidden_states, gate_logits)
        out = empty((token_count, down.row_count), np.float32, device)
        down_prologue = Prologue(hidden_states)
        shared_down_problem = build_problem(
            shared_expert.down, down_prologue, dense_routing, precision, out, scale, residual
        )
        residual = out
    if router.logits_hook:
        logits = router.logits_hook(logits)
    scale *= router_config.scale

    if (
        token_count == 1
        and len(gate_up.weights) == len(down.weights) == 1
        and single_token.is_supported(gate_up.weights[0], down.weights[0])
    ):
        expert_ids = empty((top_k,), np.int32, device)
        routing_weights = empty((top_k,), np.float32, device)
        gate_up_routing = single_token.FusedTopKRouting(
            device, top_k, logits, router_config, expert_ids, routing_weights
        )
        hidden_states = launch_projection(
            gate_up, prologue, gate_up_routing, precision, paired_problem=shared_down_problem
        )
        down_routing = single_token.ConcatenatedExpertRouting(
            device, 1, expert_ids, routing_weights
        )
        down_prologue = Prologue(hidden_states.reshape(1, hidden_states.size))
        return launch_projection(down, down_prologue, down_routing, precision, scale, residual)

    expert_ids, routing_weights = select_experts(logits, top_k, router_config)
    pair_count = expert_ids.size  # (token, expert) pairs
    is_on_device = gate_up.host_projection is None or should_stream(down.weights[0], pair_count)
    if not is_on_device:
        gate_up = gate_up.host_projection
        down = down.host_projection
        host_x, expert_ids, routing_weights = transfer(
            down.weights[0].device, apply_norm(prologue), expert_ids, routing_weights
        )
        prologue = Prologue(host_x)
    if shared_down_problem is not None:
        matmul(shared_down_problem)
    flat_ids = expert_ids.reshape(pair_count)
    routing = TopKRouting(expert_ids.device, pair_count, router.row_count, flat_ids, top_k)
    hidden_states = launch_projection(gate_up, prologue, routing, precision)
    down_prologue = Prologue(hidden_states)
    expert_outputs = launch_projection(down, down_prologue, routing.with_repeat_count(1), precision)
    expert_outputs = expert_outputs.reshape(token_count, top_k, down.row_count)
    if is_on_device:
        return combine_experts(expert_outputs, routing_weights, scale, residual)
    [output] = transfer(device, combine_experts(expert_outputs, routing_weights, scale, None))
    return output if residual is None else add(residual, output)
