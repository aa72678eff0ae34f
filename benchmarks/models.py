"""Compare load time, prefill and decode with llama.cpp on the CPU, in interleaved runs.

python benchmarks/models.py model.gguf ... [--depths 0 4096]

quantlane runs its engine loop, so its timings include sampling. llama.cpp is fed random tokens, as
in llama-bench.
"""

import time
from functools import partial
from pathlib import Path

from peers.llama import Llama
from synthetic_model import get_model_path
from timing import Report, create_parser, measure_interleaved

import quantlane as ql
from quantlane.api.benchmark import ThroughputBenchmark


def time_loading(load_model):
    start_time = time.perf_counter()
    model = load_model()
    elapsed_seconds = time.perf_counter() - start_time
    if isinstance(model, Llama):
        model.close()
    return elapsed_seconds


def measure_seconds(measure_speed, token_count):
    return token_count / measure_speed(token_count)


def benchmark_model(path, options, report):
    path = Path(path)
    context = max(options.depths) + max(options.prompt, options.generate + 1)
    load_quantlane = partial(ql.load_model, path, "cpu", context)
    load_peer = partial(Llama, path, threads=options.threads, context=context, repack_weights=True)
    timers = [partial(time_loading, load_model) for load_model in (load_quantlane, load_peer)]
    measure_interleaved(*timers, 1)  # warms the page and kernel caches
    report.add_case(f"{path.stem} load", measure_interleaved(*timers, options.rounds), group="load")

    model = load_quantlane()
    with load_peer() as peer:
        for depth in options.depths:
            benchmark = ThroughputBenchmark(model, depth)
            for phase, token_count, measure_speed, time_peer in [
                ("prompt", options.prompt, benchmark.measure_prefill_speed, peer.time_prompt),
                (
                    "generation",
                    options.generate,
                    benchmark.measure_decode_speed,
                    peer.time_generation,
                ),
            ]:
                if not token_count:
                    continue
                warmup_token_count = token_count if phase == "prompt" else 2
                measure_speed(warmup_token_count)
                time_peer(warmup_token_count, depth)
                timers = (
                    partial(measure_seconds, measure_speed, token_count),
                    partial(time_peer, token_count, depth),
                )
                elapsed_seconds = measure_interleaved(*timers, options.rounds)
                speeds = {
                    f"{name} tokens/s": token_count / duration
                    for name, duration in elapsed_seconds.items()
                }
                case = f"{path.stem} {phase} of {token_count} after {depth}"
                report.add_case(case, elapsed_seconds, group=f"{phase} after {depth}", **speeds)


def main():
    parser = create_parser(__doc__, depths=[0, 4096], rounds=3, threads=2, save=False)
    parser.add_argument("models", type=get_model_path, nargs="+", help="files, or synthetic models")
    parser.add_argument("--prompt", type=int, default=512, help="prompt length; 0 skips prefill")
    parser.add_argument("--generate", type=int, default=64, help="output length; 0 skips decode")
    options = parser.parse_args()
    ql.set_num_threads(options.threads)
    report = Report("models", "cpu", options.threads)
    for path in options.models:
        benchmark_model(path, options, report)
    report.finish(options.save)


if __name__ == "__main__":
    main()
