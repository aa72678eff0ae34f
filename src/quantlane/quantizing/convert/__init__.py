"""Converts a transformers safetensors checkpoint or a GGUF file to a llama.cpp-compatible GGUF.

`plan` derives the output tensors from the model family, `checkpoint` reads them, `vocabulary`
converts the tokenizer, and `writer` streams the result to disk.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from quantlane.devices import Device, get_device
from quantlane.errors import FormatError, QuantlaneError
from quantlane.files import GGUFFile, open_gguf
from quantlane.files.file_selection import PEFT_FILES
from quantlane.files.hub import locate_adapter
from quantlane.paths import expand_user_path, get_cache_directory
from quantlane.quantizing.mixes import FLOAT_FORMATS, parse_mix_name
from quantlane.quantizing.mixes.rules import MIXES
from quantlane.quantizing.output import open_output, remove_stale_files

FORMATS = tuple(MIXES)
CACHED_FORMAT = "Q8_0"

# Part of the cache key. Increment when a change to the converter alters the output bytes.
_CACHE_REVISION = 7
_SOURCE_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")
_SOURCE_NAMES = ("vocab.txt", "merges.txt", "README.md")


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str = "Q8_0",
    progress: bool = True,
    lora: str | os.PathLike[str] | None = None,
    *,
    imatrix: str | os.PathLike[str] | None = None,
    calibration: str | None = None,
    bits: float | None = None,
    tensors: Mapping[str, str] | None = None,
    pure: bool = False,
    device: str | Device = "cpu",
    force: bool = False,
) -> Path:
    """Convert the checkpoint directory or GGUF file `source` to the GGUF file `output`.

    `format` is a llama-quantize mix. `tensors` maps regular expressions to format overrides, and
    `pure` uses the mix's base format for all matrices. `imatrix` is an importance matrix file that
    weights the quantization error. Alternatively, `calibration` is a text used to optimize both
    the rounding and the per-tensor formats, within the mix's size or `bits` bits per weight. The
    adapter `lora` is merged before quantizing.

    An existing `output` is an error unless `force` is true, and an input is never overwritten.
    """
    source_path = expand_user_path(source)
    mix = parse_mix_name(format)
    if imatrix is not None and calibration is not None:
        raise ValueError("imatrix and calibration are mutually exclusive: pass only one")
    if bits is not None and (calibration is None or pure or not 0 < bits < 32):
        raise ValueError(f"bits must be in (0, 32), with calibration and without pure; got {bits}")
    if bits is not None and mix in FLOAT_FORMATS:
        raise ValueError(f"bits requires a block-quantized format, got {mix}")
    imatrix_path = None if imatrix is None else expand_user_path(imatrix)
    input_paths = [*list_input_files(source_path), *filter(None, [imatrix_path])]
    if lora is not None:
        input_paths += _list_adapter_files(locate_adapter(lora))

    from quantlane.quantizing.convert.writer import Converter  # rich and gguf are slow to import

    options = imatrix_path, calibration, bits, tensors or {}, pure
    try:
        with open_output(output, input_paths, force) as output_file:
            converter = Converter(mix, get_device(device), progress, *options)
            converter.convert_model(source_path, lora, output_file)
    except OSError as error:
        raise QuantlaneError(f"cannot convert {source_path} to {output}: {error}") from error
    return expand_user_path(output)


def open_cached_conversion(
    model_directory: str | os.PathLike[str], progress: bool = True, *, lossless: bool = False
) -> GGUFFile:
    """Open the cached GGUF of `model_directory`, converting if it is missing, stale or truncated.

    The format is Q8_0, or with `lossless` the float format of the checkpoint's weights.
    """
    model_directory = expand_user_path(model_directory).resolve()
    file_stats = [(file.name, file.stat()) for file in _list_checkpoint_files(model_directory)]
    file_signatures = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in file_stats]
    directory_digest = _compute_digest(str(model_directory))
    content_digest = _compute_digest([_CACHE_REVISION, file_signatures])
    stem = f"{directory_digest}-{content_digest}"
    path = get_cache_directory() / "models" / f"{stem}{'-lossless' if lossless else ''}.gguf"
    remove_stale_files(path.parent)
    with suppress(FileNotFoundError, NotADirectoryError, FormatError):
        return open_gguf(path)
    format = CACHED_FORMAT
    if lossless:
        from quantlane.quantizing.convert.checkpoint import Checkpoint  # slow to import

        format = Checkpoint(model_directory, {}).get_lossless_format()
    convert(model_directory, path, format, progress, force=True)
    for cached_path in path.parent.glob(f"{directory_digest}-*.gguf"):
        if not cached_path.name.startswith(stem):
            with suppress(OSError):  # Windows cannot delete a file that is open
                cached_path.unlink()
    return open_gguf(path)


def _list_adapter_files(adapter_path: Path) -> list[Path]:
    if adapter_path.is_dir():
        return [adapter_path / name for name in PEFT_FILES]
    return [adapter_path]


def list_input_files(source_path: Path) -> list[Path]:
    if not source_path.is_file():
        return _list_checkpoint_files(source_path)
    with open_gguf(source_path) as file:
        return file.paths


def _list_checkpoint_files(model_directory: Path) -> list[Path]:
    if not (model_directory / "config.json").is_file():
        raise FormatError(f"{model_directory} is not a model directory: it has no config.json")
    files = [
        *model_directory.glob("[!.]*"),
        *model_directory.glob("additional_chat_templates/[!.]*"),
    ]
    files += model_directory.glob("[0-9]_*/[!.]*")  # sentence-transformers' modules
    return sorted(
        file
        for file in files
        if (file.suffix in _SOURCE_SUFFIXES or file.name in _SOURCE_NAMES) and file.is_file()
    )


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
