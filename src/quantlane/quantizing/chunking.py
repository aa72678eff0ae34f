"""Splits a text into independent fixed-length token chunks, as llama.cpp's tools do."""

import numpy as np

from quantlane.text import Tokenizer


def tokenize_into_chunks(
    text: str, tokenizer: Tokenizer, context_length: int, max_chunk_count: int | None = None
) -> np.ndarray:
    """Return token ids [chunk, token], dropping the remainder. Special tokens are not parsed."""
    token_ids = tokenizer.encode(text, parse_special=False)
    if len(token_ids) < context_length:
        raise ValueError(
            f"the text has {len(token_ids)} tokens, and needs at least {context_length}, "
            "the context length of one chunk"
        )
    usable_token_count = len(token_ids) // context_length * context_length
    chunks = np.array(token_ids[:usable_token_count], np.int32).reshape(-1, context_length)
    chunks = chunks[:max_chunk_count]
    chunks[:, : len(tokenizer.prefix_ids)] = tokenizer.prefix_ids
    return chunks
