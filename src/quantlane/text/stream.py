"""Incremental detokenization, with detection of end tokens and stop strings."""

import codecs
from collections.abc import Iterable, Iterator

from quantlane.text.tokenizer.tokenizer import Tokenizer


class TextStream:
    """The text of one completion, up to and excluding an end token or a stop string.

    Text is buffered while it could be an incomplete UTF-8 character or a prefix of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stop: str | Iterable[str] | None = None) -> None:
        stop_strings = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(stop_string, str) for stop_string in stop_strings):
            raise TypeError(
                f"stop must be a string or an iterable of strings, got {stop_strings!r:.80}"
            )
        if "" in stop_strings:
            raise ValueError(
                f"stop cannot contain an empty string, got one at index {stop_strings.index('')}"
            )
        # A control token in a stop string is replaced by a sentinel: an unpaired surrogate, which
        # never occurs in decoded text.
        self._sentinels: dict[int, str] = {}
        substituted_stop_strings = stop_strings
        token_names = tokenizer.control_tokens.find_token_names("\0".join(stop_strings))
        for token_name in sorted(token_names, key=len, reverse=True):
            sentinel = chr(0xD800 + len(self._sentinels))
            self._sentinels[tokenizer.control_tokens.token_to_id[token_name]] = sentinel
            substituted_stop_strings = [
                stop_string.replace(token_name, sentinel)
                for stop_string in substituted_stop_strings
            ]
        # Maps each search string, with or without sentinels, to the original entry of `stop`.
        self._stop_strings = dict(zip([*substituted_stop_strings, *stop_strings], 2 * stop_strings))
        self._sentinel_removal_table = dict.fromkeys(map(ord, self._sentinels.values()))
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._buffered_text = ""
        self.has_stop_strings = bool(self._stop_strings)
        self.is_expensive = self.has_stop_strings  # if true, `push` must not run on an event loop
        self.is_stopped = False  # set by an end token or a stop string, not by `finish`
        self.is_truncated = False  # set before `finish` if a token limit ended the output
        self.matched_stop_string: str | None = None
        self.reasoning_token_count = 0  # counted only by a subclass that parses the text

    def clear_stop_strings(self) -> None:
        """Disable the stop strings. Call this before the first token."""
        self._stop_strings = {}
        self.has_stop_strings = False

    def pieces(self, token_ids: Iterable[int]) -> Iterator[str]:
        """Yield text chunks, consuming no token after an end token or a stop string."""
        for token_id in token_ids:
            if text := self.push(token_id):
                yield text
            if self.is_stopped:
                return
        if text := self.finish():
            yield text

    def push(self, token_id: int) -> str:
        """Decode one token, and return the text that is safe to emit, which may be empty."""
        if self.is_stopped:
            return ""
        if token_id in self._tokenizer.end_ids:
            self.is_stopped = True
            return self.finish()
        text = self._decoder.decode(self._tokenizer.token_bytes(token_id))
        text = self._flush_text(text + self._sentinels.get(token_id, ""))
        return text.translate(self._sentinel_removal_table)

    def finish(self) -> str:
        """Return the buffered text at the end of generation."""
        text = self._flush_text(self._decoder.decode(b"", final=True), is_final=True)
        return text.translate(self._sentinel_removal_table)

    def _flush_text(self, new_text: str, is_final: bool = False) -> str:
        text = self._buffered_text + new_text
        if matches := [stop_string for stop_string in self._stop_strings if stop_string in text]:
            # The match that ends first wins, as it would with one character per token.
            first_match = min(
                matches, key=lambda match: (text.index(match) + len(match), -len(match))
            )
            self.matched_stop_string = self._stop_strings[first_match]
            self.is_stopped = True
            self._buffered_text = ""
            self._decoder.reset()
            return text[: text.index(first_match)]
        flush_length = len(text) if is_final else self._find_partial_stop(text)
        self._buffered_text = text[flush_length:]
        return text[:flush_length]

    def _find_partial_stop(self, text: str) -> int:
        """Return the offset of the longest suffix of `text` that is a prefix of a stop string."""
        for start_offset in range(len(text)):
            if any(
                stop_string.startswith(text[start_offset:]) for stop_string in self._stop_strings
            ):
                return start_offset
        return len(text)
