"""Quantization of float arrays to a weight format."""

from functools import cache
from typing import Any

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, asarray, empty
from quantlane.arrays.interop import validate_no_grad
from quantlane.devices import Device, get_device, get_dtype_name, to_dtype
from quantlane.formats import BlockFormat, Format, get_format
from quantlane.formats.encoding import BlockEncoder, get_encoder
from quantlane.formats.levels import Codebook
from quantlane.lang import ceil_div
from quantlane.ops.dequantize import dequantize
from quantlane.ops.quantize.error_feedback import ErrorFeedback
from quantlane.ops.quantize.records import (
    NOT_FINITE,
    BlockRecord,
    get_rows_per_tile,
    pack_blocks,
    transpose_to_tiles,
)
from quantlane.ops.quantize.search import (
    FEEDBACK_BLOCK_COLUMNS,
    FLOAT16_MAX,
    SearchProblem,
    search_kernel,
)
from quantlane.process import lazy_import

FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Without importance, these formats use ggml's round-to-nearest quantization, with no scale search.
ROUND_TO_NEAREST_FORMATS = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"}
_WEIGHTS_PER_BATCH = {False: 1 << 20, True: 1 << 24}  # keyed by `Target.is_gpu`
_COLUMNS_PER_TASK = 1024  # for CPU tasks


def quantize(
    array: Any, format: str, device: str | Device = "cpu", importance: Any = None
) -> QuantizedTensor:
    """Quantize floats [..., M, K] to `format` on `device`, minimizing the squared error.

    `importance` weights each column's error. `importance` has shape [K] or [..., K], and holds the
    mean squares of the input activations.
    """
    quant_format = get_format(format)
    device = get_device(device)
    if getattr(array, "is_leaf", False) and array.requires_grad:
        array = array.detach()  # allow parameters; a non-leaf tensor that requires grad is rejected
    values = _to_host_array("array", array)
    if values.dtype.kind != "f" and get_dtype_name(values.dtype) != "bfloat16":
        raise TypeError(f"array has dtype {values.dtype}, expected a floating-point dtype")
    if values.ndim == 0 or values.shape[-1] % quant_format.block_size:
        raise ValueError(
            f"array has shape {values.shape}, expected a last dimension that is a multiple of "
            f"{quant_format}'s block size of {quant_format.block_size}"
        )
    if isinstance(quant_format, BlockFormat) and not get_encoder(quant_format).is_builtin:
        validate_round_trip(get_encoder(quant_format), device)
    *batch_shape, row_count, column_count = (1, 1, *values.shape)
    column_importance = None
    if importance is not None:
        column_importance = _validate_importance(importance, (*batch_shape[2:], column_count))
    if column_importance is None or column_importance.ndim == 1:
        encode_rows = RowEncoder(quant_format, column_count, device, column_importance)
        data = encode_rows(values.reshape(np.prod([*batch_shape, row_count]), column_count))
    else:
        matrices = zip(
            column_importance.reshape(-1, column_count), values.reshape(-1, row_count, column_count)
        )
        data = np.array(
            [
                RowEncoder(quant_format, column_count, device, matrix_importance)(x)
                for matrix_importance, x in matrices
            ],
            np.uint8,
        )
    return QuantizedTensor.from_bytes(data, quant_format.registry_key, values.shape, device)


