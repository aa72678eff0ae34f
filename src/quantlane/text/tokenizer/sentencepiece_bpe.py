"""SentencePiece BPE with byte fallback (Llama 2, Mistral, Gemma).

The file assigns a score to each token, and among equal scores the leftmost pair merges first. The
`tokenizers` library requires a fixed merge order, which cannot express that rule, so merging is
implemented here.
"""

import heapq
import re
from typing import Any

from quantlane.errors import FormatError
from quantlane.text.tokenizer.normalizers import METASPACE
from quantlane.text.tokenizer.vocabulary import NORMAL, QUANTLANE_KEY_PREFIX, Vocabulary

_WORD_START_PATTERN = re.compile(f"(?={METASPACE})")


class SentencePieceBPE:
    """Encodes normalized text that contains no special tokens."""

    add_bos_token = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.add_space_prefix = vocabulary.add_space_prefix
        self._token_to_id = vocabulary.get_mergeable_tokens()
        self._token_types = vocabulary.token_types
        self._scores = vocabulary.get_per_token_array("scores", float, 0.0)
        # A vocabulary converted from tokenizer.json ranks merges instead of scoring tokens, and may
        # handle spaces in a Metaspace pre-tokenizer.
        merges = vocabulary.get_array("merges", str, key_prefix=QUANTLANE_KEY_PREFIX)
        if vocabulary.model == "gemma4" and not (merges := vocabulary.get_array("merges", str)):
            raise FormatError("the file's tokenizer has no merges (tokenizer.ggml.merges)")
        self._merge_ranks = {merge: rank for rank, merge in enumerate(merges)}
        self._ignore_merges = vocabulary.get_setting("ignore_merges", False, QUANTLANE_KEY_PREFIX)
        self._metaspace_step = (vocabulary.get_steps("pretokenizers") or [{}])[0]

    def encode(self, texts: list[str], is_sequence_start: bool) -> list[list[int]]:
        """Encode `texts`. `is_sequence_start` is true if no token precedes the first text."""
        return [
            self._encode_text(text, is_sequence_start and not text_index)
            for text_index, text in enumerate(texts)
        ]

    def decode_token(self, token: str) -> bytes:
        return token.replace(METASPACE, " ").encode("utf-8", "surrogateescape")

    def to_tokenizer_json(self, token_to_id: dict[str, int]) -> dict[str, Any]:
        """Return the tokenizer.json sections that encode and decode with `token_to_id`."""
        merges = [merge.split(" ") for merge in self._merge_ranks] or [
            [token[:split_offset], token[split_offset:]]
            for token in sorted(token_to_id, key=lambda token: -self._scores[token_to_id[token]])
            if self._token_types[token_to_id[token]] == NORMAL
            for split_offset in range(1, len(token))
            if token[:split_offset] in token_to_id and token[split_offset:] in token_to_id
        ]
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": METASPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self.add_space_prefix:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        options = {"byte_fallback": True, "ignore_merges": self._ignore_merges}
        return {
            "pre_tokenizer": self._metaspace_step or None,
            "model": {"type": "BPE", "vocab": token_to_id, "merges": merges, **options},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _encode_text(self, text: str, is_sequence_start: bool) -> list[int]:
        text = text.replace(" ", METASPACE)
        prepend_scheme = self._metaspace_step.get("prepend_scheme")
        if prepend_scheme == "always" or (prepend_scheme == "first" and is_sequence_start):
            text = METASPACE + text.removeprefix(METASPACE)
        token_ids = []
        words = _WORD_START_PATTERN.split(text) if self._metaspace_step.get("split") else [text]
        for word in words:
            should_skip_merges = self._ignore_merges and word in self._token_to_id
            symbols = [word] if should_skip_merges else self._apply_merges(word)
            token_ids += self._lookup_token_ids(symbols)
        return token_ids

    def _apply_merges(self, text: str) -> list[str]:
        """Merge adjacent symbols, highest score first, until no merge applies."""
        text_length = len(text)
        # By start offset: the end offset of the symbol, or 0 if no symbol starts there.
        symbol_ends = list(range(1, text_length + 1))
        symbol_starts = list(range(-1, text_length))  # by end offset: the start of the symbol
        merge_heap: list[tuple[float, int, int, int]] = []

        def push_merge_candidate(boundary: int) -> None:
            if 0 < boundary < text_length:
                start = symbol_starts[boundary]
                end = symbol_ends[boundary]
                if (token_id := self._token_to_id.get(text[start:end])) is None:
                    return
                if not self._merge_ranks:
                    heapq.heappush(merge_heap, (-self._scores[token_id], start, boundary, end))
                elif (pair := f"{text[start:boundary]} {text[boundary:end]}") in self._merge_ranks:
                    heapq.heappush(merge_heap, (self._merge_ranks[pair], start, boundary, end))

        for boundary in range(text_length):
            push_merge_candidate(boundary)
        while merge_heap:
            _, start, boundary, end = heapq.heappop(merge_heap)
            # Skip stale entries, in which either symbol has already been merged.
            if symbol_ends[start] == boundary and symbol_ends[boundary] == end:
                symbol_ends[start] = end
                symbol_ends[boundary] = 0
                symbol_starts[end] = start
                push_merge_candidate(start)
                push_merge_candidate(end)
        return [text[start:end] for start, end in enumerate(symbol_ends) if end]

    def _lookup_token_ids(self, symbols: list[str]) -> list[int]:
        token_ids = []
        for symbol in symbols:
            if symbol in self._token_to_id:
                token_ids.append(self._token_to_id[symbol])
                continue
            for byte in symbol.encode():
                if (token_id := self._token_to_id.get(f"<0x{byte:02X}>")) is None:
                    raise FormatError(
                        f"the vocabulary has no token or byte fallback for {symbol!r}"
                    )
                token_ids.append(token_id)
        return token_ids
