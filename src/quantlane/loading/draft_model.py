"""Plans and loads a separate draft model for speculative decoding."""

import operator
from collections import Counter
from dataclasses import replace

from quantlane.devices import Device
from quantlane.engine.memory_budget import UNLIMITED_BUDGET, MemoryBudget
from quantlane.engine.spec_decode.draft_model import DraftModelProposer
from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.loading.builder import build_engine_core, load_weights
from quantlane.loading.dry_run import profile_memory
from quantlane.loading.plan import ModelPlan, ModelSpec
from quantlane.models.weights.placement import Placement

_MIN_VOCABULARY_OVERLAP = 0.95


class DraftModelLoader:
    """The whole draft model goes on the target model's first device."""

    def __init__(self, file: GGUFFile, target_plan: ModelPlan) -> None:
        context_length = target_plan.state_spec.context_length
        config = replace(target_plan.spec.config, context=context_length, draft=None)
        placement = Placement.from_devices(target_plan.placement.devices[0])
        self.plan = ModelSpec(file, config).create_plan(placement)
        _validate_vocabulary(file, target_plan.spec.file)
        self._weight_bytes_ratio = self.plan.weights.step_bytes / target_plan.weights.step_bytes
        self._target_vocabulary_size = target_plan.decoder.vocab_size
        self._memory_budget = UNLIMITED_BUDGET

    def reserve_memory(self) -> Counter[Device]:
        """Return the bytes that the draft model needs, and set its memory budget to match."""
        requirement = profile_memory(self.plan.spec, self.plan.placement)
        self._memory_budget = MemoryBudget(
            dict(requirement.workspace_bytes),
            dict(requirement.pooling_workspace_bytes),
            dict(requirement.cache_growth_bytes),
        )
        return requirement.total_bytes

    def load_proposer(self) -> DraftModelProposer:
        load_weights(self.plan, self._memory_budget)
        return DraftModelProposer(
            build_engine_core(self.plan, self._memory_budget),
            self._weight_bytes_ratio,
            self._target_vocabulary_size,
            self.plan.decoder.vocab_size,
        )


def _validate_vocabulary(draft_file: GGUFFile, target_file: GGUFFile) -> None:
    draft_tokens = draft_file.metadata.get("tokenizer.ggml.tokens", [])
    target_tokens = target_file.metadata.get("tokenizer.ggml.tokens", [])
    equal_count = sum(map(operator.eq, draft_tokens, target_tokens))
    if equal_count < _MIN_VOCABULARY_OVERLAP * max(len(draft_tokens), len(target_tokens)):
        raise FormatError(
            f"{draft_file.path} cannot draft for {target_file.path}: their vocabularies differ "
            f"({equal_count} of {max(len(draft_tokens), len(target_tokens))} tokens match, "
            f"expected at least {_MIN_VOCABULARY_OVERLAP:.0%})"
        )
