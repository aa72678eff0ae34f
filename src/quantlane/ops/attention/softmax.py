"""The base-2 online softmax that all attention kernels use."""

import math
from collections.abc import Sequence

from quantlane.lang import (
    Number,
    Value,
    Variable,
    as_value,
    f32,
    fast_log,
    fma,
    i32,
    maximum,
    target,
    total,
)
from quantlane.lang.gpu.targets import gpu

LOG2_E = math.log2(math.e)
INITIAL_MAX = -1e30  # finite, so that subtracting the running maximum never gives NaN
MASKED_SCORE = 2 * INITIAL_MAX  # a masked score's probability underflows to exactly 0
MIN_EXP_SUM = 1e-30  # avoids 0 / 0 when the sparse mask excludes every key of a split
# Polynomial for 2^x on [-1/2, 1/2], with a relative error below 2e-7.
_EXP2_COEFFICIENTS = 1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727


class OnlineSoftmax:
    """The running maximum of a row of scores, and this thread's partial sum of exponentials.

    On the CPU, `running_max` and `exp_sum` may each be a vector, whose lanes are separate rows or
    partial sums of one row.
    """

    def __init__(self, running_max: Number = INITIAL_MAX, exp_sum: Number = 0.0) -> None:
        self.running_max = Variable(running_max)
        self.exp_sum = Variable(exp_sum)

    def update_max(self, block_max: Value) -> Value:
        """Update the running maximum and return the factor that rescales the accumulators."""
        new_max = maximum(self.running_max, block_max)
        rescale_factor = _exp2(self.running_max - new_max)
        self.running_max.set(new_max)
        self.exp_sum *= rescale_factor
        return rescale_factor

    def compute_probabilities(
        self, scores: Sequence[Value], scale: Value | None = None
    ) -> list[Value]:
        """Return exp2(score * scale - running_max) for each score, and add them to `exp_sum`.

        The optional `scale` is fused into the subtraction as an FMA.
        """
        shifted_scores = [
            x - self.running_max if scale is None else fma(x, scale, -self.running_max)
            for x in scores
        ]
        probabilities = [_exp2(x) for x in shifted_scores]
        self.exp_sum += total(probabilities)
        return probabilities

    def compute_lse(self, total_exp_sum: Value) -> Value:
        """Return the base-2 log-sum-exp of the row, which the merge kernel uses as its weight."""
        return fma(fast_log(total_exp_sum), LOG2_E, self.running_max)


def _exp2(x: Value) -> Value:
    """Return 2^x for x <= 0, and exactly 0 for x <= -127.

    The restricted domain makes this function a third cheaper than `fast_exp` on the CPU.
    """
    if target().is_gpu:
        return gpu().exp2(x)
    x = maximum(-127.0, x)
    biased_exponent = x + (1.5 * 2**23 + 127)  # rounds x + 127 into the low mantissa bits
    fraction = x - (biased_exponent - (1.5 * 2**23 + 127))
    polynomial = as_value(_EXP2_COEFFICIENTS[-1], x.type)
    for coefficient in _EXP2_COEFFICIENTS[-2::-1]:
        polynomial = fma(polynomial, fraction, coefficient)
    return polynomial * (biased_exponent.bitcast(i32) << 23).bitcast(f32)
