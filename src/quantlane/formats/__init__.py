"""The GGUF weight formats, and the API for defining custom formats."""

# Importing these modules registers their formats, in the order that `list_formats` returns.
from quantlane.formats import floats, i_quants, k_quants, nonlinear, uniform  # noqa: F401
from quantlane.formats.bits import (
    byte,
    byte_bits,
    field,
    half,
    look_up_nibbles,
    nibbles,
    spread_bits,
)
from quantlane.formats.definition import BlockFormat, Format, block_format, get_format, list_formats
from quantlane.formats.encoding import encoder, joined, packed, woven
from quantlane.formats.layout import Layout
from quantlane.formats.levels import Codebook
from quantlane.formats.sub_block import Run

__all__ = [
    "BlockFormat",
    "Codebook",
    "Format",
    "Layout",
    "Run",
    "block_format",
    "byte",
    "byte_bits",
    "encoder",
    "field",
    "get_format",
    "half",
    "joined",
    "list_formats",
    "look_up_nibbles",
    "nibbles",
    "packed",
    "spread_bits",
    "woven",
]
