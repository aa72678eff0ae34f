"""Byte-level BPE (GPT-2, Llama 3, Qwen), implemented with the `tokenizers` library."""

import re
from typing import Any

from quantlane.errors import FormatError
from quantlane.text.tokenizer.backend import build_backend, encode_texts
from quantlane.text.tokenizer.pretokenizers import find_pre_tokenizer
from quantlane.text.tokenizer.vocabulary import CONTROL, QUANTLANE_KEY_PREFIX, Vocabulary

# Tokens represent each byte as one printable character: a printable byte maps to itself, and the
# other bytes map to consecutive code points from U+0100.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = sorted(set(range(256)).difference(_PRINTABLE_BYTES))
_BYTE_TO_UNICODE = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {
    byte: chr(0x100 + index) for index, byte in enumerate(_UNPRINTABLE_BYTES)
}
_UNICODE_TO_BYTE = {character: bytes([byte]) for byte, character in _BYTE_TO_UNICODE.items()}
BYTE_LEVEL_STEP = {
    "type": "ByteLevel",
    **dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False),
}
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")

# Building a backend with the full vocabulary costs about as much as ten partial backends that
# contain only the tokens of one short text. A single prompt or a short chat avoids the full build.
_MAX_PARTIAL_BACKEND_BUILDS = 8
_MAX_PARTIAL_BACKEND_TEXT_LENGTH = 20_000


def build_split_steps(patterns: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return tokenizer.json pre-tokenizer steps that split text by each pattern in order."""
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
        for regex in patterns
    ]
    return [*steps, BYTE_LEVEL_STEP]


class ByteLevelBPE:
    """Encodes normalized text that contains no special tokens."""

    add_space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._merges: list[str] = vocabulary.get_array("merges", str)
        if not self._merges:
            raise FormatError("the file's tokenizer has no merges (tokenizer.ggml.merges)")
        pre_tokenizer = find_pre_tokenizer(vocabulary.pre_tokenizer, self._merges)
        self.add_bos_token = pre_tokenizer.add_bos_token
        self._pre_tokenizer_steps = vocabulary.get_steps("pretokenizers") or build_split_steps(
            pre_tokenizer.patterns
        )
        self._ignore_merges = vocabulary.get_setting(
            "ignore_merges", pre_tokenizer.ignore_merges, QUANTLANE_KEY_PREFIX
        )
        # Custom pre-tokenizer steps may add or remove characters, so the candidate tokens of a
        # partial backend cannot be derived from the text.
        self._remaining_partial_builds = (
            0 if vocabulary.get_steps("pretokenizers") else _MAX_PARTIAL_BACKEND_BUILDS
        )
        self._full_backend: Any = None

    def encode(self, texts: list[str], is_sequence_start: bool) -> list[list[int]]:
        if not texts:
            return []
        is_short = sum(map(len, texts)) <= _MAX_PARTIAL_BACKEND_TEXT_LENGTH
        if self._remaining_partial_builds > 0 and is_short:
            self._remaining_partial_builds -= 1
            candidate_tokens = self._find_candidate_tokens("".join(texts))
            backend = build_backend(self.to_tokenizer_json(candidate_tokens))
        else:
            self._remaining_partial_builds = 0
            self._full_backend = self._full_backend or build_backend(
                self.to_tokenizer_json(self._vocabulary.get_mergeable_tokens())
            )
            backend = self._full_backend
        return encode_texts(backend, texts)

    def decode_token(self, token: str) -> bytes:
        return b"".join(
            _UNICODE_TO_BYTE.get(character) or character.encode("utf-8", "surrogateescape")
            for character in token
        )

    def to_tokenizer_json(self, token_to_id: dict[str, int]) -> dict[str, Any]:
        """Return the tokenizer.json sections that encode and decode with `token_to_id`."""
        token_to_id = {
            token: token_id
            for token, token_id in token_to_id.items()
            if not _SURROGATE_PATTERN.search(token)
        }
        # The library requires both operands and the result of a merge to be in the vocabulary.
        pairs = [
            merge.split(" ") for merge in self._merges if merge.replace(" ", "") in token_to_id
        ]
        merges = [
            pair
            for pair in pairs
            if len(pair) == 2 and pair[0] in token_to_id and pair[1] in token_to_id
        ]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self._pre_tokenizer_steps},
            "model": {
                "type": "BPE",
                "vocab": token_to_id,
                "merges": merges,
                "ignore_merges": self._ignore_merges,
            },
            "decoder": BYTE_LEVEL_STEP,
        }

    def _find_candidate_tokens(self, text: str) -> dict[str, int]:
        byte_level_text = text.encode().decode("latin-1").translate(_BYTE_TO_UNICODE)
        token_prefixes = {
            byte_level_text[offset : offset + prefix_length]
            for prefix_length in (1, 2, 3, 4)
            for offset in range(len(byte_level_text))
        }
        token_types = self._vocabulary.token_types
        return {
            token: token_id
            for token_id, token in enumerate(self._vocabulary.tokens)
            if token[:4] in token_prefixes
            and token in byte_level_text
            and (token_types[token_id] != CONTROL or len(token) == 1)
        }
