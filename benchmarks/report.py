"""Regenerate the tables and charts of the README and the manual from the files in results/.

A table is written between `<!-- KIND RESULT... -->` and `<!-- end -->`. KIND is a key of
TABLE_FORMATTERS, and each RESULT is the name of a file in results/, without `.json`.
"""

import json
import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from timing import LLAMA_CPP, QUANTLANE, RESULTS_DIRECTORY

from quantlane.devices.cpu.host import INSTRUCTION_SETS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MATMUL_TOKEN_COUNTS = {1, 16, 256, 512}  # the columns of the per-format tables
# The rows of the per-format tables. The reported means still cover all formats.
COMMON_FORMATS = ["F16", "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "IQ4_XS", "MXFP4", "Q3_K"]
COMMON_FORMATS += ["IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_XS", "IQ2_XXS", "IQ1_S"]
# Regular expressions that turn the case names in results/ into the manual's labels, in order.
LABEL_REPLACEMENTS = {
    r"synthetic-|-instruct|\.gguf|torch\.": "",
    r"prompt of (\d+)": r"prefill, \1 tokens",
    r"\bprompt\b": "prefill",
    r"\bgeneration\b": "decode",
    r"after (\d+)": r"at depth \1",
    r"batch of (\d+)|(\d+) at once": r"batch \1\2",
    r"a step that checks (\d+)": r"verify \1, all rejected",
    r"a (compiled )?token of": r"\1decode step,",
    r"empty cache": "cold kernel cache",
    r"full cache": "warm kernel cache",
    r"^1 threads": "1 thread",
}


class Headline(NamedTuple):
    label: str
    result_name: str
    models: tuple[str, ...]  # the README table shows models[0]; the chart shows all models
    prefill_case: str | None = "prompt after 0"
    decode_case: str = "generation after 0"


GPU_MODELS = ("8b", "30b-a3b")
HEADLINES = [
    Headline("batch 1", "models-cuda", GPU_MODELS),
    Headline("batch 64", "batches-cuda", GPU_MODELS, None, "batch of 64"),
    Headline(
        "32,768-token context",
        "models-cuda",
        GPU_MODELS,
        "prompt after 32768",
        "generation after 32768",
    ),
    Headline(
        "CPU offloading, 4 GiB VRAM", "offloading-cuda", ("30b-a3b",), "prompt of 512", "generation"
    ),
    Headline("Vulkan", "models-vulkan", GPU_MODELS),
    Headline(
        "two CPU cores",
        "models-cpu",
        ("synthetic-1b",),
        "prompt of 512 after 0",
        "generation of 32 after 0",
    ),
]


@cache
def load_result(name):
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text()) | {"name": name}


def get_backend(result):
    backend = result["name"].rpartition("-")[2]
    return {"vulkan": "Vulkan", "webgpu": "WebGPU", "opencl": "OpenCL"}.get(
        backend, backend.upper()
    )


def get_microseconds(case):
    return case["microseconds"][QUANTLANE]


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def format_label(case_name):
    for pattern, replacement in LABEL_REPLACEMENTS.items():
        case_name = re.sub(pattern, replacement, case_name)
    return case_name


def format_speedup(case, peer):
    return f"{case['ratios'][peer]:.2f}x" if peer in case["ratios"] else ""


def format_with_speedup(value, case, peer=None):
    """Format `value` and, in parentheses, the speedup over `peer` (default: the first peer)."""
    ratio = case["ratios"].get(peer or next(iter(case["ratios"]), None))
    return format_number(value) + (f" ({ratio:.2f}x)" if ratio else "")


def format_method(result):
    """Format the command and hardware of `result` as a list item."""
    if "device" not in result:
        return f"- `{result['command']}`"
    is_cpu = result["device"].endswith(tuple(f"({name})" for name in INSTRUCTION_SETS))
    details = [result["processor"], result["device"]] if is_cpu else [result["device"]]
    if thread_count := result["threads"]:
        details.append(f"{thread_count} thread{'s' * (thread_count > 1)}")
    for name, value in result.get("ceilings", {}).items():
        quantity, unit = name.split()
        details.append(f"peak {quantity} {format_number(value)} {unit}")
    return f"- `{result['command']}` ({', '.join(details)})"


def format_table(headings, rows, results=()):
    """Format a Markdown table, followed by the command and hardware of each of `results`."""
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([table, "", *map(format_method, results)]).strip()


def iter_cases(results):
    """Yield (label, case) pairs. With several results, the label starts with the backend."""
    for result in results:
        prefix = f"{get_backend(result)}: " if len(results) > 1 else ""
        for case in result["cases"]:
            yield prefix + format_label(case["case"]), case


