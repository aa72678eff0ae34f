"""Selection of the attention kernel and of its split-KV configuration."""

from collections.abc import Callable

from quantlane.lang import ceil_div
from quantlane.ops.attention.cache import PAGE_SIZE
from quantlane.ops.attention.cpu import decode as cpu_decode
from quantlane.ops.attention.cpu import prefill as cpu_prefill
from quantlane.ops.attention.cpu import short_sequences
from quantlane.ops.attention.gpu import decode as gpu_decode
from quantlane.ops.attention.gpu import matrix_tiles, tensor_cores
from quantlane.ops.attention.gpu import prefill as gpu_prefill
from quantlane.ops.attention.params import AttentionParams, SplitKV
from quantlane.ops.attention.variant import UNBOUNDED_WINDOW

# Lower and upper bound of `SplitKV.max_splits`. The lower bound reserves splits for a long sequence
# in a batch of short sequences.
_GPU_SPLIT_BOUNDS = 4, 64


def select_backend(
    params: AttentionParams, needs_merge: bool
) -> tuple[Callable[[AttentionParams], None], SplitKV | None]:
    target = params.device.target
    batch = params.batch
    kv_head_count = params.kv_head_count
    is_sparse = params.variant.selection is not None  # each token attends to different keys
    if not target.is_gpu:
        if not needs_merge and short_sequences.is_supported(params):
            return short_sequences.launch_short_attention, None
        queries_per_sequence = len(params.q) * params.head_shape.group_size // len(batch.sequences)
        if not batch.is_decode and 2 * queries_per_sequence > cpu_prefill.get_panel_width(target):
            return (cpu_decode.launch_decode if is_sparse else cpu_prefill.launch_prefill), None
        # The split depends only on the sequence's own length, so results are batch-invariant.
        max_splits = ceil_div(cpu_prefill.TARGET_TASK_COUNT, kv_head_count)
        return cpu_decode.launch_decode, SplitKV(
            max_splits, target_splits=UNBOUNDED_WINDOW >> 8, min_blocks_per_split=2
        )

    if not is_sparse and matrix_tiles.select_plan(params):
        return matrix_tiles.launch_prefill, None
    use_tensor_cores = not is_sparse and tensor_cores.select_plan(params) is not None
    if not batch.is_decode:
        launch = tensor_cores.launch_attention if use_tensor_cores else gpu_prefill.launch_prefill
        return launch, None
    backend = tensor_cores if use_tensor_cores else gpu_decode
    min_splits, max_splits = _GPU_SPLIT_BOUNDS
    workgroup_count = backend.get_target_workgroup_count(params)
    target_splits = min(max(workgroup_count // (len(params.q) * kv_head_count), 1), max_splits)
    # A workgroup processes its KV blocks serially, and with large heads a page is several blocks,
    # so splits are measured in blocks instead of pages.
    block_kv = PAGE_SIZE if use_tensor_cores else gpu_decode.select_plan(params).block_kv
    launch = tensor_cores.launch_attention if use_tensor_cores else gpu_decode.launch_decode
    return launch, SplitKV(max(target_splits, min_splits), target_splits, block_kv=block_kv)
