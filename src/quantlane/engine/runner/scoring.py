"""Computes the logits of prompt tokens after a step's graph, for `score` and prompt logprobs."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from quantlane.arrays import asarray
from quantlane.engine.interface import SchedulerOutput
from quantlane.engine.runner.graphs import GraphBuffers
from quantlane.models.decoder import Decoder
from quantlane.ops.sampling.logits import compute_logprobs

SCORING_CHUNK_SIZE = 64  # the maximum tokens per LM head call, which bounds the logits' memory


class _ScoredToken(NamedTuple):
    token_index: int  # the index among the step's tokens
    next_token: int | None  # the token id to score, or None to return the raw logits
    out: np.ndarray


def score_prompts(
    decoder: Decoder, step: SchedulerOutput, buffers: GraphBuffers
) -> dict[int, np.ndarray]:
    """Fill each span's `logits_out`. For the other spans, return logprobs by request index."""
    spans = {i: span for i, request in enumerate(step.requests) if (span := request.scoring_span)}
    top_count = max(span.top_count for span in spans.values())
    logprob_tables = {}
    chunks: dict[int, list[_ScoredToken]] = defaultdict(list)
    for request_index, span in spans.items():
        request = step.requests[request_index]
        out = span.logits_out
        if out is None:
            out = np.empty((len(span.positions), 1 + top_count, 2), np.float32)
            logprob_tables[request_index] = out
        for position, out_row in zip(span.positions, out):
            token_index = step.token_offsets[request_index] + position - request.start_position
            next_token = request.token_ids[position + 1] if span.logits_out is None else None
            scored_token = _ScoredToken(token_index, next_token, out_row)
            chunks[token_index // SCORING_CHUNK_SIZE].append(scored_token)
    for scored_tokens in chunks.values():
        _score_chunk(decoder, buffers, scored_tokens, top_count)
    return logprob_tables


def _score_chunk(
    decoder: Decoder, buffers: GraphBuffers, scored_tokens: list[_ScoredToken], top_count: int
) -> None:
    token_range = slice(scored_tokens[0].token_index, scored_tokens[-1].token_index + 1)
    lora_ids = buffers.inputs.token_lora_ids
    logits = decoder.compute_logits(
        buffers.hidden[token_range], None if lora_ids is None else lora_ids[token_range]
    )
    if logits_tokens := [token for token in scored_tokens if token.next_token is None]:
        host_logits = np.asarray(logits)
        for token in logits_tokens:
            token.out[:] = host_logits[token.token_index - token_range.start]
    if logprob_tokens := [token for token in scored_tokens if token.next_token is not None]:
        next_tokens = np.zeros(len(logits), np.int32)
        rows = [token.token_index - token_range.start for token in logprob_tokens]
        next_tokens[rows] = np.array([token.next_token for token in logprob_tokens])
        table = np.asarray(compute_logprobs(logits, asarray(next_tokens, logits.device), top_count))
        for token, row in zip(logprob_tokens, rows):
            token.out[:] = table[row]
