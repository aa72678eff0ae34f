"""Shared benchmark utilities: flag parsing, interleaved timing and reports.

options = create_parser(__doc__, device="cpu", threads=2, save=False).parse_args()
report = create_report("linear", options)
seconds = time_workloads({
    "quantlane": record_workload(device, [partial(step, w) for w in weight_copies]),
    "ggml": Workload(graph.run, graph.copies),
})
report.add_case("Q4_K n=1", seconds, group="mat-vec")
report.finish(options.save)
"""

import argparse
import json
import platform
import re
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from quantlane.api.benchmark import warm_up_device
from quantlane.devices import Device, get_device, set_num_threads

QUANTLANE = "quantlane"
LLAMA_CPP = "llama.cpp"
RESULTS_DIRECTORY = Path(__file__).parent / "results"
# With a shorter pause, one library's spin-waiting threads slow down the next measurement.
PAUSE_SECONDS = 0.15
_BURST_SECONDS = 0.002  # GPU work per synchronization, to amortize its overhead

_HELP = {
    "save": "save to benchmarks/results, optionally under NAME",
    "model_directory": "directory for the synthetic models",
}

Step = Callable[[], object]


def create_parser(description: str, **defaults: Any) -> argparse.ArgumentParser:
    """Return a parser with one flag per keyword, typed by its default value.

    A default of False makes a boolean flag, and a list makes a flag with several values.
    """
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    for name, default in defaults.items():
        if name == "save":
            argument_options = {"nargs": "?", "const": True, "metavar": "NAME"}
        elif default is False:
            argument_options = {"action": "store_true"}
        elif isinstance(default, list):
            argument_options = {"type": type(default[0]), "nargs": "+"}
        else:
            argument_options = {"type": type(default)}
        flag = "--" + name.replace("_", "-")
        parser.add_argument(
            flag, dest=name, default=default, help=_HELP.get(name), **argument_options
        )
    return parser


class Workload(NamedTuple):
    run: Step
    operation_count: int = 1  # operations per call of `run`
    synchronize: Step | None = None  # required if `run` is asynchronous


def wrap_calls(steps: Sequence[Step]) -> Workload:
    """Wrap eager calls, including their Python overhead. Each step should have separate inputs."""

    def run_steps() -> None:
        for step in steps:
            step()

    return Workload(run_steps, len(steps))


def record_workload(device: Device, steps: Sequence[Step]) -> Workload:
    """Record all `steps` into one graph, the equivalent of a ggml graph or a CUDA graph."""
    with device.record() as graph:
        for step in steps:
            step()
    synchronize = device.synchronize if device.target.is_gpu else None
    workload = Workload(lambda retained_steps=steps: graph.replay(), len(steps), synchronize)
    if device.warmup_seconds:
        warm_up_device(partial(_time_runs, workload, 1), device)
    return workload


def capture_torch_graph(steps: Sequence[Step]) -> Workload:
    """Capture PyTorch's CUDA `steps` in one CUDA graph."""
    import torch

    wrap_calls(steps).run()  # lazy library initialization cannot be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wrap_calls(steps).run()
    return Workload(lambda retained_steps=steps: graph.replay(), len(steps), torch.cuda.synchronize)


def time_workloads(
    workloads: Mapping[str, Workload], *, round_count: int = 3, interval_seconds: float = 0.05
) -> dict[str, float]:
    """Return each workload's median seconds per operation, running the workloads round-robin.

    Each workload runs for about `interval_seconds` per round. The first run of an interval wakes
    threads and warms caches, so it is discarded unless it takes over four intervals.
    """
    samples: dict[str, list[float]] = {name: [] for name in workloads}
    for workload in workloads.values():
        _time_runs(workload, 1)  # warm-up: compiles the kernels
    for _ in range(round_count):
        for name, workload in workloads.items():
            if workload.synchronize is None:
                time.sleep(PAUSE_SECONDS)
            samples[name].append(
                _measure_interval(workload, interval_seconds) / workload.operation_count
            )
    return {name: statistics.median(times) for name, times in samples.items()}


def _measure_interval(workload: Workload, seconds: float) -> float:
    first_run_seconds = _time_runs(workload, 1)
    if first_run_seconds > 4 * seconds:
        return first_run_seconds
    run_count = max(1, int(_BURST_SECONDS / first_run_seconds)) if workload.synchronize else 1
    deadline = time.perf_counter() + seconds
    times = [_time_runs(workload, run_count)]
    while time.perf_counter() < deadline:
        times.append(_time_runs(workload, run_count))
    return statistics.median(times)


