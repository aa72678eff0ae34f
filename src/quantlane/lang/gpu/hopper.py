"""Hopper (sm_90) wgmma instructions. All four warps of a warpgroup must call each function."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from quantlane.lang.gpu.ptx import emit_ptx, get_address
from quantlane.lang.memory import Pointer
from quantlane.lang.types import Type, bf16
from quantlane.lang.values import Value, Variable


class SharedMatrixLayout(NamedTuple):
    """The shared-memory layout of wgmma's B operand, in panels of eight rows.

    If `is_swizzled`, a row has 128 bytes, its 16-byte chunks are stored at index `chunk ^ row % 8`,
    and the matrix is aligned to 1024 bytes. Otherwise a row has 16 bytes.
    """

    element_type: Type = bf16
    is_swizzled: bool = True
    is_transposed: bool = False  # rows are contiguous along N instead of K
    stride_byte_offset: int = 1024  # bytes between panels that are eight rows apart
    leading_byte_offset: int = 16  # bytes between consecutive panels of the same rows


def start_wgmma(
    accumulators: Sequence[Variable],
    base_pointer: Pointer,
    k_steps: Sequence[tuple[Sequence[Value], int]],
    layout: SharedMatrixLayout = SharedMatrixLayout(),  # noqa: B008
    *,
    zero_initialize: bool = False,
) -> None:
    """Issue `accumulators[64, n] += a[64, 16] @ b[n, 16].T` for each K step, as one commit group.

    Each of `k_steps` is the fragment `a` and the element offset of `b` from `base_pointer`. Each
    warp holds 16 rows of `a` and of `accumulators`, in the layout of `mma`. `b` must have been
    written by `start_async_copy`: plain stores would require a proxy fence, which waits for all
    in-flight loads.
    """
    accumulator_count = len(accumulators)
    element_type = layout.element_type
    a_fragments = [
        [register if isinstance(register, Variable) else Variable(register) for register in a]
        for a, _ in k_steps
    ]
    for a in a_fragments:
        _fence_registers(a)
    emit_ptx("wgmma.fence.sync.aligned;", volatile=True)
    descriptor = (get_address(base_pointer) >> 4 & 0x3FFF) + (layout.leading_byte_offset >> 4 << 16)
    descriptor_high = layout.is_swizzled << 30 | layout.stride_byte_offset >> 4
    # Emit one asm statement: NVRTC is slow on each statement that lists all the accumulators.
    assembly = ""
    for step_index, (_, b_offset) in enumerate(k_steps):
        a_start = accumulator_count + 1 + 4 * step_index
        assembly += (
            f"{{ .reg .b32 low; add.u32 low, %{accumulator_count}, {b_offset // 8}; "
            f".reg .b64 b; mov.b64 b, {{low, {descriptor_high:#x}}}; "
            f"wgmma.mma_async.sync.aligned.m64n{2 * accumulator_count}k16"
            f".f32.{element_type}.{element_type} {_format_operand_list(0, accumulator_count)}, "
            f"{_format_operand_list(a_start, a_start + 4)}, b, "
            f"{int(step_index > 0 or not zero_initialize)}, 1, 1, {int(layout.is_transposed)}; }}"
        )
    emit_ptx(
        assembly, descriptor, *chain(*a_fragments), inout_variables=accumulators, volatile=True
    )
    emit_ptx("wgmma.commit_group.sync.aligned;", volatile=True)


def finish_wgmma(accumulators: Sequence[Variable], max_pending_groups: int = 0) -> None:
    """Wait for all but the last `max_pending_groups` groups, before arithmetic on `accumulators`.

    `accumulators` must not belong to a group that may still be pending.
    """
    emit_ptx(
        f"wgmma.wait_group.sync.aligned {max_pending_groups};",
        inout_variables=accumulators,
        volatile=True,
    )


def wait_for_wgmma(accumulators: Sequence[Variable], max_pending_groups: int = 0) -> None:
    """Wait for all but the last `max_pending_groups` groups.

    `accumulators` may be read only after a call with `max_pending_groups=0`.
    """
    emit_ptx(f"wgmma.wait_group.sync.aligned {max_pending_groups};", volatile=True)
    if not max_pending_groups:
        # ptxas 13 hoists an f16 conversion above the wait, unless another op produces its input.
        add_zero_assembly = " ".join(
            f"add.f32 %{i}, %{i}, 0f00000000;" for i in range(len(accumulators))
        )
        emit_ptx(add_zero_assembly, inout_variables=accumulators, volatile=True)


def _fence_registers(registers: Sequence[Variable]) -> None:
    """Keep the compiler from moving operations on `registers` across an asynchronous wgmma."""
    emit_ptx("", inout_variables=registers, volatile=True)


def _format_operand_list(start_index: int, stop_index: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(start_index, stop_index)) + "}"
