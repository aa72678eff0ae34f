"""Measure batched decode throughput through `generate_batch`, as llama-batched-bench defines it.

python benchmarks/batches.py 8b 30b-a3b --device cuda --deep 32768 --many 1000

A model is a GGUF file or the name of a synthetic model. On the CPU, runs are interleaved with
llama.cpp's. On an H100, the baseline comes from peers/h100_models.json.

On a GPU, a step of a few tokens is slower than a step of one although the weights are read once:
every workgroup stages all activations, and memory latency no longer hides the arithmetic.
"""

import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import synthetic_model
from timing import (
    LLAMA_CPP,
    QUANTLANE,
    create_parser,
    create_report,
    load_h100_baseline,
    measure_interleaved,
)

import quantlane as ql
from quantlane.api.benchmark import ThroughputBenchmark


class BatchBenchmark:
    def __init__(self, model_name, options, report):
        self.path = synthetic_model.get_model_path(model_name)
        self.model_name = Path(model_name).stem
        self.options = options
        self.report = report
        baselines = load_h100_baseline(report.device, "h100_models.json", "tokens/s")
        self.baseline = baselines.get(model_name, {})

    def load_model(self, depth=0, **load_options):
        context = depth + self.options.prompt + self.options.generate
        return ql.load_model(self.path, self.report.device, context, **load_options)

    def add_case(self, case, measure_quantlane, measure_peer=None):
        """Time and report one case. Both measurement functions return tokens/s."""
        measure_quantlane()  # compiles the kernels
        measure_quantlane()  # grows the KV cache
        if measure_peer:
            measure_peer()
            speeds = measure_interleaved(measure_quantlane, measure_peer, self.options.rounds)
        else:
            samples = [measure_quantlane() for _ in range(self.options.rounds)]
            speeds = {QUANTLANE: statistics.median(samples)}
            speeds |= {LLAMA_CPP: self.baseline[case]} if case in self.baseline else {}
        seconds_per_token = {name: 1 / speed for name, speed in speeds.items()}
        self.report.add_case(
            f"{self.model_name} {case}", seconds_per_token, **{"tokens/s": speeds[QUANTLANE]}
        )

    def run_batch_sizes(self):
        batch_sizes = self.options.sequences
        lengths = (self.options.prompt, self.options.generate)
        benchmark = ThroughputBenchmark(self.load_model(max_batch=max(batch_sizes)))

        def measure_decode_speed(batch_size, **sampling_options):
            return benchmark.measure_batch_speeds(batch_size, *lengths, **sampling_options)[1]

        for batch_size in batch_sizes:
            if self.report.device.target.is_gpu:
                self.add_case(f"batch of {batch_size}", partial(measure_decode_speed, batch_size))
                continue
            from peers.llama import Llama

            thread_count = self.report.thread_count
            context = batch_size * (sum(lengths) + 1)
            with Llama(
                self.path,
                threads=thread_count,
                context=context,
                sequence_count=batch_size,
                repack_weights=True,
            ) as peer:
                self.add_case(
                    f"batch of {batch_size}",
                    partial(measure_decode_speed, batch_size),
                    partial(peer.measure_batch_speed, *lengths),
                )
        if temperature := self.options.temperature:
            for batch_size in {batch_sizes[0], batch_sizes[-1]}:
                measure_speed = partial(measure_decode_speed, batch_size, temperature=temperature)
                self.add_case(f"batch of {batch_size}, temperature {temperature}", measure_speed)

    def run_cache_formats(self, depth):
        for cache_format in "Q8_0", "Q4_0":
            benchmark = ThroughputBenchmark(
                self.load_model(depth + 1, cache_format=cache_format), prefix_length=depth
            )
            case = f"after {depth}, {cache_format} cache"
            self.add_case(
                f"prompt {case}", partial(benchmark.measure_prefill_speed, self.options.prompt)
            )
            self.add_case(
                f"generation {case}", partial(benchmark.measure_decode_speed, self.options.generate)
            )

    def run_large_batches(self, base_prompt_count):
        """Check that time per prompt and KV cache size are independent of the prompt count."""
        model = self.load_model()
        rng = np.random.default_rng(0)
        for prompt_count, is_reported in (
            (base_prompt_count, False),
            (base_prompt_count, True),
            (10 * base_prompt_count, True),
        ):
            prompts = rng.integers(model.vocabulary_size, size=(prompt_count, 16)).tolist()
            start_time = time.perf_counter()
            model.generate_batch(prompts, 8)
            seconds_per_token = {QUANTLANE: (time.perf_counter() - start_time) / prompt_count}
            if is_reported:
                case = f"{self.model_name} per prompt, {prompt_count} x (16 + 8) tokens"
                self.report.add_case(case, seconds_per_token, pages=sum(model.stats[2:]))


def main():
    parser = create_parser(
        __doc__, device="cpu", prompt=512, generate=128, rounds=3, threads=2, save=False
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--temperature", type=float, default=0.8, help="0 skips the sampling cases")
    parser.add_argument("--deep", type=int, help="context length for the KV cache format cases")
    parser.add_argument("--many", type=int, help="prompt count for the large-batch cases")
    options = parser.parse_args()
    report = create_report("batches", options)
    benchmarks = [BatchBenchmark(model_name, options, report) for model_name in options.models]
    for benchmark in benchmarks:
        benchmark.run_batch_sizes()
    if options.deep:
        benchmarks[0].run_cache_formats(options.deep)
    if options.many:
        benchmarks[0].run_large_batches(options.many)
    report.finish(options.save)


if __name__ == "__main__":
    main()
