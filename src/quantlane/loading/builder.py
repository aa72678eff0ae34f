"""Loads a planned model's weights, and assembles its engine."""

from quantlane.api.generation import ProgressCallback
from quantlane.api.input_processor import InputProcessor
from quantlane.api.model import Model
from quantlane.api.pooling import PoolingEngine
from quantlane.engine.core import EngineCore
from quantlane.engine.kv_cache.storage import KVCacheStorage
from quantlane.engine.loop import Engine
from quantlane.engine.memory_budget import UNLIMITED_BUDGET, MemoryBudget
from quantlane.engine.runner.graphs import StepGraphs
from quantlane.engine.runner.model_runner import ModelRunner
from quantlane.engine.scheduler import Scheduler
from quantlane.engine.spec_decode.mtp import MTPProposer
from quantlane.engine.spec_decode.ngram import NgramProposer
from quantlane.engine.spec_decode.policy import MAX_DRAFT_LENGTH, SpeculationPolicy, StepCost
from quantlane.engine.spec_decode.proposer import DraftProposer
from quantlane.loading.plan import ModelPlan
from quantlane.models.weights.lora import LoraManager
from quantlane.ops.matmul.dispatch import is_exact_precision, matmul
from quantlane.ops.offload.host_matmul import measure_streaming_threshold


def build_model(
    plan: ModelPlan,
    memory_budget: MemoryBudget = UNLIMITED_BUDGET,
    draft_model_proposer: DraftProposer | None = None,
    progress: ProgressCallback | None = None,
) -> Model:
    load_weights(plan, memory_budget, progress)
    return Model(
        plan.decoder,
        InputProcessor(plan.decoder, plan.spec.file.metadata, plan.state_spec, plan.spec.config),
        Engine(build_engine_core(plan, memory_budget, draft_model_proposer)),
        build_pooling_engine(plan, memory_budget),
        plan.weight_bytes_by_device,
    )


def load_weights(
    plan: ModelPlan, memory_budget: MemoryBudget, progress: ProgressCallback | None = None
) -> None:
    plan.decoder.lora_manager = LoraManager(plan.weights, plan.spec.adapters)
    plan.weights.load(progress)
    plan.decoder.lora_manager.load()
    if not plan.placement.host_device.is_meta:
        _calibrate_streaming(plan)
    for device in memory_budget.workspace_bytes:
        device.pool.clear()


def build_engine_core(
    plan: ModelPlan, memory_budget: MemoryBudget, proposer: DraftProposer | None = None
) -> EngineCore:
    """Build the scheduler and the runner. `proposer` is given only for a separate draft model."""
    decoder = plan.decoder
    config = plan.spec.config
    placement = plan.placement
    storage = KVCacheStorage(plan.state_spec, decoder.hidden_size, config, placement, memory_budget)
    graphs = StepGraphs(decoder, storage, memory_budget.workspace_bytes)
    if config.draft == "mtp":
        proposer = MTPProposer(decoder, storage, graphs, config.max_batch)
    elif config.draft == "ngram":
        proposer = NgramProposer()
    runner = ModelRunner(decoder, storage, graphs, config, memory_budget, proposer)

    is_gpu = decoder.device.target.is_gpu
    policy = None
    if proposer:
        has_experts = bool(plan.weights.config.get_layer_config(0).num_experts)
        step_cost = StepCost.estimate_cost(is_gpu and not placement.cpu_offloaded, has_experts)
        draft_token_budget = get_draft_token_budget(plan, memory_budget)
        policy = SpeculationPolicy(proposer.profile, step_cost, draft_token_budget)
    scheduler = Scheduler(storage.create_manager(), config.max_batch, config.token_budget, policy)
    use_async_scheduling = is_gpu and len(placement.active_devices) == 1
    return EngineCore(scheduler, runner, use_async_scheduling)


def build_pooling_engine(plan: ModelPlan, memory_budget: MemoryBudget) -> PoolingEngine:
    token_budget = plan.spec.config.token_budget
    return PoolingEngine(plan.decoder, plan.state_spec.context_length, token_budget, memory_budget)


def get_draft_token_budget(plan: ModelPlan, memory_budget: MemoryBudget) -> int:
    """Return the token limit of a step with drafts, in which every token has a row of logits."""
    config = plan.spec.config
    if memory_budget.is_limited:
        return min(config.token_budget, config.max_batch + MAX_DRAFT_LENGTH)
    return config.token_budget


def _calibrate_streaming(plan: ModelPlan) -> None:
    """Measure the token count above which streaming weights to the GPU beats the host's matmul."""
    config = plan.spec.config
    for tensor in plan.get_largest_streamed_tensors():
        is_expert_weight = tensor.ndim == 3
        layer_config = plan.weights.config.get_layer_config(0)
        top_k = layer_config.num_experts_per_tok if is_expert_weight else 1
        tensor.staging.break_even_tokens[tensor.ndim] = measure_streaming_threshold(
            tensor, top_k, config.token_budget, is_exact_precision(config.precision), matmul
        )
