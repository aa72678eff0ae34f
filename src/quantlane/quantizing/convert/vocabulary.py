"""Converts a checkpoint's tokenizer to GGUF tokenizer metadata.

Settings without a standard GGUF key use `QUANTLANE_KEY_PREFIX`, which llama.cpp ignores.
"""

import json
import re
import warnings
from pathlib import Path

from gguf import TokenType

from quantlane.errors import FormatError
from quantlane.models.config.fields import Metadata
from quantlane.models.config.hf_config import HFConfig, get_int
from quantlane.quantizing.convert.json_files import read_json
from quantlane.quantizing.convert.sentencepiece_file import VocabularyEntry
from quantlane.quantizing.convert.subwords import convert_unigram, convert_wordpiece
from quantlane.quantizing.convert.tokenizer_files import (
    ConvertedVocabulary,
    Json,
    TokenizerFiles,
    build_unsupported_error,
)
from quantlane.text.tokenizer.normalizers import (
    METASPACE,
    NFC_STEP,
    PREPEND_METASPACE_STEP,
    REPLACE_SPACES_STEP,
    Normalizer,
)
from quantlane.text.tokenizer.pretokenizers import (
    CASE_INSENSITIVE_CONTRACTION_PATTERN,
    PRE_TOKENIZERS,
    build_unicode_cased_pattern,
)
from quantlane.text.tokenizer.vocabulary import (
    GEMMA4_DELIMITER_PATTERN,
    QUANTLANE_KEY_PREFIX,
    TOKEN_FLAGS,
)

_WORD_PREFIX_PATTERN = CASE_INSENSITIVE_CONTRACTION_PATTERN + r"|[^\r\n\p{L}\p{N}]?"
_WHITESPACE_PATTERN = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_PATTERN = (
    _WORD_PREFIX_PATTERN + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _WHITESPACE_PATTERN
)
_QWEN35_PATTERN = (
    _WORD_PREFIX_PATTERN
    + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    + _WHITESPACE_PATTERN
)
_TEKKEN_PATTERN = build_unicode_cased_pattern("", r"\p{N}")
_UPSTREAM_PRETOKENIZER_NAMES = {
    ("words",): "gpt-2",
    (r"\p{N}", "words"): "smollm",
    (_LLAMA3_PATTERN, "bytes"): "llama-bpe",
    (_LLAMA3_PATTERN.replace("{1,3}", ""), "bytes"): "qwen2",
    (_QWEN35_PATTERN, "bytes"): "qwen35",
    # llama.cpp does not split numbers into digits, which is equivalent: no merge joins digits.
    (r"[\r\n]", *PRE_TOKENIZERS["deepseek-llm"].patterns[1:-1], r"\p{N}", "bytes"): "deepseek-llm",
    (_TEKKEN_PATTERN, "bytes"): "tekken",
    (
        build_unicode_cased_pattern(CASE_INSENSITIVE_CONTRACTION_PATTERN + "?", r"\p{N}{1,3}"),
        "bytes",
    ): "gpt-4o",
}
_LINE_BREAK_ESCAPES = str.maketrans({"\r": r"\r", "\n": r"\n"})  # patterns use raw or escaped forms
# `tokenizer.ggml.pre` by step signature, including the patterns that `load_tokenizer` saves.
_PRETOKENIZER_NAMES = {
    (*(pattern.translate(_LINE_BREAK_ESCAPES) for pattern in family.patterns), "bytes"): name
    for name, family in reversed(PRE_TOKENIZERS.items())
} | _UPSTREAM_PRETOKENIZER_NAMES
_SPECIAL_TOKEN_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def build_tokenizer_metadata(model_directory: Path, config: HFConfig) -> Metadata:
    vocabulary_size = get_int(config, "vocab_size")
    try:
        files = TokenizerFiles(model_directory)
        entries, gguf_metadata, extension_metadata = _convert_tokenizer_model(files)
        added_tokens = {
            token_id: token
            for token_id, token in files.collect_added_tokens(vocabulary_size).items()
            # Skip Gemma's space sequences, which merges produce, and its out-of-range image token.
            if (token["content"].strip(METASPACE) or token_id not in entries)
            and (token_id < vocabulary_size or token["content"] != files.get_special_token("image"))
        }
        for token_id, token in added_tokens.items():
            if entries.get(token_id, VocabularyEntry("")).token_type != TokenType.UNKNOWN:
                is_gemma4 = gguf_metadata["model"] == "gemma4"
                is_visible = is_gemma4 and GEMMA4_DELIMITER_PATTERN.fullmatch(token["content"])
                is_control = token.get("special") and not is_visible
                token_type = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
                entries[token_id] = VocabularyEntry(token["content"], 0.0, token_type)
        for flag in TOKEN_FLAGS:
            token_ids = [token_id for token_id, token in added_tokens.items() if token.get(flag)]
            if token_ids:
                extension_metadata[flag] = sorted(token_ids)
        special_metadata = _build_special_token_metadata(model_directory, config, files, entries)
        gguf_metadata = special_metadata | gguf_metadata
        gguf_metadata |= _convert_post_processors(files.processors)
        include_scores = gguf_metadata["model"] in ("llama", "gemma4", "t5")
        gguf_metadata |= _build_token_table(entries, vocabulary_size, include_scores)
        template_metadata = _build_template_metadata(files.read_chat_templates())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"the tokenizer files in {model_directory} are malformed: {error!r}"
        ) from error
    return (
        {f"tokenizer.ggml.{key}": value for key, value in gguf_metadata.items()}
        | {f"{QUANTLANE_KEY_PREFIX}.{key}": value for key, value in extension_metadata.items()}
        | template_metadata
    )


