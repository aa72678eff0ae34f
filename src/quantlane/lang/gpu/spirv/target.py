"""The Vulkan compilation target and its primitives."""

from dataclasses import dataclass
from typing import ClassVar

from quantlane.lang.functions import call
from quantlane.lang.gpu.spirv.renderer import SpirvRenderer
from quantlane.lang.gpu.targets import GpuWithBuiltins
from quantlane.lang.trace import Program, get_current_trace
from quantlane.lang.types import f32, i32, u32
from quantlane.lang.values import Value, as_value


@dataclass(frozen=True)
class Vulkan(GpuWithBuiltins):
    has_addresses: ClassVar[bool] = True

    max_push_constant_bytes: int = 128
    has_fp16_arithmetic: bool = False  # f16 arithmetic with round-to-nearest-even is supported
    # pairs of a SPIR-V execution mode and a bit width
    float_modes: tuple[tuple[str, int], ...] = ()

    def source(self, program: Program) -> str:
        return SpirvRenderer(program, self).render_program()

    def dot4(self, a: Value, b: Value, sum: Value) -> Value:
        if not self.has_dot4:
            return super().dot4(a, b, sum)
        return sum + call("dot4", i32, a.bitcast(u32), b.bitcast(u32))

    def to_halves(self, low: Value, high: Value) -> Value:
        if not self.has_fp16_arithmetic:
            return super().to_halves(low, high)
        return call("to_halves", u32, low.to(f32), high.to(f32))

    def scale_fp16_pair(self, x: Value, bias: Value, scale: Value, offset: Value) -> Value:
        if not self.has_fp16_arithmetic:
            return super().scale_fp16_pair(x, bias, scale, offset)
        return call("scale_halves", u32, x, bias, scale, offset)

    def _shuffle_in_subgroup(self, x: Value, mask: int) -> Value:
        args = x.node, as_value(mask, u32).node
        trace = get_current_trace()
        return Value(
            trace.emit("call", x.type, *args, payload="shuffle_xor", has_side_effect=False)
        )
