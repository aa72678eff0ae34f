"""Dry runs on meta devices, which only count bytes: to profile memory, and to precompile."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from quantlane.devices import Device
from quantlane.devices.cache import load_or_compile
from quantlane.devices.meta_device import MetaDevice, PrecompileDevice
from quantlane.engine.memory_budget import MemoryBudget
from quantlane.loading.builder import (
    build_engine_core,
    build_pooling_engine,
    get_draft_token_budget,
    load_weights,
)
from quantlane.loading.plan import ModelPlan, ModelSpec
from quantlane.models.weights.placement import Placement
from quantlane.ops.attention import PAGE_SIZE

_MIN_PRECOMPILE_BYTES = 2 << 30  # a smaller model loads in about the time of a dry run


class MemoryRequirement(NamedTuple):
    """Bytes by device."""

    fixed_bytes: Counter[Device]
    workspace_bytes: Counter[Device]
    pooling_workspace_bytes: Counter[Device]
    cache_growth_bytes: Counter[Device]  # of the KV cache, up to `cache_tokens`

    @property
    def total_bytes(self) -> Counter[Device]:
        return sum(self, Counter())


def profile_memory(spec: ModelSpec, placement: Placement) -> MemoryRequirement:
    """Load the model on meta devices, record its largest steps, and count the allocations."""
    real_devices = *placement.devices, placement.host_device
    meta_devices = {device: MetaDevice(device) for device in real_devices}
    plan, memory_budget = _load_on_meta_devices(spec, placement, meta_devices)
    runner = build_engine_core(plan, memory_budget).runner
    pooling_engine = build_pooling_engine(plan, memory_budget)
    can_generate = plan.decoder.is_causal

    pooling_workspace_bytes = pooling_engine.measure_workspace_bytes()
    fixed_bytes = Counter[Device]({meta: meta.allocated_bytes for meta in meta_devices.values()})
    fixed_bytes -= pooling_workspace_bytes
    fixed_bytes[plan.decoder.device] += 2 * runner.transient_bytes * can_generate

    workspace_bytes = Counter[Device]()
    draft_token_budget = get_draft_token_budget(plan, memory_budget) if spec.config.draft else 0
    streamed_tensors = plan.get_largest_streamed_tensors()
    # The streaming threshold is measured only at a real load, so profile both extremes.
    for break_even_tokens in (math.inf, 2) if streamed_tensors else (0,):
        for tensor in streamed_tensors:
            tensor.staging.break_even_tokens[tensor.ndim] = break_even_tokens
        pooling_workspace_bytes |= pooling_engine.measure_workspace_bytes()
        if can_generate:
            workspace_bytes |= runner.measure_workspace_bytes(draft_token_budget)

    def key_by_real_device(byte_counts: Counter[Device]) -> Counter[Device]:
        return Counter({device: byte_counts[meta] for device, meta in meta_devices.items()})

    return MemoryRequirement(
        key_by_real_device(fixed_bytes),
        key_by_real_device(workspace_bytes),
        key_by_real_device(pooling_workspace_bytes),
        key_by_real_device(_count_cache_growth_bytes(plan)),
    )


def precompile_kernels(plan: ModelPlan) -> None:
    """At a file's first load, start compiling its common steps, to overlap with loading."""
    device = plan.decoder.device
    if not (device.compiles_async and plan.nbytes >= _MIN_PRECOMPILE_BYTES):
        return

    def record_graphs() -> bytes:
        placement = plan.placement
        meta_devices = {
            real: PrecompileDevice(real) if real.compiles_async else MetaDevice(real)
            for real in (*placement.devices, placement.host_device)
        }
        meta_plan, memory_budget = _load_on_meta_devices(plan.spec, placement, meta_devices)
        if meta_plan.decoder.is_causal:
            build_engine_core(meta_plan, memory_budget).runner.record_common_graphs()
        return b""

    # An empty cache entry marks the file as compiled.
    config = plan.spec.config
    cache_key = f"{device.target} {plan.spec.file.path} {config.precision} {config.cache_format}"
    load_or_compile(cache_key, record_graphs)


def _load_on_meta_devices(
    spec: ModelSpec, placement: Placement, meta_devices: Mapping[Device, Device]
) -> tuple[ModelPlan, MemoryBudget]:
    devices = tuple(meta_devices[device] for device in placement.devices)
    host_device = meta_devices[placement.host_device]
    plan = spec.create_plan(replace(placement, devices=devices, host_device=host_device))
    memory_budget = MemoryBudget({}, {}, dict.fromkeys(devices, 0))
    load_weights(plan, memory_budget)
    return plan, memory_budget


def _count_cache_growth_bytes(plan: ModelPlan) -> Counter[Device]:
    """Return the bytes by which the KV cache must grow, from one sequence to `cache_tokens`."""
    cache_tokens = plan.spec.config.cache_tokens or 0
    page_count = max(cache_tokens - plan.state_spec.context_length, 0) // PAGE_SIZE
    growth_bytes = Counter[Device]()
    for layer_index, cache in plan.state_spec.cache_layouts.items():
        growth_bytes[plan.placement.get_layer_device(layer_index)] += page_count * cache.page_bytes
    return growth_bytes
