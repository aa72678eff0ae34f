"""Validated, atomic and durable writing of output files, with cleanup of temporary files."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from quantlane.devices.cpu.file_io import FileVersion, get_file_version
from quantlane.errors import FormatError
from quantlane.paths import create_temporary_path, expand_user_path

_TEMPORARY_FILE_PATTERN = re.compile(r"\.[0-9a-f]{32}\.(part|lock)")
_PRIVATE_MODE = 0o600
_DEFAULT_MODE = 0o666  # before the umask


@contextmanager
def open_output(
    output: str | os.PathLike[str], input_paths: Collection[Path], force: bool
) -> Iterator[BinaryIO]:
    """Yield a temporary file, and rename it to `output` if the block succeeds.

    An existing `output` is replaced only if `force` is true, and keeps its mode. It is an error if
    one of `input_paths` is `output`, or changes while the block runs.
    """
    path = validate_output_path(output, input_paths, force)
    mode = _PRIVATE_MODE if path.exists() else _DEFAULT_MODE
    with _create_directory(path.parent), open_temporary_file(path, mode) as file:
        with _watch_inputs(input_paths):
            yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()  # Windows cannot rename an open file
        if not force:
            try:
                path.touch(exist_ok=False)  # exclusive creation is atomic, without hard links
            except FileExistsError:
                raise _create_exists_error(output) from None
        elif path.exists():
            shutil.copymode(path, file.name)
        os.replace(file.name, path)
        _sync_directory(path.parent)


def validate_output_path(
    output: str | os.PathLike[str], input_paths: Iterable[Path], force: bool
) -> Path:
    """Return `output` with `~` and symlinks resolved, or raise ValueError if it is not writable."""
    path = Path(os.path.realpath(expand_user_path(output)))
    remove_stale_files(path.parent)
    if path.is_dir():
        raise ValueError(f"output {output} is a directory, expected a file path")
    if not (os.path.lexists(path) or expand_user_path(output).exists()):
        return path
    if not path.is_file():
        raise ValueError(
            f"output {output} is a pipe, a device or a symlink loop, expected a regular file"
        )
    if any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise ValueError(
            f"output {output} is part of the model or another input: use a different path"
        )
    if not force:
        raise _create_exists_error(output)
    return path


@contextmanager
def open_temporary_file(path: Path, mode: int = _PRIVATE_MODE) -> Iterator[BinaryIO]:
    """Create a file beside `path`, deleted on exit or, if the process is killed, by a later run."""
    temporary_path = create_temporary_path(path)
    with _lock_file(temporary_path, timeout_seconds=-1):
        try:
            with open(
                temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
            ) as file:
                yield file
        finally:
            temporary_path.unlink(missing_ok=True)


def remove_stale_files(directory: Path) -> None:
    """Delete the temporary files of killed processes, whose locks the OS has released."""
    for path in directory.glob(".*"):
        if _TEMPORARY_FILE_PATTERN.fullmatch(path.name):
            # filelock.Timeout, raised for a running process, is an OSError.
            with suppress(OSError), _lock_file(path, timeout_seconds=0):
                path.with_suffix(".part").unlink(missing_ok=True)


def _create_exists_error(output: str | os.PathLike[str]) -> ValueError:
    return ValueError(
        f"output {output} already exists: use --force (force=True in Python), or another path"
    )


@contextmanager
def _watch_inputs(input_paths: Collection[Path]) -> Iterator[None]:
    """Raise FormatError if an input changes during the block, replacing any other exception."""

    def read_version(path: Path) -> FileVersion | None:
        return get_file_version(path.stat()) if path.is_file() else None

    initial_versions = {path: read_version(path) for path in input_paths}
    try:
        yield
    finally:
        for path, initial_version in initial_versions.items():
            if read_version(path) != initial_version:
                raise FormatError(f"input {path} changed while it was read: no output was written")


@contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its missing parents, and remove them again if the block fails."""
    missing_directories = [
        *takewhile(lambda path: not path.exists(), [directory, *directory.parents])
    ]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for missing_directory in missing_directories:
            with suppress(OSError):  # the directory is not empty
                missing_directory.rmdir()
        raise


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        file_descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(file_descriptor)
        finally:
            os.close(file_descriptor)


@contextmanager
def _lock_file(temporary_path: Path, timeout_seconds: float) -> Iterator[None]:
    from filelock import FileLock

    lock_path = temporary_path.with_suffix(".lock")
    lock = FileLock(lock_path, timeout=timeout_seconds)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_path.unlink()
