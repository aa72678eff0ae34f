"""Tokenization, chat templates and incremental detokenization."""

from quantlane.text.chat.template import ChatTemplate
from quantlane.text.stream import TextStream
from quantlane.text.tokenizer.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
