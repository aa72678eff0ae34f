"""Runs batches of whole sequences for embedding and reranking. No KV cache outlives a step."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.devices import Device
from quantlane.devices.graph_cache import GraphCache
from quantlane.engine.runner.inputs import align_word_count, round_up_to_bucket
from quantlane.lang import ceil_div
from quantlane.models.decoder import Decoder
from quantlane.models.forward_context import ForwardContext, ModelStateSpec, StateStorage
from quantlane.models.rope import Rope
from quantlane.ops.attention import PAGE_SIZE, RopeCache
from quantlane.ops.attention.cpu.short_sequences import MAX_SHORT_PAGE_COUNT
from quantlane.ops.batch import Batch
from quantlane.ops.pooling import Pooling
from quantlane.text.pooling_inputs import PoolingInput


class _PoolingBatchDescriptor(NamedTuple):
    """The key of a step's graph. Counts include padding."""

    token_count: int
    sequence_count: int
    max_page_count: int  # of one sequence
    pooling: Pooling


class _PoolingStepInputs:
    def __init__(self, descriptor: _PoolingBatchDescriptor, device: Device) -> None:
        shapes = (
            (descriptor.sequence_count, 4),
            (descriptor.token_count,),
            (1,),
            (descriptor.token_count,),
            (descriptor.max_page_count, align_word_count(descriptor.sequence_count)),
        )
        self._host_arrays = [np.zeros(shape, np.int32) for shape in shapes]
        self._device_arrays = [empty(shape, np.int32, device, persistent=True) for shape in shapes]
        sequences, token_to_sequence, mean_length, self.tokens, page_table = self._device_arrays
        self.batch = Batch(sequences, token_to_sequence, mean_length, is_decode=False)
        self.page_table = page_table[:, : descriptor.sequence_count]

    def upload(self, pooling_inputs: Sequence[PoolingInput]) -> None:
        sequences, token_to_sequence, mean_length, tokens, page_table = self._host_arrays
        batch = Batch(sequences, token_to_sequence, mean_length, is_decode=False)
        # There are no states here, so the state index carries the first segment's length.
        batch.fill_metadata(
            [(len(ids), 0, segment_length) for ids, segment_length in pooling_inputs]
        )
        token_ids = list(chain.from_iterable(ids for ids, _ in pooling_inputs))
        tokens[: len(token_ids)] = token_ids
        page_counts = ceil_div(np.array([len(ids) for ids, _ in pooling_inputs]), PAGE_SIZE)
        page_ends = np.cumsum(page_counts)
        page_ids = page_ends - page_counts + np.arange(len(page_table))[:, None]
        page_table[:, : len(pooling_inputs)] = np.minimum(page_ids, page_ends - 1)
        for device_array, host_array in zip(self._device_arrays, self._host_arrays):
            device_array.fill_from(host_array)


class PoolingRunner:
    """Only one thread at a time may use an instance."""

    def __init__(
        self,
        decoder: Decoder,
        state_spec: ModelStateSpec,
        rope_caches: dict[Device, dict[Rope, RopeCache]],
        workspace_limits: Mapping[Device, float],
    ) -> None:
        self._decoder = decoder
        self._state_spec = state_spec
        self._rope_caches = rope_caches
        self.graph_cache = GraphCache[tuple[_PoolingStepInputs, Array]](
            decoder.placement.active_devices, workspace_limits
        )

    def run_batch(self, pooling_inputs: Sequence[PoolingInput], pooling: Pooling) -> np.ndarray:
        """Return the pooler's output for each input."""
        sequence_lengths = [len(pooling_input.token_ids) for pooling_input in pooling_inputs]
        max_page_count = MAX_SHORT_PAGE_COUNT
        if max(sequence_lengths) > max_page_count * PAGE_SIZE:
            max_page_count = ceil_div(self._state_spec.context_length, PAGE_SIZE)
        descriptor = _PoolingBatchDescriptor(
            round_up_to_bucket(sum(sequence_lengths)),
            round_up_to_bucket(len(pooling_inputs)),
            max_page_count,
            pooling,
        )
        replay_graph, (inputs, results) = self.graph_cache.get_or_record(
            descriptor, partial(self._trace_graph, descriptor)
        )
        inputs.upload(pooling_inputs)
        replay_graph()
        return np.array(results[: len(pooling_inputs)])

    def _trace_graph(self, descriptor: _PoolingBatchDescriptor) -> tuple[_PoolingStepInputs, Array]:
        decoder = self._decoder
        inputs = _PoolingStepInputs(descriptor, decoder.device)
        page_count = descriptor.token_count // PAGE_SIZE + descriptor.sequence_count
        # No layer reads another's keys, so all layers with the same layout share one buffer.
        page_buffers: dict[object, Array] = {}
        kv_pages = {}
        for layer_index, (kv_head_count, layout, _) in self._state_spec.cache_layouts.items():
            device = decoder.placement.get_layer_device(layer_index)
            buffer_key = kv_head_count, layout, device
            if buffer_key not in page_buffers:
                shape = page_count, kv_head_count, layout.word_count
                page_buffers[buffer_key] = empty(shape, np.uint32, device)
            kv_pages[layer_index] = page_buffers[buffer_key]
        storage = StateStorage(self._rope_caches, kv_pages, {}, is_scratch=True)
        page_tables = [inputs.page_table] * len(self._state_spec.window_sizes)
        context = ForwardContext.from_storage(
            self._state_spec, inputs.batch, page_tables, storage, lora_indices=None
        )
        hidden = decoder.forward(inputs.tokens, context)
        assert decoder.pooler
        return inputs, decoder.pooler(hidden, inputs.batch, descriptor.pooling).get_graph_alias()
