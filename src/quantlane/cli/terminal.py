"""Terminal output that escapes control characters and markup from files and models."""

import errno
import io
import os
import re
import sys
from collections.abc import Iterable, Mapping

from quantlane.errors import format_size

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure_streams() -> None:
    """Use UTF-8 for redirected output, and replace closed standard streams with the null device."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def is_broken_pipe(error: OSError) -> bool:
    is_windows_broken_pipe = (
        sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    )
    return is_windows_broken_pipe or isinstance(error, BrokenPipeError)


def flush_or_discard_stdout() -> None:
    """Flush stdout, or redirect it to the null device so that the flush at exit cannot fail."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def escape_unprintable(value: object) -> str:
    """Return `value` as a single line, with unprintable characters backslash-escaped."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in str(value)
    )


def print_diagnostic(message: object, level: str = "error") -> None:
    print(f"{level}: {escape_unprintable(message)}", file=sys.stderr)


def write_model_output(text: str) -> None:
    """Write `text` to standard output, escaping control characters if it is a terminal."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTER_PATTERN.sub(
            lambda match: escape_unprintable(match[0].strip("\r")), text
        )
    sys.stdout.write(text)
    sys.stdout.flush()


def print_table(rows: Iterable[Iterable[object]], *headers: str) -> None:
    from rich.console import Console
    from rich.table import Table

    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or [""] * len(cells[0]):
        table.add_column(header, overflow="fold")
    for row in cells:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 10_000
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def format_placement(placement: Mapping[str, int]) -> str:
    return ", ".join(
        f"{format_size(nbytes)} on {location}" for location, nbytes in placement.items()
    )
