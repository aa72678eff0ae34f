"""Validation of the token ids that callers pass."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

TokenIds = Iterable[SupportsIndex]


def validate_token_ids(token_ids: TokenIds, vocabulary_size: int) -> list[int]:
    """Return the ids in a list, an array or a tensor as Python integers."""
    try:
        if isinstance(token_ids, str | bytes):
            raise TypeError(f"got {type(token_ids).__name__}")
        tokens = list(map(operator.index, token_ids))
    except TypeError as error:
        raise TypeError(f"token ids must be a flat sequence of integers: {error}") from None
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocabulary_size:
            raise ValueError(f"token id {token} is out of range [0, {vocabulary_size})")
    return tokens
