"""The tokenizer of a GGUF file: special token matching on top of a subword model."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, SupportsIndex

from quantlane.errors import ContextFullError, FormatError
from quantlane.files import GGUFFile, open_gguf
from quantlane.text.tokenizer.byte_level_bpe import ByteLevelBPE
from quantlane.text.tokenizer.normalizers import Normalizer
from quantlane.text.tokenizer.sentencepiece_bpe import SentencePieceBPE
from quantlane.text.tokenizer.special_tokens import SpecialTokenMatcher
from quantlane.text.tokenizer.subword_models import SubwordModel, Unigram, WordPiece
from quantlane.text.tokenizer.vocabulary import (
    BYTE,
    BYTE_TOKEN_PATTERN,
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
)

_ESCAPE_SENTINEL = "\ud800"  # breaks a special token match; never occurs in valid text
_SLICE_LENGTH = 1 << 14  # characters
_SLICE_MARGIN_TOKENS = 32  # exceeds the extra tokens from slicing a word or control token


class _ModelSpec(NamedTuple):
    model_class: type[ByteLevelBPE | SentencePieceBPE | SubwordModel]
    default_bos_id: int  # -1 means none
    default_eos_id: int


# Keyed by `tokenizer.ggml.model`.
_TOKENIZER_MODELS = {
    "gpt2": _ModelSpec(ByteLevelBPE, -1, -1),
    "llama": _ModelSpec(SentencePieceBPE, 1, 2),
    "gemma4": _ModelSpec(SentencePieceBPE, 2, 1),
    "bert": _ModelSpec(WordPiece, 101, 102),
    "t5": _ModelSpec(Unigram, -1, 1),
}


class Tokenizer:
    """Converts between text and token ids.

    `bos_id` and `eos_id` are None if the file does not define them. `end_ids` contains every token
    that ends generation. `chat_templates` maps names to Jinja sources, and `chat_template` is the
    default template, if any. `prefix_ids` and `suffix_ids` surround an encoded text, and
    `separator_ids` separates the two texts of a pair. `named_tokens` maps transformers' roles, such
    as "pad" and "unk", to the text of the tokens that the file defines.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        vocabulary = Vocabulary(metadata)
        self._tokens = vocabulary.tokens
        self._token_types = vocabulary.token_types
        self._visible_control_ids = vocabulary.visible_control_ids
        if vocabulary.model not in _TOKENIZER_MODELS:
            model_name = vocabulary.model[:80]
            raise FormatError(
                f"the tokenizer {model_name!r} (tokenizer.ggml.model) is not supported, "
                f"expected one of {', '.join(_TOKENIZER_MODELS)}"
            )
        model_class, default_bos_id, default_eos_id = _TOKENIZER_MODELS[vocabulary.model]
        self._vocabulary = vocabulary
        self._model = model_class(vocabulary)
        self.bos_id = vocabulary.get_token_id("bos", default_bos_id)
        self.eos_id = vocabulary.get_token_id("eos", default_eos_id)
        add_bos_token = vocabulary.get_setting("add_bos_token", self._model.add_bos_token)
        add_eos_token = vocabulary.get_setting("add_eos_token", model_class is Unigram)
        if model_class is WordPiece:  # llama.cpp ignores the metadata for WordPiece
            add_bos_token = True
            add_eos_token = True
            self.bos_id = vocabulary.get_token_id(
                "bos", vocabulary.get_setting("cls_token_id", default_bos_id)
            )
            default_eos_id = vocabulary.get_setting(
                "separator_token_id", vocabulary.get_setting("eos_token_id", default_eos_id)
            )
            # The GGUF key is misspelled.
            self.eos_id = vocabulary.get_token_id("seperator", default_eos_id)
        self.end_ids = frozenset(vocabulary.end_ids | set(_to_id_list(self.eos_id)))
        add_bos_token = add_bos_token or vocabulary.model == "gemma4"
        self.prefix_ids = _to_id_list(self.bos_id) if add_bos_token else []
        self.suffix_ids = _to_id_list(self.eos_id) if add_eos_token else []
        is_roberta = model_class is Unigram or vocabulary.get_setting("pre", "") == "roberta-bpe"
        has_double_separator = model_class is not WordPiece and vocabulary.get_setting(
            "add_sep_token", is_roberta
        )
        self.has_token_type_ids = model_class is WordPiece  # to distinguish the texts of a pair
        self.separator_ids = self.suffix_ids * (2 if has_double_separator else 1)
        self.named_tokens = vocabulary.get_named_tokens()
        self.chat_templates = {
            key.removeprefix("tokenizer.chat_template")[1:] or "default": value
            for key, value in metadata.items()
            if key.split(".")[:2] == ["tokenizer", "chat_template"] and isinstance(value, str)
        }
        self.chat_template = self.chat_templates.get("default")

        self._normalizer = Normalizer(vocabulary.get_normalizer_steps())
        self._token_flags = vocabulary.get_token_flags()
        special_ids = vocabulary.get_special_ids()
        user_defined_ids = [
            token_id for token_id in special_ids if self._token_types[token_id] == USER_DEFINED
        ]
        self._matchers = {
            True: self._build_matchers(special_ids),
            False: self._build_matchers(user_defined_ids),
        }
        self.special_token_ids = {self._tokens[token_id]: token_id for token_id in special_ids}
        control_token_ids = {
            self._tokens[token_id]: token_id
            for token_id in special_ids
            if self._token_types[token_id] != USER_DEFINED
        }
        self.control_tokens = SpecialTokenMatcher(control_token_ids, self._token_flags)

    @classmethod
    def from_gguf(cls, source: str | os.PathLike[str] | GGUFFile) -> Self:
        """Load the tokenizer from a GGUF path or an open `GGUFFile`."""
        if isinstance(source, GGUFFile):
            return cls(source.metadata)
        with open_gguf(source) as file:
            return cls(file.metadata)

    @property
    def vocabulary_size(self) -> int:
        return len(self._tokens)

    def encode(
        self, text: str, add_special_tokens: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Return the token ids of `text`.

        `add_special_tokens` adds BOS and EOS as the file's metadata specifies. If `parse_special`
        is false, control tokens in `text` are encoded as plain text.
        """
        self._validate_text(text)
        token_ids = self._encode_text(text, parse_special)
        return self.prefix_ids + token_ids + self.suffix_ids if add_special_tokens else token_ids

    def encode_prompt(
        self, text: str, context: int | None = None, escaped_offsets: Sequence[int] = ()
    ) -> list[int]:
        """Return the token ids of a prompt, without duplicating BOS or adding EOS.

        A text that far exceeds `context` tokens raises `ContextFullError` before it is fully
        encoded. A special token that spans one of the ascending `escaped_offsets` is encoded as
        plain text.
        """
        self._validate_text(text, context)
        token_ids = self._encode_text(_insert_escapes(text, escaped_offsets), True)
        return token_ids if token_ids[:1] == self.prefix_ids else self.prefix_ids + token_ids

    def encode_continuation(
        self, text: str, context_length: int | None = None, escaped_offsets: Sequence[int] = ()
    ) -> list[int]:
        """Return the token ids of `text` as a continuation, without adding a space prefix."""
        self._validate_text(text, context_length)
        text = _insert_escapes(text, escaped_offsets)
        if self._model.add_space_prefix:
            newline_ids = self._encode_text("\n", True)
            prefixed_ids = self._encode_text("\n" + text, True)
            if prefixed_ids[: len(newline_ids)] == newline_ids:
                return prefixed_ids[len(newline_ids) :]
        return self._encode_text(text, True)

    def validate_prompt_length(self, text: str, context_length: int) -> None:
        """Raise `ContextFullError` if `text` certainly exceeds `context_length` tokens.

        Encoding uses over 100 bytes per character, so long texts are counted one slice at a time.
        """
        character_count = len(text)
        if character_count <= _SLICE_LENGTH + 4 * context_length:
            return
        slices = (
            text[offset : offset + _SLICE_LENGTH] for offset in range(0, len(text), _SLICE_LENGTH)
        )
        token_counts = (
            max(len(self.encode(text_slice, False)) - _SLICE_MARGIN_TOKENS, 0)
            for text_slice in slices
        )
        min_token_count = character_count // max(map(len, self._tokens))
        if min_token_count > context_length or any(
            cumulative_count > context_length for cumulative_count in accumulate(token_counts)
        ):
            raise ContextFullError(
                f"the prompt has {character_count:,} characters, which exceeds the context of "
                f"{context_length} tokens; shorten it, or load the model with a larger context"
            )

    def decode(self, ids: Iterable[SupportsIndex], special: bool = False) -> str:
        """Return the text of `ids`. Control tokens are omitted unless `special` is true."""
        data = b"".join(self.token_bytes(token_id, special) for token_id in ids)
        if self._model.add_space_prefix:
            data = data.removeprefix(b" ")
        return data.decode("utf-8", "replace")

    def token_bytes(self, token_id: SupportsIndex, special: bool = False) -> bytes:
        """Return the bytes of one token, which may be an incomplete UTF-8 character."""
        index = operator.index(token_id)
        if not 0 <= index < len(self._tokens):
            raise ValueError(
                f"token id {index} is outside the vocabulary of {len(self._tokens)} tokens, "
                f"expected an id in [0, {len(self._tokens)})"
            )
        token = self._tokens[index]
        token_type = self._token_types[index]
        if token_type == NORMAL:
            return self._model.decode_token(token)
        if token_type == BYTE and (match := BYTE_TOKEN_PATTERN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if (
            token_type == USER_DEFINED
            or index in self._visible_control_ids
            or (special and token_type in (UNKNOWN, CONTROL))
        ):
            return token.encode("utf-8", "surrogateescape")
        return b""

    def to_tokenizer_json(self) -> dict[str, Any]:
        """Return the contents of an equivalent tokenizer.json."""
        special_ids = sorted(
            token_id
            for matcher in self._matchers[True]
            for token_id in matcher.token_to_id.values()
        )
        token_to_id = {token: token_id for token_id, token in enumerate(self._tokens)}
        return {
            "version": "1.0",
            "added_tokens": [
                self._vocabulary.build_added_token(token_id, self._token_flags)
                for token_id in special_ids
            ],
            "normalizer": {"type": "Sequence", "normalizers": self._normalizer.steps},
        } | self._model.to_tokenizer_json(token_to_id)

    def _validate_text(self, text: str, context_length: int | None = None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        if context_length is not None:
            self.validate_prompt_length(text, context_length)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None

    def _build_matchers(
        self, token_ids: list[int]
    ) -> tuple[SpecialTokenMatcher, SpecialTokenMatcher]:
        """Return the matchers to apply before and after normalization."""
        normalized_ids = self._token_flags["normalized"]
        raw_tokens = {
            self._tokens[token_id]: token_id
            for token_id in token_ids
            if token_id not in normalized_ids
        }
        normalized_tokens = {
            self._normalizer(self._tokens[token_id]): token_id
            for token_id in token_ids
            if token_id in normalized_ids
        }
        raw_matcher = SpecialTokenMatcher(raw_tokens, self._token_flags)
        normalized_matcher = SpecialTokenMatcher(normalized_tokens, self._token_flags)
        return raw_matcher, normalized_matcher

    def _encode_text(self, text: str, parse_special: bool) -> list[int]:
        raw_matcher, normalized_matcher = self._matchers[bool(parse_special)]
        segments: list[str | int] = []
        for segment in raw_matcher.split_text(text):
            if isinstance(segment, str):
                segments += normalized_matcher.split_text(self._normalizer(segment))
            else:
                segments.append(segment)
        texts = [
            segment.replace(_ESCAPE_SENTINEL, "")
            for segment in segments
            if isinstance(segment, str) and segment
        ]
        encoded_texts = iter(self._model.encode(texts, is_sequence_start=segments[0] != ""))
        token_ids = []
        for segment in segments:
            if segment != "":
                token_ids += next(encoded_texts) if isinstance(segment, str) else [segment]
        return token_ids


def _insert_escapes(text: str, escaped_offsets: Sequence[int]) -> str:
    boundaries = [0, *escaped_offsets, len(text)]
    return _ESCAPE_SENTINEL.join(text[start:end] for start, end in pairwise(boundaries))


def _to_id_list(token_id: int | None) -> list[int]:
    return [] if token_id is None else [token_id]
