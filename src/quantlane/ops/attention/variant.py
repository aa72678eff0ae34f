"""Attention variants: causal, sliding-window and block-sparse masks, softcap and sinks."""

from typing import Any, NamedTuple

from quantlane.lang import Index, Value, as_value, fast_exp, i32, maximum, minimum, select
from quantlane.ops.attention.softmax import LOG2_E, MASKED_SCORE
from quantlane.ops.batch import SequenceInfo

UNBOUNDED_WINDOW = 1 << 30


class KVRange(NamedTuple):
    """The half-open range [start, stop) of key positions."""

    start: Value
    stop: Value

    def mask_score(
        self, score: Value, position: Index, masked_score: float = MASKED_SCORE
    ) -> Value:
        key_position = as_value(position)
        return select(
            (key_position >= self.start.to(key_position.type))
            & (key_position < self.stop.to(key_position.type)),
            score,
            masked_score,
        )

    def contains_range(self, start: Value, length: int) -> Value:
        return (start >= self.start) & (start + length <= self.stop)

    def intersect_range(self, start: Value, length: Index) -> "KVRange":
        return KVRange(maximum(self.start, start), minimum(self.stop, start + length))


class Selection(NamedTuple):
    """A block-sparse attention mask over groups of `2 ** log2_group_size` consecutive keys."""

    mask_words: Any  # int32 [token, page]: one bit per group
    log2_group_size: Any

    def mask_score(
        self, score: Value, token_index: Value, page_index: Value, page_offset: Value
    ) -> Value:
        bit = (
            self.mask_words[token_index, page_index]
            >> (page_offset.to(i32) >> self.log2_group_size.to(i32))
            & 1
        )
        return select(bit != 0, score, MASKED_SCORE)


class Variant(NamedTuple):
    # Sliding window: a query attends to keys at a distance below `window_size`.
    window_size: Any = UNBOUNDED_WINDOW
    causal: bool = True  # if False, a query also attends to later keys of its sequence
    softcap: Any = None  # scores become softcap * tanh(score / softcap)
    sinks: Any = None  # f32 [heads]: one extra logit per head, with a zero value vector
    selection: Selection | None = None

    def get_kv_range(self, sequence: SequenceInfo, position: Value) -> KVRange:
        """Return the keys that the query at `position` attends to.

        Both bounds are non-decreasing in `position`.
        """
        start = maximum(position + 1 - self.window_size, 0)
        stop = position + 1
        if not self.causal:
            stop = minimum(
                position + self.window_size, sequence.start_position + sequence.query_length
            )
        return KVRange(start, stop)

    def apply_softcap(self, score: Value) -> Value:
        if self.softcap is None:
            return score
        cap: Value = self.softcap * LOG2_E
        return cap - 2.0 * cap / (1.0 + fast_exp(minimum(80.0, score * (2.0 / cap))))
