"""Time a single attention or gated delta net layer. On the CPU, compare it with ggml.

quantlane's timings include RoPE and the KV cache write, or the convolution and the norms. ggml's
cover only flash attention or the recurrence.
"""

from contextlib import ExitStack
from ctypes import c_float, c_int64
from functools import partial

import numpy as np
from peers import ggml
from timing import (
    QUANTLANE,
    Workload,
    create_parser,
    create_report,
    record_workload,
    time_workloads,
)

from quantlane.arrays import asarray, zeros
from quantlane.ops.attention import PAGE_SIZE, KVCache, PageLayout, RopeCache, Variant, attend
from quantlane.ops.batch import Batch
from quantlane.ops.delta_net import DeltaNetSizes, DeltaNetWeights, delta_net

HEAD_CONFIGS = {
    "smollm2": (9, 3, 64),
    "1b": (32, 8, 64),
    "8b": (32, 8, 128),
    "30b-a3b": (32, 4, 128),
}
ATTENTION_STEPS = [(1, 128), (1, 4096), (512, 0), (512, 4096)]  # (query length, cached tokens)
WORKING_SET_BYTES = 128 << 20  # decode working set, chosen to exceed the caches

rng = np.random.default_rng(0)


def sample_normal(*shape):
    return rng.standard_normal(shape, np.float32)


def build_attention_case(device, head_count, kv_head_count, head_dim, token_count, position):
    """Return quantlane's steps, the arguments of the ggml graph, and the FLOPs per step."""
    context = position + token_count
    scale = head_dim**-0.5
    layout = PageLayout.from_format("F16", head_dim, head_dim)
    page_count = -(-context // PAGE_SIZE)
    copy_count = (
        min(WORKING_SET_BYTES // (4 * page_count * kv_head_count * layout.word_count), 64)
        if token_count == 1
        else 1
    )
    page_table = asarray(np.arange(page_count, dtype=np.int32)[:, None], device=device)
    caches = [
        KVCache(layout.allocate_pages(page_count, kv_head_count, device), page_table, layout)
        for _ in range(copy_count)
    ]
    page_contents = (
        sample_normal(page_count, kv_head_count, 2 * layout.word_count)
        .astype(np.float16)
        .view(np.uint32)
    )
    for cache in caches:
        cache.pages.fill_from(page_contents)
    q, k, v = (
        asarray(sample_normal(token_count, n, head_dim), device=device)
        for n in (head_count, kv_head_count, kv_head_count)
    )
    rope_cache = RopeCache(
        asarray(sample_normal(context, 2, head_dim // 2) * 0.7, device=device), True
    )
    step = partial(attend, q, k, v, Batch.of([(token_count, position, 0)], device))
    steps = [partial(step, cache, Variant(), scale=scale, rope=rope_cache) for cache in caches]

    def build_graph(create_tensor, keys, values, queries, mask):
        return create_tensor(
            "flash_attn_ext", queries, keys, values, mask, *map(c_float, (scale, 0, 0))
        )

    kv_operand = ggml.create_operand(sample_normal(kv_head_count, context, head_dim), np.float16)
    mask = np.where(np.tri(token_count, context, position), 0, -np.inf)
    shared_operands = [
        ggml.create_operand(sample_normal(head_count, token_count, head_dim)),
        ggml.create_operand(mask, np.float16),
    ]
    flops = 4 * head_count * head_dim * token_count * (position + (token_count + 1) / 2)
    return (
        steps,
        (
            build_graph,
            [kv_operand, kv_operand],
            shared_operands,
            (token_count, head_count, head_dim),
        ),
        flops,
    )


def build_delta_net_case(device, head_count, token_count, head_dim=128):
    sizes = DeltaNetSizes(head_count, head_count, head_dim, head_dim)
    weights = (
        sample_normal(sizes.channel_count, 4),
        -abs(sample_normal(head_count)),
        sample_normal(head_count),
        sample_normal(head_dim),
    )
    layer = DeltaNetWeights(sizes, *weights, 1e-6, device)
    widths = sizes.channel_count, head_count * head_dim, head_count, head_count
    inputs = [asarray(sample_normal(token_count, width), device=device) for width in widths]
    states = zeros((64 if token_count == 1 else 1, *sizes.state_shape), np.float32, device)
    steps = [
        partial(
            delta_net, *inputs, layer, Batch.of([(token_count, 0, state_index)], device), states
        )
        for state_index in range(len(states))
    ]

    def build_graph(create_tensor, state, *operands):
        return create_tensor("gated_delta_net", *operands, state, c_int64(1))

    gate_values = rng.random((token_count, head_count, 1), np.float32)
    shared_operands = [
        ggml.create_operand(x)
        for x in (
            *sample_normal(3, token_count, head_count, head_dim) / head_dim**0.5,
            -gate_values,
            gate_values,
        )
    ]
    state = ggml.create_operand(sample_normal(head_count, head_dim, head_dim))
    return (
        steps,
        (build_graph, [state], shared_operands, (token_count, head_count, head_dim)),
        6 * token_count * head_count * head_dim**2,
    )


def main():
    parser = create_parser(__doc__, device="cpu", threads=2)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    options = parser.parse_args()
    report = create_report("mixers", options)
    device = report.device
    cases = {
        f"attention {name} n={token_count} after {context_length}": partial(
            build_attention_case, device, *head_config, token_count, context_length
        )
        for name, head_config in HEAD_CONFIGS.items()
        for token_count, context_length in ATTENTION_STEPS
    } | {f"delta-net 0.8b n={n}": partial(build_delta_net_case, device, 16, n) for n in (1, 512)}

    for name in (name for name in cases if options.only in name):
        steps, graph_arguments, flops = cases[name]()
        with ExitStack() as stack:
            workloads = {QUANTLANE: record_workload(device, steps)}
            if not device.target.is_gpu:
                graph = ggml.Graph(*graph_arguments, copies=len(steps), threads=options.threads)
                workloads["ggml"] = Workload(stack.enter_context(graph).run, len(steps))
            seconds_by_library = time_workloads(workloads)
        report.add_case(
            name,
            seconds_by_library,
            group=name.split()[0],
            **{"GFLOP/s": flops / seconds_by_library[QUANTLANE] / 1e9},
        )
    report.print_table()


if __name__ == "__main__":
    main()