def get_headline_row(headline, model):
    """Return a label and the [prefill, decode] cases. A phase that is not measured is None."""
    cases = load_result(headline.result_name)["cases"]
    compared_cases = {case["case"]: case for case in cases if LLAMA_CPP in case["ratios"]}
    names = headline.prefill_case, headline.decode_case
    label = f"{format_label(model)}, {headline.label}"
    return label, [name and compared_cases[f"{model} {name}"] for name in names]


def format_headline_table():
    def format_cell(case):
        if case is None:
            return ""
        speedup = f"**{case['ratios'][LLAMA_CPP]:.1f}x**"
        # Absolute speeds on a shared CPU are not reproducible, so those cases have only a ratio.
        return f"{format_number(case['tokens/s'])} ({speedup})" if "tokens/s" in case else speedup

    rows = []
    for headline in HEADLINES:
        label, cases = get_headline_row(headline, headline.models[0])
        rows.append([label, *map(format_cell, cases)])
    return format_table(["tokens/s on an H100 (speedup over llama.cpp)", "prefill", "decode"], rows)


def format_gpu_model_table(*results):
    """Format one row per model and context depth, from gpu_models.py."""
    has_several_backends = len(set(map(get_backend, results))) > 1
    rows = []
    for result in results:
        cases = {case["case"]: case for case in result["cases"]}
        for name, decode in cases.items():
            if not (match := re.fullmatch(r"(\S+) generation after (\d+)", name)):
                continue
            model, depth = match.groups()
            prefill = cases[f"{model} prompt after {depth}"]
            load_seconds = get_microseconds(cases[f"{model} loading"]) / 1e6
            rows.append(
                [
                    f"{get_backend(result)}: {model}" if has_several_backends else model,
                    f"{int(depth):,}",
                    format_with_speedup(prefill["tokens/s"], prefill),
                    format_with_speedup(decode["tokens/s"], decode),
                    f"{decode['% of bandwidth']:.0f}%",
                    f"{load_seconds:.1f} s" if depth == "0" else "",
                ]
            )
    headings = ["model", "depth", "prefill tokens/s", "decode tokens/s", "bandwidth", "load time"]
    return format_table(headings, rows, results)


def format_cpu_model_table(*results):
    """Format one row of speedups per model, from models.py."""
    speedups = {}
    for result in results:
        for case in result["cases"]:
            model = format_label(case["case"].split()[0])
            speedups.setdefault(model, {})[case["group"]] = f"{case['ratios'][LLAMA_CPP]:.1f}x"
    groups = list(dict.fromkeys(group for row in speedups.values() for group in row))
    rows = [[model, *(row.get(group, "") for group in groups)] for model, row in speedups.items()]
    return format_table(["speedup over llama.cpp", *map(format_label, groups)], rows, results)


def format_throughput_table(*results):
    """Format tokens/s and the speedup over the baseline, for each case that reports tokens/s."""
    rows = [
        [label, format_with_speedup(case["tokens/s"], case)]
        for label, case in iter_cases(results)
        if "tokens/s" in case
    ]
    return format_table(["case", "tokens/s"], rows, results)


def format_offloading_table(*results):
    """Format the cases of offloading.py that have a baseline."""
    rows = [
        [
            label,
            f"{case['cap MiB']:,.0f} / {case['peak MiB']:,.0f}",
            format_with_speedup(case["tokens/s"], case),
        ]
        for label, case in iter_cases(results)
        if case["ratios"]
    ]
    return format_table(["case", "limit / peak MiB", "tokens/s"], rows, results)


def format_speculation_table(*results):
    rows = [
        [
            label,
            f"{case['accepted']}/{case['drafted']}" if case["drafted"] else "",
            format_with_speedup(1e6 / get_microseconds(case), case),
        ]
        for label, case in iter_cases(results)
    ]
    return format_table(["case", "accepted/drafted", "tokens/s"], rows, results)


def format_serving_table(*results):
    def format_latencies(case, prefix=""):
        return [
            " / ".join(format_number(case[f"{prefix}{name} {unit}"]) for unit in ("ms", "p99 ms"))
            for name in ("first token", "between tokens")
        ]

    rows = []
    for label, case in iter_cases(results):
        rows.append([label, format_with_speedup(case["tokens/s"], case), *format_latencies(case)])
        if peer_speed := case.get("llama-server tokens/s"):
            latencies = format_latencies(case, "llama-server ")
            rows.append(["llama-server, same load", format_number(peer_speed), *latencies])
    headings = [
        "model, clients x (in + out)",
        "tokens/s",
        "TTFT ms, p50 / p99",
        "ITL ms, p50 / p99",
    ]
    return format_table(headings, rows, results)


