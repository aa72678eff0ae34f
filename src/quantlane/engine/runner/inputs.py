"""The inputs of a step's graph, and their upload from the host."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.devices import Device
from quantlane.engine.interface import SchedulerOutput
from quantlane.engine.runner.sampler import build_sampling_metadata
from quantlane.lang import ceil_div
from quantlane.models.forward_context import ModelStateSpec
from quantlane.models.layers.ngram_embedding import NgramTable
from quantlane.ops.attention import PAGE_SIZE
from quantlane.ops.batch import Batch
from quantlane.ops.matmul.lora_update import NO_ADAPTER
from quantlane.ops.sampling.sampler import SamplingMetadata
from quantlane.ops.sequence_state import PLACEHOLDER_TOKEN

_SAMPLING_METADATA_WORDS = 8  # a `SamplingMetadata`, padded
_GREEDY_METADATA = SamplingMetadata()


class BatchDescriptor(NamedTuple):
    """The key of a step's graph. Counts include padding."""

    token_count: int
    sequence_count: int
    is_decode: bool  # every sequence has one token
    logits_row_count: int
    has_in_graph_sampling: bool = True  # otherwise sampling waits for the host's logits edits
    has_drafts: bool = False  # every token has logits, not only each sequence's last
    has_prompt_scores: bool = False  # the logits of any token may be computed after the graph
    has_lora: bool = False
    mtp_stage: int = 0  # only the MTP layer runs: 1 for a draft's first token, 2 for later ones

    @staticmethod
    def for_decode(sequence_count: int) -> "BatchDescriptor":
        return BatchDescriptor(sequence_count, sequence_count, True, sequence_count)

    @staticmethod
    def for_prefill(token_count: int, sequence_count: int) -> "BatchDescriptor":
        return BatchDescriptor(token_count, sequence_count, False, sequence_count)


class _InputFields[T](NamedTuple):
    """The fields of the input buffer, in order. Page tables come last, since few rows are used."""

    sequences: T
    token_to_sequence: T
    mean_length: T
    tokens: T
    sampling_metadata: T
    token_lora_ids: T
    sequence_lora_ids: T
    page_tables: T


