"""Validates a conversion, then streams the output to disk one tensor slice at a time."""

import errno
import math
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from quantlane.devices import Device
from quantlane.files import TensorInfo
from quantlane.files.writer import compute_file_layout
from quantlane.ops.quantize import ROUND_TO_NEAREST_FORMATS
from quantlane.progress import show_progress_bar
from quantlane.quantizing.bit_allocation import BitAllocator
from quantlane.quantizing.chunking import tokenize_into_chunks
from quantlane.quantizing.convert.sources import GGUFSource, LoraPath, ModelSource, open_source
from quantlane.quantizing.imatrix import read_imatrix
from quantlane.quantizing.layerwise import LayerwiseModel
from quantlane.quantizing.mixes import (
    FLOAT_FORMATS,
    TensorFormats,
    apply_plan,
    compute_plan_bytes,
    find_matching_tensors,
    get_dominant_mix,
    plan_mix,
)
from quantlane.quantizing.mixes.rules import IMPORTANCE_REQUIRED_FORMATS, MIXES
from quantlane.quantizing.moments import iter_layer_moments, warn_about_unused_experts
from quantlane.quantizing.output import open_temporary_file
from quantlane.quantizing.plan_validation import validate_data_free_formats, validate_lora_retention
from quantlane.quantizing.rounding import InputStatistics, quantize_tensor
from quantlane.text import Tokenizer

