"""The log-probabilities that a request collects, of its output or of its prompt."""

from dataclasses import dataclass, field

import numpy as np

from quantlane.engine.interface import ScoringSpan

MAX_TOP_LOGPROBS = 100  # each alternative costs a pass over the vocabulary


@dataclass
class Logprobs:
    """The log-probabilities of consecutive tokens, each with its `top_count` best alternatives."""

    top_count: int
    token_logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)

    def store_rows(self, token_index: int, logprob_table: np.ndarray) -> None:
        """Replace the entries from `token_index` on with rows of `compute_logprobs`."""
        rows = logprob_table[:, : 1 + self.top_count].tolist()
        self.token_logprobs[token_index:] = [row[0][1] for row in rows]
        self.top_logprobs[token_index:] = [
            {int(token_id): logprob for token_id, logprob in row[1:]} for row in rows
        ]


def slice_logprobs(
    logprobs: Logprobs | None, start_index: int, token_count: int
) -> tuple[list[float] | None, list[dict[int, float]] | None]:
    """Return `token_logprobs` and `top_logprobs` of a token range, or None if not requested."""
    if logprobs is None:
        return None, None
    token_range = slice(start_index, start_index + token_count)
    return logprobs.token_logprobs[token_range], logprobs.top_logprobs[token_range]


@dataclass(eq=False)
class PromptScores:
    """Collects a result for each prompt position in a range, in order."""

    start_position: int
    stop_position: int
    logprobs: Logprobs | None = None  # the log-probability of the token after each position
    logits: np.ndarray | None = None  # if set, receives the raw logits of each position
    scored_count: int = 0

    @property
    def unscored_positions(self) -> range:
        return range(self.start_position + self.scored_count, self.stop_position)

    def get_span(self, start_position: int, token_count: int) -> ScoringSpan:
        """Return the unscored positions in `[start_position, start_position + token_count)`."""
        positions = range(
            max(start_position, self.unscored_positions.start),
            min(start_position + token_count, self.stop_position),
        )
        if self.logprobs:
            return ScoringSpan(positions, self.logprobs.top_count)
        assert self.logits is not None
        return ScoringSpan(positions, 0, self.logits[self.scored_count :][: len(positions)])

    def commit_span(self, span: ScoringSpan, logprob_table: np.ndarray | None) -> None:
        if self.logprobs and logprob_table is not None:
            self.logprobs.store_rows(self.scored_count, logprob_table)
        self.scored_count += len(span.positions)
