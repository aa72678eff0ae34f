"""`quantlane cache`: show or clear the disk cache."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from quantlane.cli.terminal import escape_unprintable, print_table
from quantlane.errors import format_size
from quantlane.paths import get_cache_directory
from quantlane.quantizing.output import remove_stale_files

# The cache directory may contain unrelated files, so entries are matched by both their subdirectory
# and their exact name pattern.
_CATEGORY_PATTERNS = {
    "compiled kernels": ("kernels/*", r"[0-9a-f]{64}"),
    "converted models": ("models/*", r"[0-9a-f]{16}-[0-9a-f]{16}(-lossless)?\.gguf"),
    "hub listings": ("listings/*--*/*", r"[0-9a-f]{40}"),
}


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete all cache entries.")] = False,
) -> None:
    """Show the cache of compiled kernels and converted models, or clear it."""
    cache_directory = get_cache_directory()
    for glob_pattern, _ in _CATEGORY_PATTERNS.values():
        for directory in {path.parent for path in cache_directory.glob(glob_pattern)}:
            remove_stale_files(directory)
    sizes_by_category = {
        category: _get_file_sizes(cache_directory, *patterns)
        for category, patterns in _CATEGORY_PATTERNS.items()
    }
    all_file_sizes = {
        path: nbytes
        for file_sizes in sizes_by_category.values()
        for path, nbytes in file_sizes.items()
    }
    sizes_by_category["total"] = all_file_sizes
    if clear:
        _remove_files(list(all_file_sizes), cache_directory)
        total_bytes = sum(all_file_sizes.values())
        print(f"removed {format_size(total_bytes)} from {escape_unprintable(cache_directory)}")
    else:
        rows = [
            (category, len(file_sizes), format_size(sum(file_sizes.values())))
            for category, file_sizes in sizes_by_category.items()
        ]
        print(escape_unprintable(cache_directory))
        print_table(rows, "", "files", "size")
    print("Downloads are stored in the Hugging Face cache: see `hf cache --help`.")


def _get_file_sizes(cache_directory: Path, glob_pattern: str, name_pattern: str) -> dict[Path, int]:
    file_sizes = {}
    for path in cache_directory.glob(glob_pattern):
        with suppress(FileNotFoundError):  # another process may delete or rename the file
            if re.fullmatch(name_pattern, path.name) and path.is_file():
                file_sizes[path] = path.lstat().st_size
    return file_sizes


def _remove_files(paths: list[Path], cache_directory: Path) -> None:
    """Delete `paths`, and the subdirectories of `cache_directory` that become empty."""
    last_error = None
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:  # Windows cannot delete a model file that is open
            last_error = error
        for parent in path.relative_to(cache_directory).parents[:-1]:
            with suppress(OSError):
                (cache_directory / parent).rmdir()
    if last_error:
        raise last_error
