"""`QuantizedTensor`: quantized weights, stored in a device-specific interleaved layout."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantlane.arrays.array import Array, empty
from quantlane.arrays.format_validation import validate_code_ranges
from quantlane.arrays.interop import asarray
from quantlane.arrays.packed import PackedWeight, interleave_rows
from quantlane.devices import Device, get_device
from quantlane.errors import DeviceError
from quantlane.formats import BlockFormat, Format, Layout, get_format
from quantlane.lang import ceil_div

_MAX_UPLOAD_BYTES = 64 << 20  # maximum source bytes staged on a GPU during repacking
_BYTES_PER_TASK = 1 << 18  # bytes that one CPU task repacks


class QuantizedTensor:
    """Matrices [..., M, K] in a GGUF format, from `from_bytes`, `quantize` or a GGUF file."""

    def __init__(self, words: Array, format: str, shape: Sequence[int]) -> None:
        """Wrap `words`, a uint32 array of `storage_shape` in its device's interleaved layout."""
        self.shape = _validate_shape(get_format(format), shape)
        self.layout = Layout.from_format(get_format(format), self.shape[-1], words.device.target)
        expected_shape = self.storage_shape(format, shape, words.device)
        if words.dtype != np.uint32 or words.shape != expected_shape:
            raise ValueError(
                f"words must be a uint32 array of shape {expected_shape} for a {format} tensor of "
                f"shape {self.shape}, got {words}"
            )
        self.words = words
        self.launch_cache: dict[Any, Any] = {}  # launch plans cached by `linear`
        row_count = self.shape[-2] if len(self.shape) > 1 else 1
        self.packed = PackedWeight(
            words, self.layout, row_count, self.shape[-1] // self.layout.format.block_size
        )

    @staticmethod
    def storage_shape(format: str, shape: Sequence[int], device: Device) -> tuple[int, int, int]:
        """Return (matrix count, tiles per matrix, 32-bit words per tile)."""
        *batch_shape, row_count, column_count = (1, *shape)
        layout = Layout.from_format(get_format(format), column_count, device.target)
        blocks_per_row = column_count // layout.format.block_size
        return (
            math.prod(batch_shape),
            ceil_div(row_count, layout.rows_per_tile),
            blocks_per_row * layout.words_per_block,
        )

    @classmethod
    def from_bytes(
        cls, data: Any, format: str, shape: Sequence[int], device: str | Device = "cpu"
    ) -> "QuantizedTensor":
        """Create a tensor from bytes in GGUF layout. `data` is copied, not dequantized."""
        return cls.join_rows([(data, shape)], format, device)

    @classmethod
    def join_rows(
        cls, parts: Sequence[tuple[Any, Sequence[int]]], format: str, device: str | Device = "cpu"
    ) -> "QuantizedTensor":
        """Create a tensor by concatenating `parts`, (data, shape) pairs, along the row axis."""
        device = get_device(device)
        weight_format = get_format(format)
        shapes = [_validate_shape(weight_format, shape) for _, shape in parts]
        byte_arrays = [
            _to_byte_matrices(data, weight_format, shape) for (data, _), shape in zip(parts, shapes)
        ]
        shape = shapes[0]
        if len(parts) > 1:
            if len({(*source_shape[:-2], source_shape[-1]) for source_shape in shapes}) > 1:
                raise ValueError(
                    f"cannot join the rows of shapes {shapes}: the other axes differ, expected "
                    "equal sizes on all axes except -2"
                )
            shape = (*shape[:-2], sum(byte_array.shape[1] for byte_array in byte_arrays), shape[-1])
        tensor = cls.allocate_empty(format, shape, device)
        tensor.load_bytes(byte_arrays)
        return tensor

    @classmethod
    def allocate_empty(cls, format: str, shape: Sequence[int], device: Device) -> "QuantizedTensor":
        storage_shape = cls.storage_shape(format, shape, device)
        if device.target.is_gpu and math.prod(storage_shape) >= 2**31:
            raise ValueError(
                f"a tensor on {device} must be under 8 GiB, but {format} {shape} requires "
                f"{4 * math.prod(storage_shape):,} bytes"
            )
        return cls(empty(storage_shape, np.uint32, device, persistent=True), format, shape)

    def load_bytes(self, byte_arrays: Sequence[np.ndarray]) -> None:
        """Load GGUF bytes from [matrix, row, byte] arrays, concatenated along the row axis."""
        weight_format = self.layout.format
        rows_per_tile = self.layout.rows_per_tile
        tile_offset = 0
        if any(byte_array.shape[1] % rows_per_tile for byte_array in byte_arrays[:-1]):
            byte_arrays = [np.concatenate(byte_arrays, axis=1)]
        for byte_array in byte_arrays:
            self._upload_tiles(byte_array, tile_offset)
            tile_offset += byte_array.shape[1] // rows_per_tile
        if isinstance(weight_format, BlockFormat) and weight_format.custom_format_id:
            if self.device == "cpu":
                validate_code_ranges(weight_format, self.packed)
            else:  # validation runs on the CPU, so load a temporary CPU copy
                QuantizedTensor.allocate_empty(
                    weight_format.registry_key, self.shape, get_device("cpu")
                ).load_bytes(byte_arrays)
        self.device.synchronize()  # matmuls prefetch weights before waiting for earlier kernels

    def launch_interleave(
        self, source_bytes: Array, matrix_offset: int = 0, tile_offset: int = 0
    ) -> None:
        """Interleave `source_bytes`, a [matrix, row, byte] device array, at the given offsets."""
        tile_count = ceil_div(source_bytes.shape[1], self.layout.rows_per_tile)
        tiles_per_workgroup = (
            1 if self.device.target.is_gpu else max(_BYTES_PER_TASK // (4 * self.words.shape[2]), 1)
        )
        words = self.words[
            matrix_offset : matrix_offset + len(source_bytes),
            tile_offset : tile_offset + tile_count,
        ]
        destination = self.packed._replace(words=words, row_count=source_bytes.shape[1])
        self.device.launch(
            interleave_rows,
            (len(source_bytes), ceil_div(tile_count, tiles_per_workgroup)),
            source_bytes,
            destination,
            tiles_per_workgroup,
        )

    @property
    def format(self) -> str:
        return self.layout.format.name

    @property
    def format_key(self) -> str:
        """A `format` argument that identifies this definition, even if the name is redefined."""
        return self.layout.format.registry_key

    @property
    def device(self) -> Device:
        return self.words.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in a GGUF file, which excludes the padding of each matrix's last tile."""
        return (
            math.prod(self.shape) // self.layout.format.block_size * self.layout.format.block_bytes
        )

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape={self.shape}, device={self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.to_bytes(), self.format, self.shape, self.device.name)

    def to(self, device: str | Device) -> "QuantizedTensor":
        if get_device(device) is self.device:
            return self
        return self.from_bytes(self.to_bytes(), self.format_key, self.shape, device)

    def to_bytes(self) -> np.ndarray:
        """Return the data in GGUF layout, as a flat uint8 array."""
        matrix_count, tile_count, _ = self.words.shape
        layout = self.layout
        row_count = self.packed.row_count
        blocks_per_row = self.packed.blocks_per_row
        rows_per_tile = layout.rows_per_tile
        block_bytes = layout.format.block_bytes
        host_words = self.words.to_numpy_view() if self.device == "cpu" else np.asarray(self.words)
        interleaved_bytes = host_words.view(np.uint8).reshape(
            matrix_count, tile_count, blocks_per_row, rows_per_tile * block_bytes
        )
        row_major_bytes = np.empty(
            (matrix_count, tile_count, rows_per_tile, blocks_per_row, block_bytes), np.uint8
        )
        for chunk_offset, chunk_bytes in layout.chunks:
            chunk_end = chunk_offset + chunk_bytes
            source = interleaved_bytes[
                ..., rows_per_tile * chunk_offset : rows_per_tile * chunk_end
            ]
            destination = row_major_bytes[..., chunk_offset:chunk_end]
            chunk_dtype = f"V{chunk_bytes}"
            destination.view(chunk_dtype)[..., 0] = source.view(chunk_dtype).swapaxes(2, 3)
        padded_shape = matrix_count, tile_count * rows_per_tile, blocks_per_row * block_bytes
        return row_major_bytes.reshape(padded_shape)[:, :row_count].reshape(-1)

    def row_slice(self, start: int, stop: int) -> "QuantizedTensor":
        """Return a view of rows `start:stop` of every matrix. `start` must be tile-aligned."""
        rows_per_tile = self.layout.rows_per_tile
        start = operator.index(start)
        stop = operator.index(stop)
        if start % rows_per_tile or not 0 <= start <= stop <= self.packed.row_count:
            raise ValueError(
                f"cannot slice rows {start}:{stop} of {self}: the range must be in bounds, and "
                f"start must be a multiple of the tile size {rows_per_tile}"
            )
        words = self.words[:, start // rows_per_tile : ceil_div(stop, rows_per_tile)]
        shape = *self.shape[:-2], stop - start, self.shape[-1]
        return QuantizedTensor(words, self.format_key, shape)

    def bindable_parts(self) -> list[tuple[int, "QuantizedTensor"]]:
        """Split by rows to fit `device.max_binding`. Return (row offset, slice) pairs."""
        max_binding_bytes = self.device.max_binding
        if self.words.nbytes <= max_binding_bytes:
            return [(0, self)]
        if self.words.shape[0] > 1:
            raise DeviceError(
                f"{self} has {self.words.nbytes:,} bytes, which is larger than the "
                f"{max_binding_bytes:,} bytes that a kernel can bind"
            )
        # Binding offsets are 256-byte aligned, so a binding may begin before its slice.
        rows_per_slice = (
            (max_binding_bytes - 256) // (4 * self.words.shape[2]) * self.layout.rows_per_tile
        )
        row_count = self.packed.row_count
        return [
            (row_offset, self.row_slice(row_offset, min(row_offset + rows_per_slice, row_count)))
            for row_offset in range(0, row_count, rows_per_slice)
        ]

    def _upload_tiles(self, source_bytes: np.ndarray, tile_offset: int) -> None:
        """Upload and interleave [matrix, row, byte] data in chunks, starting at `tile_offset`."""
        if source_bytes.size == 0:
            return
        rows_per_tile = self.layout.rows_per_tile
        tile_bytes = 4 * self.words.shape[2]
        tiles_per_upload = max(min(_MAX_UPLOAD_BYTES, self.device.max_binding) // tile_bytes, 1)
        matrices_per_upload = max(
            tiles_per_upload // ceil_div(source_bytes.shape[1], rows_per_tile), 1
        )
        for matrix_offset in range(0, len(source_bytes), matrices_per_upload):
            for row_offset in range(0, source_bytes.shape[1], tiles_per_upload * rows_per_tile):
                source_slice = source_bytes[
                    matrix_offset : matrix_offset + matrices_per_upload,
                    row_offset : row_offset + tiles_per_upload * rows_per_tile,
                ]
                tile_index = tile_offset + row_offset // rows_per_tile
                self.launch_interleave(
                    asarray(source_slice, self.device), matrix_offset, tile_index
                )


def _validate_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, not {shape!r}") from None
    if not sizes or min(sizes) < 0:
        raise ValueError(f"shape must be (..., rows, columns) without negative sizes, not {sizes}")
    if sizes[-1] % format.block_size:
        raise ValueError(
            f"{format} has a block size of {format.block_size}, which does not divide the row "
            f"length {sizes[-1]}"
        )
    return sizes


def _to_byte_matrices(data: Any, format: Format, shape: tuple[int, ...]) -> np.ndarray:
    """Return `data` as a uint8 array of shape [matrix, row, byte]."""
    if hasattr(data, "__array__"):
        array = np.ascontiguousarray(data)
        if array.dtype.kind not in "uiV" and format.block_size > 1:
            raise TypeError(f"data must be the bytes of {format} blocks, not {array.dtype} values")
        raw_bytes = array.reshape(-1).view(np.uint8)
    else:
        try:
            raw_bytes = np.frombuffer(data, np.uint8)
        except TypeError:
            raise TypeError(f"data must be bytes or an array, not {type(data).__name__}") from None
    *batch_shape, row_count, column_count = (1, *shape)
    expected_shape = (
        math.prod(batch_shape),
        row_count,
        column_count // format.block_size * format.block_bytes,
    )
    if raw_bytes.size != math.prod(expected_shape):
        raise ValueError(
            f"data has the wrong size: {format} {shape} takes {math.prod(expected_shape)} bytes, "
            f"not {raw_bytes.size}"
        )
    return raw_bytes.reshape(expected_shape)
