"""WordPiece and Unigram, the tokenizers of encoder models.

The `tokenizers` library performs their normalization. In GGUF, both mark the start of a word with
`METASPACE`.
"""

import base64
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from quantlane.errors import FormatError
from quantlane.text.tokenizer.backend import build_backend, encode_texts
from quantlane.text.tokenizer.normalizers import METASPACE, NFC_STEP
from quantlane.text.tokenizer.vocabulary import (
    NORMAL,
    QUANTLANE_KEY_PREFIX,
    USER_DEFINED,
    Vocabulary,
)

CONTINUATION_PREFIX = "##"


class SubwordModel(ABC):
    """Encodes unnormalized text from which literal special tokens have been removed."""

    add_bos_token = True
    add_space_prefix = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, texts: list[str], is_sequence_start: bool) -> list[list[int]]:
        return encode_texts(self._backend, texts)

    def decode_token(self, token: str) -> bytes:
        return token.replace(METASPACE, " ").encode("utf-8", "surrogateescape")

    @abstractmethod
    def to_tokenizer_json(self, token_to_id: dict[str, int]) -> dict[str, Any]:
        """Return the tokenizer.json sections that encode and decode with `token_to_id`."""

    @cached_property
    def _backend(self) -> Any:
        """The `tokenizers` backend, with the added tokens that match after normalization."""
        vocabulary = self._vocabulary
        token_flags = self._vocabulary.get_token_flags()
        user_defined_ids = [
            token_id
            for token_id in vocabulary.get_special_ids()
            if vocabulary.token_types[token_id] == USER_DEFINED
        ]
        normalized_tokens = [
            vocabulary.build_added_token(token_id, token_flags)
            for token_id in user_defined_ids
            if token_id in token_flags["normalized"]
        ]
        return build_backend(
            self.to_tokenizer_json(vocabulary.get_mergeable_tokens())
            | {"added_tokens": normalized_tokens}
        )

    def _get_unknown_id(self, default_id: int) -> int:
        if (token_id := self._vocabulary.get_token_id("unknown", default_id)) is None:
            raise FormatError("the file's tokenizer lacks tokenizer.ggml.unknown_token_id")
        return token_id


class WordPiece(SubwordModel):
    """BERT's tokenizer: greedy longest-prefix matching within each word."""

    def to_tokenizer_json(self, token_to_id: dict[str, int]) -> dict[str, Any]:
        vocabulary = self._vocabulary
        unknown_id = self._get_unknown_id(100)
        lowercase = vocabulary.get_setting("normalizer.lowercase", True)
        return {
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": vocabulary.get_setting(
                    "handle_chinese_chars", True, QUANTLANE_KEY_PREFIX
                ),
                "strip_accents": vocabulary.get_setting("normalizer.strip_accents", lowercase),
                "lowercase": lowercase,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "WordPiece",
                "vocab": {
                    self._format_token(token_id): token_id
                    for token_id in (*token_to_id.values(), unknown_id)
                },
                "unk_token": self._format_token(unknown_id),
                "continuing_subword_prefix": CONTINUATION_PREFIX,
                "max_input_chars_per_word": 100,
            },
            "decoder": {"type": "WordPiece", "prefix": CONTINUATION_PREFIX, "cleanup": True},
        }

    def _format_token(self, token_id: int) -> str:
        token = self._vocabulary.tokens[token_id]
        if token.startswith(METASPACE) and token != METASPACE:
            return token[1:]
        is_continuation = self._vocabulary.token_types[token_id] == NORMAL
        return CONTINUATION_PREFIX + token if is_continuation else token


class Unigram(SubwordModel):
    """The SentencePiece model of XLM-RoBERTa and T5, which maximizes the sum of token scores."""

    add_bos_token = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.add_space_prefix = vocabulary.get_setting("add_space_prefix", False)

    def to_tokenizer_json(self, token_to_id: dict[str, int]) -> dict[str, Any]:
        vocabulary = self._vocabulary
        prepend_scheme = "always" if self.add_space_prefix else "never"
        metaspace_step = {
            "type": "Metaspace",
            "replacement": METASPACE,
            "prepend_scheme": prepend_scheme,
        }
        steps = [metaspace_step]
        if vocabulary.get_setting("remove_extra_whitespaces", False):
            steps = [{"type": "WhitespaceSplit"}, metaspace_step | {"prepend_scheme": "always"}]
        # Token ids are indices into this list, so control tokens cannot be removed. A leading space
        # makes them unmatchable, because words contain no spaces.
        scores = vocabulary.get_per_token_array("scores", float, 0.0)
        scored_tokens = [
            (token if token in token_to_id else f" {token}", score if token_type == NORMAL else 0.0)
            for token, score, token_type in zip(vocabulary.tokens, scores, vocabulary.token_types)
        ]
        normalizers = [NFC_STEP] if vocabulary.get_setting("normalizer.nfc", False) else []
        normalizers += self._build_charsmap_steps()
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "Unigram", "vocab": scored_tokens, "unk_id": self._get_unknown_id(2)},
            "decoder": metaspace_step,
        }

    def _build_charsmap_steps(self) -> list[dict[str, str]]:
        """Return the normalizer steps for `precompiled_charsmap`.

        Its layout is the trie size (uint32, little-endian), the trie, and the replacement strings.
        """
        charsmap = bytes(
            byte & 255 for byte in self._vocabulary.get_array("precompiled_charsmap", int)
        )
        if not charsmap:
            return []
        trie_bytes = int.from_bytes(charsmap[:4], "little")
        if not 1024 <= trie_bytes < len(charsmap) - 4:
            raise FormatError(
                "tokenizer.ggml.precompiled_charsmap is truncated: "
                f"the trie size is {trie_bytes} bytes, expected a size in [1024, "
                f"{len(charsmap) - 4})"
            )
        return [
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
        ]
