"""Validates a call's prompt and options against the model, and builds the engine's `Request`."""

from array import array
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from quantlane.api.capabilities import Capabilities
from quantlane.api.output_constraint import NO_CONSTRAINT, OutputConstraint
from quantlane.api.validation import TokenIds, validate_token_ids
from quantlane.engine.config import EngineConfig
from quantlane.engine.lazy_grammar import LazyGrammarMatcher
from quantlane.engine.logprobs import MAX_TOP_LOGPROBS, Logprobs, PromptScores
from quantlane.engine.request import Request
from quantlane.engine.sampling_params import SamplingParams
from quantlane.engine.structured_output import GrammarCompiler, MaskProvider
from quantlane.errors import ContextFullError, FormatError
from quantlane.models.decoder import Decoder
from quantlane.models.forward_context import ModelStateSpec
from quantlane.ops.matmul.lora_update import NO_ADAPTER
from quantlane.text import TextStream, Tokenizer


class InputProcessor:
    """Builds requests. It references no weights, so a `Generation` does not keep them alive."""

    def __init__(
        self,
        decoder: Decoder,
        metadata: Mapping[str, Any],
        state_spec: ModelStateSpec,
        config: EngineConfig,
    ) -> None:
        self.metadata = metadata
        self.capabilities = Capabilities(decoder)
        self.context_length = state_spec.context_length
        self.is_recurrent = bool(state_spec.recurrent_state_shapes)
        self.vocabulary_size = decoder.vocab_size
        self._adapter_names = decoder.lora_manager.names
        limit_name = "cache_tokens" if config.cache_tokens == self.context_length else "context"
        self._overflow_hint = f"load the model with a larger {limit_name}"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)

    @cached_property
    def has_tokenizer(self) -> bool:
        try:
            return self.tokenizer is not None
        except FormatError:
            return False

    def decode_tokens(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids) if self.has_tokenizer else ""

    def encode_prompt(self, prompt: str | TokenIds) -> "array[int]":
        """Tokenize a text, or validate token ids, and check the length against `context_length`."""
        self.capabilities.require_task("generate")
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_prompt(prompt, self.context_length)
        return self.validate_prompt(prompt)

    def validate_prompt(self, token_ids: TokenIds) -> "array[int]":
        self.capabilities.require_task("generate")
        tokens = validate_token_ids(token_ids, self.vocabulary_size)
        if len(tokens) > self.context_length:
            raise ContextFullError(
                f"the prompt has {len(tokens)} tokens, but the context holds "
                f"{self.context_length}; {self._overflow_hint}",
                len(tokens),
                self.context_length,
            )
        return array("i", tokens)

    def get_lora_id(self, adapter: str | None) -> int:
        if adapter is None:
            return NO_ADAPTER
        if adapter not in self._adapter_names:
            names = (
                ", ".join(map(repr, self._adapter_names)) or "none; pass `adapters` to load_model"
            )
            raise ValueError(f"there is no adapter {adapter!r}: the model has {names}")
        return self._adapter_names.index(adapter)

    def build_constraint(self, params: SamplingParams) -> OutputConstraint:
        special_token_ids = self.tokenizer.special_token_ids if params.grammar else {}
        return OutputConstraint.from_params(params, special_token_ids)

    def create_request(
        self,
        tokens: "array[int]",
        params: SamplingParams,
        text_stream: TextStream | None,
        constraint: OutputConstraint = NO_CONSTRAINT,
    ) -> Request:
        """Build a request, which stops at end tokens if it has a `text_stream` or a grammar."""
        validate_token_ids(params.logit_bias, self.vocabulary_size)
        if not tokens:
            raise ValueError("the prompt is empty, expected at least 1 token")
        max_logprobs = min(MAX_TOP_LOGPROBS, self.vocabulary_size)
        if (top_count := params.logprobs or 0) > max_logprobs:
            raise ValueError(f"logprobs must be at most {max_logprobs}, not {top_count}")

        grammar = constraint.grammar
        stop_ids = frozenset(() if constraint.should_ignore_stop else params.stop_ids)
        if text_stream and constraint.should_ignore_stop:
            text_stream.clear_stop_strings()
        if text_stream or grammar:
            stop_ids |= self.tokenizer.end_ids
        has_stop_strings = text_stream is not None and text_stream.has_stop_strings
        is_fully_constrained = grammar and not constraint.trigger
        if is_fully_constrained and (has_stop_strings or stop_ids != self.tokenizer.end_ids):
            raise ValueError(
                "stop and stop_ids could truncate structured output: omit them when regex or "
                "grammar is set"
            )

        # The last output token is sampled but never cached, so it may exceed the context.
        max_tokens = self.context_length - len(tokens) + 1
        if params.max_tokens is not None:
            max_tokens = min(max_tokens, params.max_tokens)
        snapshot_position = len(tokens)
        if self.is_recurrent and params.checkpoint is not None:
            snapshot_position = min(snapshot_position, params.checkpoint)
        request = Request(
            tokens,
            max_tokens,
            params,
            stop_ids,
            {snapshot_position},
            self.get_lora_id(params.adapter),
            self._create_matcher(constraint),
        )
        if params.logprobs is not None:
            request.logprobs = Logprobs(top_count)
        if params.prompt_logprobs:
            request.prompt_scores = PromptScores(0, len(tokens) - 1, Logprobs(top_count))
        return request

    def get_overflow_message(self, request: Request) -> str | None:
        """Return the error's text if the context, and not `max_tokens`, limits the output."""
        if request.max_tokens == request.params.max_tokens:
            return None
        return f"the context of {self.context_length} tokens is full; {self._overflow_hint}"

    def _create_matcher(self, constraint: OutputConstraint) -> MaskProvider | None:
        if not constraint.grammar:
            return None
        if constraint.trigger:
            return LazyGrammarMatcher(
                self._grammar_compiler, constraint.grammar, constraint.trigger
            )
        return self._grammar_compiler.compile_grammar(constraint.grammar)

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.vocabulary_size)
