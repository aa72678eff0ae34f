"""Drafting with the model's multi-token prediction (MTP) layer, which shares its KV pages."""

from collections.abc import Sequence

import numpy as np

from quantlane.arrays import Array, asarray, copy_array, empty
from quantlane.engine.interface import ScheduledRequest, SchedulerOutput
from quantlane.engine.kv_cache.storage import KVCacheStorage
from quantlane.engine.runner.graphs import GraphBuffers, StepGraphs
from quantlane.engine.runner.inputs import BatchDescriptor, StepInputs
from quantlane.engine.spec_decode.policy import DraftProfile
from quantlane.engine.spec_decode.proposer import DraftProposer
from quantlane.models.decoder import Decoder
from quantlane.models.forward_context import ForwardContext
from quantlane.ops import sequence_state
from quantlane.ops.sampling.sampler import sample_tokens


class MTPProposer(DraftProposer):
    needs_hidden_states = True

    def __init__(
        self, decoder: Decoder, storage: KVCacheStorage, graphs: StepGraphs, max_batch: int
    ) -> None:
        assert decoder.mtp_head
        assert decoder.norm
        self.profile = DraftProfile(cost_per_token=decoder.mtp_head.step_time_fraction)
        self._mtp_head = decoder.mtp_head
        self._norm = decoder.norm
        self._storage = storage
        self._graphs = graphs
        self._device = device = decoder.device
        hidden_shape = max_batch, decoder.hidden_size
        self._draft_hidden_states = empty(hidden_shape, np.float32, device, persistent=True)
        self._draft_tokens = empty((max_batch,), np.int32, device, persistent=True)

    def propose_drafts(self, requests: Sequence[ScheduledRequest]) -> list[list[int]]:
        """Run the MTP layer once for each draft position. Its inputs stay on the device."""
        # Longest first, so that a request keeps its row as shorter drafts end.
        order = sorted(range(len(requests)), key=lambda index: -requests[index].draft_length)
        pending_reads = []
        for draft_index in range(requests[order[0]].draft_length):
            step = SchedulerOutput(
                [
                    _schedule_draft_token(requests[index], draft_index)
                    for index in order
                    if requests[index].draft_length > draft_index
                ]
            )
            descriptor = BatchDescriptor.for_decode(len(step.requests))
            descriptor = descriptor._replace(mtp_stage=2 if draft_index else 1)
            self._graphs.replay(descriptor, self._forward, step, [()] * len(step.requests))
            pending_reads.append(
                self._device.read_later(self._draft_tokens.buffer, 0, 4 * len(requests))
            )
        # Token 0 replaces `INVALID_TOKEN`.
        tokens = np.maximum([fetch_tokens().view(np.int32) for fetch_tokens in pending_reads], 0)
        return [
            tokens[: request.draft_length, row].tolist()
            for request, row in zip(requests, np.argsort(order))
        ]

    def process_hidden_states(
        self, token_ids: Array, hidden: Array, context: ForwardContext
    ) -> None:
        """Fill the MTP layer's KV cache for the step's tokens."""
        storage = self._storage
        # A rejection restores a recurrent model's whole state, `last_hidden_states` included.
        is_recurrent = bool(storage.state_spec.recurrent_state_shapes)
        saved_hidden = (
            storage.last_hidden_states if is_recurrent else storage.accepted_hidden_states
        )
        previous_hidden = sequence_state.gather_previous_hidden(hidden, context.batch, saved_hidden)
        self._mtp_head(token_ids, self._norm(previous_hidden), context)
        sequence_state.update_last_hidden(hidden, context.batch, storage.accepted_hidden_states)

    def commit_accepted(
        self, step: SchedulerOutput, accepted_counts: Sequence[int], buffers: GraphBuffers
    ) -> None:
        """Save the hidden state of each request's last accepted token, for the next draft."""
        sequences = []
        for request, offset, accepted_count in zip(
            step.requests, step.token_offsets, accepted_counts
        ):
            rejected_count = request.draft_length - accepted_count
            state_index = request.state_index
            if rejected_count and request.backup_state_index is not None:
                state_index = request.backup_state_index  # the request continues from its backup
            token_count = request.token_count - rejected_count
            sequences.append((offset, token_count, request.start_position, state_index))
        device_sequences = asarray(np.array(sequences, np.int32), self._device)
        batch = buffers.inputs.batch._replace(sequences=device_sequences)
        sequence_state.update_last_hidden(
            buffers.hidden, batch, self._storage.accepted_hidden_states
        )

    def _forward(self, descriptor: BatchDescriptor, inputs: StepInputs) -> tuple[Array, None]:
        storage = self._storage
        previous_hidden = draft_hidden = self._draft_hidden_states[: descriptor.token_count]
        if descriptor.mtp_stage == 1:
            previous_hidden = self._norm(
                sequence_state.gather_previous_hidden(
                    draft_hidden, inputs.batch, storage.accepted_hidden_states
                )
            )
        tokens = sequence_state.resolve_tokens(inputs.tokens, inputs.batch, storage.last_tokens)
        context = storage.build_forward_context(inputs.batch, inputs.page_tables, lora_indices=None)
        hidden = self._mtp_head(tokens, previous_hidden, context)
        copy_array(hidden, draft_hidden)
        logits = self._mtp_head.lm_head(hidden, lora_indices=None)
        sample_tokens(logits, inputs.sampling_metadata, storage.last_tokens, self._draft_tokens)
        return hidden, None


def _schedule_draft_token(request: ScheduledRequest, draft_index: int) -> ScheduledRequest:
    """Return the one-token step of the MTP layer that samples draft token `draft_index`."""
    return request._replace(
        start_position=len(request.token_ids) - 1 + draft_index,
        token_count=1,
        draft_length=0,
        random_values=[request.random_values[draft_index]],
    )
