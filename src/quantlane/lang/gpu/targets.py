"""GPU compilation targets, with their capabilities and primitives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import ClassVar

import numpy as np

from quantlane.lang.control import barrier, thread_index, when
from quantlane.lang.functions import call, fma, fold, minimum, select, target, total
from quantlane.lang.gpu.c import CudaRenderer, OpenClRenderer
from quantlane.lang.gpu.matrices import MatrixShape
from quantlane.lang.gpu.ptx import emit_ptx, emit_pure_ptx, get_address, permute_bytes
from quantlane.lang.gpu.wgsl import WgslRenderer
from quantlane.lang.memory import Pointer, Table, shared
from quantlane.lang.primitives import Target
from quantlane.lang.trace import Program, get_current_trace
from quantlane.lang.types import f32, i32, u32
from quantlane.lang.values import Value, as_value


@cache
def _get_constant_table(entries: tuple[int, ...]) -> Table:
    return Table(lambda: np.array(entries, np.uint32))


@dataclass(frozen=True)
class Gpu(Target):
    registers: ClassVar[int] = 256  # 32-bit registers per thread

    max_threads: int = 64
    subgroup: int = 0  # subgroup (warp) size; 0 if subgroup shuffles are unsupported
    cores: int = 1  # multiprocessors, each of which runs several workgroups
    has_dot4: bool = False  # whether `dot4` is about as cheap as one multiplication
    # supported cooperative matrix shapes, in order of preference
    matrix_shapes: tuple[MatrixShape, ...] = ()

    @property
    def supports_pdl(self) -> bool:
        return False

    def wait_for_inputs(self) -> None:
        """Wait for the previous kernel, which overlaps the code before this call if `supports_pdl`.

        Code before this call may load weights, but must not write to any array. Every workgroup
        must reach this call.
        """

    def exp2(self, x: Value) -> Value:
        return call("exp2", f32, x)

    def min_blocks(self, block_count: int) -> None:
        """Limit registers so that `block_count` workgroups fit on one core, where supported."""

    def reciprocal(self, x: Value) -> Value:
        """Return 1 / x within a few ULPs. `x` must be a normal number."""
        return 1.0 / x

    def scale_fp16_pair(self, x: Value, bias: Value, scale: Value, offset: Value) -> Value:
        """Return (x + bias) * scale + offset, on words that each pack two f16."""
        unpacked_operands = [
            [self.from_half(word >> bit_offset) for word in (x, bias, scale, offset)]
            for bit_offset in (0, 16)
        ]
        return self.to_halves(*(fma(a + b, c, d) for a, b, c, d in unpacked_operands))

    def lookup_nibbles(self, table: Sequence[int], word: Value) -> tuple[Value, Value]:
        """Use a shared-memory table, which has no bank conflicts and is faster than selects."""
        entries = _get_constant_table(tuple(table))
        index_bits = len(table).bit_length() - 1
        low, high = (
            total(
                [entries[word.bits(8 * i + nibble_offset, index_bits)] << 8 * i for i in range(4)]
            )
            for nibble_offset in (0, 4)
        )
        return low, high

    def shuffle_xor(self, x: Value, mask: int) -> Value:
        """Return the `x` of the thread with index `thread_index() ^ mask`.

        If `mask < subgroup`, all threads of the subgroup must call this; otherwise all threads of
        the workgroup must.
        """
        if mask < self.subgroup:
            return self._shuffle_in_subgroup(x, mask)
        trace = get_current_trace()
        thread_id = thread_index()
        if "exchange" not in trace.singletons:
            trace.singletons["exchange"] = shared(u32, trace.thread_count)
        exchange_buffer = trace.singletons["exchange"].cast(x.type)
        barrier()
        exchange_buffer[thread_id] = x
        barrier()
        peer_value: Value = exchange_buffer[thread_id ^ mask]
        return peer_value

    def reduce_neighbours(
        self, combine: Callable[[Value, Value], Value], x: Value, group_size: int
    ) -> Value:
        """Reduce `x` over each aligned group of `group_size` threads, which is a power of two.

        Every thread of the group receives the result.
        """
        for bit_index in range(group_size.bit_length() - 1):
            x = combine(x, self.shuffle_xor(x, 1 << bit_index))
        return x

    def reduce_workgroup(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        thread_id = thread_index()
        thread_count = get_current_trace().thread_count
        if not self.subgroup:
            return super().reduce_workgroup(combine, x)
        x = self.reduce_neighbours(combine, x, min(thread_count, self.subgroup))
        subgroup_count = thread_count // self.subgroup
        if subgroup_count <= 1:
            return x
        partial_results = shared(x.type, subgroup_count)
        barrier()  # in a loop, other threads may still be reading the previous result
        with when(thread_id % self.subgroup == 0):
            partial_results[thread_id // self.subgroup] = x
        barrier()
        if 8 < subgroup_count <= self.subgroup:
            return self.reduce_neighbours(
                combine, partial_results[thread_id % subgroup_count], subgroup_count
            )
        return fold(combine, [partial_results[i] for i in range(subgroup_count)])

    def reduce_sums(self, values: Sequence[Value]) -> Callable[[Value], Value]:
        """Sum each of `values` over the workgroup, and return a function from i to the i-th sum.

        A kernel may call this only once.
        """
        subgroup_count = get_current_trace().thread_count // max(self.subgroup, 1)
        if len(values) == 1 or not 4 <= subgroup_count <= 16:
            sums = [self.reduce_workgroup(Value.__add__, value) for value in values]
            return lambda i: reduce(
                lambda x, value_index: select(i == value_index, sums[value_index], x),
                range(1, len(sums)),
                sums[0],
            )
        partial_results = shared(f32, len(values) * subgroup_count)  # all values share one barrier
        for value_index, value in enumerate(values):
            subgroup_sum = self.reduce_neighbours(Value.__add__, value, self.subgroup)
            result_index = value_index * subgroup_count + thread_index() // self.subgroup
            partial_results[result_index] = subgroup_sum
        barrier()
        return lambda i: total(
            (partial_results + minimum(i, len(values) - 1) * subgroup_count).read(subgroup_count)
        )

    def _shuffle_in_subgroup(self, x: Value, mask: int) -> Value:
        raise NotImplementedError


@dataclass(frozen=True)
class GpuWithBuiltins(Gpu):
    """A target whose language has built-in functions for `from_half`, `exp` and `log`."""

    def from_half(self, bits: Value) -> Value:
        return call("from_half", f32, bits.to(u32))

    def fast_exp(self, x: Value) -> Value:
        return call("exp", f32, x)

    def fast_log(self, x: Value) -> Value:
        return call("log", f32, x)


@dataclass(frozen=True)
class WebGpu(GpuWithBuiltins):
    """The WebGPU target. Inherits `Target.to_half`, because WGSL's f16 rounding is unspecified."""

    def source(self, program: Program) -> str:
        return WgslRenderer(program).render_program()

    def dot4(self, a: Value, b: Value, sum: Value) -> Value:
        if not self.has_dot4:
            return super().dot4(a, b, sum)
        return sum + call("dot4I8Packed", i32, a.bitcast(u32), b.bitcast(u32))

    def _shuffle_in_subgroup(self, x: Value, mask: int) -> Value:
        args = x.node, as_value(mask, u32).node
        return Value(
            get_current_trace().emit(
                "call", x.type, *args, payload="subgroupShuffleXor", has_side_effect=False
            )
        )


