"""llama.cpp importance matrices: the per-column mean square of each weight matrix's inputs."""

import math
import struct
import warnings
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from quantlane.devices import Device
from quantlane.errors import FormatError
from quantlane.files import GGUFFile, TensorInfo
from quantlane.files.signature import MAGIC
from quantlane.files.unmapped_reader import UnmappedGGUFFile
from quantlane.files.writer import compute_file_layout
from quantlane.progress import show_progress_bar
from quantlane.quantizing.layerwise import LayerwiseModel
from quantlane.quantizing.moments import iter_layer_moments, warn_about_unused_experts

_SUMS_SUFFIX = ".in_sum2"
_COUNTS_SUFFIX = ".counts"


def write_imatrix(
    file: GGUFFile,
    chunks: np.ndarray,
    output_file: BinaryIO,
    dataset_name: str,
    device: Device,
    show_progress: bool,
) -> None:
    """Compute and write an importance matrix. The LM head is omitted, as in llama-imatrix."""
    model = LayerwiseModel(file, device, chunks.shape[1])
    arrays = {}
    sample_counts = {}
    with show_progress_bar(
        "Computing importance", len(model.decoder.layers), show_progress
    ) as advance_progress:
        for layer, layer_moments in iter_layer_moments(model, chunks, use_full_matrix=False):
            for names, moments in layer_moments.items() if layer else ():
                for name in names:
                    counts = moments.sample_counts
                    sample_counts[name] = counts
                    arrays[name + _SUMS_SUFFIX] = moments.sums
                    arrays[name + _COUNTS_SUFFIX] = counts[:, None].astype(np.float32)
            advance_progress(1)
    metadata = {"general.type": "imatrix", "imatrix.datasets": [dataset_name]}
    chunk_metadata = dict(zip(("imatrix.chunk_count", "imatrix.chunk_size"), chunks.shape))
    tensors = [TensorInfo(name, "F32", array.shape, array.nbytes) for name, array in arrays.items()]
    layout = compute_file_layout(metadata | chunk_metadata, tensors)
    output_file.write(layout.header)
    for name, values in arrays.items():
        output_file.seek(layout.offsets[name])
        output_file.write(values.data)
    output_file.truncate(layout.nbytes)
    warn_about_unused_experts(sample_counts)


def read_imatrix(path: Path, tensors: Mapping[str, TensorInfo]) -> dict[str, np.ndarray]:
    """Read importance [expert, column] for `tensors` from a GGUF or legacy imatrix file."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == MAGIC
    importance = {}
    for name, values in _read_gguf_imatrix(path) if is_gguf else _read_legacy_imatrix(path):
        if name not in tensors:
            continue
        *expert_dims, _, column_count = (1, *tensors[name].shape)
        if values.size != math.prod(expert_dims) * column_count:
            raise FormatError(
                f"{path} is for another model: it has {values.size} values for {name}, "
                f"whose shape is {tensors[name].shape}"
            )
        if not (np.isfinite(values) & (values >= 0)).all():
            raise FormatError(f"{path} has NaN, infinite or negative values for {name}")
        importance[name] = values.reshape(-1, column_count)
    if not importance:
        raise FormatError(f"{path} is for another model: it matches none of the tensor names")
    # An expert without inputs has constant values: zeros in GGUF, ones in the legacy layout.
    warn_about_unused_experts({name: np.ptp(values, axis=1) for name, values in importance.items()})
    missing_names = [name for name in tensors if name.startswith("blk.") and name not in importance]
    if missing_names:
        message = f"{path} lacks {len(missing_names)} of the matrices, such as {missing_names[0]}"
        warnings.warn(f"{message}; using uniform importance for them", stacklevel=2)
    return importance


def _read_gguf_imatrix(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each tensor's sums of squares, not means, because importance is scale-invariant."""
    with UnmappedGGUFFile(path) as file:
        if file.metadata.get("general.type") != "imatrix":
            raise FormatError(
                f"{path} is not an importance matrix (general.type): "
                f"got {file.metadata.get('general.type')!r:.80}, expected 'imatrix'"
            )
        for name in filter(lambda name: name.endswith(_SUMS_SUFFIX), file.tensors):
            yield name.removesuffix(_SUMS_SUFFIX), file.read(name)


def _read_legacy_imatrix(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Parse the legacy layout: an entry count, then a name, chunk count and floats per entry."""
    stream = BytesIO(path.read_bytes())

    def read_bytes(nbytes: int) -> bytes:
        if len(data := stream.read(nbytes)) < nbytes:
            raise FormatError(
                f"{path} is not an importance matrix, or it is incomplete: "
                f"read {len(data):,} bytes of a field, expected {nbytes:,}"
            )
        return data

    def read_uint32() -> int:
        return int(struct.unpack("<I", read_bytes(4))[0])

    for _ in range(read_uint32()):
        name = read_bytes(read_uint32()).decode(errors="replace")
        _ = read_uint32()
        yield name, np.frombuffer(read_bytes(4 * read_uint32()), "<f4")
