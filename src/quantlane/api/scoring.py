"""Prefill-only calls: the logits of a sequence, and the log-probabilities of continuations."""

import math
from collections.abc import Iterable

import numpy as np

from quantlane.api.batches import run_to_completion
from quantlane.api.generation import Generation
from quantlane.api.input_processor import InputProcessor
from quantlane.api.validation import TokenIds
from quantlane.engine.logprobs import Logprobs, PromptScores
from quantlane.engine.loop import Engine
from quantlane.engine.request import Request
from quantlane.engine.scheduler import NON_FINITE_LOGITS_MESSAGE
from quantlane.errors import QuantlaneError


def compute_prompt_logits(
    engine: Engine,
    processor: InputProcessor,
    token_ids: TokenIds,
    adapter: str | None,
    start_index: int,
) -> np.ndarray:
    """Return the logits of `token_ids[start_index:]`, computed without the prefix cache."""
    tokens = processor.validate_prompt(token_ids)
    positions = range(len(tokens))[start_index:]
    logits = np.empty((len(positions), processor.vocabulary_size), np.float32)
    prompt_scores = PromptScores(positions.start, len(tokens), logits=logits)
    request = Request(tokens, 0, use_prefix_cache=False, prompt_scores=prompt_scores)
    _run_requests(engine, [request], processor.get_lora_id(adapter))
    _validate_finite(logits.max(axis=1))
    return logits


def score_continuations(
    engine: Engine,
    processor: InputProcessor,
    prompt: str | TokenIds,
    continuations: Iterable[str | TokenIds],
    adapter: str | None,
) -> np.ndarray:
    """Return the summed log-probability of each continuation. The prompt is computed once."""
    if isinstance(continuations, str | bytes):
        raise TypeError(
            "continuations must be a list of texts, not one text, got "
            f"{type(continuations).__name__}"
        )
    prompt_ids = processor.encode_prompt(prompt)
    if not prompt_ids:
        raise ValueError("the prompt is empty, expected at least 1 token")
    lora_id = processor.get_lora_id(adapter)
    shared_length = len(prompt_ids) - 1
    requests = []
    continuation_logprobs = []
    for continuation in continuations:
        if isinstance(continuation, str):
            context_length = processor.context_length
            continuation = processor.tokenizer.encode_continuation(continuation, context_length)
        tokens = processor.validate_prompt(prompt_ids + processor.validate_prompt(continuation))
        logprobs = Logprobs(top_count=0)
        continuation_logprobs.append(logprobs.token_logprobs)
        prompt_scores = PromptScores(shared_length, len(tokens) - 1, logprobs)
        requests.append(
            Request(tokens, 0, snapshot_positions={shared_length}, prompt_scores=prompt_scores)
        )
    if shared_length and len(requests) > 1:
        prefix_request = Request(prompt_ids[:shared_length], 1, snapshot_positions={shared_length})
        _run_requests(engine, [prefix_request], lora_id)
    _run_requests(engine, requests, lora_id)
    scores = np.array(list(map(math.fsum, continuation_logprobs)), np.float32)
    _validate_finite(np.exp(scores))
    return scores


def _run_requests(engine: Engine, requests: list[Request], lora_id: int) -> None:
    for request in requests:
        request.lora_id = lora_id
    generations = [Generation[int](engine, request, lambda token_ids: "") for request in requests]
    run_to_completion(engine, generations, show_progress=False)


def _validate_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise QuantlaneError(NON_FINITE_LOGITS_MESSAGE)
