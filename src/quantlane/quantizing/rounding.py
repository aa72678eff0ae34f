"""Quantizes one source tensor to the bytes of a target format, a row slice at a time."""

import math
from collections.abc import Iterator

import numpy as np

from quantlane.arrays import QuantizedTensor
from quantlane.devices import Device, to_dtype
from quantlane.errors import FormatError
from quantlane.formats import BlockFormat, get_format
from quantlane.formats.encoding import get_encoder
from quantlane.ops.dequantize import dequantize
from quantlane.ops.quantize import FLOAT_DTYPES, RowEncoder
from quantlane.ops.quantize.search import FLOAT16_MAX
from quantlane.quantizing.convert.adapter import merge_lora
from quantlane.quantizing.convert.sources import ModelSource
from quantlane.quantizing.moments import SecondMoments

# Statistics of a tensor's inputs: second moments, importance [expert, column], or None.
InputStatistics = SecondMoments | np.ndarray | None


def quantize_tensor(
    source: ModelSource,
    name: str,
    format: str,
    device: Device,
    input_statistics: InputStatistics = None,
) -> Iterator[np.ndarray]:
    tensor_info = source.tensors[name]
    has_lora = name in source.adapter
    slices = source.iter_slices(name)
    column_count = tensor_info.shape[-1]
    if format == tensor_info.format and tensor_info.format not in FLOAT_DTYPES and not has_lora:
        yield from slices
        return
    slices = (to_floats(source_slice, tensor_info.format, column_count) for source_slice in slices)
    slices = merge_lora(slices, source.adapter[name]) if has_lora else slices
    if not isinstance(block_format := get_format(format), BlockFormat):
        yield from (to_float_format(name, rows, format) for rows in slices)
        return

    def create_encoder(expert_index: int) -> RowEncoder:
        if isinstance(input_statistics, SecondMoments):
            feedback = input_statistics.get_error_feedback(expert_index, get_encoder(block_format))
            return RowEncoder(block_format, column_count, device, feedback)
        importance = None if input_statistics is None else input_statistics[expert_index]
        return RowEncoder(block_format, column_count, device, importance)

    expert_statistics = (
        input_statistics.sums if isinstance(input_statistics, SecondMoments) else input_statistics
    )
    expert_count = 1 if expert_statistics is None else len(expert_statistics)
    rows_per_expert = math.prod(tensor_info.shape[:-1]) // expert_count
    row_offset = 0
    for rows in slices:
        while len(rows):
            if row_offset % rows_per_expert == 0:
                encode_rows = create_encoder(row_offset // rows_per_expert)
            expert_rows, rows = np.split(rows, [rows_per_expert - row_offset % rows_per_expert])
            row_offset += len(expert_rows)
            try:
                yield encode_rows(expert_rows)
            except ValueError as error:
                raise FormatError(f"{name}: {error}") from None


def to_floats(rows: np.ndarray, format: str, column_count: int) -> np.ndarray:
    if rows.dtype != np.uint8:
        return rows
    block_format = get_format(format)
    weight_count = rows.size // block_format.block_bytes * block_format.block_size
    shape = (weight_count // column_count, column_count)
    return np.asarray(dequantize(QuantizedTensor.from_bytes(rows, format, shape)))


def to_float_format(name: str, rows: np.ndarray, format: str) -> np.ndarray:
    values = rows.astype(np.float32, copy=False)
    if not np.isfinite(max_magnitude := np.maximum(values.max(), -values.min())):
        raise FormatError(f"{name} contains NaN or infinity")
    if format == "F16" and max_magnitude > FLOAT16_MAX:
        raise FormatError(
            f"{name} contains {max_magnitude:g}, which overflows F16: convert to BF16"
        )
    return np.ascontiguousarray(values, to_dtype(FLOAT_DTYPES[format])).view(np.uint8)
