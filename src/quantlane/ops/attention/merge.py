"""The attention epilogue: merges split-KV outputs, and applies attention sinks and the gate."""

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Tensor,
    Value,
    Variable,
    ceil_div,
    f32,
    fast_sigmoid,
    fma,
    fold,
    grid_position,
    loop,
    maximum,
    minimum,
    select,
    target,
    total,
    workgroup,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.ops.attention.cache import VALUES
from quantlane.ops.attention.params import AttentionParams
from quantlane.ops.attention.softmax import LOG2_E, MASKED_SCORE, OnlineSoftmax
from quantlane.ops.attention.thread_group import HeadThreadGroup


def launch_merge(params: AttentionParams, gate: Array | None, out: Array) -> None:
    # A GPU loads several splits per iteration so that their memory latencies overlap.
    splits_per_iteration = 1
    if params.split_kv and params.device.target.is_gpu:
        splits_per_iteration = 4 if params.split_kv.max_splits <= 8 else 16
    params.device.launch(
        merge_splits_kernel,
        out.shape[:2],
        params,
        gate,
        out,
        splits_per_iteration=splits_per_iteration,
    )


def merge_splits_kernel(
    params: AttentionParams, gate: Tensor | None, out: Tensor, *, splits_per_iteration: int
) -> None:
    token_index, head = grid_position()
    layout = params.cache.layout
    is_gpu = target().is_gpu
    value_size = layout.head_sizes[VALUES]
    thread_count = min(max(1 << (value_size - 1).bit_length(), 32), target().max_threads)
    if is_gpu:
        workgroup(thread_count)
    thread_group = HeadThreadGroup(thread_count=thread_count)
    split_count = _get_split_count(params, token_index)
    if is_gpu:
        gpu().wait_for_inputs()

    def merge_splits(dim: Value) -> Value:
        """Return the sum of the partial outputs, weighted by a softmax over their LSEs."""
        sinks = params.variant.sinks
        accumulator = Variable(0.0, f32.x(thread_group.lane_count))
        softmax = OnlineSoftmax() if sinks is None else OnlineSoftmax(sinks[head] * LOG2_E, 1.0)
        for split_start in loop(0, split_count, splits_per_iteration, unroll=0):
            splits = [
                minimum(split_start + i, split_count - 1) for i in range(splits_per_iteration)
            ]
            scores = [params.lse[split, token_index, head] for split in splits]
            scores = [
                select(split_start + i < split_count, x, MASKED_SCORE) for i, x in enumerate(scores)
            ]
            partial_outputs = [
                params.outputs.at(split, token_index, head, dim).load(thread_group.lane_count)
                for split in splits
            ]
            rescale_factor = softmax.update_max(fold(maximum, scores))
            weights = softmax.compute_probabilities(scores)
            weighted_sum = total(
                [output * weight for output, weight in zip(partial_outputs, weights)]
            )
            accumulator.set(fma(accumulator, rescale_factor, weighted_sum))
        return accumulator / softmax.exp_sum

    if layout.is_quantized:  # invert the Hadamard transform of the cached values
        transformed_values = thread_group.allocate_scratch(value_size)
        hadamard_scratch = thread_group.allocate_scratch(value_size)
        restored_values = thread_group.allocate_scratch(value_size)
        for dim in thread_group.iter_columns(value_size, thread_group.lane_count):
            transformed_values[dim] = merge_splits(dim)
        thread_group.apply_hadamard(
            value_size,
            layout.get_hadamard_size(VALUES),
            transformed_values,
            hadamard_scratch,
            restored_values,
        )
    for dim in thread_group.iter_columns(value_size, thread_group.lane_count):
        if layout.is_quantized:
            value = (restored_values + dim).load(thread_group.lane_count)
        else:
            value = merge_splits(dim)
        if gate is not None:
            value *= fast_sigmoid(gate.at(token_index, head, dim).load(thread_group.lane_count))
        out[token_index, head, dim] = value


def _get_split_count(params: AttentionParams, token_index: Value) -> Index:
    if params.split_kv is None:
        return 1
    sequence = params.batch.get_token_sequence(token_index)
    kv_range = params.variant.get_kv_range(sequence, sequence.get_position(token_index))
    split_count: Value = ceil_div(
        params.split_kv.count_blocks(kv_range), params.get_blocks_per_split(kv_range)
    )
    return split_count