_CALIBRATION_CONTEXT_LENGTH = 512
_QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class Converter:
    mix: str
    device: Device
    progress: bool
    imatrix: Path | None = None
    calibration: str | None = None
    bits: float | None = None
    format_overrides: Mapping[str, str] = field(default_factory=dict)
    pure: bool = False

    def convert_model(self, source_path: Path, lora: LoraPath, output_file: BinaryIO) -> None:
        with open_source(source_path, lora) as source:
            formats = self._plan_formats(source)
            if self.calibration is None:
                importance = self._read_importance(source, formats)
                self._validate_formats(source, formats, importance)
                return self._write_file(source, formats, output_file, iter(importance.items()))
            chunks = tokenize_into_chunks(
                self.calibration, Tokenizer(source.metadata), _CALIBRATION_CONTEXT_LENGTH
            )
            self._create_allocator(source, formats)  # fails early if the size budget is too small
            if isinstance(source, GGUFSource) and lora is None:
                return self._calibrate_and_write(source, source, formats, chunks, output_file)
            with open_temporary_file(Path(output_file.name)) as f16_file:  # calibration needs GGUF
                f16_converter = Converter("F16", self.device, self.progress)
                f16_formats = f16_converter._plan_formats(source)
                f16_converter._write_file(source, f16_formats, f16_file, iter(()))
                f16_file.close()
                with open_source(Path(f16_file.name)) as f16_source:
                    assert isinstance(f16_source, GGUFSource)
                    self._calibrate_and_write(source, f16_source, formats, chunks, output_file)

    def _plan_formats(self, source: ModelSource) -> TensorFormats:
        has_importance = self.imatrix is not None or self.calibration is not None
        formats = plan_mix(source, self.mix, self.pure, self.format_overrides, has_importance)
        quantized_tensors = _get_tensors_to_quantize(source, formats)
        source_formats = {tensor.format for tensor in quantized_tensors.values()}
        if requantized_formats := source_formats - {*FLOAT_FORMATS, "Q8_0"}:
            message = f"weights in {', '.join(sorted(requantized_formats))} are requantized"
            warnings.warn(f"{message}: convert the original for better quality", stacklevel=2)
        return formats

    def _read_importance(
        self, source: ModelSource, formats: TensorFormats
    ) -> dict[str, np.ndarray]:
        quantized_tensors = _get_tensors_to_quantize(source, formats)
        if not (self.imatrix and quantized_tensors):
            return {}
        return read_imatrix(self.imatrix, quantized_tensors)

    def _get_default_importance(self, tensor: TensorInfo) -> np.ndarray | None:
        """Return uniform importance to enable the scale search, or None to round to nearest."""
        use_scale_search = (
            self.mix not in ROUND_TO_NEAREST_FORMATS or self.imatrix or self.calibration
        )
        return np.ones((1, *tensor.shape[-1:])) if use_scale_search else None

    def _validate_formats(
        self, source: ModelSource, formats: TensorFormats, importance: Mapping[str, np.ndarray]
    ) -> None:
        if self.calibration is None:
            # An importance matrix never covers the embeddings or the LM head.
            data_free_names = [
                name
                for name in _get_tensors_to_quantize(source, formats)
                if name not in importance and (name.startswith("blk.") or not self.imatrix)
            ]
            validate_data_free_formats(source, formats, data_free_names, self.device)
            data_free_formats = {formats[name] for name in data_free_names}
            if lossy_formats := IMPORTANCE_REQUIRED_FORMATS & data_free_formats:
                message = f"{min(lossy_formats)} has low quality without --imatrix or --calibration"
                warnings.warn(message, stacklevel=2)
        adapter_importance = {
            name: importance.get(name, self._get_default_importance(source.tensors[name]))
            for name in source.adapter
        }
        validate_lora_retention(source, formats, self.device, adapter_importance)

    def _create_allocator(self, source: ModelSource, formats: TensorFormats) -> BitAllocator | None:
        if self.pure or MIXES[self.mix].format in FLOAT_FORMATS:
            return None
        quantized_names = (name for name, format in formats.items() if format not in FLOAT_FORMATS)
        tunable_names = {
            name
            for name in quantized_names
            if source.is_quantizable(name) and source.tensors[name].format != "MXFP4"
        }
        tunable_names -= {
            name
            for pattern in self.format_overrides
            for name in find_matching_tensors(source, pattern)
        }
        weight_count = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
        if self.bits:
            budget_bytes = int(self.bits * weight_count / 8)
        else:
            budget_bytes = compute_plan_bytes(source, formats)
        return BitAllocator(source, formats, tunable_names, budget_bytes)

    def _calibrate_and_write(
        self,
        original_source: ModelSource,
        source: GGUFSource,
        formats: TensorFormats,
        chunks: np.ndarray,
        output_file: BinaryIO,
    ) -> None:
        """Calibrate `source`, which is `original_source` as a GGUF file with its adapter merged."""
        model = LayerwiseModel(source.file, self.device, _CALIBRATION_CONTEXT_LENGTH)
        if allocator := self._create_allocator(source, formats):
            step_count = len(model.decoder.layers) + 1
            with show_progress_bar(
                "Measuring tensor sensitivity", step_count, self.progress
            ) as advance_progress:
                formats = allocator.allocate_formats(model, chunks, advance_progress)
        self._validate_formats(original_source, formats, {})

        def iter_moments() -> Iterator[tuple[str, InputStatistics]]:
            sample_counts = dict[str, np.ndarray]()
            for _, layer_moments in iter_layer_moments(model, chunks, use_full_matrix=True):
                for names, moments in layer_moments.items():
                    sample_counts |= dict.fromkeys(names, moments.sample_counts)
                    yield from ((name, moments) for name in names)
            warn_about_unused_experts(sample_counts)

        self._write_file(source, formats, output_file, iter_moments())

    def _write_file(
        self,
        source: ModelSource,
        formats: TensorFormats,
        file: BinaryIO,
        tensor_statistics: Iterator[tuple[str, InputStatistics]],
    ) -> None:
        """Write the file: first the tensors in `tensor_statistics`, as yielded, then the others."""
        tensors = apply_plan(source, formats)
        metadata = source.get_output_metadata()
        mix = get_dominant_mix(tensors) if self.bits else self.mix
        metadata["general.file_type"] = MIXES[mix].file_type
        metadata["general.quantization_version"] = _QUANTIZATION_VERSION
        layout = compute_file_layout(metadata, tensors.values())
        remaining_tensors = dict(tensors)
        if (free_bytes := shutil.disk_usage(Path(file.name).parent).free) < layout.nbytes:
            raise OSError(
                errno.ENOSPC,
                f"the file needs {layout.nbytes / 1e9:.1f} GB of free space, "
                f"but {free_bytes / 1e9:.1f} GB is available",
            )
        progress_context = show_progress_bar(
            f"Converting to {self.mix}", compute_plan_bytes(source, formats), self.progress
        )
        with progress_context as advance_progress:

            def write_tensor(name: str, input_statistics: InputStatistics) -> None:
                file.seek(layout.offsets[name])
                slices = quantize_tensor(source, name, formats[name], self.device, input_statistics)
                for data in slices:
                    advance_progress(file.write(np.ascontiguousarray(data).data))

            file.write(layout.header)
            for name, input_statistics in tensor_statistics:
                if remaining_tensors.pop(name, None):
                    write_tensor(name, input_statistics)
            for name, tensor in remaining_tensors.items():
                write_tensor(name, self._get_default_importance(tensor))
            file.truncate(layout.nbytes)


def _get_tensors_to_quantize(source: ModelSource, formats: TensorFormats) -> dict[str, TensorInfo]:
    """Return the tensors whose target is a block format different from their current format."""
    return {
        name: tensor
        for name, tensor in source.tensors.items()
        if formats[name] not in (tensor.format, *FLOAT_FORMATS)
    }
