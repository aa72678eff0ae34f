"""Reads a checkpoint's tokenizer files, current or legacy, with transformers' semantics."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantlane.errors import FormatError
from quantlane.models.config.fields import Metadata
from quantlane.quantizing.convert.json_files import read_json
from quantlane.quantizing.convert.sentencepiece_file import VocabularyEntry, read_sentencepiece
from quantlane.text.tokenizer.byte_level_bpe import BYTE_LEVEL_STEP, build_split_steps
from quantlane.text.tokenizer.normalizers import (
    METASPACE,
    NFC_STEP,
    PREPEND_METASPACE_STEP,
    REPLACE_SPACES_STEP,
)
from quantlane.text.tokenizer.pretokenizers import PRE_TOKENIZERS

Json = dict[str, Any]
# Vocabulary entries by token id, standard GGUF keys, and quantlane extension keys.
ConvertedVocabulary = tuple[dict[int, VocabularyEntry], Metadata, Metadata]

# For these model types, transformers ignores `tokenizer_class` and uses the files unmodified.
_CLASS_AGNOSTIC_MODEL_TYPES = ("mistral", "mixtral", "ministral", "phi3", "granite")
_BERT_PRE_TOKENIZER = {"type": "BertPreTokenizer"}


class TokenizerFiles:
    """A tokenizer in tokenizer.json's schema. Only tokenizer.model sets `sentencepiece_entries`."""

    def __init__(self, model_directory: Path) -> None:
        self._model_directory = model_directory
        config = read_json(model_directory / "config.json")
        self.tokenizer_config = read_json(model_directory / "tokenizer_config.json")
        if "added_tokens_decoder" not in self.tokenizer_config:  # it supersedes two legacy files
            self.tokenizer_config |= read_json(model_directory / "special_tokens_map.json")
        self.model_type = str(config.get("model_type"))
        self._tokenizer_class = str(
            self.tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class")
        )
        self.sentencepiece_entries: list[VocabularyEntry] = []

        tokenizer = read_json(model_directory / "tokenizer.json")
        # If tokenizer.json exists, only its post-processor determines the BOS and EOS tokens.
        self.add_token_flags = {
            role: not tokenizer and self.tokenizer_config.get(f"add_{role}_token")
            for role in ("bos", "eos")
        }
        tokenizer = tokenizer or self._read_legacy_files()
        self.model: Json = tokenizer["model"]
        self.model.setdefault("type", _infer_model_type(self.model))
        self.normalizers = _flatten_steps(tokenizer.get("normalizer"), "normalizers")
        self.pretokenizers = _flatten_steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
        self.processors = _flatten_steps(tokenizer.get("post_processor"), "processors")
        self._added_tokens: list[Json] = tokenizer.get("added_tokens", [])

        is_llama_class = self._tokenizer_class.startswith("LlamaTokenizer")
        is_llama = is_llama_class and self.model.get("byte_fallback")
        if is_llama and not self.model_type.startswith(_CLASS_AGNOSTIC_MODEL_TYPES):
            prepend_scheme = "always" if self.tokenizer_config.get("legacy") else "first"
            if self.tokenizer_config.get("add_prefix_space") is False:
                prepend_scheme = "never"
            self.normalizers = []
            self.pretokenizers = [_build_metaspace_step(prepend_scheme)]
            self.model["ignore_merges"] = False
        algorithm = self.model["type"]
        if algorithm == "WordPiece" and self._is_tokenizer_class("Bert", "bert", "nomic_bert"):
            self.normalizers = [self._build_bert_normalizer()]
            self.pretokenizers = [_BERT_PRE_TOKENIZER]
        if algorithm == "Unigram" and self._is_tokenizer_class("XLMRoberta", "xlm-roberta"):
            self.normalizers = [step for step in self.normalizers if step["type"] == "Precompiled"]
            self.pretokenizers = [{"type": "WhitespaceSplit"}, _build_metaspace_step("always")]

    @property
    def token_ids(self) -> dict[str, int]:
        vocab = self.model["vocab"]
        return vocab if isinstance(vocab, dict) else {text: i for i, (text, _) in enumerate(vocab)}

    def collect_added_tokens(self, vocabulary_size: int) -> dict[int, Json]:
        """Return added tokens by id, including special tokens with ids below `vocabulary_size`."""
        special_tokens = {
            token["content"]: token | {"special": True} for token in self._iter_special_tokens()
        }
        configured_tokens = self.tokenizer_config.get("added_tokens_decoder")
        legacy_tokens = {}
        if configured_tokens is None:
            legacy_tokens = read_json(self._model_directory / "added_tokens.json")
        added_tokens = {
            token_id: {"content": text, "special": text in special_tokens}
            for text, token_id in legacy_tokens.items()
        }
        added_tokens |= {token["id"]: token for token in self._added_tokens}
        added_tokens |= {
            int(token_id): token for token_id, token in (configured_tokens or {}).items()
        }

        token_ids = self.token_ids | {
            token["content"]: token_id for token_id, token in added_tokens.items()
        }
        for text, token in special_tokens.items():
            if text not in token_ids:
                token_ids[text] = max(token_ids.values()) + 1
            token_id = token_ids[text]
            if token_id < vocabulary_size:
                added_tokens.setdefault(token_id, token)
        for token in added_tokens.values():
            token.setdefault("normalized", not token.get("special"))
            # SentencePiece adds its space prefix to each text segment between added tokens.
            if self.sentencepiece_entries:
                token["normalized"] = False
        return added_tokens

    def get_special_token(self, role: str) -> str | None:
        """Return the text of the special token for `role`, such as "bos"."""
        return _get_token_content(self.tokenizer_config.get(f"{role}_token"))

    def read_chat_templates(self) -> dict[str, str]:
        """Return the chat templates by name. Jinja files override tokenizer_config.json."""
        paths = {
            path.stem: path
            for path in self._model_directory.glob("additional_chat_templates/[!.]*.jinja")
        }
        paths.setdefault("default", self._model_directory / "chat_template.jinja")
        file_templates = {
            name: path.read_text("utf-8-sig")
            for name, path in sorted(paths.items())
            if path.is_file()
        }
        templates = (
            file_templates
            or self.tokenizer_config.get("chat_template")
            or read_json(self._model_directory / "chat_template.json").get("chat_template")
            or {}
        )
        if isinstance(templates, list):
            return {entry["name"]: entry["template"] for entry in templates}
        return templates if isinstance(templates, dict) else {"default": templates}

    def _is_tokenizer_class(self, name: str, *model_types: str) -> bool:
        is_implied = self._tokenizer_class == "None" and self.model_type in model_types
        return is_implied or self._tokenizer_class.startswith(f"{name}Tokenizer")

    def _build_bert_normalizer(self) -> Json:
        return {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": self.tokenizer_config.get("tokenize_chinese_chars", True),
            "strip_accents": self.tokenizer_config.get("strip_accents"),
            "lowercase": self.tokenizer_config.get("do_lower_case", True),
        }

    def _iter_special_tokens(self) -> Iterator[Json]:
        tokens = [
            value
            for key, value in self.tokenizer_config.items()
            if key.endswith("_token") and _get_token_content(value)
        ]
        for key in "additional_special_tokens", "extra_special_tokens":
            extra_tokens = self.tokenizer_config.get(key) or []
            tokens += extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens
        return (token if isinstance(token, dict) else {"content": token} for token in tokens)

    def _read_legacy_files(self) -> Json:
        if (self._model_directory / "tokenizer.model").is_file():
            return self._read_sentencepiece_model()
        if (self._model_directory / "vocab.txt").is_file():
            return self._read_vocab_txt()
        vocab = read_json(self._model_directory / "vocab.json")
        merges_path = self._model_directory / "merges.txt"
        if not vocab or not merges_path.is_file():
            raise FormatError(
                f"{self._model_directory} has neither tokenizer.json nor tokenizer.model, "
                "nor vocab.json with merges.txt, nor vocab.txt"
            )
        lines = merges_path.read_text("utf-8-sig").split("\n")
        merge_pairs = [line for line in lines if line and not line.startswith("#version")]
        # These files define no pre-tokenizer, so infer it from the tokenizer class.
        tokenizer_type = (self._tokenizer_class + self.model_type).lower()
        if "qwen" in tokenizer_type:
            pretokenizer_name = "qwen35" if "qwen3_5" in tokenizer_type else "qwen2"
            steps = build_split_steps(PRE_TOKENIZERS[pretokenizer_name].patterns)
            normalizer = NFC_STEP
        elif "gpt2" in tokenizer_type:
            steps = [BYTE_LEVEL_STEP | {"use_regex": True}]
            normalizer = None
        else:
            raise FormatError(
                f"{self._model_directory} needs a tokenizer.json: save one with transformers"
            )
        add_prefix_space = bool(self.tokenizer_config.get("add_prefix_space"))
        steps[-1] = steps[-1] | {"add_prefix_space": add_prefix_space}
        return {
            "model": {"vocab": vocab, "merges": merge_pairs},
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        }

    def _read_vocab_txt(self) -> Json:
        vocab_text = (self._model_directory / "vocab.txt").read_text("utf-8-sig")
        words = vocab_text.removesuffix("\n").split("\n")
        vocab = {word: token_id for token_id, word in enumerate(words)}
        for role in "unk", "cls", "sep", "pad", "mask":
            self.tokenizer_config.setdefault(f"{role}_token", f"[{role.upper()}]")
        boundary_tokens = {
            role: [text := str(self.get_special_token(role)), vocab[text]]
            for role in ("cls", "sep")
        }
        return {
            "model": {
                "type": "WordPiece",
                "vocab": vocab,
                "unk_token": self.get_special_token("unk"),
            },
            "normalizer": self._build_bert_normalizer(),
            "pre_tokenizer": _BERT_PRE_TOKENIZER,
            "post_processor": {"type": "BertProcessing"} | boundary_tokens,
        }

    def _read_sentencepiece_model(self) -> Json:
        model_path = self._model_directory / "tokenizer.model"
        self.sentencepiece_entries, has_space_prefix = read_sentencepiece(model_path)
        self.add_token_flags["bos"] = self.tokenizer_config.get("add_bos_token", True)
        vocab = {entry.text: token_id for token_id, entry in enumerate(self.sentencepiece_entries)}
        tokenizer: Json = {"model": {"vocab": vocab, "merges": [], "byte_fallback": True}}
        if has_space_prefix and not self.tokenizer_config.get("legacy", True):
            return tokenizer | {"pre_tokenizer": _build_metaspace_step("first")}
        steps = [PREPEND_METASPACE_STEP] * has_space_prefix + [REPLACE_SPACES_STEP]
        return tokenizer | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def _infer_model_type(model: Json) -> str:
    """Infer the tokenizer model type, which old tokenizer.json files omit."""
    return "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"


def _build_metaspace_step(prepend_scheme: str) -> Json:
    return {
        "type": "Metaspace",
        "replacement": METASPACE,
        "prepend_scheme": prepend_scheme,
        "split": False,
    }


def _get_token_content(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _flatten_steps(stage: Json | None, children_key: str) -> list[Json]:
    """Return the steps of a tokenizer stage, with nested `Sequence` steps flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for child in stage[children_key] for step in _flatten_steps(child, children_key)]


def build_unsupported_error(feature: str, value: object) -> FormatError:
    return FormatError(f"cannot convert a tokenizer with {feature} {value!r:.400}")
