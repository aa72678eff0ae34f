"""`quantlane convert`: convert and quantize safetensors or GGUF weights to a GGUF file."""

import math
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantlane.cli.options import DeviceName, Force, ModelName, ThreadCount
from quantlane.cli.outputs import unwind_on_sigterm, validate_output_argument
from quantlane.cli.prompts import normalize_text, read_text
from quantlane.cli.terminal import escape_unprintable, print_table
from quantlane.devices import set_num_threads
from quantlane.errors import format_size
from quantlane.files import open_gguf
from quantlane.files.hub import locate_original
from quantlane.files.hub_address import parse_hub_address
from quantlane.paths import expand_user_path
from quantlane.quantizing import convert as conversion
from quantlane.quantizing.mixes import parse_mix_name


def convert(
    model: ModelName,
    output: Annotated[
        Path | None,
        Argument(metavar="OUTPUT", help="The file to write. [default: NAME-FORMAT.gguf]"),
    ] = None,
    format: Annotated[
        str, Option(help=f"The quantization mix: {', '.join(conversion.FORMATS)}.")
    ] = "Q8_0",
    imatrix: Annotated[
        Path | None,
        Option(metavar="FILE", help="An importance matrix from quantlane or llama.cpp."),
    ] = None,
    calibration: Annotated[
        str | None,
        Option(metavar="TEXT_FILE", help="Calibrate rounding and bit allocation on this text."),
    ] = None,
    bits: Annotated[
        float | None, Option(help="The target bits per weight. Requires --calibration.")
    ] = None,
    tensor: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN=FORMAT", help="Override the format of matching tensors. Repeatable."
        ),
    ] = None,
    pure: Annotated[bool, Option("--pure", help="Use one format for all matrices.")] = False,
    lora: Annotated[
        str | None,
        Option(metavar="PATH", help="A LoRA adapter to merge: PEFT directory or GGUF file."),
    ] = None,
    device: DeviceName = "auto",
    threads: ThreadCount = None,
    force: Force = False,
) -> None:
    """Convert a model to a GGUF file that is compatible with llama.cpp."""
    parse_mix_name(format)
    if invalid_overrides := [override for override in tensor or [] if "=" not in override]:
        raise ValueError(
            f"--tensor is {invalid_overrides[0]!r}, expected PATTERN=FORMAT, such as ffn_down=Q6_K"
        )
    format_label = f"{bits:g}bpw" if bits else format.upper()
    output = output or Path(f"{_get_model_basename(model)}-{format_label}.gguf")
    validate_output_argument(output, force, model, imatrix, calibration, lora)
    if threads:
        set_num_threads(threads)
    calibration_text = None if calibration is None else normalize_text(read_text(calibration))
    source_path = locate_original(model)
    with unwind_on_sigterm():
        output_path = conversion.convert(
            source_path,
            output,
            format,
            sys.stderr.isatty(),
            lora,
            imatrix=imatrix,
            calibration=calibration_text,
            bits=bits,
            tensors=dict(override.rpartition("=")[::2] for override in tensor or []),
            pure=pure,
            device=device,
            force=force,
        )
    _print_conversion_report(output_path)


def _get_model_basename(model: str) -> str:
    """Return the name of the model's file, directory or repository, without a tag or URL query."""
    if not expand_user_path(model).exists() and (address := parse_hub_address(model)):
        model = address.tag if address.tag.endswith(".gguf") else address.repository
    return expand_user_path(model).resolve().name.removesuffix(".gguf")


def _print_conversion_report(output_path: Path) -> None:
    """Print the formats used for each tensor role, the file size and the bits per weight."""
    format_counts_by_role = defaultdict[str, Counter[str]](Counter)
    file_bytes = output_path.stat().st_size
    with open_gguf(output_path) as file:
        for name, tensor in file.tensors.items():
            if len(tensor.shape) > 1:
                tensor_role = re.sub(r"^blk\.\d+\.|\.weight$", "", name)
                format_counts_by_role[tensor_role][tensor.format] += 1
        parameter_count = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
    rows = []
    for tensor_role, format_counts in format_counts_by_role.items():
        labels = [f"{tensor_count} x {name}" for name, tensor_count in format_counts.most_common()]
        rows.append((tensor_role, ", ".join(labels)))
    print_table(rows)
    size_summary = (
        f"{format_size(file_bytes)}, {8 * file_bytes / parameter_count:.2f} bits per weight"
    )
    print(f"wrote {escape_unprintable(output_path)} ({size_summary})")
