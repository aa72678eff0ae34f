"""Tensor-core instructions of sm_80 and later. All threads of a warp must call each function.

A word packs two 16-bit floats, the first in its low bits. In an 8x8 matrix, lane l holds the word
at row l // 4 and column 2 * (l % 4).
"""

from collections.abc import Sequence
from dataclasses import replace

from quantlane.lang.functions import select, target
from quantlane.lang.gpu.ptx import emit_ptx, emit_pure_ptx, get_address, permute_bytes
from quantlane.lang.memory import Pointer
from quantlane.lang.types import Type, f16, u32
from quantlane.lang.values import Index, Number, Value, Variable, as_value


def mma(
    accumulators: Sequence[Variable],
    a: Sequence[Value],
    b: Sequence[Value],
    element_type: Type = f16,
) -> None:
    """Compute `accumulators[16, 8] += a[16, 16] @ b[16, 8]`, from f16 or bf16 into f32.

    `a` has one word of each 8x8 matrix: upper left, lower left, upper right, lower right. `b` has
    two words: of its upper and its lower matrix, each transposed. `accumulators` holds the lane's
    two columns of the upper matrix, then of the lower.
    """
    operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    emit_ptx(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{element_type}.{element_type}.f32 {operands};",
        *a,
        *b,
        inout_variables=accumulators,
    )


def fma_bf16x2(a: Number, b: Number, c: Number) -> Value:
    """Return a * b + c, on words that each pack two bf16."""
    return emit_pure_ptx(
        "fma.rn.bf16x2 %0, %1, %2, %3;", u32, *(as_value(operand, u32) for operand in (a, b, c))
    )


def scale_codes(words: Sequence[Value], zero_point: int, scale: Value) -> list[Value]:
    """Return `scale * (byte - zero_point)` for each byte of `words`, packed as pairs of f16."""
    scales = target().to_halves(scale, scale)
    offsets = as_value((0x6400 + zero_point) * 0x10001, u32)
    # With 0x64 as the high byte, the 16 bits are the f16 value 1024 + byte.
    pairs = [permute_bytes(word, 0x64, selector) for word in words for selector in (0x4140, 0x4342)]
    codes = [emit_pure_ptx("sub.f16x2 %0, %1, %2;", u32, pair, offsets) for pair in pairs]
    return [emit_pure_ptx("mul.f16x2 %0, %1, %2;", u32, code, scales) for code in codes]


def load_matrices(row_pointer: Pointer, *, transposed: bool = False) -> list[Value]:
    """Load this lane's word of four 8x8 matrices from shared memory (`ldmatrix`).

    In lane l, `row_pointer` points to row l % 8 of matrix l // 8.
    """
    assembly = (
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
    )
    return emit_ptx(assembly, get_address(row_pointer), output_types=[u32] * 4, volatile=True)


def sync_named_barrier(
    barrier_id: Index, thread_count: int, predicate: Value | bool = True
) -> None:
    """Synchronize `thread_count` threads, from any call site, on barrier `barrier_id` >= 1."""
    assembly = f"{{ .reg .pred p; setp.ne.u32 p, %1, 0; @p bar.sync %0, {thread_count}; }}"
    emit_ptx(assembly, barrier_id, select(predicate, 1, 0), volatile=True)


def start_async_copy(destination: Pointer, source: Pointer, predicate: Value | None = None) -> None:
    """Start a copy of 16 aligned bytes from global to shared memory (`cp.async`).

    If `predicate` is false, `destination` is filled with zeros.
    """
    # With immediate offsets, copies that differ only in `constant_offset` share address registers.
    destination_base = replace(destination, constant_offset=0)
    source_base = replace(source, constant_offset=0)
    assembly = (
        f"cp.async.cg.shared.global [%0+{destination.constant_offset}], "
        f"[%1+{source.constant_offset}], 16, %2;"
    )
    copy_bytes = 16 if predicate is None else select(predicate, 16, 0)
    emit_ptx(
        assembly,
        get_address(destination_base, is_write=True),
        get_address(source_base),
        copy_bytes,
        volatile=True,
    )


def commit_async_copies() -> None:
    """Commit this thread's uncommitted asynchronous copies as one group."""
    emit_ptx("cp.async.commit_group;", volatile=True)


def wait_for_async_copies(max_pending_groups: int = 0) -> None:
    """Wait for all but this thread's last `max_pending_groups` copy groups.

    The data is visible to other threads only after a barrier.
    """
    emit_ptx(f"cp.async.wait_group {max_pending_groups};", volatile=True)
