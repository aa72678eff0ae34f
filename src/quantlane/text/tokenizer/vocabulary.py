"""The vocabulary and token types of a GGUF file, validated and interpreted as in llama.cpp."""

import json
import re
from collections.abc import Container, Mapping
from typing import Any

from quantlane.errors import FormatError
from quantlane.text.tokenizer.normalizers import (
    NFC_STEP,
    PREPEND_METASPACE_STEP,
    REPLACE_SPACES_STEP,
)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# The converter stores tokenizer.json settings that have no GGUF key under this prefix.
QUANTLANE_KEY_PREFIX = "tokenizer.quantlane"
TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")

# Files rarely list every end-of-generation token, so these are recognized by their text.
_END_TOKENS = frozenset(
    [
        *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<EOT>", "[EOS]", "[EOT]"),
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>"),
        *("<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
        # In code models, a file or repository separator also ends the completion.
        *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_sep|>", "<|repo_name|>", "<reponame>"),
        *("<PAD>", "[PAD]", "<|fim_repo|>", "<fim-repo>", "<REPO>"),
    ]
)
_END_TOKENS_BY_TOKENIZER = {  # by pre-tokenizer or model name
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
    "solar-open": ("<|flush|>", "<|calls|>"),
}
_END_TOKEN_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Fill-in-the-middle tokens are control tokens, regardless of their type in the file.
_FORCED_CONTROL_TOKENS = _END_TOKENS | {
    token_template.format(fim_role)
    for token_template in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
    for fim_role in ("prefix", "middle", "suffix")
}
# These also occur in HTML and code, and Qwen and Gemma were trained on some of them as text. They
# are control tokens only if the file declares them so.
_AMBIGUOUS_TOKENS = {"</s>", "<eos>", "<EOT>", "[EOS]", "[EOT]", "<PAD>", "[PAD]", "<REPO>"}
# In gpt-oss's Harmony format, the end tokens stop generation. The delimiters separate the channels,
# so they are kept in decoded text.
_HARMONY_END_TOKENS = ("<|return|>", "<|call|>")
_HARMONY_DELIMITERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
# Ollama's files for these architectures set the pre-tokenizer to "default" or omit it.
_OLLAMA_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "mistral3": "tekken"}
# Gemma 4 delimiters that are kept in decoded text.
GEMMA4_DELIMITER_PATTERN = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')
BYTE_TOKEN_PATTERN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """The `tokenizer.ggml.*` metadata. `tokens` and `token_types` are indexed by token id."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self.get_array("tokens", str)
        if not self.tokens:
            raise FormatError("the file has no vocabulary (tokenizer.ggml.tokens)")
        self._architecture = str(metadata.get("general.architecture"))
        self.model = self.get_setting("model", "")
        self.token_types = list(self.get_per_token_array("token_type", int, NORMAL))
        if self.model == "llama" and self.get_setting("pre", "") == "gemma4":
            self._fix_ollama_gemma4_types()
        self.end_ids = {
            token_id
            for token_id in map(self.get_token_id, _END_TOKEN_ROLES)
            if token_id is not None
        }
        self.end_ids |= {
            token_id
            for token_id in self.get_array("eos_token_ids", int)
            if 0 <= token_id < len(self.tokens)
        }
        # Control tokens that are kept in decoded text.
        self.visible_control_ids: set[int] = set()
        self._classify_control_tokens()

    def _classify_control_tokens(self) -> None:
        for token_id in self._find_token_ids(_FORCED_CONTROL_TOKENS):
            is_declared_control = self.token_types[token_id] == CONTROL or token_id in self.end_ids
            if self.tokens[token_id] in _AMBIGUOUS_TOKENS and not is_declared_control:
                continue
            self.token_types[token_id] = CONTROL
            if self.tokens[token_id] in _END_TOKENS:
                self.end_ids.add(token_id)
        end_tokens = _END_TOKENS_BY_TOKENIZER.get(self.get_setting("pre", ""))
        end_tokens = end_tokens or _END_TOKENS_BY_TOKENIZER.get(self.model)
        if end_tokens:
            self.end_ids |= self._find_token_ids(end_tokens)
        if all(token in self.tokens for token in _HARMONY_END_TOKENS):
            self.visible_control_ids = self._find_token_ids(_HARMONY_DELIMITERS)
            self.end_ids -= self.visible_control_ids
            self.end_ids.update(map(self.tokens.index, _HARMONY_END_TOKENS))

    def _find_token_ids(self, names: Container[str]) -> set[int]:
        return {token_id for token_id, token in enumerate(self.tokens) if token in names}

    def _fix_ollama_gemma4_types(self) -> None:
        """Restore the BYTE and USER_DEFINED types, which Ollama's converter does not write."""
        self.model = "gemma4"
        for token_id, token in enumerate(self.tokens):
            if BYTE_TOKEN_PATTERN.fullmatch(token):
                self.token_types[token_id] = BYTE
            elif GEMMA4_DELIMITER_PATTERN.fullmatch(token):
                self.token_types[token_id] = USER_DEFINED

    @property
    def pre_tokenizer(self) -> str:
        name = self.get_setting("pre", "")
        if name in ("", "default"):
            return _OLLAMA_PRE_TOKENIZERS.get(self._architecture, name)
        return name

    @property
    def add_space_prefix(self) -> bool:
        """Whether to prepend a space. The default is false for Gemma: Ollama omits the key."""
        return self.get_setting("add_space_prefix", "gemma" not in self._architecture + self.model)

    def get_setting[T](self, name: str, default: T, key_prefix: str = "tokenizer.ggml") -> T:
        value = self._metadata.get(f"{key_prefix}.{name}", default)
        if not isinstance(value, type(default)):
            raise FormatError(
                f"{key_prefix}.{name} has type {type(value).__name__}, "
                f"expected {type(default).__name__}"
            )
        return value

    def get_array(
        self, name: str, *item_types: type, key_prefix: str = "tokenizer.ggml"
    ) -> list[Any]:
        values: list[Any] = self.get_setting(name, [], key_prefix)
        if values and type(values[0]) not in item_types:  # GGUF arrays are homogeneous
            raise FormatError(
                f"{key_prefix}.{name} is not an array of {item_types[0].__name__}, "
                f"got items of type {type(values[0]).__name__}"
            )
        return values

    def get_steps(self, stage: str) -> list[dict[str, Any]] | None:
        """Return the tokenizer.json "normalizers" or "pretokenizers" that the converter stored."""
        try:
            steps = json.loads(self.get_setting(stage, "null", QUANTLANE_KEY_PREFIX))
            return None if steps is None else [dict(step) for step in steps]
        except (ValueError, TypeError, RecursionError):
            raise FormatError(
                f"{QUANTLANE_KEY_PREFIX}.{stage} is not a JSON list of steps, "
                f"got {self._metadata.get(f'{QUANTLANE_KEY_PREFIX}.{stage}')!r:.80}"
            ) from None

    def get_normalizer_steps(self) -> list[dict[str, Any]]:
        do_lower_case = self.get_setting("do_lower_case", False, QUANTLANE_KEY_PREFIX)
        return [{"type": "Lowercase"}] * do_lower_case + self._get_model_normalizer_steps()

    def _get_model_normalizer_steps(self) -> list[dict[str, Any]]:
        if (steps := self.get_steps("normalizers")) is not None:
            return steps
        if self.model in ("bert", "t5"):  # these models normalize in the backend
            return []
        # Qwen's tokenizer.json specifies NFC, which llama.cpp's converter does not record.
        names = self._architecture, self.get_setting("pre", "")
        use_nfc = self.get_setting("normalizer.nfc", all("qwen" in name for name in names))
        steps = [NFC_STEP] if use_nfc else []
        if self.model in ("llama", "gemma4"):
            steps += [PREPEND_METASPACE_STEP] * self.add_space_prefix + [REPLACE_SPACES_STEP]
        return steps

    def get_special_ids(self) -> list[int]:
        """Return the ids of the tokens that are matched by their full text, before merging."""
        special_types = (UNKNOWN, CONTROL, USER_DEFINED)
        return [
            token_id
            for token_id, token_type in enumerate(self.token_types)
            if token_type in special_types and self.tokens[token_id]
        ]

    def get_token_flags(self) -> dict[str, set[int]]:
        """Map each of `TOKEN_FLAGS` to the ids of the special tokens that have it."""
        flags = {
            flag: set(self.get_array(flag, int, key_prefix=QUANTLANE_KEY_PREFIX))
            for flag in TOKEN_FLAGS
        }
        # Other converters drop the `rstrip` flag of Phi-3's special tokens.
        is_phi3 = re.search("phi-?3", str(self._metadata.get("general.name")), re.IGNORECASE)
        if is_phi3 and not any(key.startswith(QUANTLANE_KEY_PREFIX) for key in self._metadata):
            non_stripping_tokens = ("<unk>", "<s>", "<|endoftext|>")
            flags["rstrip"] = {
                token_id
                for token_id in self.get_special_ids()
                if self.tokens[token_id] not in non_stripping_tokens
            }
        return flags

    def build_added_token(self, token_id: int, token_flags: dict[str, set[int]]) -> dict[str, Any]:
        """Return the `added_tokens` entry of tokenizer.json for a special token."""
        entry = {"id": token_id, "content": self.tokens[token_id]}
        entry["special"] = self.token_types[token_id] != USER_DEFINED
        return entry | {flag: token_id in flagged_ids for flag, flagged_ids in token_flags.items()}

    def get_mergeable_tokens(self) -> dict[str, int]:
        """Return the tokens that merges can produce: all but multi-character control tokens."""
        entries = enumerate(zip(self.tokens, self.token_types))
        return {
            token: token_id
            for token_id, (token, token_type) in entries
            if token_type != CONTROL or len(token) == 1
        }

    def get_per_token_array[T](self, name: str, item_type: type[T], default: T) -> list[T]:
        values = self.get_array(name, item_type, int) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise FormatError(
                f"tokenizer.ggml.{name} has {len(values)} entries for {len(self.tokens)} tokens, "
                "expected one entry per token"
            )
        return values[: len(self.tokens)]

    def get_named_tokens(self) -> dict[str, str]:
        """Map transformers' names of the special tokens other than BOS and EOS to their text."""
        default_unknown_id = self.token_types.index(UNKNOWN) if UNKNOWN in self.token_types else -1
        token_ids = {
            "unk": self.get_token_id("unknown", default_unknown_id),
            "pad": self.get_token_id("padding"),
            "sep": self.get_token_id("seperator"),  # the GGUF key is misspelled
            "cls": self.get_token_id("cls"),
            "mask": self.get_token_id("mask"),
        }
        return {
            role: self.tokens[token_id]
            for role, token_id in token_ids.items()
            if token_id is not None
        }

    def get_token_id(self, role: str, default_id: int = -1) -> int | None:
        """Return the token id for `role`, such as "bos". An out-of-range id means None."""
        token_id = self.get_setting(f"{role}_token_id", default_id)
        return token_id if 0 <= token_id < len(self.tokens) else None
