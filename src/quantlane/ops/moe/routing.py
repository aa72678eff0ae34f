"""Top-k expert selection, and the weighted sum of the experts' outputs."""

from typing import Any, Literal, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Index,
    Pointer,
    Team,
    Tensor,
    Value,
    Variable,
    as_value,
    barrier,
    ceil_div,
    f32,
    fast_exp,
    fast_sigmoid,
    fma,
    grid_position,
    i32,
    lane_numbers,
    loop,
    maximum,
    minimum,
    select,
    shared,
    target,
    when,
)
from quantlane.lang.gpu.targets import gpu

_COMBINE_BLOCK_COLUMNS = 512  # hidden-state columns per workgroup
_MIN_SORT_KEY = 1 - 2**31  # INT32_MIN + 1, so that subtracting 1 cannot overflow


class RouterConfig(NamedTuple):
    """How a router's logits are converted to expert ids and routing weights."""

    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    should_normalize: bool = True  # divide the top-k scores by their sum
    bias: Any = None  # [E]: added to the scores for selection, but not to the routing weights
    scale: float = 1.0  # multiplies the weighted sum of the experts
    # Group-limited routing selects only from the top-scoring groups of experts. A group's score is
    # its maximum score with softmax, and the sum of its top two scores with sigmoid.
    group_limits: tuple[Any, Any] | None = None  # (group count, selected group count)


SOFTMAX_ROUTER = RouterConfig()


def select_experts(
    logits: Array, top_k: int, router_config: RouterConfig = SOFTMAX_ROUTER
) -> tuple[Array, Array]:
    """Return each token's `top_k` expert ids, by descending score, and their routing weights.

    The weights do not include `router_config.scale`.
    """
    device = logits.device
    token_count, expert_count = logits.shape
    expert_ids = empty((token_count, top_k), np.int32, device)
    routing_weights = empty((token_count, top_k), np.float32, device)
    args = (logits, router_config, expert_ids, routing_weights)
    device.launch(select_experts_kernel, (token_count,), *args, expert_count=expert_count)
    return expert_ids, routing_weights


def select_experts_kernel(
    logits: Tensor,
    router_config: RouterConfig,
    expert_ids: Tensor,
    routing_weights: Tensor,
    *,
    expert_count: int,
) -> None:
    if target().is_gpu and gpu().supports_pdl:
        # With programmatic dependent launch, small workgroups would all start early on the few
        # cores that the router's matmul leaves idle. 512 threads per workgroup limit how many
        # workgroups fit on one core.
        thread_count = 512
    else:
        thread_count = 256 if expert_count > 128 else 128
    thread_group = Team(thread_count)
    (token_index,) = grid_position()
    top_k = expert_ids.shape[1]
    selector = TopKSelector(thread_group, logits, token_index, top_k, expert_count, router_config)
    for topk_index in loop(thread_group.thread_id, top_k, thread_group.thread_count):
        expert_id = selector.expert_ids[topk_index]
        routing_weight = selector.compute_routing_weight(topk_index)
        expert_ids[token_index, topk_index] = expert_id
        routing_weights[token_index, topk_index] = routing_weight