def format_scaling_table(result):
    headings = {
        "prompt tokens/s": "prefill tokens/s",
        "int8 loop GOP/s": "int8 peak GOP/s",
        "% of the loop's scaling": "% of int8 scaling",
        "generated tokens/s": "decode tokens/s",
        "read GB/s": "peak GB/s",
        "% of reading": "% of bandwidth",
    }
    rows = [
        [label, *(format_number(case[key]) for key in headings)]
        for label, case in iter_cases([result])
    ]
    return format_table(["", *headings.values()], rows, [result])


def format_duration(duration_microseconds):
    for unit, scale in ("s", 1e6), ("ms", 1e3):
        if duration_microseconds >= scale:
            return f"{format_number(duration_microseconds / scale)} {unit}"
    return f"{format_number(duration_microseconds)} µs"


def format_latency_table(*results):
    """Format times, with one speedup column per peer. Skip cases that lack every peer."""
    cases = list(iter_cases(results))
    peers = list(dict.fromkeys(peer for _, case in cases for peer in case["ratios"]))
    peers = [peer for peer in peers if peer != "best library"]
    rows = [
        [label, format_duration(get_microseconds(case)), *(format_speedup(case, p) for p in peers)]
        for label, case in cases
        if case["ratios"] or not peers
    ]
    return format_table(["case", "time", *(f"vs {peer}" for peer in peers)], rows, results)


def format_pytorch_table(*results):
    rows = []
    for label, case in iter_cases(results):
        comparisons = [f"{format_speedup(case, peer)} {peer}" for peer in case["ratios"]]
        if memory_percent := case.get(f"{QUANTLANE} memory, % of file"):
            peer_percent = case["transformers memory, % of file"]
            comparisons.append(
                f"peak memory {memory_percent:.0f}% of the file vs {peer_percent:.0f}%"
            )
        rows.append([label, format_duration(get_microseconds(case)), ", ".join(comparisons)])
    return format_table(["case", "time", "speedup over baselines"], rows, results)


def format_matmul_table(result):
    """Format one row per format and one column per token count, for the first weight shape."""
    shape = result["cases"][0]["case"].split()[1]
    peer = "ggml" if get_backend(result) == "CPU" else "ggml-cuda"
    cells = {}
    mean_cells = {}
    for case in result["cases"]:
        format, case_shape, column = case["case"].split()
        if case_shape != shape or int(column.removeprefix("n=")) not in MATMUL_TOKEN_COUNTS:
            continue
        unit = "GB/s" if column == "n=1" else "µs"
        value = case["GB/s"] if unit == "GB/s" else get_microseconds(case)
        cells.setdefault(format, []).append(format_with_speedup(value, case, peer))
        mean = result["geometric_means"][f"{shape} {column}"][peer]
        mean_cells[f"{column}, {unit}"] = f"**{mean:.2f}x**"
    rows = [[format, *cells[format]] for format in COMMON_FORMATS if format in cells]
    rows.append(["**mean of all block formats**", *mean_cells.values()])
    return format_table([shape, *mean_cells], rows, [result])


def format_accuracy_table(*results):
    rows = [
        [
            format_label(row["case"]).replace(" from ", " vs "),
            f"{row[QUANTLANE]:.3g}",
            f"{row[LLAMA_CPP]:.3g}",
        ]
        for result in results
        for row in result["rows"]
    ]
    heading = f"KL divergence over {results[0]['rows'][0]['tokens']} tokens"
    return format_table([heading, QUANTLANE, LLAMA_CPP], rows, results)


def iter_quantization_rows(results):
    """Yield (label, quantlane's row, llama-quantize's row) for each model and mix."""
    rows = [row for result in results for row in result["rows"]]
    baselines = {
        (row["model"], row["mix"]): row for row in rows if row["made by"] == "llama-quantize"
    }
    for row in rows:
        if row["made by"] != "llama-quantize":
            yield f"{row['model']} {row['mix']}", row, baselines[row["model"], row["mix"]]


def format_quantization_quality_table(*results):
    def format_kl(row):
        return f"{row['KL']:.4f} ± {row['KL error']:.4f}"

    rows = [
        [label, f"{row['bytes'] / 1e6:.1f}", format_kl(row), format_kl(baseline)]
        for label, row, baseline in iter_quantization_rows(results)
    ]
    headings = ["file", "MB", "KL, `--calibration`", "KL, llama-quantize"]
    return format_table(headings, rows, [{"command": result["command"]} for result in results])


