"""Helpers for the commands that write an output file."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantlane.cli.prompts import STDIN
from quantlane.paths import expand_user_path
from quantlane.quantizing.output import validate_output_path


def validate_output_argument(output: Path, force: bool, *inputs: str | Path | None) -> None:
    """Validate `output` against the command's `inputs`, before a download or a read of stdin."""
    input_paths = [
        expand_user_path("/dev/stdin" if name == STDIN else name) for name in inputs if name
    ]
    validate_output_path(output, input_paths, force)


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that temporary files are deleted."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