class TopKSelector:
    """Selects one token's `top_k` experts, out of at most `capacity`, into shared memory.

    An expert's rank is the number of experts with a higher sort key, so all ranks are computed in
    parallel.
    """

    def __init__(
        self,
        thread_group: Team,
        logits: Tensor,
        token_index: Index,
        top_k: Value,
        capacity: int,
        router_config: RouterConfig,
    ) -> None:
        self._thread_group = thread_group
        self._router_config = router_config
        self._top_k = top_k
        self._capacity = capacity
        sort_keys = shared(i32, capacity + 16)
        expert_count = logits.shape[1]
        bias = router_config.bias
        self.expert_ids = shared(i32, capacity)
        self._logits = shared(f32, capacity + 16)
        # Logits have the same order as scores, and stay distinct where scores round to 0 or 1.
        can_sort_by_logit = bias is None and router_config.group_limits is None
        # A sigmoid score depends only on its own logit.
        is_elementwise = router_config.scoring_func == "sigmoid"

        def compute_sort_key(logit: Value, expert_id: Value) -> Value:
            score = self._compute_score(logit)
            if bias is not None:
                score = score + thread_group.load(bias, expert_id)
            return _to_sort_key(score)

        for expert_id in thread_group.columns(expert_count):
            logit = thread_group.load(logits, token_index, expert_id)
            self._logits[expert_id] = logit
            if is_elementwise and not can_sort_by_logit:
                sort_keys[expert_id] = compute_sort_key(logit, expert_id)
            else:
                sort_keys[expert_id] = _to_sort_key(logit)
        _sync_threads()
        self._softmax_stats = None
        needs_only_topk = can_sort_by_logit and router_config.should_normalize
        if router_config.scoring_func == "softmax" and not needs_only_topk:
            max_logit = Variable(self._logits[0])
            exp_sum = Variable(0.0)
            for expert_id in loop(expert_count, unroll=16):
                max_logit.set(maximum(max_logit, self._logits[expert_id]))
            for expert_id in loop(expert_count, unroll=16):
                exp_sum += fast_exp(self._logits[expert_id] - max_logit)
            self._softmax_stats = max_logit.get(), exp_sum.get()
        if not (can_sort_by_logit or is_elementwise):
            for expert_id in thread_group.columns(expert_count):
                logit = (self._logits + expert_id).load(thread_group.lanes)
                sort_keys[expert_id] = compute_sort_key(logit, expert_id)
            _sync_threads()
        if router_config.group_limits is not None:
            self._mask_groups(sort_keys, expert_count, *router_config.group_limits)
        for expert_id in thread_group.columns(expert_count):
            rank = _compute_rank(sort_keys, expert_id, expert_count, thread_group.lanes)
            for lane in range(thread_group.lanes):
                with when((rank[lane] < top_k) & (expert_id + lane < expert_count)):
                    self.expert_ids[rank[lane]] = expert_id + lane
        _sync_threads()

    def compute_routing_weight(self, rank: Value) -> Value:
        score = self._compute_score(self._logits[self.expert_ids[rank]])
        if not self._router_config.should_normalize:
            return score
        score_sum = Variable(1e-20)
        for topk_index in loop(self._top_k):
            score_sum += self._compute_score(self._logits[self.expert_ids[topk_index]])
        return score / score_sum

    def _compute_score(self, logit: Value) -> Value:
        if self._router_config.scoring_func == "sigmoid":
            return fast_sigmoid(logit)
        max_logit, exp_sum = self._softmax_stats or (self._logits[self.expert_ids[0]], 1.0)
        return fast_exp(logit - max_logit) / exp_sum

    def _mask_groups(
        self, sort_keys: Pointer, expert_count: Value, group_count: Value, topk_group: Value
    ) -> None:
        thread_group = self._thread_group
        group_size = expert_count // group_count
        group_keys = shared(i32, self._capacity)
        for group_index in loop(thread_group.thread_id, group_count, thread_group.thread_count):
            best_key = Variable(_MIN_SORT_KEY, i32)
            second_key = Variable(_MIN_SORT_KEY, i32)
            for expert_id in loop(group_index * group_size, (group_index + 1) * group_size):
                second_key.set(maximum(second_key, minimum(best_key, sort_keys[expert_id])))
                best_key.set(maximum(best_key, sort_keys[expert_id]))
            top2_scores = [
                _to_ordered_bits(key.bitcast(f32)).bitcast(f32) for key in (best_key, second_key)
            ]
            is_sigmoid = self._router_config.scoring_func == "sigmoid"
            group_score = top2_scores[0] + top2_scores[1] if is_sigmoid else top2_scores[0]
            group_keys[group_index] = _to_sort_key(group_score)
        _sync_threads()
        for group_index in loop(thread_group.thread_id, group_count, thread_group.thread_count):
            is_selected = _compute_rank(group_keys, group_index, group_count, 1) < topk_group
            for expert_id in loop(group_index * group_size, (group_index + 1) * group_size):
                sort_keys[expert_id] = select(is_selected, sort_keys[expert_id], _MIN_SORT_KEY)
        _sync_threads()


def _compute_rank(keys: Pointer, start_index: Value, key_count: Value, lane_count: int) -> Value:
    """Return the descending rank of each of the `lane_count` keys from `start_index`."""
    lane_keys = (keys + start_index).load(lane_count)
    key_indices = lane_numbers(lane_count) + start_index.to(i32)
    rank = Variable(0, i32.x(lane_count))
    for other_index in loop(key_count, unroll=16):
        # Among equal keys, the lower index ranks first.
        tie_breaker = select(other_index.to(i32) < key_indices, as_value(1, i32), 0)
        rank += select(keys[other_index] > lane_keys - tie_breaker, as_value(1, i32), 0)
    return rank.get()


def _to_sort_key(x: Value) -> Value:
    return maximum(_to_ordered_bits(x), _MIN_SORT_KEY)


def _to_ordered_bits(x: Value) -> Value:
    """Map floats, including NaN, to integers of the same order. The bit mapping is self-inverse."""
    bits = x.bitcast(i32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _sync_threads() -> None:
    if target().is_gpu:
        barrier()


def combine_experts(
    expert_outputs: Array, routing_weights: Array, scale: float, residual: Array | None
) -> Array:
    """Return `residual + scale * sum(expert_outputs[T, U, K] * routing_weights[T, U])` over U."""
    token_count, _, column_count = expert_outputs.shape
    out = empty((token_count, column_count), np.float32, expert_outputs.device)
    grid = token_count, ceil_div(column_count, _COMBINE_BLOCK_COLUMNS)
    expert_outputs.device.launch(
        combine_experts_kernel, grid, expert_outputs, routing_weights, float(scale), residual, out
    )
    return out


def combine_experts_kernel(
    expert_outputs: Tensor,
    routing_weights: Tensor,
    scale: Value,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    thread_group = Team(_COMBINE_BLOCK_COLUMNS)
    token_index, column_block = grid_position()
    for column in thread_group.columns_of(column_block, _COMBINE_BLOCK_COLUMNS, out.shape[1]):
        accumulator = thread_group.variable()
        for topk_index in loop(routing_weights.shape[1], unroll=8):
            expert_output = thread_group.load(expert_outputs, token_index, topk_index, column)
            routing_weight = routing_weights[token_index, topk_index]
            accumulator.set(fma(expert_output, routing_weight, accumulator))
        addend = 0.0 if residual is None else thread_group.load(residual, token_index, column)
        thread_group.store(out, token_index, column, value=fma(accumulator, scale, addend))
