"""Token masks, logit biases and penalties. They are built on the host during the forward pass."""

from collections.abc import Sequence

import numpy as np

from quantlane.engine.interface import LogitsEdits
from quantlane.engine.request import Request
from quantlane.engine.sampling_params import SamplingParams
from quantlane.errors import QuantlaneError

# The maximum magnitude of a bias or a penalty. Logits stay finite, so that a grammar can still
# force a banned token.
_MAX_LOGIT_OFFSET = 1e30


def add_logits_edits(
    edits: LogitsEdits, request: Request, first_row: int, draft_tokens: Sequence[int]
) -> None:
    """Add the edits for the request's next token, and for the token after each draft token."""
    prompt_length = request.usage.prompt_tokens
    if request.grammar_matcher:
        try:
            masks = request.grammar_matcher.compute_masks(
                request.tokens[prompt_length:], draft_tokens
            )
            edits.masks.update(enumerate(masks, first_row))
        except QuantlaneError as error:
            request.error = error
    if request.reasoning_limiter:
        budget_masks = request.reasoning_limiter.compute_masks(
            request.tokens[prompt_length:], draft_tokens
        )
        for row_index, budget_mask in enumerate(budget_masks, first_row):
            if budget_mask is None:
                continue
            combined_mask = budget_mask & edits.masks.get(row_index, -1)
            # Inside a UTF-8 character, a grammar rejects the delimiter. The next token retries it.
            if combined_mask.any():
                edits.masks[row_index] = combined_mask
    if request.params.has_logit_adjustments:
        tokens = request.tokens[:]
        for draft_index in range(1 + len(draft_tokens)):
            edits.adjustments.append(
                _build_adjustments(request.params, first_row + draft_index, tokens, prompt_length)
            )
            tokens.extend(draft_tokens[draft_index : draft_index + 1])


def _build_adjustments(
    params: SamplingParams, row_index: int, tokens: Sequence[int], prompt_length: int
) -> np.ndarray:
    """Return a row (logits row, token id, bias, repeat penalty, subtrahend) per affected token."""
    repeat_start = 0 if params.repeat_last_n < 0 else max(len(tokens) - params.repeat_last_n, 0)
    token_groups = [
        list(params.logit_bias),
        tokens[repeat_start:] if params.repeat_penalty != 1 else [],
        tokens[prompt_length:] if params.has_output_penalties else [],
    ]
    affected_tokens = np.concatenate([np.asarray(group, np.int32) for group in token_groups])
    unique_ids, inverse_indices = np.unique(affected_tokens, return_inverse=True)
    group_ends = np.cumsum([len(group) for group in token_groups[:2]])
    bias_indices, repeat_indices, output_indices = np.split(inverse_indices, group_ends)
    offsets = [params.frequency_penalty, params.presence_penalty, *params.logit_bias.values()]
    clipped_offsets = np.clip(offsets, -_MAX_LOGIT_OFFSET, _MAX_LOGIT_OFFSET)
    frequency_penalty, presence_penalty = clipped_offsets[:2]
    occurrence_counts = np.bincount(output_indices, minlength=len(unique_ids))

    adjustments = np.tile(np.array([row_index, 0, 0, 1, 0], np.float32), (len(unique_ids), 1))
    adjustments[:, 1] = unique_ids
    adjustments[bias_indices, 2] = clipped_offsets[2:]
    adjustments[repeat_indices, 3] = params.repeat_penalty
    adjustments[:, 4] = (
        occurrence_counts * frequency_penalty + (occurrence_counts > 0) * presence_penalty
    )
    return adjustments
