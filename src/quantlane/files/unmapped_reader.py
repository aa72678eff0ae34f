"""Tensor reads without mmap, so that a truncated file raises FormatError instead of SIGBUS."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantlane.errors import FormatError
from quantlane.files.reader import GGUFFile


def read_file_range(path: Path, offset: int, nbytes: int) -> NDArray[np.uint8]:
    data = np.empty(nbytes, np.uint8)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.data) != nbytes:
            raise FormatError(
                f"{path} changed while it was read: it is now truncated, "
                f"expected at least {offset + nbytes:,} bytes"
            )
    return data


class UnmappedGGUFFile(GGUFFile):
    """A GGUF file for long-running jobs, which accesses its memory map only in `__init__`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._raw_metadata = super().get_raw_metadata()

    def get_raw_metadata(self) -> dict[str, bytes]:
        return self._raw_metadata

    def raw(self, name: str) -> NDArray[np.uint8]:
        """Return a copy of the stored bytes of the tensor `name`."""
        return self.read_range(name, 0, self.tensors[name].nbytes)

    def read_range(self, name: str, offset: int, nbytes: int) -> NDArray[np.uint8]:
        """Return up to `nbytes` stored bytes of the tensor `name`, starting at `offset`."""
        remaining_bytes = super().raw(name)[offset:].size  # also validates the tensor type
        header, _ = self._find_tensor(name)
        path, _ = self._shard_sources[header]
        return read_file_range(path, header.offsets[name] + offset, min(nbytes, remaining_bytes))
