"""Reads tokenizer.model, SentencePiece's protocol buffer."""

from pathlib import Path
from typing import NamedTuple

from quantlane.errors import FormatError


class VocabularyEntry(NamedTuple):
    text: str
    score: float = 0.0
    token_type: int = 1  # a gguf.TokenType, which uses SentencePiece's enum values


def read_sentencepiece(path: Path) -> tuple[list[VocabularyEntry], bool]:
    """Return the vocabulary entries and the `add_dummy_prefix` flag."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise FormatError(f"{path} is not a SentencePiece model, or is truncated") from None
    trainer_spec = model.trainer_spec
    normalizer_spec = model.normalizer_spec
    unsupported_features = {
        "a model_type other than BPE": trainer_spec.model_type != trainer_spec.BPE,
        "a vocabulary without byte_fallback": not trainer_spec.byte_fallback,
        "treat_whitespace_as_suffix": trainer_spec.treat_whitespace_as_suffix,
        "a normalization rule": normalizer_spec.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer_spec.remove_extra_whitespaces,
    }
    for feature, is_present in unsupported_features.items():
        if is_present:
            raise FormatError(f"tokenizer.model: {feature} is not supported")
    entries = [VocabularyEntry(entry.piece, entry.score, entry.type) for entry in model.pieces]
    return entries, normalizer_spec.add_dummy_prefix
