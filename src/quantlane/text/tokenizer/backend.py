"""A wrapper for the `tokenizers` library, configured by the contents of a tokenizer.json."""

import json
from typing import Any

from quantlane.errors import FormatError
from quantlane.process import lazy_import

_MAX_UNBATCHED_LENGTH = 4096  # characters, or 1 to 2 ms of encoding


def build_backend(tokenizer_json: dict[str, Any]) -> Any:
    # `from_str` is the only constructor common to versions before and after 1.0.
    serialized_json = json.dumps(
        {"version": "1.0", "added_tokens": []} | tokenizer_json, ensure_ascii=False
    )
    try:
        backend = lazy_import("tokenizers").Tokenizer.from_str(
            serialized_json.encode(errors="replace").decode()
        )
    except Exception as error:  # the library raises plain `Exception`
        raise FormatError(f"the file's tokenizer is malformed: {error}") from None
    return backend.compile() if hasattr(backend, "compile") else backend


def encode_texts(backend: Any, texts: list[str]) -> list[list[int]]:
    """Encode `texts`. Long inputs use `encode_batch`, which releases the GIL but starts threads."""
    if sum(map(len, texts)) > _MAX_UNBATCHED_LENGTH:
        return [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]
    return [backend.encode(text, add_special_tokens=False).ids for text in texts]
