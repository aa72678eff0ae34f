"""Compare each format's quantizer with ggml's on real weights: weighted error and speed.

Rows are sampled from every matrix type in the model. Importance is calibrated on Python's
documentation.
"""

import time
from pydoc_data.topics import topics

import numpy as np
from peers import ggml
from timing import QUANTLANE, Report, create_parser

import quantlane as ql
from quantlane.formats import BlockFormat, get_format
from quantlane.quantizing.chunking import tokenize_into_chunks
from quantlane.quantizing.layerwise import LayerwiseModel
from quantlane.quantizing.moments import iter_layer_moments

CALIBRATION_TEXT = "\n".join(topics.values())


def iter_weight_samples(path, device, row_count):
    """Yield (weights, importance) pairs from the first, middle and last layers."""
    with ql.open_gguf(path) as file:
        chunks = tokenize_into_chunks(
            CALIBRATION_TEXT[:20000], ql.Tokenizer.from_gguf(file), 512, 4
        )
        last_layer = file.metadata[f"{file.metadata['general.architecture']}.block_count"] - 1
        layer_prefixes = tuple(
            f"blk.{layer_index}." for layer_index in (0, last_layer // 2, last_layer)
        )
        for _, layer_moments in iter_layer_moments(
            LayerwiseModel(file, device, 512), chunks, use_full_matrix=False
        ):
            for tensor_names, moments in layer_moments.items():
                for name in (
                    n for n in tensor_names if n.startswith(layer_prefixes) and "_inp" not in n
                ):
                    matrices = file.read(name).reshape(-1, *file.tensors[name].shape[-2:])
                    expert_index = moments.sample_counts.argmax()
                    column_count = matrices.shape[-1] // 256 * 256
                    weights = matrices[expert_index, :row_count, :column_count].astype(np.float32)
                    yield (
                        weights,
                        moments.compute_importance(expert_index)[:column_count].astype(np.float32),
                    )


def time_call(function, *arguments):
    start_time = time.perf_counter()
    return function(*arguments), time.perf_counter() - start_time


def compare_encoders(report, format, samples, is_weighted):
    error_percentages = []
    total_seconds = np.zeros(2)
    # warm-up: compiles the kernels
    ql.quantize(samples[0][0], format, report.device, np.ones(samples[0][0].shape[1]))
    ggml.quantize(samples[0][0][:1], format)  # initializes ggml's lookup tables
    for weights, importance in samples:
        importance = importance if is_weighted else None
        quantized_weights, quantlane_seconds = time_call(
            ql.quantize, weights, format, report.device, importance
        )
        ggml_bytes, ggml_seconds = time_call(ggml.quantize, weights, format, importance)
        errors = [
            ((ggml.dequantize(data, format, weights.shape) - weights) ** 2).sum(axis=0)
            @ (importance if is_weighted else np.ones(weights.shape[1]))
            for data in (quantized_weights.to_bytes(), ggml_bytes)
        ]
        error_percentages.append(100 * float(errors[0] / errors[1]))
        total_seconds += quantlane_seconds, ggml_seconds
    metrics = {
        "% of ggml's error": float(np.mean(error_percentages)),
        "% at worst": max(error_percentages),
    }
    total_seconds *= 1e6 / sum(weights.size for weights, _ in samples)
    group = "with importance" if is_weighted else "without"
    report.add_case(
        f"{format} {group}", dict(zip((QUANTLANE, "ggml"), total_seconds)), group=group, **metrics
    )


def main():
    block_formats = [
        name for name in ql.list_formats() if isinstance(get_format(name), BlockFormat)
    ]
    parser = create_parser(__doc__, device="cpu", save=False)
    parser.add_argument("models", nargs="+", help="GGUF files in F16")
    parser.add_argument("--formats", nargs="+", default=block_formats)
    parser.add_argument("--rows", type=int, default=256, help="rows sampled per matrix")
    options = parser.parse_args()
    report = Report("quantizers", options.device, thread_count=1)
    samples = [
        sample
        for path in options.models
        for sample in iter_weight_samples(path, report.device, options.rows)
    ]
    ql.set_num_threads(1)
    for is_weighted in False, True:
        for format in options.formats:
            compare_encoders(report, format, samples, is_weighted)
    report.finish(options.save)


if __name__ == "__main__":
    main()
