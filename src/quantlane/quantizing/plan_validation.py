"""Rejects formats with excessive quantization error, in the weights or in a merged LoRA update."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from quantlane.devices import Device, to_dtype
from quantlane.errors import FormatError
from quantlane.files.tensor_types import get_tensor_type
from quantlane.formats import get_format
from quantlane.ops.quantize import FLOAT_DTYPES, RowEncoder
from quantlane.quantizing.convert.adapter import merge_lora
from quantlane.quantizing.convert.sources import ModelSource
from quantlane.quantizing.mixes import TensorFormats, select_compatible_format
from quantlane.quantizing.rounding import to_float_format, to_floats

_MIN_DATA_FREE_BITS = 2.5
_MAX_LOSSLESS_NMSE = 1e-4  # allows for the F16 rounding of block scales
_MIN_LORA_RETENTION = 0.5
_RECOMMENDED_LORA_RETENTION = 0.9
_SAMPLE_WEIGHT_COUNT = 1 << 16  # per tensor


def validate_data_free_formats(
    source: ModelSource, formats: TensorFormats, names: Collection[str], device: Device
) -> None:
    """Reject formats under 2.5 bits for the tensors `names`, which have no input statistics.

    Weights that the format represents exactly, as in a ternary model, are accepted.
    """
    for name in names:
        format = formats[name]
        _, block_size, block_bytes = get_tensor_type(format)
        if 8 * block_bytes / block_size >= _MIN_DATA_FREE_BITS or not source.tensors[name].nbytes:
            continue
        rows = to_floats(
            next(source.iter_slices(name)),
            source.tensors[name].format,
            source.tensors[name].shape[-1],
        ).astype(np.float32)
        rows = rows[: math.ceil(_SAMPLE_WEIGHT_COUNT / rows.shape[1])]
        error = _round_rows(name, rows, format, device, np.ones(rows.shape[1])) - rows
        if np.square(error).sum() > _MAX_LOSSLESS_NMSE * np.square(rows).sum():
            raise ValueError(
                f"{format} has fewer than {_MIN_DATA_FREE_BITS} bits per weight, and is unusable "
                f"without importance for {name}: pass --calibration TEXT_FILE, or an --imatrix "
                "that covers this tensor, or choose Q2_K or a larger format"
            )


def validate_lora_retention(
    source: ModelSource,
    formats: TensorFormats,
    device: Device,
    importance: Mapping[str, np.ndarray | None],
) -> None:
    """Reject `formats` if rounding to them loses most of the update of `source.adapter`."""
    retention = measure_lora_retention(source, formats, device, importance)
    if retention >= _MIN_LORA_RETENTION:
        return
    for larger_format in "Q8_0", "F16", "F32":
        larger_formats = {
            name: select_compatible_format(larger_format, source.tensors[name].shape[-1])
            for name in source.adapter
        }
        larger_retention = measure_lora_retention(source, larger_formats, device, {})
        if larger_retention >= _RECOMMENDED_LORA_RETENTION:
            break
    raise ValueError(
        f"only {max(retention, 0):.0%} of the LoRA update would survive rounding: use --format "
        f"{larger_format}, which keeps {min(larger_retention, 1):.0%}, merge into the unquantized "
        "model, or apply the adapter at run time with --lora of `run` or `serve`"
    )


def measure_lora_retention(
    source: ModelSource,
    formats: TensorFormats,
    device: Device,
    importance: Mapping[str, np.ndarray | None],
) -> float:
    """Return the fraction of the LoRA update that remains after rounding, from 0 to 1.

    The result is the projection of `rounded_merged - rounded_base` onto the update. Rounding noise
    is uncorrelated with the update, so the noise does not affect the projection.
    """
    projection = 0.0
    squared_norm = 0.0
    for name in source.adapter:
        base_rows, merged_rows = _sample_rows(source, name)
        tensor_importance = importance.get(name)
        rounded_base, rounded_merged = (
            _round_rows(name, rows, formats[name], device, tensor_importance)
            for rows in (base_rows, merged_rows)
        )
        update = (merged_rows - base_rows).astype(np.float64)
        sample_weight = math.prod(source.tensors[name].shape) / update.size
        projection += sample_weight * float(np.vdot(rounded_merged - rounded_base, update))
        squared_norm += sample_weight * float(np.vdot(update, update))
    return projection / squared_norm if squared_norm else 1.0


def _sample_rows(source: ModelSource, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced rows of the tensor `name`, before and after the merge."""
    tensor = source.tensors[name]
    row_stride = math.ceil(math.prod(tensor.shape) / _SAMPLE_WEIGHT_COUNT)
    base_samples = []
    merged_samples = []

    def iter_base_slices() -> Iterator[np.ndarray]:
        for stored_rows in source.iter_slices(name):
            base_rows = to_floats(stored_rows, tensor.format, tensor.shape[-1])
            base_samples.append(base_rows[::row_stride].astype(np.float32))
            yield base_rows

    for merged_rows in merge_lora(iter_base_slices(), source.adapter[name]):
        merged_samples.append(merged_rows[::row_stride].astype(np.float32))
    return np.concatenate(base_samples), np.concatenate(merged_samples)


def _round_rows(
    name: str, rows: np.ndarray, format: str, device: Device, importance: np.ndarray | None
) -> np.ndarray:
    """Encode `rows` of the tensor `name` in `format`, and decode them again."""
    if format in FLOAT_DTYPES:
        encoded_rows = to_float_format(name, rows, format)
        return encoded_rows.view(to_dtype(FLOAT_DTYPES[format])).astype(np.float32)
    column_importance = None if importance is None else np.atleast_2d(importance).mean(axis=0)
    encode_rows = RowEncoder(get_format(format), rows.shape[1], device, column_importance)
    try:
        return to_floats(encode_rows(rows), format, rows.shape[1])
    except ValueError as error:
        raise FormatError(f"{name}: {error}") from None
