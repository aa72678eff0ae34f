"""Records a graph for each batch descriptor, and replays it with a step's inputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from quantlane.arrays import Array
from quantlane.devices import Device
from quantlane.devices.graph_cache import GraphCache, LazyReplay
from quantlane.engine.interface import SchedulerOutput
from quantlane.engine.kv_cache.storage import KVCacheStorage
from quantlane.engine.runner.inputs import BatchDescriptor, StepInputs
from quantlane.models.decoder import Decoder

# Launches a step's operations, and returns its hidden states and its logits, if any.
type ForwardFunction = Callable[[BatchDescriptor, StepInputs], tuple[Array, Array | None]]


class GraphBuffers(NamedTuple):
    """A graph's inputs and outputs. The outputs are valid until another graph is replayed."""

    inputs: StepInputs
    hidden: Array
    logits: Array | None


class StepGraphs:
    def __init__(
        self, decoder: Decoder, storage: KVCacheStorage, workspace_limits: Mapping[Device, float]
    ) -> None:
        self.cache = GraphCache[GraphBuffers](decoder.placement.active_devices, workspace_limits)
        self._storage = storage
        self._device = decoder.device

    def get_or_record(
        self, descriptor: BatchDescriptor, forward: ForwardFunction
    ) -> tuple[LazyReplay, GraphBuffers]:
        return self.cache.get_or_record(descriptor, partial(self._trace_graph, descriptor, forward))

    def replay(
        self,
        descriptor: BatchDescriptor,
        forward: ForwardFunction,
        step: SchedulerOutput,
        draft_tokens: Sequence[Sequence[int]],
    ) -> GraphBuffers:
        replay_graph, buffers = self.get_or_record(descriptor, forward)
        buffers.inputs.upload(step, draft_tokens, self._storage.last_tokens)
        replay_graph()
        return buffers

    def _trace_graph(self, descriptor: BatchDescriptor, forward: ForwardFunction) -> GraphBuffers:
        inputs = StepInputs(descriptor, self._storage.state_spec, self._device)
        hidden, logits = forward(descriptor, inputs)
        logits_alias = None if logits is None else logits.get_graph_alias()
        return GraphBuffers(inputs, hidden.get_graph_alias(), logits_alias)