@dataclass(frozen=True)
class OpenCl(GpuWithBuiltins):
    def source(self, program: Program) -> str:
        return OpenClRenderer(program).render_program()

    def to_half(self, x: Value) -> Value:
        return call("to_half", u32, x)


@dataclass(frozen=True)
class _Nvidia(Gpu):
    """Primitives in inline PTX, which NVIDIA's CUDA and OpenCL compilers both accept."""

    subgroup: int = 32
    has_dot4: bool = True

    def dot4(self, a: Value, b: Value, sum: Value) -> Value:
        return emit_pure_ptx("dp4a.s32.s32 %0, %1, %2, %3;", i32, a, b, as_value(sum, i32))

    def lookup_nibbles(self, table: Sequence[int], word: Value) -> tuple[Value, Value]:
        high_bits = [entry >> 7 for entry in table]
        if len(table) == 16 and any(high_bits) and high_bits != [0] * 8 + [1] * 8:
            return super().lookup_nibbles(table, word)
        entries = bytes(entry & 0x7F if len(table) == 16 else entry for entry in table)
        table_words = [
            int.from_bytes(entries[i : i + 4], "little") for i in range(0, len(table), 4)
        ]

        def lookup_four_nibbles(nibbles: Value) -> Value:
            """Look up four nibbles. If bit 3 of a selector is set, `prmt` replicates the
            entry's sign bit, so the unselected half of a 16-entry table contributes 0.
            """
            lower_entries = permute_bytes(table_words[0], table_words[1], nibbles)
            if len(table) == 8:
                return lower_entries
            return lower_entries + permute_bytes(table_words[2], table_words[3], nibbles ^ 0x8888)

        low_half_entries = lookup_four_nibbles(word)
        high_half_entries = lookup_four_nibbles(word >> 16)
        low = permute_bytes(low_half_entries, high_half_entries, 0x6420)
        high = permute_bytes(low_half_entries, high_half_entries, 0x7531)
        if len(table) == 16 and any(high_bits):  # bit 7 of each entry equals bit 3 of its index
            return low | word << 4 & 0x80808080, high | word & 0x80808080
        return low, high

    def spread_bits(self, word: Value, bit_offset: int, fill_byte: int) -> Value:
        """Spread bits mostly with multiplications, because the logic unit is the bottleneck.

        The nibble mask is computed once per word.
        """
        nibble = permute_bytes(word >> bit_offset % 8 & 0x0F0F0F0F, 0, 0x4440 + bit_offset // 8)
        if fill_byte & fill_byte - 1 == 0 and fill_byte <= 16:
            return nibble * (0x00204081 * fill_byte) & 0x01010101 * fill_byte
        return permute_bytes(nibble * 0x10204080, 0, 0xBA98) & 0x01010101 * fill_byte

    def from_half(self, bits: Value) -> Value:
        assembly = "{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }"
        return emit_pure_ptx(assembly, f32, bits)

    def to_half(self, x: Value) -> Value:
        return emit_pure_ptx("{ .reg .b16 h; cvt.rn.f16.f32 h, %1; cvt.u32.u16 %0, h; }", u32, x)

    def reciprocal(self, x: Value) -> Value:
        return emit_pure_ptx("rcp.approx.ftz.f32 %0, %1;", f32, x)

    def fast_exp(self, x: Value) -> Value:
        return self.exp2(x * math.log2(math.e))

    def exp2(self, x: Value) -> Value:
        return emit_pure_ptx("ex2.approx.ftz.f32 %0, %1;", f32, x)

    def fast_log(self, x: Value) -> Value:
        return emit_pure_ptx("lg2.approx.ftz.f32 %0, %1;", f32, x) * math.log(2)

    def _shuffle_in_subgroup(self, x: Value, mask: int) -> Value:
        assembly = f"shfl.sync.bfly.b32 %0, %1, {mask}, 31, 0xffffffff;"
        return emit_ptx(assembly, x, output_types=[x.type], volatile=True)[0]


@dataclass(frozen=True)
class NvidiaOpenCl(_Nvidia, OpenCl):
    """NVIDIA's OpenCL target. Requires compute capability 6.1 or later."""


@dataclass(frozen=True)
class Cuda(_Nvidia):
    has_addresses: ClassVar[bool] = True

    shared_bytes: int = 48 << 10
    max_threads: int = 1024
    architecture: int = 75  # the compute capability, times ten
    tensor_core_level: int = 2  # highest level allowed: 0 none, 1 mma.sync, 2 wgmma

    @property
    def has_mma(self) -> bool:
        return self.architecture >= 80 and self.tensor_core_level >= 1

    @property
    def has_warpgroups(self) -> bool:
        return self.architecture == 90 and self.tensor_core_level >= 2

    @property
    def supports_pdl(self) -> bool:
        """Whether the GPU supports programmatic dependent launch (PDL)."""
        return self.architecture >= 90

    def source(self, program: Program) -> str:
        return CudaRenderer(program, use_pdl=self.supports_pdl).render_program()

    def wait_for_inputs(self) -> None:
        get_current_trace().emit("wait_for_inputs", None)

    def prefetch_words(self, pointer: Pointer, word_count: int) -> None:
        """Prefetch `word_count` words, a multiple of 4, into L2 with TMA. Requires sm_90."""
        emit_ptx(
            f"cp.async.bulk.prefetch.L2.global [%0], {4 * word_count};",
            get_address(pointer),
            volatile=True,
        )

    def min_blocks(self, block_count: int) -> None:
        get_current_trace().emit("min_blocks", None, payload=block_count)

    def to_halves(self, low: Value, high: Value) -> Value:
        if self.architecture < 80:
            return super().to_halves(low, high)
        return emit_pure_ptx("cvt.rn.f16x2.f32 %0, %2, %1;", u32, low.to(f32), high.to(f32))

    def to_bfloats(self, low: Value, high: Value) -> Value:
        if self.architecture < 80:
            return super().to_bfloats(low, high)
        return emit_pure_ptx("cvt.rn.bf16x2.f32 %0, %2, %1;", u32, low.to(f32), high.to(f32))

    def _shuffle_in_subgroup(self, x: Value, mask: int) -> Value:
        args = as_value(-1, u32).node, x.node, as_value(mask).node
        return Value(
            get_current_trace().emit(
                "call", x.type, *args, payload="__shfl_xor_sync", has_side_effect=False
            )
        )


def gpu() -> Gpu:
    """Return the target of the GPU kernel that is being traced."""
    current_target = target()
    assert isinstance(current_target, Gpu)
    return current_target


def get_cuda_target() -> Cuda:
    current_target = target()
    assert isinstance(current_target, Cuda)
    return current_target
