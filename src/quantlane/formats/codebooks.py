"""The codebooks (grids) of the IQ formats, loaded lazily from the `gguf` package."""

from typing import Any

import numpy as np

from quantlane.lang import Table
from quantlane.process import lazy_import


def get_gguf_quant_class(format_name: str) -> Any:
    return getattr(lazy_import("gguf.quants"), format_name)


def load_grid(format_name: str) -> np.ndarray:
    quant_class = get_gguf_quant_class(format_name)
    quant_class.init_grid()
    return np.asarray(quant_class.grid, np.int8).reshape(quant_class.grid_shape)


def get_grid_levels(format_name: str) -> list[int]:
    """Return the distinct values in the format's grid, in ascending order."""
    return list(get_gguf_quant_class(format_name).grid_map)


def build_nibble_grid_table(format_name: str) -> Table:
    """Build a table that packs the eight weights of a grid entry in one word, for a single gather.

    Each nibble is an index into `get_grid_levels(format_name)`, with bit 2 reserved for a sign. The
    first four weights are in the low nibbles.
    """

    def build_entries() -> np.ndarray:
        levels = get_grid_levels(format_name)
        level_indices = np.searchsorted(levels, load_grid(format_name)).astype(np.uint8)
        return np.asarray(level_indices[:, :4] | level_indices[:, 4:] << 4)

    return Table(build_entries)


def build_byte_grid_table(format_name: str, zero_point: int, level_step: int = 1) -> Table:
    """Build a table whose entries pack four byte codes, `weight // level_step + zero_point`."""
    return Table(lambda: (load_grid(format_name) // level_step + zero_point).astype(np.uint8))
