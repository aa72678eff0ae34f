"""Compares the copies of base weights that PEFT saves in an adapter with the model's weights."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from quantlane.arrays import QuantizedTensor
from quantlane.files import GGUFFile
from quantlane.ops import dequantize, quantize

_ROWS_PER_SLICE = 4096
_SAMPLE_ROW_COUNT = 8  # rows of a slice to requantize, for each ranking of the differences
# Importance matrices and error feedback raise the unweighted error above that of `quantize`.
_QUANTIZATION_ERROR_MARGIN = 2.5
_BFLOAT16_ROUNDING_ERROR = 2.0**-8  # relative; training may have loaded the weight as bf16


class BaseWeight(NamedTuple):
    format: str
    slices: Iterable[np.ndarray]  # consecutive rows, as float32


BaseWeightReader = Callable[[str], BaseWeight]  # takes a GGUF tensor name


def read_gguf_weight(file: GGUFFile, name: str) -> BaseWeight:
    tensor = file.tensors[name]
    scale_name = name.removesuffix(".weight") + ".scale"
    scale = file.read(scale_name).item() if scale_name in file.tensors else 1.0

    def iter_slices() -> Iterator[np.ndarray]:
        rows = file.raw(name).reshape(tensor.shape[0], -1)
        for start_row in range(0, len(rows), _ROWS_PER_SLICE):
            data = rows[start_row : start_row + _ROWS_PER_SLICE]
            yield scale * _decode_rows(data, tensor.format, tensor.shape[1])
            file.release(name)

    return BaseWeight(tensor.format, iter_slices())


def find_changed_row(base: BaseWeight, copy: np.ndarray, copy_format: str | None) -> int | None:
    """Return the index of a row of `copy` that differs from `base` by more than rounding explains.

    `copy` holds floats, or else the bytes of `copy_format`.
    """
    start_row = 0
    for base_rows in base.slices:
        copy_rows = copy[start_row : start_row + len(base_rows)]
        if copy_format:
            copy_rows = _decode_rows(copy_rows, copy_format, base_rows.shape[1])
        copy_rows = copy_rows.astype(np.float32, copy=False)
        differences = np.linalg.norm(copy_rows - base_rows, axis=1)
        if not np.isfinite(differences).all():
            return start_row + int(np.isfinite(differences).argmin())
        norms = np.linalg.norm(base_rows, axis=1).clip(1e-12)
        # Only the rows with the largest absolute or relative differences are requantized.
        row_indices = np.unique(
            np.argsort([differences, differences / norms])[:, -_SAMPLE_ROW_COUNT:]
        )
        errors = _measure_quantization_errors(copy_rows[row_indices], base.format)
        errors += _measure_quantization_errors(base_rows[row_indices], copy_format or "F32")
        limits = _QUANTIZATION_ERROR_MARGIN * errors + _BFLOAT16_ROUNDING_ERROR * norms[row_indices]
        if (changed_rows := row_indices[differences[row_indices] > limits]).size:
            return start_row + int(changed_rows[0])
        start_row += len(base_rows)
    return None


def _decode_rows(data: np.ndarray, format: str, column_count: int) -> np.ndarray:
    weight = QuantizedTensor.from_bytes(data, format, (len(data), column_count))
    return np.asarray(dequantize(weight))


def _measure_quantization_errors(rows: np.ndarray, format: str) -> np.ndarray:
    return np.asarray(np.linalg.norm(dequantize(quantize(rows, format)) - rows, axis=1))