def format_quantization_speed_table(result):
    rows = [
        [
            label,
            format_number(row["seconds"]),
            format_number(baseline["seconds"]),
            f"{baseline['seconds'] / row['seconds']:.1f}x",
        ]
        for label, row, baseline in iter_quantization_rows([result])
    ]
    return format_table(["file", "quantlane, s", "llama-quantize, s", "speedup"], rows, [result])


def format_encoder_table(result):
    """Format one row per format, without and with an importance matrix."""
    cells = {}
    for case in result["cases"]:
        mean_error = case["% of ggml's error"]
        row = cells.setdefault(case["case"].split()[0], [])
        row += f"{mean_error:.0f}% ({case['% at worst']:.0f}%)", f"{case['ratios']['ggml']:.1f}x"
    headings = ["format", "error", "speedup", "error with imatrix", "speedup with imatrix"]
    rows = [[format, *cells[format]] for format in COMMON_FORMATS if format in cells]
    return format_table(headings, rows, [result])


TABLE_FORMATTERS = {
    "headline": format_headline_table,
    "gpu-models": format_gpu_model_table,
    "cpu-models": format_cpu_model_table,
    "throughput": format_throughput_table,
    "offloading": format_offloading_table,
    "speculation": format_speculation_table,
    "serving": format_serving_table,
    "scaling": format_scaling_table,
    "latency": format_latency_table,
    "pytorch": format_pytorch_table,
    "matmul": format_matmul_table,
    "accuracy": format_accuracy_table,
    "quantization-quality": format_quantization_quality_table,
    "quantization-speed": format_quantization_speed_table,
    "encoders": format_encoder_table,
}


def regenerate_tables(text):
    def replace_table(match):
        table_type, *result_names = match[1].split()
        table = TABLE_FORMATTERS[table_type](*map(load_result, result_names))
        return f"<!-- {match[1]} -->\n{table}\n<!-- end -->"

    return re.sub(r"<!-- ([^>]+) -->\n.*?<!-- end -->", replace_table, text, flags=re.DOTALL)


@contextmanager
def create_chart(path, panel_count, height=2.8, **options):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "quantlane", "font.size": 8}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    options |= {"figsize": (10, height), "layout": "constrained"}
    figure, panels = plt.subplots(1, panel_count, **options)
    yield panels
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def set_log_ticks(panel, format):
    panel.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    panel.yaxis.set_major_formatter(format)
    panel.yaxis.set_minor_formatter("")


def draw_speedups(panels):
    rows = [
        get_headline_row(headline, model) for headline in HEADLINES for model in headline.models
    ]
    for i, (phase, color) in enumerate([("prefill", "#1f6fb2"), ("decode", "#e08a1e")]):
        ratios = {y: cases[i]["ratios"][LLAMA_CPP] for y, (_, cases) in enumerate(rows) if cases[i]}
        bars = panels[i].barh(list(ratios), ratios.values(), color=color)
        panels[i].bar_label(bars, fmt="%.1fx", padding=2)
        panels[i].axvline(1, color="black", linewidth=0.8, linestyle="--")
        panels[i].set(title=phase, xlabel="speedup over llama.cpp")
    panels[0].set_yticks(range(len(rows)), [label for label, _ in rows])
    panels[0].invert_yaxis()


def draw_offloading(panels):
    all_cases = load_result("offloading-cuda")["cases"]
    for panel, phase in zip(panels, ("generation", "prompt of 512", "prompt of 4096")):
        for model in "30b-a3b", "8b":
            cases = [case for case in all_cases if case["case"] == f"{model} {phase}"]
            points = [(case["cap MiB"] / 1024, case["tokens/s"]) for case in cases]
            [line] = panel.semilogy(*zip(*points), ".-", label=model)
            color = line.get_color()
            for (limit_gib, speed), case in zip(points, cases):
                if ratio := case["ratios"].get(LLAMA_CPP):
                    panel.plot(limit_gib, speed / ratio, "x", color=color, label=LLAMA_CPP)
        panel.set(title=format_label(phase), xlabel="max_memory, GiB")
        set_log_ticks(panel, "{x:,.0f}")
    panels[0].set_ylabel("tokens/s")
    panels[0].legend(frameon=False)


def main():
    for page in ROOT / "README.md", *DOCS.glob("*performance.md"):
        page.write_text(regenerate_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    with create_chart(DOCS / "speed.svg", 2, 3.4, sharex=True, sharey=True) as panels:
        draw_speedups(panels)
    with create_chart(DOCS / "offloading.svg", 3) as panels:
        draw_offloading(panels)


if __name__ == "__main__":
    main()
