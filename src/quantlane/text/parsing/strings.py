"""Incremental decoding of quoted JSON and Python strings."""

import sys

from quantlane.text.parsing.cursor import Cursor, ParseCoroutine, TextSink

_JSON_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_PYTHON_ESCAPES = _JSON_ESCAPES | {"a": "\a", "v": "\v", "\n": ""}
_JSON_HEX_DIGIT_COUNTS = {"u": 4}
_PYTHON_HEX_DIGIT_COUNTS = {"x": 2, "u": 4, "U": 8}
_HIGH_SURROGATES = range(0xD800, 0xDC00)


def copy_quoted_string(cursor: Cursor, sink: TextSink, is_python: bool) -> ParseCoroutine[None]:
    """Pass the decoded text of the string at `cursor` to `sink`. Unknown escapes are preserved."""
    quote = yield from cursor.peek()
    is_python = is_python or quote == "'"
    if (yield from cursor.has_prefix(quote * 3)):
        quote *= 3
    cursor.offset += len(quote)
    while (yield from cursor.copy_until([quote, "\\"], sink)) == "\\":
        sink((yield from _read_escape_sequence(cursor, is_python)))
    yield from cursor.expect_literal(quote)


def _read_escape_sequence(cursor: Cursor, is_python: bool) -> ParseCoroutine[str]:
    start_offset = cursor.offset
    cursor.offset += 1
    escape_type = yield from cursor.read_while(r"[\s\S]", 1)
    hex_digit_counts = _PYTHON_HEX_DIGIT_COUNTS if is_python else _JSON_HEX_DIGIT_COUNTS
    if escape_type not in hex_digit_counts:
        escapes = _PYTHON_ESCAPES if is_python else _JSON_ESCAPES
        return escapes.get(escape_type, "\\" + escape_type)
    digits = yield from cursor.read_while("[0-9a-fA-F]", hex_digit_counts[escape_type])
    if len(digits) < hex_digit_counts[escape_type] or int(digits, 16) > sys.maxunicode:
        return cursor.get_text(start_offset, cursor.offset)
    code_point = int(digits, 16)
    text = chr(code_point)
    if code_point in _HIGH_SURROGATES and (yield from cursor.skip_literal("\\u")):
        text += chr(int((yield from cursor.read_while("[0-9a-fA-F]", 4)), 16))
    # Joins a surrogate pair. An unpaired surrogate raises a subclass of `ValueError`.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")
