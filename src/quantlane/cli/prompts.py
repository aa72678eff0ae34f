"""Prompt input from the command line, files and standard input."""

import io
import os
import stat
import sys
import threading

from quantlane.cli.terminal import print_diagnostic
from quantlane.paths import expand_user_path

STDIN = "-"
_STDIN_NOTE_DELAY_SECONDS = 3


def build_prompt(prompt: str | None, paths: list[str], is_raw: bool) -> str | None:
    """Join piped text, the files and `prompt` with blank lines. Return None to start a chat."""
    is_stdin_redirected = sys.stdin is not None and not sys.stdin.isatty()
    if prompt is None and not paths and not is_stdin_redirected:
        return None
    if prompt == STDIN or (prompt is None and not paths):
        prompt = None
        paths = [*paths, STDIN]
    sections = [(_get_display_name(path), read_text(path)) for path in dict.fromkeys(paths)]
    if is_stdin_redirected and STDIN not in paths and (piped_text := _read_piped_text()).strip():
        sections.insert(0, (_get_display_name(STDIN), piped_text))
    if prompt is not None and (prompt or not sections):
        sections.append(("the prompt", prompt))
    # Trailing whitespace is significant in a raw prompt, but not in a chat message.
    sections = [
        (display_name, normalize_text(text) if is_raw else normalize_text(text).rstrip())
        for display_name, text in sections
    ]
    for display_name, text in sections:
        if not text:
            raise ValueError(f"{display_name} is empty, expected at least one character of text")
    return "\n\n".join(text for _, text in sections)


def _read_piped_text() -> str:
    """Read standard input to its end. An idle pipe is indistinguishable from a slow writer."""
    note = f"waiting for the end of standard input; to skip it, redirect it from {os.devnull}"
    timer = threading.Timer(_STDIN_NOTE_DELAY_SECONDS, print_diagnostic, (note, "note"))
    timer.start()
    try:
        return read_text(STDIN)
    finally:
        timer.cancel()


def read_text(path: str) -> str:
    data = sys.stdin.buffer.read() if path == STDIN else expand_user_path(path).read_bytes()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        invalid_byte_offset = error.start
    else:
        # UTF-16 text can be valid UTF-8, so a NUL byte also counts as invalid.
        if (invalid_byte_offset := data.find(0)) < 0:
            return text
    raise ValueError(
        f"{_get_display_name(path)} is not UTF-8 text (invalid byte at offset "
        f"{invalid_byte_offset}): save it as UTF-8"
    )


def normalize_text(text: str) -> str:
    """Strip the BOM and the final newline, and convert CRLF and CR line endings to LF."""
    return io.StringIO(text.removeprefix("\ufeff"), newline=None).read().removesuffix("\n")


def has_unread_input() -> bool:
    """Return whether standard input has pending data, without blocking or consuming it."""
    try:
        descriptor = sys.stdin.fileno()
        stat_result = os.fstat(descriptor)
        if stat.S_ISREG(stat_result.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < stat_result.st_size
        if sys.platform == "win32":
            from _winapi import PeekNamedPipe
            from msvcrt import get_osfhandle

            return bool(PeekNamedPipe(get_osfhandle(descriptor))[0])
        else:
            from fcntl import ioctl
            from termios import FIONREAD

            return any(ioctl(descriptor, FIONREAD, bytes(4)))
    except OSError:  # the device does not support the query, or the pipe is closed
        return False


def _get_display_name(path: str) -> str:
    return "standard input" if path == STDIN else path