class StepInputs:
    """All inputs of one graph, in one buffer, so that a step needs one upload."""

    def __init__(
        self, descriptor: BatchDescriptor, state_spec: ModelStateSpec, device: Device
    ) -> None:
        sequence_count = descriptor.sequence_count
        token_count = descriptor.token_count
        pool_count = len(state_spec.window_sizes)
        max_page_count = ceil_div(state_spec.context_length, PAGE_SIZE)
        shapes = _InputFields[tuple[int, ...]](
            sequences=(sequence_count, 4),
            token_to_sequence=(token_count,),
            mean_length=(1,),
            tokens=(token_count,),
            sampling_metadata=(max(descriptor.logits_row_count, 1), _SAMPLING_METADATA_WORDS),
            token_lora_ids=(token_count * descriptor.has_lora,),
            sequence_lora_ids=(sequence_count * descriptor.has_lora,),
            page_tables=(max_page_count, pool_count, align_word_count(sequence_count)),
        )
        field_sizes = [align_word_count(math.prod(shape)) for shape in shapes]
        *field_offsets, word_count = accumulate(field_sizes, initial=0)
        self._page_table_offset = field_offsets[-1]
        self._host_buffer = np.zeros(word_count, np.int32)
        self._device_buffer = empty((word_count,), np.int32, device, persistent=True)

        def split_fields(buffer: Any) -> _InputFields[Any]:
            return _InputFields._make(
                buffer[offset:][: math.prod(shape)].reshape(*shape)
                for offset, shape in zip(field_offsets, shapes)
            )

        self._host: _InputFields[np.ndarray] = split_fields(self._host_buffer)
        self._host_batch = Batch(*self._host[:3], descriptor.is_decode)
        host_metadata = self._host.sampling_metadata.view(np.float32)
        self._host_sampling_metadata = host_metadata[:, : len(SamplingMetadata._fields)]

        fields: _InputFields[Array] = split_fields(self._device_buffer)
        self.batch = Batch(*fields[:3], descriptor.is_decode)
        self.tokens = fields.tokens
        device_metadata = fields.sampling_metadata.view(np.float32)
        self.sampling_metadata = device_metadata.reshape(-1, _SAMPLING_METADATA_WORDS)
        self.token_lora_ids = fields.token_lora_ids if descriptor.has_lora else None
        self.sequence_lora_ids = fields.sequence_lora_ids if descriptor.has_lora else None
        self.page_tables = [fields.page_tables[:, i, :sequence_count] for i in range(pool_count)]
        self._ngram_inputs: tuple[NgramTable, Array] | None = None

    def add_ngram_input(self, table: NgramTable) -> Array:
        """Return a buffer that `upload` fills with the n-gram embeddings of the step's tokens."""
        shape = len(self.tokens), table.embedding_dim
        embeddings = empty(shape, np.float32, self.tokens.device, persistent=True)
        self._ngram_inputs = table, embeddings
        return embeddings

    def upload(
        self, step: SchedulerOutput, draft_tokens: Sequence[Sequence[int]], last_tokens: Array
    ) -> None:
        host = self._host
        requests = step.requests
        self._host_batch.fill_metadata(
            [
                (request.token_count, request.start_position, request.state_index)
                for request in requests
            ]
        )
        sampling_metadata = [_GREEDY_METADATA] * len(self._host_sampling_metadata)
        max_page_count = 0
        for index, request in enumerate(requests):
            start_position = request.start_position
            tokens = request.token_ids[start_position : start_position + request.token_count]
            tokens.extend(draft_tokens[index])
            token_range = slice(step.token_offsets[index], step.token_offsets[index + 1])
            host.tokens[token_range] = tokens or PLACEHOLDER_TOKEN
            for pool_index, page_table in enumerate(request.page_tables):
                host.page_tables[: len(page_table), pool_index, index] = page_table
                max_page_count = max(max_page_count, len(page_table))
            # With drafts, the host selects the last token, so the device does not store it.
            state_index = _GREEDY_METADATA.state_index if step.has_drafts else request.state_index
            for row, random_value in enumerate(request.random_values, step.logits_rows[index]):
                sampling_metadata[row] = build_sampling_metadata(
                    request.sampling_params, state_index, random_value
                )
        host.tokens[step.token_offsets[-1] :] = 0
        self._host_sampling_metadata[:] = sampling_metadata
        if self.token_lora_ids is not None:
            host.sequence_lora_ids[:] = NO_ADAPTER
            host.sequence_lora_ids[: len(requests)] = [request.lora_id for request in requests]
            host.token_lora_ids[:] = host.sequence_lora_ids[host.token_to_sequence]
        used_word_count = self._page_table_offset + max_page_count * host.page_tables[0].size
        used_bytes = self._host_buffer[:used_word_count].view(np.uint8)
        self._device_buffer.device.write(self._device_buffer.buffer, 0, used_bytes)
        if self._ngram_inputs:
            self._upload_ngrams(step, last_tokens, *self._ngram_inputs)

    def _upload_ngrams(
        self, step: SchedulerOutput, last_tokens: Array, table: NgramTable, out: Array
    ) -> None:
        """Look up the embeddings on the host, which must wait for a token that is in flight."""
        embeddings = np.zeros(out.shape, np.float32)
        sampled_tokens = np.asarray(last_tokens) if PLACEHOLDER_TOKEN in self._host.tokens else None
        for request, token_offset in zip(step.requests, step.token_offsets):
            if not request.token_count:
                continue
            token_range = slice(token_offset, token_offset + request.token_count)
            tokens = self._host.tokens[token_range].tolist()
            if sampled_tokens is not None and tokens == [PLACEHOLDER_TOKEN]:
                tokens = [max(sampled_tokens[request.state_index], 0)]  # may be `INVALID_TOKEN`
            history_start = max(request.start_position - table.history_length, 0)
            history = request.token_ids[history_start : request.start_position]
            embeddings[token_range] = table.lookup_embeddings(history, tokens)
        out.fill_from(embeddings)


def align_word_count(word_count: int) -> int:
    """Round up to 16 bytes. Kernels are specialized on alignment, which must be constant."""
    return word_count + -word_count % 4


def round_up_to_bucket(size: int) -> int:
    """Round up to one of four sizes per power of two, so that few graphs cover all batches."""
    granularity = 1 << max(size.bit_length() - 3, 0)
    return size + -size % granularity
