"""Shard filenames of split models, such as model-00001-of-00003.gguf."""

import re

MAX_SHARD_COUNT = 1024

_SHARD_PATTERN = re.compile(
    r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf|\.safetensors)", re.IGNORECASE | re.DOTALL
)


def list_shard_names(filename: str) -> list[str]:
    """Return all shard names in order, or `[filename]` if `filename` has no shard suffix."""
    match = _SHARD_PATTERN.fullmatch(filename)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [filename]
    stem, _, shard_count, suffix = match.groups()
    return [
        f"{stem}-{shard_number:05}-of-{shard_count}{suffix}"
        for shard_number in range(1, int(shard_count) + 1)
    ]
