"""Reads the JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from quantlane.errors import FormatError


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file does not exist."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise FormatError(f"{path} does not contain a JSON object, got {type(content).__name__}")
    return content
