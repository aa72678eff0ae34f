"""Measure how throughput scales with threads, relative to int8 throughput and memory bandwidth.

The speed of a shared host drifts within seconds. Each round therefore measures every metric once,
right next to its hardware limit and for a similar duration, and the report has the medians.
"""

import statistics
import time
from pathlib import Path

from hardware_limits import measure_int8_throughput
from timing import QUANTLANE, Report, create_parser

import quantlane as ql
from quantlane.api.benchmark import ThroughputBenchmark
from quantlane.models.families import plan_model
from quantlane.ops.bandwidth import get_working_set_bytes, record_read_graphs


def main():
    parser = create_parser(__doc__, threads=[1, 4, 16], prompt=256, rounds=5, save=False)
    parser.add_argument("model", type=Path)
    options = parser.parse_args()
    report = Report("scaling")
    model = ql.load_model(options.model, "cpu", 1024)
    device = report.device
    benchmark = ThroughputBenchmark(model)
    weight_bytes = plan_model(ql.open_gguf(options.model), device)[1].step_bytes
    read_graphs, graph_bytes = record_read_graphs(
        device, max(weight_bytes, get_working_set_bytes(device))
    )

    def measure_read_speed(graph, replay_count):
        start_time = time.perf_counter()
        for _ in range(replay_count):
            graph.replay()
        return replay_count * graph_bytes / (time.perf_counter() - start_time)

    def measure_round(thread_count):
        ql.set_num_threads(thread_count)
        int8_throughput = measure_int8_throughput(device, 2048)
        prefill_speed = benchmark.measure_prefill_speed(options.prompt)
        decode_speed = benchmark.measure_decode_speed(2 + thread_count)
        return (
            int8_throughput,
            prefill_speed,
            decode_speed,
            *(measure_read_speed(graph, 1 + thread_count // 4) for graph in read_graphs),
        )

    measure_round(max(options.threads))  # warm-up: compiles the kernels
    samples_by_round = [
        [measure_round(thread_count) for thread_count in options.threads]
        for _ in range(options.rounds)
    ]
    base_ratio = None
    for thread_count, samples in zip(options.threads, zip(*samples_by_round)):
        int8_throughput, prefill_speed, decode_speed, *read_speeds = map(
            statistics.median, zip(*samples)
        )
        base_ratio = base_ratio or prefill_speed / int8_throughput
        metrics = {
            "prompt tokens/s": prefill_speed,
            "int8 loop GOP/s": int8_throughput / 1e9,
            "% of the loop's scaling": 100 * prefill_speed / int8_throughput / base_ratio,
            "generated tokens/s": decode_speed,
            "read GB/s": max(read_speeds) / 1e9,
            "% of reading": 100 * decode_speed * weight_bytes / max(read_speeds),
        }
        report.add_case(f"{thread_count} threads", {QUANTLANE: 1 / decode_speed}, **metrics)
    report.finish(options.save)


if __name__ == "__main__":
    main()
