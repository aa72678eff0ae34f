"""Loading of tiny models with an explicit placement, and tracking of their memory use."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import quantlane as ql
from quantlane.arrays.streaming import StreamedTensor
from quantlane.devices.cpu.device import CpuDevice
from quantlane.engine.config import EngineConfig
from quantlane.loading.builder import build_model
from quantlane.loading.plan import ModelSpec
from quantlane.models.weights.matrices import LazyMatrix
from quantlane.models.weights.placement import Placement
from quantlane.process import register_finalizer

SMALL_LOAD_OPTIONS = {"context": 128, "chunk": 64, "max_batch": 3}


@cache
def create_second_cpu():
    """Return a CPU device with separate memory, a substitute for a GPU that compiles faster."""
    device = CpuDevice()
    device.name = "other"
    return device


def match_all(matrix):
    return True


def load_split_model(
    path,
    *devices,
    split_layer=None,
    cpu_offloaded=None,
    streamed=None,
    disk_offloaded=None,
    adapters=None,
    expert_cache_fraction=0.0,
    **options,
):
    """Load a model whose offloaded matrices are selected by predicates on each `LazyMatrix`.

    Streamed matrices are copied to the GPU for prompts of at least 20 tokens, or 60 for experts.
    """
    options = SMALL_LOAD_OPTIONS | options
    options["token_budget"] = options.pop("chunk")
    predicates = {
        "cpu_offloaded": cpu_offloaded,
        "streamed": streamed,
        "disk_offloaded": disk_offloaded,
    }
    with ql.open_gguf(path) as file:
        placement = Placement.from_devices(*devices)
        plan = ModelSpec(file, EngineConfig(**options)).create_plan(placement)
        plan = plan.with_adapters(adapters) if adapters else plan
        offloadable_matrices = [
            matrix
            for matrix in plan.weights.matrices
            if type(matrix) is LazyMatrix and (matrix.is_expert_weight or len(matrix.shape) == 2)
        ]
        offloaded_names = {
            field: frozenset(matrix.name for matrix in filter(predicate, offloadable_matrices))
            for field, predicate in predicates.items()
            if predicate
        }
        config = plan.weights.config
        layer_boundaries = ()
        if split_layer is not None:
            layer_boundaries = min(split_layer, config.max_split_layer), len(config.layer_indices)
        placement = replace(
            placement,
            layer_boundaries=layer_boundaries,
            expert_cache_fraction=expert_cache_fraction,
            **offloaded_names,
        )
        plan = plan.spec.create_plan(placement)
        model = build_model(plan)
    for matrix in plan.weights.matrices:
        if isinstance(tensor := getattr(matrix, "tensor", None), StreamedTensor):
            tensor.staging.break_even_tokens = {2: 20, 3: 60}
    return model


class AllocationTracker:
    """Tracks the current and peak bytes allocated on `devices` after its creation."""

    def __init__(self, monkeypatch, *devices):
        self.current_bytes = Counter()
        self.peak_bytes = Counter()
        for device in devices:
            device.pool.clear()
            monkeypatch.setattr(device, "new_block", self._wrap_allocator(device, device.new_block))

    def _wrap_allocator(self, device, new_block):
        def allocate_tracked_block(nbytes):
            block = new_block(nbytes)
            block = _TrackedBlock(block.handle, block.nbytes, block.address)
            self.current_bytes[device.name] += nbytes
            self.peak_bytes |= self.current_bytes
            register_finalizer(block, partial(self.current_bytes.subtract, {device.name: nbytes}))
            return block

        return allocate_tracked_block


class _TrackedBlock(ql.devices.Block):
    """A `Block` that supports weak references."""