def _convert_tokenizer_model(files: TokenizerFiles) -> ConvertedVocabulary:
    model = files.model
    if model["type"] in ("WordPiece", "Unigram"):
        return (convert_wordpiece if model["type"] == "WordPiece" else convert_unigram)(files)
    if model["type"] != "BPE":
        raise build_unsupported_error("model.type", model["type"])
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(option):
            raise build_unsupported_error(option, model[option])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if not merges and not files.sentencepiece_entries:
        raise build_unsupported_error("merges", merges)
    if model.get("byte_fallback"):
        entries, gguf_metadata, extension_metadata = _convert_byte_fallback_bpe(files, merges)
    else:
        entries, gguf_metadata, extension_metadata = _convert_byte_level_bpe(files, merges)

    steps = Normalizer(files.normalizers).steps  # raises for unsupported steps
    gguf_metadata["normalizer.nfc"] = NFC_STEP in steps
    is_byte_level = gguf_metadata["model"] == "gpt2"
    space_normalizers = [] if is_byte_level else [PREPEND_METASPACE_STEP, REPLACE_SPACES_STEP]
    if unportable_steps := [step for step in steps if step not in (NFC_STEP, *space_normalizers)]:
        _warn_unportable_steps("normalizer", unportable_steps)
    if space_normalizers or unportable_steps:
        extension_metadata["normalizers"] = json.dumps(steps)
    return entries, gguf_metadata, extension_metadata


def _convert_byte_level_bpe(files: TokenizerFiles, merges: list[str]) -> ConvertedVocabulary:
    steps = files.pretokenizers
    ignore_merges = bool(files.model.get("ignore_merges"))
    if [step["type"] for step in steps].count("ByteLevel") != 1:
        raise build_unsupported_error("the pre_tokenizer", steps)
    pretokenizer_name = _PRETOKENIZER_NAMES.get(tuple(map(_get_step_signature, steps)))
    extension_metadata: Metadata = {}
    if pretokenizer_name is None:
        _warn_unportable_steps("pre_tokenizer", steps)
    # llama.cpp's versions of these patterns distinguish case only for ASCII letters.
    if pretokenizer_name in (None, "tekken", "gpt-4o"):
        extension_metadata["pretokenizers"] = json.dumps(steps)
    if pretokenizer_name == "llama-bpe" and not ignore_merges:
        pretokenizer_name = "dbrx"
    pretokenizer_name = pretokenizer_name or "default"
    if ignore_merges != PRE_TOKENIZERS[pretokenizer_name].ignore_merges:
        extension_metadata["ignore_merges"] = ignore_merges
    entries = {token_id: VocabularyEntry(text) for text, token_id in files.model["vocab"].items()}
    gguf_metadata: Metadata = {"model": "gpt2", "pre": pretokenizer_name, "merges": merges}
    return entries, gguf_metadata, extension_metadata


