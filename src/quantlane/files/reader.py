"""Memory-mapped GGUF reader. Metadata is decoded on open, and tensors are read on demand."""

import math
import mmap
import os
import stat
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quantlane.arrays import QuantizedTensor
from quantlane.devices import Device
from quantlane.devices.cpu.file_io import WatchedFile, get_file_version
from quantlane.errors import FormatError, prefix_errors
from quantlane.files.header import Header, TensorInfo
from quantlane.files.shards import MAX_SHARD_COUNT, list_shard_names
from quantlane.files.tensor_types import NUMPY_DTYPES, TENSOR_TYPE_IDS
from quantlane.formats import list_formats
from quantlane.ops.dequantize import dequantize
from quantlane.paths import expand_user_path


def open_gguf(path: str | os.PathLike[str]) -> "GGUFFile":
    """Open a GGUF file, or a split model given any of its shards.

    Raises FormatError if the file is corrupt, and OSError if it cannot be opened.
    """
    return GGUFFile(path)


class GGUFFile:
    """An open GGUF model. `paths` lists its shards in order, and `path` is the first shard."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Unmap on failure. Otherwise the traceback keeps the file mapped, and locked on Windows.
        with ExitStack() as mappings:
            self._index_shards(_open_shards(expand_user_path(path), mappings))
            self._mappings = mappings.pop_all()

    def _index_shards(self, shards: dict[Path, Header]) -> None:
        self.paths = list(shards)
        self.path = self.paths[0]
        self.tensors: dict[str, TensorInfo] = {}
        self._headers_by_tensor: dict[str, Header] = {}
        self._shard_sources = {
            shard_header: (path.absolute(), get_file_version(path.stat()))
            for path, shard_header in shards.items()
        }
        self._watched_files: dict[Header, WatchedFile] = {}
        for shard_path, header in shards.items():
            if duplicate_names := header.tensors.keys() & self.tensors.keys():
                raise FormatError(f"{shard_path}: duplicate tensor name {min(duplicate_names)!r}")
            self.tensors |= header.tensors
            self._headers_by_tensor |= dict.fromkeys(header.tensors, header)
        first_header = shards[self.path]
        with prefix_errors(self.path, FormatError):
            expected_tensor_count = first_header.get_int("split.tensors.count", len(self.tensors))
            if len(shards) > 1 and expected_tensor_count != len(self.tensors):
                raise FormatError(
                    f"the shards contain {len(self.tensors)} tensors, "
                    f"expected split.tensors.count = {expected_tensor_count}"
                )
        self.metadata: dict[str, Any] = first_header.decode_metadata()
        _release_pages(first_header.data, 0, first_header.nbytes)

    def raw(self, name: str) -> NDArray[np.uint8]:
        """Return a flat, read-only view of a tensor's bytes, which stays valid after `close`."""
        header, tensor_info = self._find_tensor(name)
        if tensor_info.format not in TENSOR_TYPE_IDS:
            raise self._create_format_error(tensor_info)
        start_offset = header.offsets[name]
        end_offset = start_offset + tensor_info.nbytes
        return np.frombuffer(header.data, np.uint8)[start_offset:end_offset]

    def get_raw_metadata(self) -> dict[str, bytes]:
        """Return the encoded metadata values, so that a copy preserves their exact types."""
        return next(iter(self._shard_sources)).get_raw_metadata()

    def release(self, name: str) -> None:
        """Release a tensor's resident pages. The tensor remains readable."""
        header, tensor_info = self._find_tensor(name)
        _release_pages(header.data, header.offsets[name], tensor_info.nbytes)

    def watch_tensor_file(self, name: str, host: Device) -> tuple[WatchedFile, int]:
        """Return a tensor's file and byte offset, for kernels that read the file after `close`."""
        if host.is_meta:
            return WatchedFile(self.path, (), host), 0
        header, _ = self._find_tensor(name)
        if header not in self._watched_files:
            self._watched_files[header] = WatchedFile(*self._shard_sources[header], host)
        return self._watched_files[header], header.offsets[name]

    def load(self, name: str, device: str = "cpu") -> QuantizedTensor:
        """Load a tensor onto `device` without dequantizing it."""
        return self._load_with_shape(name, self._find_tensor(name)[1].shape, device)

    def read(self, name: str) -> NDArray[Any]:
        """Return a copy of a tensor: float32 for BF16 and block formats, else its stored dtype."""
        _, tensor_info = self._find_tensor(name)
        if tensor_info.format in NUMPY_DTYPES:
            values = self.raw(name).view(NUMPY_DTYPES[tensor_info.format]).copy()
        elif tensor_info.format == "BF16":
            values = np.left_shift(self.raw(name).view("<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            matrix_shape = (math.prod(tensor_info.shape[:-1]), *tensor_info.shape[-1:])
            values = np.asarray(dequantize(self._load_with_shape(name, matrix_shape, "cpu")))
        self.release(name)
        return values.reshape(tensor_info.shape)

    def close(self) -> None:
        """Unmap the file once no view from `raw` remains. `metadata` stays available."""
        self._headers_by_tensor = {}
        self._shard_sources = {}
        self._watched_files = {}
        self._mappings.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"GGUFFile({str(self.path)!r}, {len(self.tensors)} tensors)"

    def _find_tensor(self, name: str) -> tuple[Header, TensorInfo]:
        if name not in self.tensors:
            raise KeyError(f"{self.path} has no tensor {name!r}")
        if name not in self._headers_by_tensor:
            raise ValueError(f"cannot read tensor {name!r}: {self.path} is closed")
        return self._headers_by_tensor[name], self.tensors[name]

    def _load_with_shape(self, name: str, shape: tuple[int, ...], device: str) -> QuantizedTensor:
        tensor_info = self.tensors[name]
        if tensor_info.format not in list_formats():
            raise self._create_format_error(tensor_info)
        tensor = QuantizedTensor.from_bytes(self.raw(name), tensor_info.format, shape, device)
        self.release(name)
        return tensor

    def _create_format_error(self, tensor_info: TensorInfo) -> FormatError:
        return FormatError(
            f"{self.path}: tensor {tensor_info.name!r} has format {tensor_info.format}, "
            "for which quantlane has no kernels"
        )


def _map_file(path: Path, mappings: ExitStack) -> bytes | mmap.mmap:
    file_stat = path.stat()
    if not stat.S_ISREG(file_stat.st_mode):  # Opening a pipe would block indefinitely.
        raise FormatError("expected a GGUF file, got a directory, a pipe or a device")
    if file_stat.st_size == 0:  # An empty file cannot be mapped.
        return b""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mappings.callback(_unmap_file, data)
    return data


def _unmap_file(data: mmap.mmap) -> None:
    with suppress(BufferError):  # If views remain, freeing the last view unmaps the file.
        data.close()


def _open_shards(input_path: Path, mappings: ExitStack) -> dict[Path, Header]:
    item_counts: Counter[str] = Counter()
    with prefix_errors(input_path, FormatError):
        header = Header(_map_file(input_path, mappings), item_counts)
        shard_count = header.get_int("split.count", 1)
        if shard_count <= 1:  # Merging a split model sets split.count to 0.
            return {input_path: header}
        if shard_count > MAX_SHARD_COUNT:
            raise FormatError(
                f"split.count declares {shard_count:,} shards; the limit is {MAX_SHARD_COUNT:,}"
            )
        shard_names = list_shard_names(input_path.name)
        if len(shard_names) != shard_count:
            raise FormatError(
                f"split.count is {shard_count}, so the filename of each shard "
                f"must have a suffix such as -00001-of-{shard_count:05}.gguf"
            )
    shards = {}
    for shard_index, path in enumerate(map(input_path.with_name, shard_names)):
        with prefix_errors(path, FormatError):
            if not path.exists():
                raise FormatError(f"shard {shard_index + 1} of {shard_count} is missing")
            if path == input_path:
                shard_header = header
            else:
                shard_header = Header(_map_file(path, mappings), item_counts)
            actual_index = shard_header.get_int("split.no", -1)
            actual_count = shard_header.get_int("split.count", 1)
            if (actual_index, actual_count) != (shard_index, shard_count):
                raise FormatError(
                    f"the file is not shard {shard_index + 1} of {shard_count}: "
                    f"split.no is {actual_index} and split.count is {actual_count}, "
                    f"expected {shard_index} and {shard_count}"
                )
        shards[path] = shard_header
        _release_pages(shard_header.data, 0, shard_header.nbytes)
    return shards


def _release_pages(data: bytes | mmap.mmap, start_offset: int, nbytes: int) -> None:
    if nbytes and isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        page_offset = start_offset % mmap.PAGESIZE
        with suppress(OSError):  # madvise is only a hint, and fails for locked pages.
            data.madvise(mmap.MADV_DONTNEED, start_offset - page_offset, nbytes + page_offset)
