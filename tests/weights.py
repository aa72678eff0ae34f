"""Random quantized weights, with reference values from an independent decoder."""

from functools import cache

import gguf
import ml_dtypes
import numpy as np
import pytest

import quantlane as ql
from quantlane.formats import get_format

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
BLOCK_FORMATS = """Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS
    IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4 NVFP4 TQ1_0 TQ2_0 Q1_0 Q2_0""".split()  # noqa: SIM905
FORMATS = [*BLOCK_FORMATS, *FLOAT_TYPES]
NMSE_BOUNDS = {"fast": 1e-4, "exact": 1e-10}  # the error bounds that the manual documents


def get_format_params(*default_formats):
    """Parametrize all formats. Formats not in `default_formats` run only with --exhaustive."""
    return [
        name if name in default_formats else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in FORMATS
    ]


def get_block_size(format):
    return get_format(format).block_size


def make_random_bytes(format, shape, seed=0):
    """Return random blocks with scales of similar magnitude, so outliers cannot mask errors."""
    rng = np.random.default_rng(seed)
    if format in FLOAT_TYPES:
        return rng.standard_normal(shape, np.float32).astype(FLOAT_TYPES[format]).view(np.uint8)
    quant_format = get_format(format)
    block_count = shape[-1] // quant_format.block_size
    blocks = rng.integers(0, 256, (*shape[:-1], block_count, quant_format.block_bytes), np.uint8)
    for name, field_offset, _ in quant_format.fields:
        if name in ("d", "m", "dmin"):
            scales = rng.uniform(1e-3, 2e-3, (*blocks.shape[:-1], 1)).astype(np.float16)
            blocks[..., field_offset : field_offset + 2] = scales.view(np.uint8)
    if format == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 2
    if format == "NVFP4":
        blocks[..., :4] = 0x30 + blocks[..., :4] % 8
    if format == "IQ1_M":  # the last nibble holds the high 4 bits of the f16 scale
        blocks[..., -1] = blocks[..., -1] & 0x0F | 0x20
        blocks[..., -3] &= 0x7F
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * quant_format.block_bytes)


def decode_values(data, format, shape):
    if format in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[format]).astype(np.float32).reshape(shape)
    # The `gguf` package cannot decode Q1_0 or Q2_0; test_formats.py compares both with ggml.
    if format in ("Q1_0", "Q2_0"):
        blocks = data.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        codes = 2 * bits if format == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]
        return (blocks[:, :2].copy().view(np.float16) * (codes - 1)).reshape(shape)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format]).reshape(shape)


@cache
def _make_bytes_and_values(format, shape):
    data = make_random_bytes(format, shape)
    return data, decode_values(data, format, shape)


def make_random_weight(format, shape, device):
    """Return a random QuantizedTensor and its reference values."""
    data, values = _make_bytes_and_values(format, shape)
    return ql.QuantizedTensor.from_bytes(data, format, shape, device), values


def make_gaussian(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)
