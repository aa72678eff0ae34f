"""The cache directory, and atomic writes of cache entries. For outputs, see quantizing.output."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading `~` expanded to the home directory."""
    return Path(os.path.expanduser(path))


def get_cache_directory() -> Path:
    """Return the directory of compiled kernels and converted models: QUANTLANE_CACHE, if set."""
    return expand_user_path(
        os.environ.get("QUANTLANE_CACHE") or platformdirs.user_cache_dir("quantlane")
    )


def create_temporary_path(path: Path) -> Path:
    """Return a unique, hidden path in the same directory as `path`."""
    return path.with_name(f".{uuid.uuid4().hex}.part")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` only if the block succeeds."""
    temporary_path = create_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