def _time_runs(workload: Workload, run_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(run_count):
        workload.run()
    if workload.synchronize:
        workload.synchronize()
    return (time.perf_counter() - start_time) / run_count


def measure_interleaved(measure_quantlane, measure_peer, round_count):
    """Call two measurement functions alternately, and return the median result of each."""
    samples = {QUANTLANE: [], LLAMA_CPP: []}
    for _ in range(round_count):
        for name, measure_sample in (QUANTLANE, measure_quantlane), (LLAMA_CPP, measure_peer):
            time.sleep(PAUSE_SECONDS)
            samples[name].append(measure_sample())
    return {name: statistics.median(times) for name, times in samples.items()}


def load_h100_baseline(device: Device, file_name: str, table_name: str) -> dict[str, Any]:
    """Return a stored baseline table from `peers/`, or {} unless `device` is an H100."""
    if "H100" not in device.description:
        return {}
    return json.loads((Path(__file__).parent / "peers" / file_name).read_text())[table_name]


def get_command_line() -> str:
    """Return this process's command line, with paths reduced to file names."""
    script, *arguments = (Path(x).name if Path(x).exists() else x for x in sys.argv)
    return shlex.join(["python", f"benchmarks/{script}", *arguments])


def save_result(name: str, record: object) -> None:
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


def get_processor_name() -> str:
    try:
        match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    except OSError:
        match = None
    return match[1] if match else platform.processor() or platform.machine()


class Report:
    """Timings of each case by library. A ratio above 1 means that quantlane is faster."""

    def __init__(
        self, name: str, device: str | Device = "cpu", thread_count: int | None = None
    ) -> None:
        self.name = name
        self.device = get_device(device)
        self.thread_count = thread_count
        self.cases: list[dict[str, Any]] = []
        self.hardware_limits: dict[str, float] = {}  # hardware limits, measured in the same run

    def add_case(
        self, case: str, seconds: Mapping[str, float], *, group: str = "", **metrics: float
    ) -> None:
        """Add a case. `metrics` are extra columns such as GB/s; means are computed per `group`."""
        microseconds_by_library = {name: round(value * 1e6, 3) for name, value in seconds.items()}
        ratios = {name: seconds[name] / seconds[QUANTLANE] for name in seconds if name != QUANTLANE}
        self.cases.append(
            {
                "case": case,
                "group": group,
                "microseconds": microseconds_by_library,
                "ratios": ratios,
                **metrics,
            }
        )

    def compute_means(self) -> dict[str, dict[str, float]]:
        """Return the geometric mean of the speedup over each peer, per group."""
        ratios: dict[str, dict[str, list[float]]] = {}
        for case in self.cases:
            for peer, ratio in case["ratios"].items():
                ratios.setdefault(case["group"], {}).setdefault(peer, []).append(ratio)
        return {
            group: {peer: statistics.geometric_mean(values) for peer, values in peers.items()}
            for group, peers in ratios.items()
        }

    def print_table(self) -> None:
        peers = list(dict.fromkeys(peer for case in self.cases for peer in case["ratios"]))
        metric_names = list(dict.fromkeys(key for case in self.cases for key in list(case)[4:]))
        thread_label = f", {self.thread_count} threads" if self.thread_count else ""
        table = Table("case", title=f"{self.name} on {self.device.description}{thread_label}")
        table.caption = "microseconds (quantlane's speedup)"
        for heading in (QUANTLANE, *metric_names, *peers):
            table.add_column(heading, justify="right")
        means = self.compute_means()
        for group in dict.fromkeys(case["group"] for case in self.cases):
            for case in (case for case in self.cases if case["group"] == group):
                microseconds_by_library = case["microseconds"]
                ratios = case["ratios"]
                table.add_row(
                    case["case"],
                    f"{microseconds_by_library[QUANTLANE]:,.1f}",
                    *(f"{case[key]:,.1f}" if key in case else "" for key in metric_names),
                    *(
                        f"{microseconds_by_library[p]:,.1f} ({ratios[p]:.2f})"
                        if p in ratios
                        else ""
                        for p in peers
                    ),
                )
            if mean := means.get(group):
                cells = [f"({mean[peer]:.2f})" if peer in mean else "" for peer in peers]
                blanks = [""] * (1 + len(metric_names))
                table.add_row(f"{group} geometric mean".strip(), *blanks, *cells, style="bold")
            table.add_section()
        Console(width=None if sys.stdout.isatty() else 200, markup=False).print(table)

    def _save(self, name: str) -> None:
        """Write `<name>-<backend>.json`, overwriting the previous result."""
        record = {
            "command": get_command_line(),
            "device": self.device.description,
            "processor": get_processor_name(),
            "threads": self.thread_count,
            "ceilings": self.hardware_limits,
            "geometric_means": self.compute_means(),
            "cases": self.cases,
        }
        rounded_record = json.loads(
            json.dumps(record), parse_float=lambda text: round(float(text), 3)
        )
        save_result(f"{name}-{self.device.name.partition(':')[0]}", rounded_record)

    def finish(self, save: str | bool) -> None:
        self.print_table()
        if save:
            self._save(self.name if save is True else save)


def create_report(name: str, options: argparse.Namespace) -> Report:
    """Apply `--threads` and return a report, which records the thread count only on the CPU."""
    set_num_threads(options.threads)
    device = get_device(options.device)
    return Report(name, device, None if device.target.is_gpu else options.threads)
