"""The comparison order of argmax, shared by all kernels so that all devices agree.

A candidate is an index and a sort key: an int32 with the same order as its float, where -0 equals 0
and NaN is the minimum or the maximum. This avoids float comparisons with NaN, whose results WGSL
does not guarantee.
"""

from typing import Literal, NamedTuple

from quantlane.lang import Value, Variable, as_value, i32, select

INT32_MAX = 2**31 - 1
INT32_MIN = -(2**31)
_INFINITY_BITS = 0x7F800000


class ArgmaxOrder(NamedTuple):
    select_last_index: bool  # on ties, select the last index instead of the first
    nan_policy: Literal["propagate", "ignore"]

    @property
    def nan_sort_key(self) -> int:
        return INT32_MIN if self.nan_policy == "ignore" else INT32_MAX

    def to_sort_key(self, x: Value) -> Value:
        bits = x.bitcast(i32)
        magnitude = bits & INT32_MAX
        return select(
            magnitude > _INFINITY_BITS, self.nan_sort_key, select(bits < 0, -magnitude, magnitude)
        )


class RunningMax:
    """The largest sort key so far and its index, per lane."""

    def __init__(self, order: ArgmaxOrder, lane_count: int = 1) -> None:
        self.order = order
        self.sort_key = Variable(INT32_MIN, i32.x(lane_count))
        self.index = Variable(0, i32.x(lane_count))

    def update_in_order(self, sort_key: Value, index: Value) -> None:
        """Update with a candidate whose `index` is not below that of any previous candidate."""
        self._update_if(
            sort_key >= self.sort_key if self.order.select_last_index else sort_key > self.sort_key,
            sort_key,
            index,
        )

    def merge_candidate(self, sort_key: Value, index: Value) -> None:
        """Update with a candidate at any `index`, breaking ties by comparing indices."""
        is_preferred_index = (
            index > self.index if self.order.select_last_index else index < self.index
        )
        self._update_if(
            (sort_key > self.sort_key) | (sort_key == self.sort_key) & is_preferred_index,
            sort_key,
            index,
        )

    def get_index(self) -> Value:
        if self.order.nan_policy == "propagate":
            return self.index.get()
        return select(self.sort_key == self.order.nan_sort_key, 0, self.index)

    def _update_if(self, should_update: Value, sort_key: Value, index: Value) -> None:
        self.sort_key.set(select(should_update, sort_key, self.sort_key))
        self.index.set(select(should_update, as_value(index, self.index.type), self.index))
