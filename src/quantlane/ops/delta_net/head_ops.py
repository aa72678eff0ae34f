"""Per-token, per-head operations of Gated DeltaNet that the CPU and GPU kernels share."""

import math
from typing import Any, NamedTuple

from quantlane.lang import (
    Index,
    Pointer,
    Team,
    Tensor,
    Value,
    fast_exp,
    fast_sigmoid,
    fast_silu,
    fma,
    select,
    sqrt,
)
from quantlane.ops.batch import Batch, SequenceInfo
from quantlane.ops.delta_net.layer import DeltaNetSizes
from quantlane.ops.elementwise import softplus


class Operands[Data](NamedTuple):
    """The arguments of every DeltaNet kernel: `Array`s on the host, `Tensor`s inside a kernel."""

    qkv: Data
    z: Data
    beta: Data
    alpha: Data
    weights: Data
    states: Data  # [state slot, value head, state matrix followed by conv state]
    out: Data
    eps: Any
    batch: Batch


class HeadOps:
    def __init__(
        self, operands: Operands[Tensor], sizes: DeltaNetSizes, thread_count: int = 32
    ) -> None:
        self.operands = operands
        self.sizes = sizes
        self.thread_group = Team(thread_count)
        # Vectors must not cross a head boundary.
        self.lane_count = math.gcd(self.thread_group.lanes, sizes.key_size, sizes.value_size)
        self.thread_group.lanes = self.lane_count
        self.conv_weight = operands.weights.base_pointer  # [conv_kernel_size, channels]
        self.norm_weight = self.conv_weight + sizes.conv_kernel_size * sizes.channel_count
        self.decay = self.norm_weight + sizes.value_size
        self.bias = self.decay + sizes.value_head_count

    def get_channel(self, head: Value, i: Index) -> Value:
        """Return the `qkv` channel of element `i` of a value head's concatenated [q, k, v]."""
        head_size = self.sizes.key_size
        key_width = self.sizes.key_head_count * self.sizes.key_size
        qk_channel = (
            self.sizes.get_key_head(head) * head_size + i // head_size * (key_width - head_size) + i
        )
        value_channel = 2 * (key_width - head_size) + head * self.sizes.value_size + i
        return select(i < 2 * head_size, qk_channel, value_channel)

    def get_conv_state(self, sequence: SequenceInfo, head: Value, delay: Index) -> Pointer:
        """Return the partial convolution sums of past tokens, for `delay` tokens after the next."""
        matrix_size = self.sizes.key_size * self.sizes.value_size
        return (
            self.operands.states.at(sequence.state_index, head)
            + matrix_size
            + delay * self.sizes.channels_per_head
        )

    def update_conv(self, sequence: SequenceInfo, head: Value, destination: Pointer) -> None:
        """Write one token's convolved [q, k, v] to `destination` and advance the conv state."""
        sizes = self.sizes
        lane_count = self.lane_count
        for i in self.thread_group.columns(sizes.channels_per_head):
            channel = self.get_channel(head, i)
            x = self.operands.qkv.at(sequence.query_start, channel).load(lane_count)
            tap_weights = [
                (self.conv_weight + channel + tap_index * sizes.channel_count).load(lane_count)
                for tap_index in range(sizes.conv_kernel_size)
            ]
            conv_state = [
                (self.get_conv_state(sequence, head, delay) + i).load(lane_count)
                for delay in range(sizes.conv_kernel_size - 1)
            ]
            partial_sums = [
                fma(x, tap, partial_sum) for tap, partial_sum in zip(tap_weights[::-1], conv_state)
            ]
            conv_output, *next_conv_state = [*partial_sums, x * tap_weights[0]]
            destination[i] = fast_silu(conv_output)
            for delay, value in enumerate(next_conv_state):
                self.get_conv_state(sequence, head, delay)[i] = value

    def dot(self, a: Pointer, b: Pointer, head_size: int) -> Value:
        accumulator = self.thread_group.variable()
        for i in self.thread_group.columns(head_size):
            accumulator.set(
                fma((a + i).load(self.lane_count), (b + i).load(self.lane_count), accumulator)
            )
        return self.thread_group.sum(accumulator.get())

    def compute_norm_scale(self, x: Pointer, *, is_query: bool) -> Value:
        """Return the scale to an L2 norm of 1 for a key, or of 1 / sqrt(key_size) for a query."""
        head_size = self.sizes.key_size
        target_norm = head_size**-0.5 if is_query else 1.0
        return target_norm / sqrt(self.dot(x, x, head_size) + self.operands.eps)

    def compute_gates(self, token_index: Index, head: Value) -> tuple[Value, Value]:
        """Return the state's decay factor and the update rate beta."""
        group_size = self.sizes.group_size
        gate_index = (
            (token_index, head // group_size, head % group_size)
            if self.sizes.has_grouped_heads
            else (token_index, head)
        )
        time_step = softplus(self.operands.alpha[gate_index] + self.bias[head])
        return fast_exp(self.decay[head] * time_step), fast_sigmoid(self.operands.beta[gate_index])

    def store_gated_norm(self, raw_output: Pointer, token_index: Index, head: Value) -> None:
        """Apply RMS norm and the output gate to `raw_output`, and store the result in `out`."""
        operands = self.operands
        head_size = self.sizes.value_size
        lane_count = self.lane_count
        inverse_rms = 1.0 / sqrt(
            self.dot(raw_output, raw_output, head_size) / head_size + operands.eps
        )
        for i in self.thread_group.columns(head_size):
            z = operands.z.at(token_index, head * head_size + i).load(lane_count)
            gate = fast_sigmoid(z) if self.sizes.use_sigmoid_gate else fast_silu(z)
            normalized_output = (
                (raw_output + i).load(lane_count)
                * inverse_rms
                * (self.norm_weight + i).load(lane_count)
            )
            operands.out[token_index, head * head_size + i] = normalized_output * gate
