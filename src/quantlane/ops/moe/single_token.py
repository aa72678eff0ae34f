"""Routings that run a mixture of experts for one token as two mat-vecs and no other kernel.

In the gate/up mat-vec, every workgroup recomputes the top-k from the router's logits. The down
mat-vec concatenates the selected experts along K, so its accumulators already hold the weighted sum
of the experts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from quantlane.arrays import Array, QuantizedTensor
from quantlane.lang import Team, Value, as_value, when
from quantlane.lang.trace import get_current_trace
from quantlane.ops.matmul.grouped_tiles import GroupedTile, GroupedTiles
from quantlane.ops.matmul.routing import Routing
from quantlane.ops.moe.routing import RouterConfig, TopKSelector

_MAX_EXPERTS = 512


def is_supported(gate_up: QuantizedTensor, down: QuantizedTensor) -> bool:
    device = down.device
    is_bindable = all(w.words.nbytes <= device.max_binding for w in (gate_up, down))
    has_shared_capacity = device.target.is_gpu and device.target.shared_bytes >= 32 << 10
    has_supported_shape = len(down.words) <= _MAX_EXPERTS and down.shape[-1] % 32 == 0
    return has_shared_capacity and is_bindable and has_supported_shape


class _TopKTiles(NamedTuple):
    """A substitute for `GroupedTiles` in which output row i uses the expert of rank i."""

    logits: Any
    router_config: RouterConfig
    ids: Any  # output: the selected expert ids
    topk_weights: Any  # output: their routing weights
    table: None = None
    routing_weights: None = None

    @property
    def tile_count(self) -> int:
        return len(self.ids)

    def get_tile(self, n_block: Value) -> GroupedTile:
        thread_group = Team(get_current_trace().thread_count)
        selector = TopKSelector(
            thread_group, self.logits, 0, self.ids.shape[0], _MAX_EXPERTS, self.router_config
        )
        with when(thread_group.is_first):
            expert_id = selector.expert_ids[n_block]
            routing_weight = selector.compute_routing_weight(n_block)
            self.ids[n_block] = expert_id
            self.topk_weights[n_block] = routing_weight
        return GroupedTile(selector.expert_ids[n_block], n_block, as_value(1))

    def get_output_row(self, position: Value) -> Value:
        return position

    def get_input_row(self, output_row: Value) -> Value:
        return as_value(0)


@dataclass
class FusedTopKRouting(Routing):
    """Output row i uses the expert of rank i in `logits` [1, E].

    The kernel writes the selection to `ids` and `routing_weights`.
    """

    logits: Array
    router_config: RouterConfig
    ids: Array
    routing_weights: Array

    @property
    def mean_rows_per_expert(self) -> int:
        return 1

    def _build_grouped_tiles(self, block_n: int) -> Any:
        return _TopKTiles(self.logits, self.router_config, self.ids, self.routing_weights)


@dataclass
class ConcatenatedExpertRouting(Routing):
    """One output row uses the experts `ids` concatenated along K. x concatenates their inputs."""

    ids: Array
    routing_weights: Array

    def _build_grouped_tiles(self, block_n: int) -> GroupedTiles:
        return GroupedTiles(1, 1, ids=self.ids, routing_weights=self.routing_weights)
