"""Converts WordPiece and Unigram vocabularies to GGUF metadata."""

import base64

from gguf import TokenType

from quantlane.quantizing.convert.sentencepiece_file import VocabularyEntry
from quantlane.quantizing.convert.tokenizer_files import (
    ConvertedVocabulary,
    TokenizerFiles,
    build_unsupported_error,
)
from quantlane.text.tokenizer.normalizers import METASPACE, NFC_STEP
from quantlane.text.tokenizer.subword_models import CONTINUATION_PREFIX

_COLLAPSE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


def convert_wordpiece(files: TokenizerFiles) -> ConvertedVocabulary:
    model = files.model
    steps = files.normalizers + files.pretokenizers
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise build_unsupported_error("WordPiece with the normalizers and pre-tokenizers", steps)
    options = model | steps[0]
    supported_options = {
        "continuing_subword_prefix": CONTINUATION_PREFIX,
        "max_input_chars_per_word": 100,
    }
    for option, value in (supported_options | {"clean_text": True}).items():
        if options.get(option, value) != value:
            raise build_unsupported_error(option, options[option])

    def to_gguf_token(text: str) -> str:
        is_continuation = text.startswith(CONTINUATION_PREFIX) and text != CONTINUATION_PREFIX
        return text.removeprefix(CONTINUATION_PREFIX) if is_continuation else METASPACE + text

    lowercase = bool(options["lowercase"])
    strip_accents = options["strip_accents"]
    gguf_metadata = {
        "model": "bert",
        "pre": "default",
        "unknown_token_id": files.token_ids[model["unk_token"]],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else bool(strip_accents),
    }
    extension_metadata = {} if options["handle_chinese_chars"] else {"handle_chinese_chars": False}
    entries = {
        token_id: VocabularyEntry(to_gguf_token(text)) for text, token_id in files.token_ids.items()
    }
    return entries, gguf_metadata, extension_metadata


def convert_unigram(files: TokenizerFiles) -> ConvertedVocabulary:
    model = files.model
    gguf_metadata = dict[str, object](model="t5", pre="default")
    if model.get("byte_fallback"):
        raise build_unsupported_error("model.type", "Unigram with byte_fallback")
    if not any(step["type"] == "Metaspace" for step in files.pretokenizers):
        raise build_unsupported_error("Unigram with the pre-tokenizers", files.pretokenizers)
    for step in files.normalizers + files.pretokenizers:
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": str(charsmap)} if charsmap:
                gguf_metadata["precompiled_charsmap"] = list(base64.b64decode(charsmap))
            case {"type": "Metaspace", "replacement": "▁"}:
                has_prefix = step.get("prepend_scheme") != "never"
                add_prefix_space = step.get("add_prefix_space", True)
                gguf_metadata["add_space_prefix"] = has_prefix and add_prefix_space
            case _ if step == _COLLAPSE_SPACES or step["type"] in ("WhitespaceSplit", "Strip"):
                gguf_metadata["remove_extra_whitespaces"] = True
            case _ if step == NFC_STEP:
                gguf_metadata["normalizer.nfc"] = True
            case _:
                raise build_unsupported_error("Unigram after the step", step)
    entries = {
        token_id: VocabularyEntry(text, float(score))
        for token_id, (text, score) in enumerate(model["vocab"])
    }
    unknown_token_id = model["unk_id"]
    gguf_metadata["unknown_token_id"] = unknown_token_id
    entries[unknown_token_id] = entries[unknown_token_id]._replace(token_type=TokenType.UNKNOWN)
    return entries, gguf_metadata, {}
