"""Measure the overhead of a LoRA on all projections, relative to the base model."""

import re
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np
from synthetic_model import get_model_path
from timing import QUANTLANE, Report, create_parser

import quantlane as ql
from quantlane.api.benchmark import ThroughputBenchmark
from quantlane.loading import open_model

DEFAULTS = {"rank": 16, "tokens": 64, "batch": 16, "prompt": 512, "rounds": 5}
PROJECTION_PATTERN = re.compile(
    r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)|ssm_out)\.weight"
)


def write_adapter(file, rank, path):
    writer = gguf.GGUFWriter(path, file.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    rng = np.random.default_rng(0)
    for tensor_name in filter(PROJECTION_PATTERN.fullmatch, file.tensors):
        row_count, column_count = file.tensors[tensor_name].shape
        for suffix, shape in ("a", (rank, column_count)), ("b", (row_count, rank)):
            writer.add_tensor(
                f"{tensor_name}.lora_{suffix}", rng.normal(0, 0.01, shape).astype("f2")
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def benchmark_model(report, model_name, options):
    with (
        open_model(str(get_model_path(model_name))) as file,
        tempfile.TemporaryDirectory() as directory,
    ):
        adapter_path = write_adapter(file, options.rank, Path(directory, "adapter.gguf"))
        model = ql.load_model(file, report.device, 1024, adapters={"lora": adapter_path})
    benchmark = ThroughputBenchmark(model)
    for case, sequence_count, prompt_length, output_length, speed_index in [
        ("generation", 1, 1, options.tokens, 1),
        (f"generation, {options.batch} at once", options.batch, 1, options.tokens // 4, 1),
        ("prompt", 1, options.prompt, 0, 0),
    ]:
        # Interleave the LoRA and base runs to equalize machine load. Round 0 compiles kernels.
        samples = [
            [
                benchmark.measure_batch_speeds(
                    sequence_count, prompt_length, output_length, adapter=adapter
                )[speed_index]
                for adapter in ("lora", None)
            ]
            for _ in range(1 + options.rounds)
        ]
        lora_speed, base_speed = map(statistics.median, zip(*samples[1:]))
        metrics = {"tokens/s": lora_speed, "% lost": 100 * (1 - lora_speed / base_speed)}
        seconds_per_token = {QUANTLANE: 1 / lora_speed, "no adapter": 1 / base_speed}
        report.add_case(f"{Path(model_name).name} {case}", seconds_per_token, group=case, **metrics)


def main():
    parser = create_parser(__doc__, device="cpu", save=False, **DEFAULTS)
    parser.add_argument("models", nargs="*", default=["1b", "8b"], help="synthetic or real model")
    options = parser.parse_args()
    report = Report("adapters", options.device)
    for model_name in options.models:
        benchmark_model(report, model_name, options)
    report.finish(options.save)


if __name__ == "__main__":
    main()
