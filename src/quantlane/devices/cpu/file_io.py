"""File reads from CPU kernels. On a truncated file a read fails, whereas mmap would crash."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantlane.devices.buffers import BufferView
from quantlane.devices.device import Device
from quantlane.errors import FormatError
from quantlane.lang import (
    Pointer,
    Value,
    Variable,
    as_value,
    break_if,
    forever,
    i32,
    i64,
    select,
    shared,
    when,
)
from quantlane.lang.cpu.targets import call_function_pointer
from quantlane.process import register_finalizer

FileVersion = tuple[int, ...]


def get_file_version(file_stat: os.stat_result) -> FileVersion:
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


class FileSpan(NamedTuple):
    """A kernel argument that represents a file's contents from `start_offset`."""

    read_function: Any
    handle: Any
    start_offset: Any
    error_flag: Any  # int32 [1], set to 1 if a read fails

    def read(self, destination: Pointer, offset: Value, nbytes: Value) -> None:
        bytes_read = Variable(0, i64)
        with forever():
            break_if(bytes_read >= nbytes)
            chunk_bytes = self._read_chunk(
                destination + bytes_read,
                self.start_offset + offset + bytes_read,
                nbytes - bytes_read,
            )
            with when(chunk_bytes <= 0):
                self.error_flag[0] = 1
            break_if(chunk_bytes <= 0)
            bytes_read += chunk_bytes

    def _read_chunk(self, destination: Pointer, offset: Value, nbytes: Value) -> Value:
        if sys.platform != "win32":
            return call_function_pointer(
                self.read_function, self.handle, destination, nbytes, offset, return_type=i64
            )
        overlapped_struct = shared(i64, 5)  # a 32-byte OVERLAPPED, then the count of bytes read
        for i, word in enumerate((0, 0, offset, 0, 0)):
            overlapped_struct[i] = word
        arguments = self.handle, destination, nbytes, overlapped_struct + 4, overlapped_struct
        is_successful = call_function_pointer(self.read_function, *arguments, return_type=i32) != 0
        return select(is_successful, overlapped_struct[4], as_value(0, i64))


class WatchedFile:
    """A file that kernels read. The data is valid only after `validate_reads` succeeds."""

    def __init__(self, path: Path, version: FileVersion, host: Device) -> None:
        self._path = path
        self._version = version
        self._has_changed = False
        self._error_flag = BufferView(
            host.allocate(4, persistent=True), np.dtype(np.int32), (1,), (1,)
        )
        self._clear_error_flag()
        self._read_function = self._handle = 0
        if not host.is_meta:
            self.validate_reads()
            file = path.open("rb", buffering=0)
            register_finalizer(self, file.close)
            self._read_function, self._handle = _get_native_read_function(file.fileno())

    def get_span(self, start_offset: int) -> FileSpan:
        return FileSpan(self._read_function, self._handle, start_offset, self._error_flag)

    def validate_reads(self) -> None:
        try:
            self._has_changed |= get_file_version(self._path.stat()) != self._version
        except FileNotFoundError:
            self._has_changed = True
        if self._has_changed:
            raise FormatError(
                f"{self._path} was changed, moved or deleted while the model reads from it: "
                "load the model again"
            )
        if self._error_flag.device.read(self._error_flag.buffer, 0, 4).any():
            self._clear_error_flag()
            raise OSError(
                f"{self._path} could not be read: a read call failed or reached the end of the file"
            )

    def _clear_error_flag(self) -> None:
        self._error_flag.device.write(self._error_flag.buffer, 0, np.zeros(4, np.uint8))


def _get_native_read_function(file_descriptor: int) -> tuple[int, int]:
    if sys.platform == "win32":
        import msvcrt

        read_function = ctypes.windll.kernel32.ReadFile
        handle = msvcrt.get_osfhandle(file_descriptor)
    else:
        read_function = ctypes.CDLL(None).pread
        handle = file_descriptor
    return ctypes.cast(read_function, ctypes.c_void_p).value or 0, handle
