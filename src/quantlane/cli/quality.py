"""`quantlane imatrix` and `quantlane perplexity`: evaluate a model on a text file."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantlane.cli.options import (
    AsJson,
    DeviceName,
    Force,
    LoadFlags,
    ModelName,
    ThreadCount,
)
from quantlane.cli.outputs import unwind_on_sigterm, validate_output_argument
from quantlane.cli.prompts import normalize_text, read_text
from quantlane.cli.terminal import escape_unprintable, print_table
from quantlane.devices import get_device, set_num_threads
from quantlane.engine.config import EngineConfig
from quantlane.files import locate, open_gguf
from quantlane.files.hub import locate_original
from quantlane.files.unmapped_reader import UnmappedGGUFFile
from quantlane.quantizing.chunking import tokenize_into_chunks
from quantlane.quantizing.convert import list_input_files, open_cached_conversion
from quantlane.quantizing.output import open_output
from quantlane.text import Tokenizer

TextFile = Annotated[str, Argument(metavar="TEXT_FILE", help="UTF-8; - is standard input.")]
ChunkSize = Annotated[int, Option("--context", "-c", min=4, help="Tokens per text chunk.")]
ChunkCount = Annotated[int | None, Option(min=1, help="Maximum chunks to evaluate. [default: all]")]
_METRIC_LABELS = {"kl": "mean KL", "kl_99": "99th percentile of KL", "same_top": "same top token"}


def imatrix(
    model: ModelName,
    text_file: TextFile,
    output: Annotated[Path, Argument(metavar="OUTPUT", help="The file to write.")],
    context: ChunkSize = 512,
    chunks: ChunkCount = None,
    device: DeviceName = "auto",
    threads: ThreadCount = None,
    force: Force = False,
) -> None:
    """Write an importance matrix, for `convert --imatrix` or for llama-quantize."""
    from quantlane.quantizing.imatrix import write_imatrix  # rich is slow to import

    validate_output_argument(output, force, model, text_file)
    if threads:
        set_num_threads(threads)
    text = normalize_text(read_text(text_file))
    target_device = get_device(device)
    model_path = locate_original(model)
    with (
        unwind_on_sigterm(),
        UnmappedGGUFFile(_get_original_weights(model_path)) as file,
        open_output(output, [*list_input_files(model_path), *file.paths], force) as output_file,
    ):
        token_chunks = tokenize_into_chunks(text, Tokenizer.from_gguf(file), context, chunks)
        write_imatrix(
            file,
            token_chunks,
            output_file,
            Path(text_file).name,
            target_device,
            sys.stderr.isatty(),
        )
    print(f"wrote {escape_unprintable(output)} from {token_chunks.size:,} tokens")


def perplexity(
    model: ModelName,
    text_file: TextFile,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="The reference model, such as the original safetensors."),
    ] = None,
    context: ChunkSize = 512,
    chunks: ChunkCount = None,
    as_json: AsJson = False,
    *,
    load_flags: LoadFlags,
) -> None:
    """Measure a model's perplexity on a text, and its KL divergence from a reference model."""
    from quantlane.quantizing.perplexity import measure_quality

    text = normalize_text(read_text(text_file))
    with open_gguf(_get_original_weights(locate(model))) as file:
        token_chunks = tokenize_into_chunks(text, Tokenizer.from_gguf(file), context, chunks)
        loaded_model = load_flags.load_model(file, context)
    reference_model = None
    if reference is not None:
        reference_flags = replace(load_flags, cache_format=EngineConfig.cache_format)
        with open_gguf(_get_original_weights(locate_original(reference))) as file:
            reference_model = reference_flags.load_model(file, context)
    metrics = measure_quality(loaded_model, token_chunks, reference_model, sys.stderr.isatty())
    if as_json:
        report: dict[str, object] = {"chunks": len(token_chunks), "context": context, "kl": None}
        for metric_name, (value, standard_error) in metrics.items():
            report |= {metric_name: value, f"{metric_name}_error": standard_error}
        print(json.dumps(report, indent=2))
    else:
        print_table(
            (_METRIC_LABELS.get(metric_name, metric_name), f"{value:.5g} ± {standard_error:.2g}")
            for metric_name, (value, standard_error) in metrics.items()
        )


def _get_original_weights(model_path: Path) -> Path:
    """Return a GGUF file with the model's own weights, not the Q8_0 copy that `run` uses."""
    if model_path.is_dir():
        with open_cached_conversion(model_path, sys.stderr.isatty(), lossless=True) as file:
            return file.path
    return model_path