class RowEncoder:
    """Quantizes the rows of one matrix. `calibration` is column importance or error feedback."""

    def __init__(
        self,
        format: Format,
        column_count: int,
        device: Device,
        calibration: np.ndarray | ErrorFeedback | None = None,
    ) -> None:
        self._format = format
        self._device = device
        self._permutation = None
        self._encoder = get_encoder(format) if isinstance(format, BlockFormat) else None
        use_round_to_nearest = (
            calibration is None and format.registry_key in ROUND_TO_NEAREST_FORMATS
        )
        if not column_count or use_round_to_nearest:
            self._encoder = None
        if self._encoder is None:
            return
        importance = np.ones(column_count) if calibration is None else calibration
        feedback_factors = None
        if isinstance(importance, ErrorFeedback):
            self._permutation, importance, feedback_factors = importance
        # Clamp zero importance, so that those columns are still rounded to a nearby level.
        importance = np.maximum(importance, 1e-9 * importance.max() or 1)
        importance = (importance / importance.max()).astype(np.float32)
        levels = self._encoder.levels
        tables = (
            [levels.entries, levels.index_table] if isinstance(levels, Codebook) else [None] * 2
        )
        arrays = importance, *tables, feedback_factors, self._permutation
        self._search_arrays = [None if x is None else asarray(x, device) for x in arrays]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Encode `rows` as [row, byte]. Raise ValueError if a weight is out of range."""
        format = self._format
        if format.name in FLOAT_DTYPES:
            return np.ascontiguousarray(rows, to_dtype(FLOAT_DTYPES[format.name])).view(np.uint8)
        row_bytes = rows.shape[1] // format.block_size * format.block_bytes
        out = np.empty((len(rows), row_bytes), np.uint8)
        weights_per_batch = _WEIGHTS_PER_BATCH[self._device.target.is_gpu]
        rows_per_batch = max(weights_per_batch // max(rows.shape[1], 1) // 128, 1) * 128
        for start_row in range(0, len(rows) if out.size else 0, rows_per_batch):
            row_batch = rows[start_row : start_row + rows_per_batch]
            destination = out[start_row : start_row + rows_per_batch]
            if get_dtype_name(row_batch.dtype) not in FLOAT_DTYPES.values():
                row_batch = row_batch.astype(np.float32)
            if self._encoder:
                blocks = self._encode_with_search(row_batch)
            else:
                blocks = self._encode_round_to_nearest(row_batch)
            block_dtype = f"V{format.block_bytes}"  # NumPy copies a block faster as one element
            block_matrix = blocks.view(block_dtype).reshape(len(row_batch), -1)
            destination.view(block_dtype)[...] = block_matrix
        return out

    def _encode_round_to_nearest(self, rows: np.ndarray) -> np.ndarray:
        gguf = lazy_import("gguf")
        values = rows.astype(np.float32, copy=False)
        if not np.isfinite(max_abs := np.maximum(values.max(), -values.min())):
            raise self._build_range_error(False, rows)
        ggml_type = gguf.GGMLQuantizationType[self._format.name]
        with np.errstate(over="ignore", invalid="ignore"):
            # Flatten to one row, because `gguf` has Python overhead for every few rows.
            blocks = np.asarray(gguf.quantize(values.reshape(1, -1), ggml_type))
            if max_abs > FLOAT16_MAX and not np.isfinite(gguf.dequantize(blocks, ggml_type)).all():
                raise self._build_range_error(True, rows)
        return blocks

    def _encode_with_search(self, rows: np.ndarray) -> np.ndarray:
        blocks, error_codes, _ = self.search_blocks(rows)
        if error_codes.any():
            raise self._build_range_error(not (error_codes == NOT_FINITE).any(), rows)
        return blocks

    def search_blocks(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Array]:
        """Return the bytes as [row, block, byte], each block's error code, and the tiled weights.

        With error feedback, the search has replaced each tiled weight by its quantization error.
        """
        device = self._device
        encoder = self._encoder
        format = self._format
        assert encoder
        permuted_rows = rows if self._permutation is None else rows.take(self._permutation, axis=1)
        rows_per_tile = get_rows_per_tile(device.target)
        column_count = rows.shape[1]
        tile_count = ceil_div(len(rows), rows_per_tile)
        block_count = column_count // format.block_size
        weights = empty((tile_count, column_count, rows_per_tile), np.float32, device)
        blocks_per_task = 1 if device.target.is_gpu else _COLUMNS_PER_TASK // format.block_size
        grid = tile_count, ceil_div(block_count, blocks_per_task)
        source = asarray(np.ascontiguousarray(permuted_rows), device)
        device.launch(
            transpose_to_tiles, grid, source, weights, blocks_per_task * format.block_size
        )
        if self._permutation is not None:  # error feedback makes the blocks of a row sequential
            grid = (tile_count, 1)
            blocks_per_task = block_count
        records = empty(
            (tile_count, block_count, BlockRecord.get_word_count(encoder), rows_per_tile),
            np.uint32,
            device,
        )
        device.launch(
            search_kernel,
            grid,
            SearchProblem(weights, *self._search_arrays),
            records,
            blocks_per_task,
            encoder,
        )
        words = empty(
            (tile_count * rows_per_tile, block_count, ceil_div(format.block_bytes, 4) + 1),
            np.uint32,
            device,
        )
        device.launch(pack_blocks, grid, records, words, blocks_per_task, encoder)
        row_words = np.asarray(words[: len(rows)])
        return row_words.view(np.uint8)[..., : format.block_bytes], row_words[..., -1], weights

    def _build_range_error(self, is_finite: bool, rows: np.ndarray) -> ValueError:
        if not is_finite:
            return ValueError(
                f"{self._format} cannot represent NaN or infinity, expected finite weights, "
                f"got {float(np.abs(rows.astype(np.float32)).max())} as a weight magnitude"
            )
        max_abs = float(np.abs(rows).max())
        return ValueError(
            f"{self._format} cannot represent weights of magnitude {max_abs:g}: "
            "a block scale exceeds the range of the format's scale field"
        )


@cache
def validate_round_trip(encoder: BlockEncoder, device: Device) -> None:
    """Raise unless the bytes that `encoder` packs decode to the values that the search selected."""
    format = encoder.format
    size = 256  # rows and columns: a multiple of every tile height and block size
    rng = np.random.default_rng(0)
    # Vary the magnitudes of rows and sub-blocks, so that the probe uses all scale codes.
    magnitudes = np.geomspace(1e-3, 1e2, size)[:, None] * rng.random((size, size // 32))
    rows = (rng.standard_normal((size, size)) * magnitudes.repeat(32, axis=1)).astype(np.float32)
    # With zero factors, the search reports its errors without propagating them.
    factor_shape = (size // FEEDBACK_BLOCK_COLUMNS, size, FEEDBACK_BLOCK_COLUMNS)
    feedback = ErrorFeedback(
        np.arange(size, dtype=np.int32), np.ones(size), np.zeros(factor_shape, np.float32)
    )
    row_encoder = RowEncoder(format, size, device, feedback)
    blocks, error_codes, tiled_errors = row_encoder.search_blocks(rows)
    is_in_range = ~error_codes.any(axis=1)
    errors = np.asarray(tiled_errors).swapaxes(1, 2).reshape(size, size)[is_in_range]
    expected = rows[is_in_range] - errors
    weight = QuantizedTensor.from_bytes(blocks[is_in_range], format.registry_key, expected.shape)
    actual = dequantize(weight)
    # `levels` may approximate the decoder's values, within a fraction of the quantization error.
    limits = 0.3 * np.linalg.norm(errors, axis=1) + 1e-5 * np.linalg.norm(expected, axis=1)
    if not (np.linalg.norm(actual - expected, axis=1) <= limits).all():
        row, column = np.unravel_index(np.abs(actual - expected).argmax(), expected.shape)
        raise ValueError(
            f"the encoder of {format} does not match its decoder: weight "
            f"{column % format.block_size} of a block was encoded as {expected[row, column]:g}, "
            f"but decodes to {actual[row, column]:g}. Check the packing, `levels` and the scales"
        )


def _to_host_array(name: str, array: Any) -> np.ndarray:
    validate_no_grad(name, array)
    return np.asarray(array if isinstance(array, np.ndarray | list) else asarray(array))


def _validate_importance(importance: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = _to_host_array("importance", importance).astype(np.float64)
    if values.shape not in (shape, shape[-1:]):
        expected_shapes = " or ".join(map(str, dict.fromkeys([shape[-1:], shape])))
        raise ValueError(f"importance must have shape {expected_shapes}, got {values.shape}")
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        raise ValueError(f"importance must be finite and non-negative, got {values[~is_valid][0]}")
    return values
