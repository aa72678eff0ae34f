"""`quantlane bench`: prefill and decode throughput, reported like llama-bench."""

import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Annotated, Any

from typer import Option

from quantlane.api.benchmark import ThroughputBenchmark, warm_up_device
from quantlane.cli.options import AsJson, LoadFlags, ModelName
from quantlane.cli.terminal import escape_unprintable, print_table
from quantlane.devices import Device
from quantlane.devices.registry import get_cpu_device
from quantlane.loading import open_model
from quantlane.models.families import plan_model
from quantlane.ops.bandwidth import measure_read_bandwidth


def bench(
    model: ModelName,
    prompt: Annotated[int, Option("--prompt", "-p", min=0, help="Prompt tokens to prefill.")] = 512,
    generate: Annotated[int, Option("--generate", "-n", min=0, help="Tokens to generate.")] = 128,
    depth: Annotated[
        list[int] | None,
        Option("--depth", "-d", min=0, help="Tokens already in the KV cache. Repeatable."),
    ] = None,
    batch: Annotated[
        list[int] | None,
        Option("--batch", "-b", min=1, help="Batch sizes to measure, such as 1 4 16 64."),
    ] = None,
    repetitions: Annotated[int, Option("--repetitions", "-r", min=1, help="Runs per test.")] = 5,
    as_json: AsJson = False,
    *,
    load_flags: LoadFlags,
) -> None:
    """Measure prefill and decode throughput, and memory bandwidth utilization."""
    if not prompt and not generate:
        raise ValueError("--prompt and --generate are both 0, expected at least one to be positive")
    depths = depth or [0]
    batch_sizes = batch or []
    load_flags.max_batch = max([load_flags.max_batch, *batch_sizes])
    max_sequence_length = max(prompt, 1) + generate if batch_sizes else max(prompt, generate + 1)
    with open_model(model) as file:
        loaded_model = load_flags.load_model(file, max(depths) + max_sequence_length)
        decoder, weights = plan_model(file, get_cpu_device())
    state_sizes = decoder.get_state_spec(loaded_model.context, load_flags.cache_format.upper())
    device = loaded_model.device
    bandwidth = measure_read_bandwidth(device)
    results = []
    for context_depth, sequence_count in product(depths, batch_sizes or [0]):
        benchmark = ThroughputBenchmark(loaded_model, context_depth)
        run_benchmark = partial(_measure_throughput, benchmark, sequence_count, prompt, generate)
        phase_samples = zip(*_collect_samples(run_benchmark, device, repetitions))
        for phase, token_count, samples in zip(("pp", "tg"), (prompt, generate), phase_samples):
            result = _summarize_samples(phase, token_count, context_depth, sequence_count, samples)
            if phase == "tg" and not sequence_count:
                state_bytes = state_sizes.get_step_bytes(context_depth + generate // 2)
                step_bytes = weights.step_bytes + state_bytes
                achieved_bandwidth = step_bytes * result["tokens_per_second"]
                result |= {
                    "bytes_per_second": achieved_bandwidth,
                    "share": achieved_bandwidth / bandwidth,
                }
            if token_count:
                results.append(result)
    report = {
        "model": model,
        "device": device.name,
        "description": device.description,
        "threads": None if device.target.is_gpu else get_cpu_device().thread_pool.thread_count,
        "memory_bandwidth": bandwidth,
        "tests": results,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)


def expand_batch_arguments(arguments: list[str]) -> list[str]:
    """Rewrite `bench --batch 1 4` as `bench --batch 1 --batch 4`: options cannot be variadic."""
    expanded_arguments: list[str] = []
    for argument in arguments:
        follows_batch_size = expanded_arguments[-2:-1] in (["--batch"], ["-b"])
        if follows_batch_size and argument.isdecimal() and expanded_arguments[0] == "bench":
            expanded_arguments.append("--batch")
        expanded_arguments.append(argument)
    return expanded_arguments


def _measure_throughput(
    benchmark: ThroughputBenchmark,
    sequence_count: int,
    prompt_token_count: int,
    generated_token_count: int,
) -> tuple[float, float]:
    if sequence_count:
        return benchmark.measure_batch_speeds(
            sequence_count, max(prompt_token_count, 1), generated_token_count
        )
    prefill_speed = prompt_token_count and benchmark.measure_prefill_speed(prompt_token_count)
    decode_speed = generated_token_count and benchmark.measure_decode_speed(generated_token_count)
    return prefill_speed, decode_speed


def _collect_samples[T](
    run_benchmark: Callable[[], T], device: Device, repetition_count: int
) -> list[T]:
    """Return `repetition_count` samples, discarding any run that compiled a kernel."""
    warm_up_device(run_benchmark, device)
    results: list[T] = []
    while len(results) < repetition_count:
        kernel_count = len(device.kernels)
        result = run_benchmark()
        if len(device.kernels) == kernel_count:
            results.append(result)
    return results


def _summarize_samples(
    phase: str,
    token_count: int,
    depth: int,
    sequence_count: int,
    throughput_samples: Sequence[float],
) -> dict[str, Any]:
    test_name = (
        f"{phase}{token_count}"
        + f" x {sequence_count}" * bool(sequence_count)
        + f" @ d{depth}" * bool(depth)
    )
    return {
        "test": test_name,
        "tokens": token_count,
        "depth": depth,
        "sequences": sequence_count or 1,
        "tokens_per_second": statistics.mean(throughput_samples),
        "deviation": statistics.stdev(throughput_samples) if len(throughput_samples) > 1 else 0.0,
    }


def _print_report(report: dict[str, Any]) -> None:
    threads_suffix = f", threads: {report['threads']}" if report["threads"] else ""
    title = f"{report['model']} on {report['device']}, {report['description']}{threads_suffix}"
    print(escape_unprintable(title))
    print(f"memory read bandwidth: {report['memory_bandwidth'] / 1e9:.1f} GB/s\n")
    rows = []
    for result in report["tests"]:
        rows.append(
            [result["test"], f"{result['tokens_per_second']:.1f} +- {result['deviation']:.1f}"]
        )
        if "share" in result:
            rows[-1] += f"{result['bytes_per_second'] / 1e9:.1f}", f"{result['share']:.0%}"
    print_table(rows, "test", "tokens/s", "GB/s", "of bandwidth")