def _get_step_signature(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return r"\p{N}"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": text}}:
            return str(text).translate(_LINE_BREAK_ESCAPES)
    return "unknown"


def _convert_byte_fallback_bpe(files: TokenizerFiles, merges: list[str]) -> ConvertedVocabulary:
    model = files.model
    has_space_prefix = PREPEND_METASPACE_STEP in files.normalizers
    extension_metadata: Metadata = {"merges": merges} if merges else {}
    if model.get("ignore_merges"):
        extension_metadata["ignore_merges"] = True
    match files.pretokenizers:
        case [{"type": "Metaspace", "replacement": "▁"} as step]:
            prepend_scheme = step.get("prepend_scheme", "always")
            # `add_prefix_space` is the legacy form of `prepend_scheme`.
            prepend_scheme = prepend_scheme if step.get("add_prefix_space", True) else "never"
            options = {"prepend_scheme": prepend_scheme, "split": step.get("split", True)}
            extension_metadata["pretokenizers"] = json.dumps(
                [{"type": "Metaspace", "replacement": METASPACE} | options]
            )
            has_space_prefix |= prepend_scheme != "never"
        # Gemma splits on spaces, which is a no-op because its normalizer has replaced them.
        case [] | [{"type": "Split", "pattern": {"String": " "}}] if (
            REPLACE_SPACES_STEP in files.normalizers
        ):
            pass
        case steps:
            raise build_unsupported_error(
                "byte fallback with the normalizers and pre-tokenizers", files.normalizers + steps
            )

    # SentencePiece merges the highest-scoring pair first, so the score is the negated merge rank.
    merge_ranks = {
        merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))
    }
    token_types: dict[object, int] = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    token_types[model.get("unk_token") or files.get_special_token("unk")] = TokenType.UNKNOWN
    entries = dict(enumerate(files.sentencepiece_entries)) or {
        token_id: VocabularyEntry(
            text,
            -float(merge_ranks.get(text, len(merges))),
            token_types.get(text, TokenType.NORMAL),
        )
        for text, token_id in model["vocab"].items()
    }
    gguf_metadata: Metadata
    if files.model_type.startswith("gemma4") and merges:  # only Gemma 4 has standard GGUF merges
        del extension_metadata["merges"]
        gguf_metadata = {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    else:
        gguf_metadata = {"model": "llama", "pre": "default", "add_space_prefix": has_space_prefix}
    return entries, gguf_metadata, extension_metadata


def _convert_post_processors(processors: list[Json]) -> Metadata:
    """Return the BOS, EOS and separator metadata that the post-processors define."""
    gguf_metadata: Metadata = {}
    for step in processors:
        if step["type"] == "ByteLevel":
            continue
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            gguf_metadata |= {"add_bos_token": True, "bos_token_id": step["cls"][1]}
            gguf_metadata |= {"add_eos_token": True, "eos_token_id": step["sep"][1]}
            is_doubled = step["type"] == "RobertaProcessing"
            gguf_metadata |= _build_separator_metadata(step["sep"][1], is_doubled)
            continue
        if step["type"] != "TemplateProcessing":
            raise build_unsupported_error("the post_processor", step["type"])
        template = step["single"]
        sequence_index = next((i for i, item in enumerate(template) if "Sequence" in item), 0)
        for role, items in (
            ("bos", template[:sequence_index]),
            ("eos", template[sequence_index + 1 :]),
        ):
            names = [item["SpecialToken"]["id"] for item in items]
            token_ids = [
                token_id for name in names for token_id in step["special_tokens"][name]["ids"]
            ]
            if len(token_ids) > 1:
                raise build_unsupported_error("a post_processor that adds", names)
            if token_ids:
                gguf_metadata |= {f"add_{role}_token": True, f"{role}_token_id": token_ids[0]}
        if "eos_token_id" in gguf_metadata:
            separator_items = step["pair"][sequence_index + 1 : sequence_index + 3]
            is_doubled = ["SpecialToken" in item for item in separator_items] == [True, True]
            gguf_metadata |= _build_separator_metadata(gguf_metadata["eos_token_id"], is_doubled)
    return gguf_metadata


def _build_separator_metadata(token_id: int, is_doubled: bool) -> Metadata:
    """Return the separator keys. RoBERTa separates a text pair with two tokens (`is_doubled`)."""
    return {"seperator_token_id": token_id, "add_sep_token": is_doubled}  # misspelled in GGUF


def _build_special_token_metadata(
    model_directory: Path,
    config: HFConfig,
    files: TokenizerFiles,
    entries: dict[int, VocabularyEntry],
) -> Metadata:
    ids_by_text: dict[str | None, int] = {
        entry.text: token_id for token_id, entry in entries.items()
    }
    generation_config = read_json(model_directory / "generation_config.json")
    gguf_metadata: Metadata = {
        f"add_{role}_token": bool(should_add) for role, should_add in files.add_token_flags.items()
    }
    for role, name in _SPECIAL_TOKEN_NAMES.items():
        candidate_ids = [ids_by_text.get(files.get_special_token(role))]
        for source in generation_config, config:
            value = source.get(f"{role}_token_id")
            candidate_ids += value if isinstance(value, list) else [value]
        token_ids = list(
            dict.fromkeys(token_id for token_id in candidate_ids if token_id in entries)
        )
        # GGUF has three scalar keys for end-of-generation tokens, and a list key for more.
        names = ("eos", "eot", "eom") if role == "eos" else (name,)
        gguf_metadata |= {f"{name}_token_id": token_id for name, token_id in zip(names, token_ids)}
        if role == "eos" and len(token_ids) > len(names):
            gguf_metadata["eos_token_ids"] = token_ids
    return gguf_metadata


def _build_token_table(
    entries: dict[int, VocabularyEntry], vocabulary_size: int, include_scores: bool
) -> Metadata:
    for token_id, entry in entries.items():
        if not 0 <= token_id < vocabulary_size:
            raise FormatError(
                f"the token {entry.text!r} has id {token_id}, but vocab_size is {vocabulary_size}"
            )
        entry.text.encode()  # raises for a lone surrogate, which is valid in JSON but not in UTF-8
        # Embedding tables are often padded, and GGUF requires a token for every row.
    table = [
        VocabularyEntry(f"[PAD{token_id}]", -1e9, TokenType.UNUSED)
        for token_id in range(vocabulary_size)
    ]
    for token_id, entry in entries.items():
        # Keep the UNUSED type of padding tokens in a tokenizer that was exported from GGUF.
        if (entry.text, entry.token_type) != (table[token_id].text, TokenType.NORMAL):
            table[token_id] = entry
    gguf_metadata: Metadata = {
        "tokens": [entry.text for entry in table],
        "token_type": [int(entry.token_type) for entry in table],
    }
    return gguf_metadata | ({"scores": [entry.score for entry in table]} if include_scores else {})


def _build_template_metadata(templates: dict[str, str]) -> Metadata:
    named_templates = {
        re.sub("[^A-Za-z0-9]", "_", name): str(text) for name, text in templates.items()
    }
    default_template = named_templates.pop("default", None)
    gguf_metadata: Metadata = {
        f"tokenizer.chat_template.{name}": text for name, text in named_templates.items()
    }
    if named_templates:
        gguf_metadata["tokenizer.chat_templates"] = list(named_templates)
    if default_template:
        gguf_metadata["tokenizer.chat_template"] = default_template
    return gguf_metadata


def _warn_unportable_steps(stage: str, steps: list[Json]) -> None:
    warnings.warn(
        f"GGUF has no standard key for the tokenizer's {stage} {steps!r:.200}: quantlane applies "
        "it, but other programs will tokenize text differently",
        stacklevel=2,
    )
