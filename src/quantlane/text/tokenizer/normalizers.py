"""Text normalization before pre-tokenization. Steps use the tokenizer.json format."""

import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

from quantlane.errors import FormatError

METASPACE = "▁"
PREPEND_METASPACE_STEP = {"type": "Prepend", "prepend": METASPACE}
REPLACE_SPACES_STEP = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
NFC_STEP = {"type": "NFC"}
# The Unicode White_Space property. `str.isspace` also accepts U+001C to U+001F.
WHITESPACE = "".join(
    character
    for character in map(chr, range(0x3001))
    if character.isspace() and not "\x1c" <= character <= "\x1f"
)


class Normalizer:
    def __init__(self, steps: list[dict[str, Any]]) -> None:
        self.steps = steps
        self._step_functions = [_build_step_function(step) for step in steps]

    def __reduce__(self) -> tuple[Any, ...]:
        return Normalizer, (self.steps,)  # the step functions are lambdas, which cannot be pickled

    def __call__(self, text: str) -> str:
        for step_function in self._step_functions:
            text = step_function(text)
        return text


def _build_step_function(step: dict[str, Any]) -> Callable[[str], str]:
    match step:
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD"}:
            return partial(unicodedata.normalize, step["type"])
        case {"type": "Lowercase"}:  # per character, to bypass the final sigma rule of `str.lower`
            return lambda text: "".join(map(str.lower, text))
        case {"type": "Prepend", "prepend": str(prefix)}:
            return lambda text: text and prefix + text
        case {
            "type": "Replace",
            "pattern": {"String": str(pattern)},
            "content": str(replacement),
        } if pattern:
            return lambda text: text.replace(pattern, replacement)
        case {"type": "Strip", "strip_left": strip_left, "strip_right": strip_right}:
            leading_characters = WHITESPACE if strip_left else ""
            trailing_characters = WHITESPACE if strip_right else ""
            return lambda text: text.lstrip(leading_characters).rstrip(trailing_characters)
    raise FormatError(f"the tokenizer's normalizer {step!r:.200} is not supported")
