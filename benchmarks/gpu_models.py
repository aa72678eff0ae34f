"""Measure prefill and decode throughput of synthetic models on a GPU, through the engine loop.

The baseline is llama-bench's result in peers/h100_models.json, which applies only to an H100.
Decode is also reported as the percentage of memory bandwidth spent reading weights and KV cache.

Decode is bandwidth-bound within a matmul and latency-bound between kernels. A layer takes six
dependent launches in the 8b, seven in the 30b-a3b, and ten in GLM-4.7-Flash (for only 40 MB). The
memory bus is idle during attention and its split-KV merge, and experts cannot be fetched before the
router has run. Two alternatives measured slower: prefetching the next launch's weights into L2, and
smaller workgroups that let the next launch start early.
"""

import statistics
import time
from functools import partial

from synthetic_model import MODEL_DIRECTORY, get_model_path
from timing import LLAMA_CPP, QUANTLANE, Report, create_parser, load_h100_baseline

import quantlane as ql
from quantlane.api.benchmark import ThroughputBenchmark, warm_up_device
from quantlane.devices import get_device
from quantlane.models.families import plan_model
from quantlane.ops.bandwidth import measure_read_bandwidth

PROMPT_LENGTH = 512
OUTPUT_LENGTH = 128
BANDWIDTH_KEY = "read GB/s"


def benchmark_model(report, model_name, options):
    device = report.device
    path = get_model_path(model_name, options.model_directory)
    table_name = "tokens/s on Vulkan" if device.name.startswith("vulkan") else "tokens/s"
    baseline = load_h100_baseline(device, "h100_models.json", table_name).get(model_name, {})
    context = max(options.depths) + PROMPT_LENGTH + 1
    ql.load_model(path, device, context).logits([0])  # warms the page and kernel caches
    start_time = time.perf_counter()
    model = ql.load_model(path, device, context)
    report.add_case(
        f"{model_name} loading", {QUANTLANE: time.perf_counter() - start_time}, group="loading"
    )
    with ql.open_gguf(path) as file:
        decoder, weights = plan_model(file, get_device("cpu"))
    for depth in options.depths:
        cache_bytes = decoder.get_state_spec(context).get_step_bytes(depth + OUTPUT_LENGTH // 2)
        step_bytes = weights.step_bytes + cache_bytes
        benchmark = ThroughputBenchmark(model, depth)
        for phase, measure_speed, token_count in (
            ("prompt", benchmark.measure_prefill_speed, PROMPT_LENGTH),
            ("generation", benchmark.measure_decode_speed, OUTPUT_LENGTH),
        ):
            case = f"{phase} after {depth}"
            warm_up_device(partial(measure_speed, token_count), device)
            measure_speed(token_count)  # the second run may still grow the KV cache
            speed = statistics.median(measure_speed(token_count) for _ in range(options.rounds))
            seconds_per_token = {QUANTLANE: 1 / speed} | (
                {LLAMA_CPP: 1 / baseline[case]} if case in baseline else {}
            )
            metrics = {"tokens/s": speed}
            if phase == "generation":
                metrics["% of bandwidth"] = (
                    100 * speed * step_bytes / 1e9 / report.hardware_limits[BANDWIDTH_KEY]
                )
            report.add_case(f"{model_name} {case}", seconds_per_token, group=case, **metrics)


def main():
    parser = create_parser(
        __doc__,
        device="cuda",
        depths=[0, 4096],
        rounds=7,
        model_directory=MODEL_DIRECTORY,
        save=False,
    )
    parser.add_argument("models", nargs="*", default=["1b", "8b", "30b-a3b"])
    options = parser.parse_args()
    report = Report("models", options.device)
    report.hardware_limits[BANDWIDTH_KEY] = measure_read_bandwidth(report.device) / 1e9
    for model_name in options.models:
        benchmark_model(report, model_name, options)
    report.finish(options.save)


if __name__ == "__main__":
    main()
