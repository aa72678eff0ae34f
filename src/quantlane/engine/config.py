"""The settings of one engine, with their defaults."""

import os
from dataclasses import dataclass

from quantlane.ops.attention import CACHE_FORMATS
from quantlane.ops.matmul.dispatch import is_exact_precision
from quantlane.validation import validate_integer, validate_optional_integer

DEFAULT_CONTEXT_LENGTH = 4096


@dataclass(kw_only=True)
class EngineConfig:
    """The validated arguments of `load_model`, whose docstring describes them."""

    context: int | None = None
    precision: str = "fast"
    token_budget: int = 512  # the maximum number of tokens in a step; `chunk` in `load_model`
    max_batch: int = 64
    cache_tokens: int | None = None
    cache_format: str = "F16"
    draft: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        is_exact_precision(self.precision)  # raises for an unknown precision
        self.context = validate_optional_integer("context", self.context)
        self.token_budget = validate_integer("chunk", self.token_budget)
        self.max_batch = validate_integer("max_batch", self.max_batch)
        self.cache_tokens = validate_optional_integer("cache_tokens", self.cache_tokens)
        if str(self.cache_format).upper() not in CACHE_FORMATS:
            raise ValueError(
                f"cache_format must be one of {', '.join(CACHE_FORMATS)}, not {self.cache_format!r}"
            )
        self.cache_format = self.cache_format.upper()
        if not isinstance(self.draft, str | os.PathLike | None):
            raise TypeError(
                f'draft must be "ngram", "mtp" or a model name, not {type(self.draft).__name__}'
            )

    @property
    def draft_model(self) -> str | os.PathLike[str] | None:
        """The name of the separate draft model, or None if `draft` is None, "ngram" or "mtp"."""
        return None if self.draft in ("ngram", "mtp") else self.draft
