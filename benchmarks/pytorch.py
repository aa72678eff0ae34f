"""Compare quantlane.torch with the existing ways to run GGUF weights in PyTorch.

layer     a Q4_K layer in bf16, against diffusers' dequantize-then-multiply
calls     host overhead of one warm call
threads   packed matmuls alternating with torch's, on torch's thread pool and on a second one (CPU)
model     peak memory and decode speed, against transformers' `gguf_file=` loading (CPU)
compiled  decode under torch.compile with a static cache, against quantlane's engine (CUDA)
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

import gguf
import numpy as np
import synthetic_model
import torch
from timing import PAUSE_SECONDS, QUANTLANE, Workload, create_parser, create_report, time_workloads

import quantlane as ql
import quantlane.torch as qt
from quantlane.api.benchmark import ThroughputBenchmark

Q4_K = gguf.GGMLQuantizationType.Q4_K
PROMPT_LENGTH = 8
OUTPUT_LENGTH = 10
CPU_BENCHMARKS = ["model", "layer", "calls", "threads"]
CUDA_BENCHMARKS = ["layer", "calls", "compiled"]


def generate_weight(row_count, column_count, device):
    """Return random Q4_K bytes and the QuantizedTensor that holds them."""
    blocks = synthetic_model.generate_blocks(Q4_K, np.random.default_rng(0))
    data = np.resize(blocks, (row_count, column_count // 256 * 144))
    return data, ql.QuantizedTensor.from_bytes(data, "Q4_K", (row_count, column_count), device)


def benchmark_layer(report, options):
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    device = options.device
    row_count = 12288
    column_count = 3072
    is_gpu = device != "cpu"
    dtype = torch.bfloat16 if is_gpu else torch.float32  # most CPUs only emulate bf16
    diffusers_layer = GGUFLinear(column_count, row_count, compute_dtype=dtype, device="meta")
    data = torch.from_numpy(generate_weight(row_count, column_count, "cpu")[0]).to(device)
    diffusers_layer.weight = GGUFParameter(data, quant_type=Q4_K)
    packed_layer = qt.accelerate(diffusers_layer)
    dense_layer = partial(torch.nn.functional.linear, weight=packed_layer.dequantize())
    layers = {QUANTLANE: packed_layer, "diffusers": diffusers_layer, "dense": dense_layer}
    for token_count in (512, 4096) if is_gpu else (512,):
        x = torch.randn(token_count, column_count, dtype=dtype, device=device)
        actual = packed_layer(x).float()
        expected = diffusers_layer(x).float()
        assert (actual - expected).norm() < 0.02 * expected.norm()
        synchronize = torch.cuda.synchronize if is_gpu else None
        median_seconds = time_workloads(
            {name: Workload(partial(layer, x), 1, synchronize) for name, layer in layers.items()}
        )
        report.add_case(
            f"Q4_K {row_count}x{column_count} {dtype} n={token_count}",
            median_seconds,
            group="layer",
        )


def benchmark_call_overhead(report, options):
    """Measure the host overhead per call, using a weight with negligible compute time."""
    weight = generate_weight(16, 256, options.device)[1]
    packed_layer = qt.Linear(weight)
    x = torch.randn(1, 256, device=options.device)
    steps = {
        QUANTLANE: partial(packed_layer, x),
        "ql.linear": partial(ql.linear, x, weight),
        "nn.Linear": partial(torch.nn.Linear(256, 16, bias=False, device=options.device), x),
    }
    synchronize = None if options.device == "cpu" else torch.cuda.synchronize
    median_seconds = time_workloads(
        {name: Workload(step, 1, synchronize) for name, step in steps.items()}, round_count=5
    )
    report.add_case("one warm call of qt.Linear", median_seconds, group="calls")


def benchmark_thread_sharing(report, options):
    weight = generate_weight(4096, 4096, "cpu")[1]
    dense_weight = torch.randn(512, 4096)
    packed_layer = qt.Linear(weight)
    for token_count in 1, 32:
        x = torch.randn(token_count, 4096)
        torch_matmul = partial(torch.nn.functional.linear, x, dense_weight)
        steps = {
            QUANTLANE: lambda x=x, torch_matmul=torch_matmul: (packed_layer(x), torch_matmul()),
            "two pools": lambda x=x, torch_matmul=torch_matmul: (
                ql.linear(x, weight),
                torch_matmul(),
            ),
            "quantlane only": partial(packed_layer, x),
            "torch only": torch_matmul,
        }
        median_seconds = time_workloads(
            {name: Workload(step) for name, step in steps.items()}, interval_seconds=0.15
        )
        median_seconds["separate runs"] = median_seconds.pop("quantlane only") + median_seconds.pop(
            "torch only"
        )
        report.add_case(f"alternating with torch n={token_count}", median_seconds, group="threads")


def benchmark_model(report, options):
    """Run each backend in a separate process, to isolate peak memory, and interleave them."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        path = options.model or synthetic_model.write_model("1b", Path(directory) / "1b.gguf")
        command = [sys.executable, __file__, "--model", path, "--threads", str(options.threads)]
        workers = {
            name: stack.enter_context(
                Popen([*command, "--worker", name], 0, stdin=PIPE, stdout=PIPE)
            )
            for name in (QUANTLANE, "transformers")
        }

        def request_sample(worker):
            worker.stdin.write(b"\n")
            return json.loads(worker.stdout.readline())

        samples = [
            {name: request_sample(worker) for name, worker in workers.items()} for _ in range(4)
        ]
        file_bytes = path.stat().st_size
    memory_percentages = {
        f"{name} memory, % of file": 100 * samples[-1][name]["bytes"] / file_bytes
        for name in workers
    }
    # Round 0 includes loading and compilation, so it is discarded.
    median_seconds = {
        name: np.median([sample[name]["seconds"] for sample in samples[1:]]) for name in workers
    }
    report.add_case(f"a token of {path.stem}", median_seconds, group="model", **memory_percentages)


