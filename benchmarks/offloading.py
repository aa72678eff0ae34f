"""Measure throughput under `max_memory`: CPU offloading on a GPU, or disk offloading on the CPU.

python benchmarks/offloading.py 30b-a3b=4,8,12,16,20 8b=2,3,4,5,6 --device cuda
python benchmarks/offloading.py ibm-granite/granite-3.1-1b-a400m-instruct=0.66 --prompts 512

Limits are in GiB. Peak memory is the driver's figure on a GPU, and the process's RSS on the CPU.
"""

import gc
import statistics
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from synthetic_model import get_model_path
from timing import LLAMA_CPP, QUANTLANE, Report, create_parser, load_h100_baseline

import quantlane as ql
from quantlane.api.benchmark import ThroughputBenchmark

OUTPUT_LENGTH = 64
GIB = 1 << 30
STORY_MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@contextmanager
def track_peak_memory(device):
    """Yield a one-element list that tracks the peak memory use in bytes."""
    gc.collect()
    device.pool.clear()
    initial_free_bytes = device.free_memory()
    process = psutil.Process()
    peak_bytes = [0]
    stop_event = threading.Event()

    def poll_memory():
        while not stop_event.wait(0.01):
            if device.target.is_gpu:
                used_bytes = initial_free_bytes - device.free_memory()
            else:
                used_bytes = process.memory_info().rss
            peak_bytes[0] = max(peak_bytes[0], used_bytes)

    polling_thread = threading.Thread(target=poll_memory)
    polling_thread.start()
    try:
        yield peak_bytes
    finally:
        stop_event.set()
        polling_thread.join()


def build_cases(model, prompt_lengths):
    """Return a timing function per case.

    Decode uses a chat prompt if possible, because real text routes to experts less uniformly than
    random tokens do.
    """
    benchmark = ThroughputBenchmark(model)
    cases = {
        f"prompt of {n}": lambda n=n: benchmark.measure_prefill_speed(n) for n in prompt_lengths
    }
    if "tokenizer.chat_template" not in model.metadata:
        return cases | {"generation": lambda: benchmark.measure_decode_speed(OUTPUT_LENGTH)}
    seeds = iter(range(1000))

    def measure_chat_speed():
        generation = model.chat(
            STORY_MESSAGES, 2 * OUTPUT_LENGTH, temperature=0.8, seed=next(seeds)
        )
        return generation.result().usage.generation_speed

    return cases | {"generation": measure_chat_speed}


def benchmark_model(report, model_name, limit_gib, options):
    device = report.device
    path = get_model_path(model_name)
    context = max(options.prompts) + 1
    with track_peak_memory(device) as peak_bytes:
        start_time = time.perf_counter()
        model = ql.load_model(path, device, max(context, 4096), max_memory=limit_gib * GIB)
        load_seconds = time.perf_counter() - start_time
        print(f"{model_name} at {limit_gib}: {dict(model.placement)} in {load_seconds:.1f} s")
        limited_cases = build_cases(model, options.prompts)
        for measure_speed in limited_cases.values():
            measure_speed()
    unlimited_cases = {}
    if not device.target.is_gpu:
        unlimited_cases = build_cases(ql.load_model(path, device), options.prompts)
    warmup_round_count = 1 if unlimited_cases else 0
    baselines = load_h100_baseline(device, "h100_offloading.json", "tokens/s")
    baseline = baselines.get(f"{model_name} at {limit_gib:g}", {})
    for case, measure_speed in limited_cases.items():
        timers = {QUANTLANE: measure_speed}
        if unlimited_cases:
            timers["no cap"] = unlimited_cases[case]
        samples = [
            [timer() for timer in timers.values()]
            for _ in range(options.rounds + warmup_round_count)
        ]
        speeds = dict(zip(timers, map(statistics.median, zip(*samples[warmup_round_count:]))))
        speeds |= {LLAMA_CPP: baseline[case]} if case in baseline else {}
        metrics = {
            "tokens/s": speeds[QUANTLANE],
            "cap MiB": limit_gib * 1024,
            "peak MiB": peak_bytes[0] / 2**20,
        }
        seconds_per_token = {label: 1 / speed for label, speed in speeds.items()}
        report.add_case(
            f"{Path(model_name).name} {case}",
            seconds_per_token,
            group=f"{limit_gib:g} GiB",
            **metrics,
        )


def main():
    parser = create_parser(__doc__, device="cpu", prompts=[64, 512, 4096], rounds=3, save=False)
    parser.add_argument("models", nargs="+", metavar="MODEL=LIMIT,LIMIT")
    options = parser.parse_args()
    report = Report("offloading", options.device)
    for model_name, _, limits in (argument.rpartition("=") for argument in options.models):
        for limit_gib in map(float, limits.split(",")):
            benchmark_model(report, model_name, limit_gib, options)
    report.finish(options.save)


if __name__ == "__main__":
    main()
