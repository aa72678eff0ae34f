"""Compare `linear` and `expert_linear` with ggml. Timings include activation quantization.

On the CPU, runs are interleaved with ggml's. On a GPU, the baseline is peers/h100_matmul.json,
which applies only to an H100.

Vulkan is slower than CUDA mainly because of barriers: a CUDA kernel can prefetch its weights while
the previous kernel is still running, whereas on Vulkan even an empty kernel pays for a barrier and
each mat-vec fills and drains the memory pipeline. A compute-only queue, barriers without access
masks, and other workgroup and tile shapes gain a few percent at most.
"""

import math
from contextlib import ExitStack
from functools import partial

import numpy as np
from hardware_limits import measure_int8_peak
from timing import (
    QUANTLANE,
    Workload,
    create_parser,
    create_report,
    load_h100_baseline,
    record_workload,
    time_workloads,
)

import quantlane as ql
from quantlane.arrays import copy_array, empty
from quantlane.formats import get_format
from quantlane.ops.bandwidth import get_working_set_bytes, measure_read_bandwidth

FLOAT_FORMATS = ("F16", "BF16", "F32")
EXPERT_FORMATS = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ3_S", "IQ2_XXS", "MXFP4"]
TOP_K = 8  # experts per token
rng = np.random.default_rng(0)


def generate_blocks(format, shape):
    """Return random blocks whose scales keep every decoded weight finite and normal."""
    block_format = get_format(format)
    block_count = min(math.prod(shape) // block_format.block_size, 1 << 18)
    if format in FLOAT_FORMATS:
        blocks = ql.quantize(rng.standard_normal(block_count, np.float32) / 50, format).to_bytes()
    else:
        blocks = rng.integers(0, 256, (block_count, block_format.block_bytes), np.uint8)
        for field_name, offset, nbytes in block_format.fields:
            if field_name in ("d", "m", "dmin"):
                blocks[:, offset + 1] = 0x14
            elif field_name == "e" or (format == "NVFP4" and field_name == "scales"):
                blocks[:, offset : offset + nbytes] = 0x78 if field_name == "e" else 0x30
        if format == "IQ1_M":
            blocks[:, -1] = blocks[:, -1] & 0x0F | 0x10
    return np.resize(
        blocks, (*shape[:-1], shape[-1] // block_format.block_size * block_format.block_bytes)
    )


def create_weight_copies(data, format, shape, device, copy_count):
    source_weight = ql.QuantizedTensor.from_bytes(data, format, shape, device)
    buffers = [
        empty(source_weight.words.shape, np.uint32, device, persistent=True)
        for _ in range(copy_count - 1)
    ]
    for words in buffers:
        copy_array(source_weight.words, words)
    device.synchronize()
    return [source_weight, *(ql.QuantizedTensor(words, format, shape) for words in buffers)]


def benchmark_shape(report, options, format, shape):
    """Time one weight shape, [M, K] or [E, M, K], at every token count."""
    device = report.device
    data = generate_blocks(format, shape)
    has_experts = len(shape) == 3
    is_gpu = device.target.is_gpu
    shape_label = "x".join(map(str, shape))
    if is_gpu:
        max_copy_count = 16 if has_experts else 64
    else:
        max_copy_count = math.ceil(get_working_set_bytes(device) / data.nbytes)
    weights = create_weight_copies(data, format, shape, device, max_copy_count)
    for token_count in options.tokens:
        if is_gpu:
            copy_count = max_copy_count if has_experts or token_count <= 64 else 8
        else:
            copy_count = max_copy_count if token_count <= (1 if has_experts else 8) else 1
        x = rng.standard_normal((token_count, shape[-1]), np.float32)
        arguments = [x]
        operation = ql.linear
        read_bytes = data.nbytes
        if has_experts:
            expert_ids = (
                rng.random((token_count, shape[0])).argsort(axis=1)[:, :TOP_K].astype(np.int32)
            )
            arguments = [x, expert_ids]
            operation = ql.expert_linear
            read_bytes = data.nbytes * len(np.unique(expert_ids)) // shape[0]
        device_arguments = [ql.asarray(argument, device) for argument in arguments]
        steps = [
            partial(operation, device_arguments[0], w, *device_arguments[1:])
            for w in weights[:copy_count]
        ]
        workloads = {QUANTLANE: record_workload(device, steps)}
        with ExitStack() as stack:
            if not is_gpu:
                from peers import ggml

                build_graph = ggml.mul_mat_id if has_experts else ggml.mul_mat
                graph = build_graph(
                    data, format, *arguments, copies=copy_count, threads=options.threads
                )
                workloads["ggml"] = Workload(stack.enter_context(graph).run, copy_count)
            seconds_by_library = time_workloads(
                workloads, round_count=options.rounds, interval_seconds=0.01 if is_gpu else 0.05
            )
        seconds_by_library |= load_h100_seconds(device, f"{shape_label} n={token_count}", format)
        operation_count = 2 * token_count * (TOP_K if has_experts else 1) * math.prod(shape[-2:])
        throughputs = {
            "GB/s": read_bytes / seconds_by_library[QUANTLANE] / 1e9,
            "GOP/s": operation_count / seconds_by_library[QUANTLANE] / 1e9,
        }
        group = f"{shape_label} n={token_count}" + (" floats" if format in FLOAT_FORMATS else "")
        report.add_case(
            f"{format} {shape_label} n={token_count}",
            seconds_by_library,
            group=group,
            **throughputs,
        )


def load_h100_seconds(device, case, format):
    load_table = partial(load_h100_baseline, device, "h100_matmul.json")
    baselines = {
        "ggml-cuda": load_table("microseconds").get(case, {}).get(format),
        "dense cuBLAS f16": load_table("dense f16 by cuBLAS").get(case),
    }
    return {
        peer: duration_microseconds / 1e6
        for peer, duration_microseconds in baselines.items()
        if duration_microseconds
    }


def main():
    parser = create_parser(__doc__, device="cpu", threads=2, tokens=[1, 256], rounds=3, save=False)
    parser.add_argument("--formats", nargs="+", help="default: all, or a common subset for experts")
    parser.add_argument("--shapes", nargs="+", default=["4096x4096"], help="MxK, or ExMxK")
    options = parser.parse_args()
    report = create_report("matmul", options)
    device = report.device
    for shape_label in options.shapes:
        shape = tuple(map(int, shape_label.split("x")))
        default_formats = (
            EXPERT_FORMATS
            if len(shape) == 3
            else [name for name in ql.list_formats() if name != "F32"]
        )
        for format in options.formats or default_formats:
            benchmark_shape(report, options, format, shape)
    report.hardware_limits = {"read GB/s": measure_read_bandwidth(device) / 1e9}
    if not device.target.is_gpu:
        report.hardware_limits["int8 GOP/s"] = measure_int8_peak(device) / 1e9
    report.finish(options.save)
    print({name: round(value) for name, value in report.hardware_limits.items()})


if __name__ == "__main__":
    main()
