"""`Model`, the public interface of a loaded model."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from quantlane.api.batches import create_generations, run_to_completion
from quantlane.api.chat import ToolConfig
from quantlane.api.generation import Generation, ProgressCallback
from quantlane.api.input_processor import InputProcessor
from quantlane.api.output_constraint import OutputConstraint
from quantlane.api.outputs import Completion
from quantlane.api.pooling import PoolingEngine
from quantlane.api.scoring import compute_prompt_logits, score_continuations
from quantlane.api.validation import TokenIds, validate_token_ids
from quantlane.engine.kv_cache.page_pool import get_common_prefix_length
from quantlane.engine.loop import Engine
from quantlane.engine.reasoning_budget import ReasoningLimiter
from quantlane.engine.sampling_params import SamplingParams
from quantlane.engine.scheduler import SchedulerStats
from quantlane.models.decoder import Decoder
from quantlane.ops.pooling import Pooling
from quantlane.text import ChatTemplate, TextStream, Tokenizer
from quantlane.text.chat.messages import Messages, Tools
from quantlane.text.parsing.output_parser import ParsingTextStream
from quantlane.text.pooling_inputs import PoolingInput
from quantlane.validation import validate_optional_integer

StopStrings = str | Iterable[str] | None


class Model:
    """Returned by `load_model`. Requests from any threads and tasks use continuous batching.

    The `options` of the generating methods are the fields of `SamplingParams`; the default is
    greedy decoding. `progress(done, total)` is called before and after each prefill chunk.
    """

    def __init__(
        self,
        decoder: Decoder,
        processor: InputProcessor,
        engine: Engine,
        pooling_engine: PoolingEngine,
        placement: Counter[str],
    ) -> None:
        self.metadata = processor.metadata
        self.context = processor.context_length
        self.tasks = processor.capabilities.tasks  # a subset of "generate", "embed" and "rerank"
        self.placement = placement  # the bytes of weights on each device, and on "disk"
        self.device = decoder.device
        self.vocabulary_size = decoder.vocab_size
        self.adapters = decoder.lora_manager.names
        self.max_batch = engine.max_batch
        self._processor = processor
        self._engine = engine
        self._pooling_engine: PoolingEngine | None = pooling_engine
        self._template: ChatTemplate | None = None

    def __repr__(self) -> str:
        architecture = self.metadata["general.architecture"]
        return f"Model({architecture}, device={self.device}, context={self.context})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and the KV cache. Unfinished and later requests raise an error."""
        self._engine.close()
        self._pooling_engine = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self._processor.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        self._processor.tokenizer = tokenizer

    @property
    def template(self) -> ChatTemplate:
        """The file's chat template. Assign a `ChatTemplate` or Jinja source to replace it."""
        self._template = self._template or ChatTemplate(self.tokenizer)
        return self._template

    @template.setter
    def template(self, template: ChatTemplate | str | None) -> None:
        if not isinstance(template, ChatTemplate):
            template = ChatTemplate(self.tokenizer, template)
        self._template = template

    def generate(
        self,
        prompt: str | TokenIds,
        max_tokens: int | None = None,
        *,
        stop: StopStrings = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> Generation[str]:
        """Continue a text or its token ids, until an end token, a `stop` string or `max_tokens`."""
        params = SamplingParams.from_keywords(max_tokens=max_tokens, **options)
        prompt_ids = self._processor.encode_prompt(prompt)
        text_stream = TextStream(self.tokenizer, stop)
        return self._create_generation(prompt_ids, params, text_stream, progress)

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        *,
        stop: StopStrings = None,
        tools: Tools | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        parse_special: bool = False,
        variables: Mapping[str, Any] | None = None,
        reasoning_budget: int | None = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> Generation[str]:
        """Generate the assistant's next message.

        `tool_choice` is "auto", "none", "required" or a tool's name. The chat template receives
        `variables`, such as `enable_thinking`. Unless `parse_special` is true, special tokens in
        messages, tools and variables are encoded as plain text. After `reasoning_budget` tokens of
        reasoning, its end delimiter is forced, and generation continues.
        """
        self._processor.capabilities.require_task("generate")
        params = SamplingParams.from_keywords(max_tokens=max_tokens, **options)
        reasoning_budget = validate_optional_integer(
            "reasoning_budget", reasoning_budget, minimum=0
        )
        tool_config = ToolConfig(tools, tool_choice, parallel_tool_calls)
        encode_messages = partial(
            self.template.encode_prompt,
            messages,
            tool_config.template_tools,
            variables,
            parse_special,
            self.context,
        )
        prompt_ids = encode_messages()
        output_format = tool_config.build_output_format(self.template, self.tokenizer, prompt_ids)
        text_stream = ParsingTextStream(self.tokenizer, stop, output_format)
        constraint = tool_config.build_constraint(output_format, self.tokenizer, params)
        if self._processor.is_recurrent and params.checkpoint is None:
            # The next turn's prompt may render this turn's generation prompt differently.
            history_ids = encode_messages(add_generation_prompt=False)
            params = replace(params, checkpoint=get_common_prefix_length(history_ids, prompt_ids))
        tokens = self._processor.validate_prompt(prompt_ids)
        generation = self._create_generation(tokens, params, text_stream, progress, constraint)
        if reasoning_budget is not None and output_format.reasoning_format:
            generation.request.reasoning_limiter = ReasoningLimiter(
                reasoning_budget, output_format, self.tokenizer, self.vocabulary_size
            )
        return generation

    def generate_ids(
        self,
        token_ids: TokenIds,
        max_tokens: int | None = None,
        *,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> Generation[int]:
        """Continue token ids, up to `max_tokens` or until one of `stop_ids`, which is not yielded.

        A recurrent model caches its state after `checkpoint` prompt tokens; by default, all.
        """
        params = SamplingParams.from_keywords(max_tokens=max_tokens, **options)
        tokens = self._processor.validate_prompt(token_ids)
        return self._create_generation(tokens, params, None, progress)

    def generate_batch(
        self, prompts: Iterable[str | TokenIds], max_tokens: int | None = None, **options: Any
    ) -> list[Completion]:
        """Continue each text as `generate` does, and each list of ids as `generate_ids` does."""

        def create_generation(
            prompt: str | TokenIds, stop: StopStrings = None, **options: Any
        ) -> Generation[Any]:
            if isinstance(prompt, str) or stop:
                return self.generate(prompt, max_tokens, stop=stop, **options)
            return self.generate_ids(prompt, max_tokens, **options)

        generations = create_generations(create_generation, prompts, options)
        return run_to_completion(self._engine, generations)

    def chat_batch(
        self, conversations: Iterable[Messages], max_tokens: int | None = None, **options: Any
    ) -> list[Completion]:
        """Generate the next message of each conversation, as `chat` does."""
        create_generation = partial(self.chat, max_tokens=max_tokens)
        generations = create_generations(create_generation, conversations, options)
        return run_to_completion(self._engine, generations)

    def logits(
        self, token_ids: TokenIds, *, adapter: str | None = None, start: int = 0
    ) -> np.ndarray:
        """Return float32 `[token, vocabulary_size]` for `token_ids[start:]`."""
        return compute_prompt_logits(self._engine, self._processor, token_ids, adapter, start)

    def score(
        self,
        prompt: str | TokenIds,
        continuations: Iterable[str | TokenIds],
        *,
        adapter: str | None = None,
    ) -> np.ndarray:
        """Return the float32 log-probability of each continuation, given the prompt.

        Each text is tokenized separately, so put a space at the start of a continuation.
        """
        return score_continuations(self._engine, self._processor, prompt, continuations, adapter)

    def embed(
        self,
        texts: str | Iterable[str | TokenIds],
        normalize: bool = True,
        *,
        truncate: bool = False,
        prompt: str | None = None,
        pooling: Pooling | None = None,
        parse_special: bool = False,
        progress: ProgressCallback | None = None,
    ) -> np.ndarray:
        """Return float32 `[len(texts), size]`, or `[size]` for one str.

        Lists of token ids get no special tokens added. `pooling` overrides the file's pooling type.
        `prompt` is prepended to each str, and overrides the file's default prompt.
        `progress(done, total)` counts tokens, before and after each step.
        """
        pooling_engine = self._get_pooling_engine()
        input_builder = pooling_engine.create_input_builder(truncate, parse_special, prompt)

        def build_input(text: str | TokenIds) -> PoolingInput:
            if isinstance(text, str):
                return input_builder.build_from_text(self.tokenizer, text)
            suffix_ids = self.tokenizer.suffix_ids if self._processor.has_tokenizer else []
            token_ids = validate_token_ids(text, self.vocabulary_size)
            return input_builder.build_from_ids(token_ids, suffix_ids)

        return pooling_engine.embed(texts, build_input, normalize, pooling, progress)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        parse_special: bool = False,
        progress: ProgressCallback | None = None,
    ) -> np.ndarray:
        """Return a float32 relevance score for each document. Higher is more relevant."""
        self._processor.capabilities.require_task("rerank")
        pooling_engine = self._get_pooling_engine()
        input_builder = pooling_engine.create_input_builder(truncate, parse_special)
        return pooling_engine.rerank(self.tokenizer, query, documents, input_builder, progress)

    def reset(self) -> None:
        """Clear the prefix cache."""
        self._engine.call_between_steps(lambda core: core.scheduler.reset_prefix_cache())

    def warm_up(self) -> None:
        """Compile the kernels of all batch sizes, so that no request waits for the compiler."""
        self._get_pooling_engine().warm_up()
        if "generate" in self.tasks:
            generations = [self.generate_ids([0, 0], 2) for _ in range(2)]
            run_to_completion(self._engine, generations, show_progress=False)
            self._engine.call_between_steps(lambda core: core.runner.compile_graphs())

    @property
    def stats(self) -> SchedulerStats:
        """The scheduler's counts of sequences and pages, after the current step."""
        return self._engine.call_between_steps(lambda core: core.scheduler.get_stats())

    def _create_generation(
        self,
        tokens: "array[int]",
        params: SamplingParams,
        text_stream: TextStream | None,
        progress: ProgressCallback | None,
        constraint: OutputConstraint | None = None,
    ) -> Generation[Any]:
        self._engine.require_open()
        processor = self._processor
        constraint = constraint or processor.build_constraint(params)
        request = processor.create_request(tokens, params, text_stream, constraint)
        detokenizer = text_stream or processor.decode_tokens
        overflow_message = processor.get_overflow_message(request)
        return Generation(
            self._engine, request, detokenizer, progress, overflow_message, constraint
        )

    def _get_pooling_engine(self) -> PoolingEngine:
        pooling_engine = self._pooling_engine
        self._engine.require_open()
        assert pooling_engine is not None
        return pooling_engine
