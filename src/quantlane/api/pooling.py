"""Embedding and reranking. Concurrent calls use separate runners, unless memory is limited."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np

from quantlane.api.capabilities import Capabilities
from quantlane.api.generation import ProgressCallback
from quantlane.devices import Device
from quantlane.engine.memory_budget import MemoryBudget
from quantlane.engine.runner.pooling_runner import PoolingRunner
from quantlane.errors import QuantlaneError, prefix_errors
from quantlane.models.decoder import Decoder
from quantlane.models.forward_context import ModelStateSpec
from quantlane.models.layers.pooler import POOLING_TYPES, Pooler
from quantlane.models.rope import Rope
from quantlane.ops.attention import RopeCache
from quantlane.ops.pooling import Pooling
from quantlane.text import Tokenizer
from quantlane.text.pooling_inputs import PoolingInput, PoolingInputBuilder

# The maximum token count of one step, unless a single input is longer.
_CPU_TOKEN_BUDGET = 1024
_GPU_TOKEN_BUDGET = 8192
_MIN_TOKENS_PER_INPUT = 8  # an input's minimum share of the token budget, for its KV page
_MAX_IDLE_RUNNERS = 4


class PoolingEngine:
    def __init__(
        self, decoder: Decoder, context_length: int, token_budget: int, memory_budget: MemoryBudget
    ) -> None:
        self._decoder = decoder
        self._context_length = context_length
        self._workspace_limits = memory_budget.pooling_workspace_bytes
        self._token_budget = (
            _GPU_TOKEN_BUDGET if decoder.device.target.is_gpu else _CPU_TOKEN_BUDGET
        )
        self._runner_lock: AbstractContextManager[object] = nullcontext()
        if memory_budget.is_limited:
            self._token_budget = token_budget
            self._runner_lock = threading.RLock()
        self._idle_runners: deque[PoolingRunner] = deque(maxlen=_MAX_IDLE_RUNNERS)
        self._capabilities = Capabilities(decoder)

    def create_input_builder(
        self, truncate: bool, parse_special: bool, prompt: str | None = None
    ) -> PoolingInputBuilder:
        pooler = self._decoder.pooler
        if prompt is None:
            prompt = pooler.default_prompt if pooler else ""
        max_length = self._context_length
        can_extend_context = max_length < self._decoder.trained_context_length
        if truncate and pooler and 0 < pooler.max_seq_length <= max_length:
            max_length = pooler.max_seq_length
            can_extend_context = False
        overflow_hint = ", or load the model with a larger context" * can_extend_context
        return PoolingInputBuilder(
            max_length, truncate, parse_special, _validate_text(prompt, "prompt"), overflow_hint
        )

    def embed(
        self,
        texts: Any,
        build_input: Callable[[Any], PoolingInput],
        normalize: bool,
        pooling: Pooling | None,
        progress: ProgressCallback | None,
    ) -> np.ndarray:
        if pooling not in (None, *POOLING_TYPES.values()):
            raise ValueError(f"pooling must be 'mean', 'cls' or 'last', not {pooling!r}")
        if not (pooling and self._capabilities.supports_pooling_override):
            self._capabilities.require_task("embed")
        is_single_text = isinstance(texts, str)
        pooling_inputs = _build_inputs(build_input, [texts] if is_single_text else texts, "text")
        embeddings = self._run_inputs(pooling_inputs, pooling, progress)
        if truncate_dim := self._pooler.truncate_dim:
            embeddings = embeddings[:, :truncate_dim].copy()
        if normalize:
            embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
        return embeddings[0] if is_single_text else embeddings

    def rerank(
        self,
        tokenizer: Tokenizer,
        query: str,
        documents: Iterable[str],
        input_builder: PoolingInputBuilder,
        progress: ProgressCallback | None,
    ) -> np.ndarray:
        template = tokenizer.chat_templates.get("rerank")
        query_ids = input_builder.encode_with_prompt(tokenizer, _validate_text(query, "the query"))

        def build_input(document: str) -> PoolingInput:
            document = _validate_text(document, "a document")
            if template:
                return input_builder.build_from_template(
                    tokenizer, template, query=query, document=document
                )
            return input_builder.build_from_pair(
                tokenizer, query_ids, input_builder.encode_bounded(tokenizer, document)
            )

        logits = self._run_inputs(_build_inputs(build_input, documents, "document"), None, progress)
        if self._pooler.labels == ["yes", "no"]:
            # As one expression, this takes mypy a minute of overload resolution.
            no_log_odds: np.ndarray = logits[:, 1] - logits[:, 0]
            yes_logprobs: np.ndarray = -np.logaddexp(0, no_log_odds)
            return np.asarray(np.exp(yes_logprobs))
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def warm_up(self) -> None:
        if self._capabilities.tasks - {"generate"}:
            for input_count, input_length in (1, 3), (1, 16), (1, 64), (128, 16):
                token_ids = [0] * min(input_length, self._context_length)
                self._run_inputs(
                    [PoolingInput(token_ids, len(token_ids))] * input_count, None, None
                )

    def measure_workspace_bytes(self) -> Counter[Device]:
        """Return the scratch bytes of steps with the maximum input length and input count."""
        if not self._capabilities.tasks - {"generate"}:
            return Counter()
        runner = self._acquire_runner()
        min_length = min(_MIN_TOKENS_PER_INPUT, self._context_length)
        for input_length, input_count in (
            (self._context_length, 1),
            (min_length, max(self._token_budget // _MIN_TOKENS_PER_INPUT, 1)),
        ):
            runner.run_batch(
                [PoolingInput([0] * input_length, input_length)] * input_count,
                self._pooler.pooling or "mean",
            )
        return Counter(runner.graph_cache.scratch_bytes)

    @property
    def _pooler(self) -> Pooler:
        assert self._decoder.pooler
        return self._decoder.pooler

    @cached_property
    def _state_spec(self) -> ModelStateSpec:
        return ModelStateSpec(self._decoder.needs, self._context_length)

    @cached_property
    def _rope_caches(self) -> dict[Device, dict[Rope, RopeCache]]:
        return self._state_spec.build_rope_caches(self._decoder.placement.devices)

    def _acquire_runner(self) -> PoolingRunner:
        with suppress(IndexError):
            return self._idle_runners.pop()
        return PoolingRunner(
            self._decoder, self._state_spec, self._rope_caches, self._workspace_limits
        )

    def _run_inputs(
        self,
        pooling_inputs: Sequence[PoolingInput],
        pooling: Pooling | None,
        progress: ProgressCallback | None,
    ) -> np.ndarray:
        """Return the pooler's output for each input, or zeros for an input without tokens."""
        pooling = pooling or self._pooler.pooling
        assert pooling
        results = np.zeros((len(pooling_inputs), self._pooler.output_size), np.float32)
        processed_token_count = 0
        total_token_count = sum(len(pooling_input.token_ids) for pooling_input in pooling_inputs)
        report_progress = progress or (lambda processed_token_count, total_token_count: None)
        report_progress(processed_token_count, total_token_count)
        for input_indices in self._iter_batches(pooling_inputs):
            batch_inputs = [pooling_inputs[input_index] for input_index in input_indices]
            with self._runner_lock:
                runner = self._acquire_runner()
                results[input_indices] = runner.run_batch(batch_inputs, pooling)
                self._idle_runners.append(runner)
            processed_token_count += sum(len(token_ids) for token_ids, _ in batch_inputs)
            report_progress(processed_token_count, total_token_count)
        if not np.isfinite(results).all():
            raise QuantlaneError("the model's outputs are not finite; its weights may be corrupt")
        return results

    def _iter_batches(self, pooling_inputs: Sequence[PoolingInput]) -> Iterator[list[int]]:
        input_indices = list[int]()
        token_count = 0
        for input_index, (token_ids, _) in enumerate(pooling_inputs):
            if input_indices and token_count + len(token_ids) > self._token_budget:
                yield input_indices
                input_indices = []
                token_count = 0
            if token_ids:
                input_indices.append(input_index)
                token_count += max(len(token_ids), _MIN_TOKENS_PER_INPUT)
        if input_indices:
            yield input_indices


def _validate_text(text: object, argument_name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{argument_name} must be a str, not {type(text).__name__}")
    return text


def _build_inputs(
    build_input: Callable[[Any], PoolingInput], raw_inputs: Any, input_name: str
) -> list[PoolingInput]:
    """Tokenize and validate all inputs, before any is computed."""
    if isinstance(raw_inputs, str | bytes | Mapping) or not isinstance(raw_inputs, Iterable):
        raise TypeError(f"{input_name}s must be a list, not one {type(raw_inputs).__name__}")
    pooling_inputs = []
    for input_index, raw_input in enumerate(raw_inputs):
        with prefix_errors(f"{input_name} {input_index}", TypeError, ValueError):
            pooling_inputs.append(build_input(raw_input))
    return pooling_inputs
