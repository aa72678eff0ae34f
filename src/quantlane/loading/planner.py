"""Finds a placement that fits: profile a candidate, offload the excess, and repeat."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple, cast

from quantlane.devices import Device
from quantlane.engine.kv_cache.storage import RESERVED_BYTES
from quantlane.engine.memory_budget import UNLIMITED_BUDGET, MemoryBudget
from quantlane.errors import OutOfMemoryError, format_size
from quantlane.formats import get_format
from quantlane.loading.capacity import MemoryCapacity, get_memory_capacity
from quantlane.loading.draft_model import DraftModelLoader
from quantlane.loading.dry_run import MemoryRequirement, profile_memory
from quantlane.loading.plan import ModelPlan
from quantlane.models.family import Family
from quantlane.models.weights.matrices import LazyMatrix
from quantlane.models.weights.placement import Placement, parse_layer_index
from quantlane.ops.offload.disk_experts import DiskExperts

# In the time that a GPU receives a weight, it can multiply that weight by 1,000 to 4,000 tokens.
# The low end is used, since a larger token budget needs scratch that displaces weights.
_TOKENS_PER_TRANSFER = 1024
_MIN_TOKEN_BUDGET = 64  # the lower bound when the token budget is reduced to save memory
_MAX_TOKEN_BUDGET_FACTOR = 8  # relative to the requested budget
# Staging buffers and the scratch of a larger token budget may each use this fraction of a GPU.
_PREFILL_MEMORY_FRACTION = 1 / 3


class _Candidate(NamedTuple):
    placement: Placement
    token_budget: int
    requirement: MemoryRequirement


def plan_placement(
    plan: ModelPlan,
    memory_limits: Mapping[Device, float],
    draft_loader: DraftModelLoader | None = None,
) -> tuple[ModelPlan, MemoryBudget]:
    """Return a plan that fits in memory. The input `plan` has all weights on its first device."""
    devices = plan.placement.devices
    capacities = {
        device: get_memory_capacity(device, memory_limits)
        for device in (*devices, plan.placement.host_device)
    }
    capacity = capacities[devices[0]]
    required_bytes = plan.nbytes + (draft_loader.plan.nbytes if draft_loader else 0)
    is_unconstrained = len(devices) == 1 and capacity.limit_bytes == math.inf
    if is_unconstrained and required_bytes + RESERVED_BYTES <= capacity.usable_bytes:
        return plan, UNLIMITED_BUDGET
    reserved_bytes = draft_loader.reserve_memory() if draft_loader else Counter()
    planner = _PlacementPlanner(plan, capacities, reserved_bytes)
    try:
        candidate = planner.find_placement(plan.spec.config.token_budget)
    except OutOfMemoryError:
        if is_unconstrained and required_bytes <= capacity.free_bytes:
            return plan, UNLIMITED_BUDGET  # it fits without the safety margins, or with swap
        raise
    spec = plan.spec.with_token_budget(candidate.token_budget)
    return spec.create_plan(candidate.placement), planner.build_memory_budget(candidate)


class _PlacementPlanner:
    def __init__(
        self,
        plan: ModelPlan,
        capacities: Mapping[Device, MemoryCapacity],
        reserved_bytes: Counter[Device],
    ) -> None:
        """`plan` may have any placement. `reserved_bytes` belong to a draft model."""
        self._plan = plan
        self._capacities = capacities
        self._reserved_bytes = reserved_bytes
        self._usable_bytes = {
            device: capacity.usable_bytes - reserved_bytes[device]
            for device, capacity in capacities.items()
        }
        self._host = plan.placement.host_device
        self._base_placement = replace(plan.placement, layer_boundaries=self._split_layers())
        # Per-head matrices are small, and subclasses of `LazyMatrix` manage their own storage.
        self._offloadable_matrices = [
            matrix
            for matrix in plan.weights.matrices
            if type(matrix) is LazyMatrix and (matrix.is_expert_weight or len(matrix.shape) == 2)
        ]
        self._profiles: dict[tuple[Placement, int], MemoryRequirement] = {}

    def find_placement(self, token_budget: int) -> _Candidate:
        devices = self._base_placement.devices
        if self._plan.state_spec.nbytes > sum(self._usable_bytes[device] for device in devices):
            raise self._build_out_of_memory_error(devices[0], None)
        for disk_matrices in self._iter_disk_offload_options():
            for use_streaming in True, False:
                candidate = self._offload_to_host(disk_matrices, use_streaming, token_budget)
                remaining_bytes = self._get_remaining_bytes(candidate)
                full_devices = [device for device, nbytes in remaining_bytes.items() if nbytes < 0]
                if not full_devices:
                    return self._add_expert_cache(candidate)
                if not candidate.placement.streamed or full_devices == [self._host]:
                    break
            if full_devices[0] is not self._host:
                break
        if token_budget >= 2 * _MIN_TOKEN_BUDGET:
            return self.find_placement(max(token_budget // 4, _MIN_TOKEN_BUDGET))
        raise self._build_out_of_memory_error(full_devices[0], candidate)

    def build_memory_budget(self, candidate: _Candidate) -> MemoryBudget:
        """Distribute each device's remaining memory, mostly to the KV cache."""
        remaining_bytes = self._get_remaining_bytes(candidate)

        def add_share(required_bytes: Counter[Device], share: float) -> dict[Device, float]:
            return {
                device: required_bytes[device] + share * nbytes
                for device, nbytes in remaining_bytes.items()
            }

        return MemoryBudget(
            add_share(candidate.requirement.workspace_bytes, 1 / 8),
            add_share(candidate.requirement.pooling_workspace_bytes, 1 / 8),
            add_share(candidate.requirement.cache_growth_bytes, 3 / 4),
        )

    def _split_layers(self) -> tuple[int, ...]:
        """Return each device's end layer, in proportion to its usable memory.

        A device that does not report its memory is assigned the largest reported size.
        """
        weights = self._plan.weights
        devices = self._plan.placement.devices
        if len(devices) == 1:
            return ()
        layer_count = len(weights.config.layer_indices)
        bytes_by_layer = Counter[int | None]()
        for tensor_info in weights.tensors:
            if tensor_info.name not in weights.disk_tables:
                bytes_by_layer[parse_layer_index(tensor_info.name)] += tensor_info.nbytes
        layer_bytes = [
            bytes_by_layer.pop(i, 0) + self._plan.state_spec.get_layer_cache_bytes(i)
            for i in range(layer_count)
        ]
        cumulative_bytes = list(accumulate(layer_bytes, initial=bytes_by_layer.total()))
        usable_bytes = [self._usable_bytes[device] for device in devices]
        max_known_bytes = max(filter(math.isfinite, usable_bytes), default=1)
        capacities = [max(min(nbytes, max_known_bytes), 1) for nbytes in usable_bytes]
        split_points = range(cast(Family, weights.config).max_split_layer + 1)
        boundaries = []
        for cumulative_capacity in accumulate(capacities[:-1]):
            target_bytes = cumulative_bytes[-1] * cumulative_capacity / sum(capacities)
            distances = [abs(cumulative_bytes[point] - target_bytes) for point in split_points]
            boundaries.append(distances.index(min(distances)))
        return *boundaries, layer_count

    def _iter_disk_offload_options(self) -> Iterator[list[LazyMatrix]]:
        """Yield the matrices to leave on disk: none, then embedding tables, then experts too."""
        # A custom format is validated as it loads, which disk offloading would skip.
        matrices = [
            matrix
            for matrix in self._offloadable_matrices
            if not getattr(get_format(matrix.format), "custom_format_id", 0)
        ]
        embedding_tables = [matrix for matrix in matrices if not matrix.is_matmul_weight]
        expert_matrices = [
            matrix
            for matrix in matrices
            if matrix.is_expert_weight
            and DiskExperts.is_supported(matrix.format, matrix.shape, self._host)
        ]
        yield []
        if embedding_tables:
            yield embedding_tables
        if expert_matrices:
            yield embedding_tables + expert_matrices

    def _offload_to_host(
        self, disk_matrices: list[LazyMatrix], use_streaming: bool, base_token_budget: int
    ) -> _Candidate:
        """Move matrices from the GPUs to the host until each GPU fits or has none left."""
        offloaded_groups: list[list[LazyMatrix]] = []
        resident_groups = {
            device: self._get_offload_groups(device)
            for device in self._base_placement.devices
            if device is not self._host
        }
        while True:
            offloaded = {matrix for group in offloaded_groups for matrix in group}
            on_disk = {
                matrix
                for matrix in disk_matrices
                if matrix in offloaded or self._get_matrix_device(matrix) is self._host
            }
            streamed = [
                matrix
                for group in offloaded_groups
                if use_streaming and on_disk.isdisjoint(group) and all(map(self._can_stream, group))
                for matrix in group
            ]
            placement = replace(
                self._base_placement,
                cpu_offloaded=_get_names(offloaded),
                streamed=_get_names(streamed),
                disk_offloaded=_get_names(on_disk),
            )
            token_budget = self._select_token_budget(streamed, base_token_budget)
            candidate = self._profile_placement(placement, token_budget)
            remaining_bytes = self._get_remaining_bytes(candidate)
            previous_group_count = len(offloaded_groups)
            for gpu, groups in resident_groups.items():
                while remaining_bytes[gpu] < 0 and groups:
                    offloaded_groups.append(groups.pop(0))
                    remaining_bytes[gpu] += sum(matrix.nbytes for matrix in offloaded_groups[-1])
            if len(offloaded_groups) == previous_group_count:
                return candidate

    def _get_offload_groups(self, gpu: Device) -> list[list[LazyMatrix]]:
        """Return the GPU's matrices in offloading order: fewest reads per token first.

        A layer's experts form one group. Among dense matrices, the largest need the fewest
        transfers per byte.
        """
        matrices = [
            matrix
            for matrix in self._offloadable_matrices
            if self._get_matrix_device(matrix) is gpu
        ]
        embedding_groups = [[matrix] for matrix in matrices if not matrix.is_matmul_weight]
        expert_matrices = [matrix for matrix in matrices if matrix.is_expert_weight]
        experts_by_layer = groupby(expert_matrices, lambda matrix: parse_layer_index(matrix.name))
        expert_groups = [list(group) for _, group in experts_by_layer]
        expert_groups.sort(key=lambda group: _get_bit_reversed_layer_key(group[0]))
        dense_matrices = [
            matrix for matrix in matrices if matrix.is_matmul_weight and not matrix.is_expert_weight
        ]
        dense_matrices.sort(
            key=lambda matrix: (
                not self._is_used_in_prefill(matrix),
                -matrix.nbytes,
                _get_bit_reversed_layer_key(matrix),
            )
        )
        return [*embedding_groups, *expert_groups, *([matrix] for matrix in dense_matrices)]

    def _get_matrix_device(self, matrix: LazyMatrix) -> Device:
        return self._base_placement.get_layer_device(parse_layer_index(matrix.name))

    def _is_used_in_prefill(self, matrix: LazyMatrix) -> bool:
        """Whether prefill multiplies every token by `matrix`, which is false for the LM head."""
        return matrix.is_matmul_weight and matrix.shape[-2] != self._plan.decoder.vocab_size

    def _can_stream(self, matrix: LazyMatrix) -> bool:
        gpu = self._get_matrix_device(matrix)
        max_bytes = min(_PREFILL_MEMORY_FRACTION * self._usable_bytes[gpu] / 2, gpu.max_binding / 2)
        return self._is_used_in_prefill(matrix) and matrix.nbytes <= max_bytes

    def _select_token_budget(self, streamed_matrices: list[LazyMatrix], base_budget: int) -> int:
        """Raise the token budget until compute overlaps the weight transfers, as memory allows."""
        streamed_bytes = sum(matrix.nbytes for matrix in streamed_matrices)
        target_budget = min(
            _TOKENS_PER_TRANSFER * max(streamed_bytes / self._plan.weights.step_bytes, 1),
            self._plan.state_spec.context_length,
            _MAX_TOKEN_BUDGET_FACTOR * base_budget,
        )
        if not streamed_matrices or target_budget <= base_budget:
            return base_budget
        requirement = self._profile_placement(self._base_placement, base_budget).requirement
        max_budget = base_budget * min(
            _PREFILL_MEMORY_FRACTION
            * self._usable_bytes[gpu]
            / max(requirement.workspace_bytes[gpu], 1)
            for gpu in map(self._get_matrix_device, streamed_matrices)
        )
        token_budget = base_budget
        while token_budget < target_budget and 2 * token_budget <= max_budget:
            token_budget *= 2
        return token_budget

    def _add_expert_cache(self, candidate: _Candidate) -> _Candidate:
        """Give the host's remaining memory to a cache of the disk-offloaded experts."""
        placement, token_budget, _ = candidate
        if not any(
            matrix.is_expert_weight and matrix.name in placement.disk_offloaded
            for matrix in self._offloadable_matrices
        ):
            return candidate
        fully_cached = self._profile_placement(
            replace(placement, expert_cache_fraction=1.0), token_budget
        )
        remaining_bytes = self._get_remaining_bytes(candidate)[self._host]
        full_cache_bytes = remaining_bytes - self._get_remaining_bytes(fully_cached)[self._host]
        fraction = min(remaining_bytes / max(full_cache_bytes, 1), 1.0)
        placement = replace(placement, expert_cache_fraction=fraction)
        return self._profile_placement(placement, token_budget)

    def _profile_placement(self, placement: Placement, token_budget: int) -> _Candidate:
        if (placement, token_budget) not in self._profiles:
            spec = self._plan.spec.with_token_budget(token_budget)
            self._profiles[placement, token_budget] = profile_memory(spec, placement)
        return _Candidate(placement, token_budget, self._profiles[placement, token_budget])

    def _get_remaining_bytes(self, candidate: _Candidate) -> dict[Device, float]:
        required_bytes = candidate.requirement.total_bytes
        return {
            device: self._usable_bytes[device] - required_bytes[device]
            for device in candidate.placement.active_devices
        }

    def _build_out_of_memory_error(
        self, device: Device, best_candidate: _Candidate | None
    ) -> OutOfMemoryError:
        state_spec = self._plan.state_spec
        capacity = self._capacities[device]
        is_gpu = device is not self._host
        requirement_text = (
            f"{format_size(self._plan.weights.nbytes)} for weights and "
            f"{format_size(state_spec.nbytes)} for a context of {state_spec.context_length} tokens"
        )
        if best_candidate is not None:
            min_bytes = (
                best_candidate.requirement.total_bytes[device] + self._reserved_bytes[device]
            )
            requirement_text += (
                f"; after offloading to {'the host' if is_gpu else 'disk'}, it still needs "
                f"{format_size(min_bytes)} including scratch"
            )
        suggestions = ["a larger max_memory"] * (capacity.limit_bytes < capacity.free_bytes)
        suggestions += ["a smaller context", "cache_format Q8_0", "a smaller max_batch"]
        last_suggestion = "the CPU as the device" if is_gpu else "a file with fewer bits"
        return OutOfMemoryError(
            f"the model does not fit on {device}: it needs {requirement_text}, and {capacity}. "
            f"Try {', '.join(suggestions)}, or {last_suggestion}"
        )


def _get_names(matrices: Iterable[LazyMatrix]) -> frozenset[str]:
    return frozenset(matrix.name for matrix in matrices)


def _get_bit_reversed_layer_key(matrix: LazyMatrix) -> str:
    """Return a sort key that spaces offloaded layers evenly, to overlap transfers with compute."""
    return f"{parse_layer_index(matrix.name) or 0:032b}"[::-1]