def run_worker(backend, path):
    """For each stdin line, print the peak memory (excluding imports) and inter-token latency."""
    import resource

    import psutil
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    baseline_bytes = psutil.Process().memory_info().rss
    if backend == QUANTLANE:
        model = qt.from_pretrained(path)
    else:
        model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    for _ in sys.stdin:
        time.sleep(PAUSE_SECONDS)
        median_seconds = measure_inter_token_latency(model, OUTPUT_LENGTH)
        rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit_bytes
        print(
            json.dumps({"bytes": peak_bytes - baseline_bytes, "seconds": median_seconds}),
            flush=True,
        )


def benchmark_compiled_decode(report, options):
    """Time `generate` with a static cache, which on CUDA compiles with mode="reduce-overhead"."""
    from transformers import CompileConfig

    path = options.model or synthetic_model.get_model_path("8b")
    token_count = 128
    model = qt.from_pretrained(path, options.device, dtype=torch.bfloat16)
    static_cache_options = {
        "cache_implementation": "static",
        "compile_config": CompileConfig(fullgraph=True),
    }
    engine_benchmark = ThroughputBenchmark(ql.load_model(path, options.device, 2 * token_count))
    timers = {
        QUANTLANE: partial(measure_inter_token_latency, model, token_count, **static_cache_options),
        "uncompiled": partial(measure_inter_token_latency, model, token_count),
        "engine": lambda: 1 / engine_benchmark.measure_decode_speed(token_count),
    }
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(4)]
    median_seconds = {name: np.median([sample[name] for sample in samples[1:]]) for name in timers}
    metrics = {"tokens/s": 1 / median_seconds[QUANTLANE]}
    report.add_case(
        f"a compiled token of {Path(path).stem}", median_seconds, group="compiled", **metrics
    )


class TimestampRecorder(list):
    """A logits processor that timestamps each step.

    It is a class because transformers inspects a function's signature much more slowly.
    """

    def __call__(self, ids, scores):
        self.append(time.perf_counter())
        return scores


def measure_inter_token_latency(model, token_count, **options):
    """Return the median duration of a `generate` step, in seconds."""
    timestamps = TimestampRecorder()
    model.generate(
        torch.arange(1, 1 + PROMPT_LENGTH, device=model.device)[None],
        do_sample=False,
        min_new_tokens=token_count,
        max_new_tokens=token_count,
        logits_processor=[timestamps],
        **options,
    )
    return np.median(np.diff(timestamps))


def main():
    benchmarks = {
        "model": benchmark_model,
        "layer": benchmark_layer,
        "calls": benchmark_call_overhead,
        "threads": benchmark_thread_sharing,
        "compiled": benchmark_compiled_decode,
    }
    parser = create_parser(__doc__, device="cpu", threads=2, save=False)
    parser.add_argument("--only", nargs="+", choices=benchmarks)
    parser.add_argument("--model", type=Path, help="a llama GGUF file; default: synthetic 1b or 8b")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    ql.set_num_threads(options.threads)
    if options.worker:
        run_worker(options.worker, options.model)
        return

    report = create_report("pytorch", options)
    default_names = CPU_BENCHMARKS if options.device == "cpu" else CUDA_BENCHMARKS
    with torch.no_grad():
        for name in options.only or default_names:
            benchmarks[name](report, options)
    report.finish(options.save)


if __name__ == "__main__":
    main()
