"""The interface of draft proposers. The model runner calls its proposer for draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from quantlane.arrays import Array
from quantlane.engine.interface import ScheduledRequest, SchedulerOutput
from quantlane.engine.runner.graphs import GraphBuffers
from quantlane.engine.spec_decode.policy import DraftProfile
from quantlane.models.forward_context import ForwardContext


class DraftProposer(ABC):
    profile = DraftProfile()
    needs_hidden_states = False  # whether `process_hidden_states` needs every token's hidden state

    @abstractmethod
    def propose_drafts(self, requests: Sequence[ScheduledRequest]) -> list[list[int]]:
        """Return `request.draft_length` tokens for each request. Each length is at least 1."""

    def process_hidden_states(  # noqa: B027
        self, token_ids: Array, hidden: Array, context: ForwardContext
    ) -> None:
        """Launch work on the target model's last hidden states, in the graph of every step."""

    def commit_accepted(  # noqa: B027
        self, step: SchedulerOutput, accepted_counts: Sequence[int], buffers: GraphBuffers
    ) -> None:
        """Update the proposer's state after `step` has verified its drafts."""

    def reset_after_fork(self, was_stepping: bool) -> None:  # noqa: B027
        """In a forked child, reset the state that the parent's engine thread was using."""
