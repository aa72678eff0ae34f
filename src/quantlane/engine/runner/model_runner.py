"""Executes scheduled steps on the device, with one upload, one graph and one download each."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.devices import Device
from quantlane.devices.buffers import MemoryPool
from quantlane.engine.config import EngineConfig
from quantlane.engine.interface import LogitsEdits, RunnerOutput, SchedulerOutput
from quantlane.engine.kv_cache.page_pool import get_common_prefix_length
from quantlane.engine.kv_cache.storage import KVCacheStorage
from quantlane.engine.memory_budget import MemoryBudget
from quantlane.engine.runner.graphs import GraphBuffers, StepGraphs
from quantlane.engine.runner.inputs import BatchDescriptor, StepInputs, round_up_to_bucket
from quantlane.engine.runner.sampler import apply_logits_edits
from quantlane.engine.runner.scoring import SCORING_CHUNK_SIZE, score_prompts
from quantlane.engine.spec_decode.proposer import DraftProposer
from quantlane.models.decoder import Decoder
from quantlane.ops import sequence_state
from quantlane.ops.matmul.lora_update import NO_ADAPTER
from quantlane.ops.sampling.logits import compute_logprobs
from quantlane.ops.sampling.sampler import sample_tokens

# At this many tokens matmuls use split-K, whose scratch differs from that of a full chunk.
_SPLIT_K_TOKEN_COUNT = 64


class ForwardPass(NamedTuple):
    """A step whose graph has been launched, and which `ModelRunner.sample` completes."""

    step: SchedulerOutput
    draft_tokens: Sequence[Sequence[int]]  # for each request
    descriptor: BatchDescriptor
    buffers: GraphBuffers
    prompt_logprobs: dict[int, np.ndarray]


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        storage: KVCacheStorage,
        graphs: StepGraphs,
        config: EngineConfig,
        memory_budget: MemoryBudget,
        proposer: DraftProposer | None = None,
    ) -> None:
        self.proposer = proposer
        self._decoder = decoder
        self._device = decoder.device
        self._storage = storage
        self._graphs = graphs
        self._max_batch = config.max_batch
        self._token_budget = config.token_budget
        self._memory_budget = memory_budget
        max_row_count = max(config.max_batch, config.token_budget)
        self._sampled_tokens = empty((max_row_count,), np.int32, self._device, persistent=True)
        self._has_recorded_decode = False

    def execute(self, step: SchedulerOutput) -> ForwardPass:
        """Apply the step's cache operations, propose its drafts, and launch the model."""
        if step.pool_sizes != self._storage.pool_sizes:
            self._graphs.cache.clear()  # first, since the graphs keep the old arrays alive
            self._storage.resize_pools(step.pool_sizes)
        self._storage.copy_pages(step.page_copies)
        draft_tokens = self._propose_drafts(step)
        for device in self._memory_budget.workspace_bytes:
            device.pool.trim(self.transient_bytes)
        descriptor = self._describe_batch(step)
        if not self._has_recorded_decode and step.has_sampling and self._device.compiles_async:
            self._has_recorded_decode = True  # so that decode kernels compile during prefill
            decode_descriptor = BatchDescriptor.for_decode(1)._replace(
                has_in_graph_sampling=descriptor.has_in_graph_sampling, has_lora=descriptor.has_lora
            )
            self._graphs.get_or_record(decode_descriptor, self._forward)
        buffers = self._graphs.replay(descriptor, self._forward, step, draft_tokens)
        prompt_logprobs = score_prompts(self._decoder, step, buffers) if step.has_scoring else {}
        return ForwardPass(step, draft_tokens, descriptor, buffers, prompt_logprobs)

    def sample(
        self, forward_pass: ForwardPass, logits_edits: LogitsEdits
    ) -> Callable[[], RunnerOutput]:
        """Launch sampling and its download. Return a function that waits for the results."""
        step, draft_tokens, descriptor, buffers, prompt_logprobs = forward_pass
        logits = buffers.logits
        if logits is not None and not descriptor.has_in_graph_sampling:
            self._sample_tokens(apply_logits_edits(logits, logits_edits), buffers.inputs)
        fetch_logprobs = self._launch_logprobs(step, logits)
        download_bytes = 4 * max(descriptor.logits_row_count, 1)
        fetch_tokens = self._device.read_later(self._sampled_tokens.buffer, 0, download_bytes)

        def fetch_output() -> RunnerOutput:
            logprob_table = fetch_logprobs and fetch_logprobs()
            row_tokens = fetch_tokens().view(np.int32).tolist()
            output = RunnerOutput([], {}, prompt_logprobs)
            for index, (request, row) in enumerate(zip(step.requests, step.logits_rows)):
                tokens = row_tokens[row : row + len(request.random_values)]
                if request.draft_length:
                    del tokens[get_common_prefix_length(draft_tokens[index], tokens) + 1 :]
                output.sampled_token_ids.append(tokens)
                if logprob_table is not None:
                    output.logprobs[index] = logprob_table[row : row + len(tokens)]
            if self.proposer and step.has_drafts:
                accepted_counts = [len(tokens) - 1 for tokens in output.sampled_token_ids]
                self.proposer.commit_accepted(step, accepted_counts, buffers)
            return output

        return fetch_output

    def cancel_cache_growth(self) -> list[int]:
        """Drop the reservations that no step has allocated, and return the actual pool sizes."""
        self._storage.cancel_reservations()
        return self._storage.pool_sizes

    def reset_after_fork(self, was_stepping: bool) -> None:
        self._graphs.cache.reset_locks()
        if self.proposer:
            self.proposer.reset_after_fork(was_stepping)

    def compile_graphs(self) -> None:
        """Record the graphs of all batch sizes, which compiles their kernels and runs nothing."""
        bucket_sizes = {*range(1, 17), *map(round_up_to_bucket, range(1, self._token_budget + 1))}
        descriptors = []
        for token_count in sorted(bucket_sizes):
            if token_count <= self._max_batch:
                descriptors.append(BatchDescriptor.for_decode(token_count))
            if 1 < token_count <= self._token_budget:
                for sequence_count in {1, min(4, self._max_batch)}:
                    descriptors.append(BatchDescriptor.for_prefill(token_count, sequence_count))
        descriptors = [
            descriptor._replace(has_lora=has_lora)
            for descriptor, has_lora in product(descriptors, {False, self._has_adapters})
        ]
        self._storage.compile_copy_kernels()
        if self._device.compiles_async:  # start all compilations before waiting for any
            for descriptor in descriptors:
                self._graphs.get_or_record(descriptor, self._forward)
        for descriptor in descriptors:
            replay_graph, _ = self._graphs.get_or_record(descriptor, self._forward)
            replay_graph.prepare()

    def record_common_graphs(self) -> None:
        """Record a full prefill chunk and a single decode token. Most steps share their kernels."""
        prefill_descriptor = BatchDescriptor.for_prefill(self._token_budget, 1)
        for descriptor in prefill_descriptor, BatchDescriptor.for_decode(1):
            self._graphs.get_or_record(descriptor, self._forward)

    def measure_workspace_bytes(self, draft_token_budget: int) -> Counter[Device]:
        """Record the largest step of each type, and return the scratch that they need together."""
        full_prefill = BatchDescriptor.for_prefill(self._token_budget, self._max_batch)
        descriptors = [
            full_prefill._replace(has_prompt_scores=True),
            BatchDescriptor.for_prefill(min(self._token_budget, _SPLIT_K_TOKEN_COUNT), 1),
            BatchDescriptor.for_decode(self._max_batch),
            BatchDescriptor.for_decode(1),
        ]
        if draft_token_budget:
            draft_step = BatchDescriptor.for_prefill(draft_token_budget, self._max_batch)
            descriptors.append(
                draft_step._replace(logits_row_count=draft_token_budget, has_drafts=True)
            )
        graphs = StepGraphs(self._decoder, self._storage, workspace_limits={})
        for descriptor in descriptors:
            graphs.get_or_record(descriptor._replace(has_lora=self._has_adapters), self._forward)
        return Counter(graphs.cache.scratch_bytes)

    @property
    def transient_bytes(self) -> int:
        """The largest allocation outside graphs: logits that are scored or edited."""
        logits_row_count = max(min(SCORING_CHUNK_SIZE, self._token_budget), self._max_batch)
        return MemoryPool.get_size_class(4 * logits_row_count * self._decoder.vocab_size)

    @property
    def _has_adapters(self) -> bool:
        return bool(self._decoder.lora_manager.names)

    def _propose_drafts(self, step: SchedulerOutput) -> list[Sequence[int]]:
        if not (self.proposer and step.has_drafts):
            return [()] * len(step.requests)
        drafting_requests = [request for request in step.requests if request.draft_length]
        drafts = iter(self.proposer.propose_drafts(drafting_requests))
        return [next(drafts) if request.draft_length else () for request in step.requests]

    def _describe_batch(self, step: SchedulerOutput) -> BatchDescriptor:
        """Return the step's graph key. On a GPU, padding costs less than recording more graphs."""
        requests = step.requests
        token_count = step.token_offsets[-1]
        sequence_count = len(requests)
        is_decode = all(request.token_count == 1 for request in requests)
        if self._device.target.is_gpu and is_decode:
            token_count = sequence_count = min(round_up_to_bucket(token_count), self._max_batch)
        elif self._device.target.is_gpu:
            token_count = max(min(round_up_to_bucket(token_count), self._token_budget), token_count)
            next_power_of_four = 4 ** math.ceil(math.log2(sequence_count) / 2)
            sequence_count = min(next_power_of_four, self._max_batch)
        logits_row_count = token_count if step.has_drafts else sequence_count
        return BatchDescriptor(
            token_count,
            sequence_count,
            is_decode,
            logits_row_count if step.has_sampling else 0,
            has_in_graph_sampling=not any(request.has_logits_processors for request in requests),
            has_drafts=step.has_drafts,
            has_prompt_scores=step.has_scoring and not is_decode,
            has_lora=any(request.lora_id != NO_ADAPTER for request in requests),
        )

    def _forward(
        self, descriptor: BatchDescriptor, inputs: StepInputs
    ) -> tuple[Array, Array | None]:
        saved_hidden = self._storage.last_hidden_states
        # If every prompt is fully cached, there are no tokens and `hidden` is never read.
        hidden = self._run_decoder(descriptor, inputs) if descriptor.token_count else saved_hidden
        last_hidden = sequence_state.update_last_hidden(hidden, inputs.batch, saved_hidden)
        if not descriptor.logits_row_count:
            return hidden, None
        if descriptor.has_drafts:
            logits = self._decoder.compute_logits(hidden, inputs.token_lora_ids)
        else:
            logits = self._decoder.compute_logits(last_hidden, inputs.sequence_lora_ids)
        if descriptor.has_in_graph_sampling:
            self._sample_tokens(logits, inputs)
        return hidden, logits

    def _run_decoder(self, descriptor: BatchDescriptor, inputs: StepInputs) -> Array:
        storage = self._storage
        tokens = sequence_state.resolve_tokens(inputs.tokens, inputs.batch, storage.last_tokens)
        needs_all_tokens = (
            descriptor.has_prompt_scores
            or descriptor.has_drafts
            or descriptor.has_lora
            or (self.proposer and self.proposer.needs_hidden_states)
        )
        ngram_table = self._decoder.ngram_table
        context = storage.build_forward_context(
            inputs.batch, inputs.page_tables, inputs.token_lora_ids
        )._replace(
            last_token_only=not needs_all_tokens,
            per_layer_inputs=inputs.add_ngram_input(ngram_table) if ngram_table else None,
        )
        hidden = self._decoder.forward(tokens, context)
        if self.proposer:
            self.proposer.process_hidden_states(tokens, hidden, context)
        return hidden

    def _sample_tokens(self, logits: Array, inputs: StepInputs) -> None:
        last_tokens = self._storage.last_tokens
        sample_tokens(logits, inputs.sampling_metadata, last_tokens, self._sampled_tokens)

    def _launch_logprobs(
        self, step: SchedulerOutput, logits: Array | None
    ) -> Callable[[], np.ndarray] | None:
        """Launch `compute_logprobs` if requested. Return a function that waits for the result."""
        top_counts = [
            request.sampling_params.logprobs
            for request in step.requests
            if request.sampling_params.logprobs is not None and request.random_values
        ]
        if logits is None or not top_counts:
            return None
        table = compute_logprobs(logits, self._sampled_tokens, max(top_counts))
        fetch_table = table.device.read_later(table.buffer, 0, table.nbytes)
        return lambda: fetch_table().view(np.float32).reshape(table.shape)
