"""The OpenCL target for Intel GPUs: subgroups, packed dot products, f16 and XMX matrix tiles.

Tiles follow cl_intel_subgroup_matrix_multiply_accumulate: a thread holds one column of the right
operand and of the accumulator, and a fragment of each of the left operand's eight rows.
"""

from dataclasses import dataclass
from typing import ClassVar

from quantlane.lang.functions import call
from quantlane.lang.gpu.c import OpenClRenderer
from quantlane.lang.gpu.matrices import MatrixType
from quantlane.lang.gpu.memory_analysis import iter_nodes
from quantlane.lang.gpu.renderer import get_node_type
from quantlane.lang.gpu.targets import OpenCl
from quantlane.lang.trace import Node, Program, get_current_trace
from quantlane.lang.types import Type, f32, i32, u32
from quantlane.lang.values import Value, as_value

_SHUFFLE_BUILTIN = "intel_sub_group_shuffle_xor"


@dataclass(frozen=True)
class IntelOpenCl(OpenCl):
    """Intel's OpenCL target.

    `subgroup` must be the device's minimum subgroup size. With another size, matrix multiplications
    compile but have no effect.
    """

    registers: ClassVar[int] = 128

    def source(self, program: Program) -> str:
        return _IntelRenderer(program, self.subgroup).render_program()

    def dot4(self, a: Value, b: Value, sum: Value) -> Value:
        if not self.has_dot4:
            return super().dot4(a, b, sum)
        return sum + call("dot_4x8packed_ss_int", i32, a.bitcast(u32), b.bitcast(u32))

    def to_halves(self, low: Value, high: Value) -> Value:
        return call("to_halves", u32, low.to(f32), high.to(f32))

    def scale_fp16_pair(self, x: Value, bias: Value, scale: Value, offset: Value) -> Value:
        return call("scale_halves", u32, x, bias, scale, offset)

    def _shuffle_in_subgroup(self, x: Value, mask: int) -> Value:
        args = x.node, as_value(mask, u32).node
        return Value(
            get_current_trace().emit(
                "call", x.type, *args, payload=_SHUFFLE_BUILTIN, has_side_effect=False
            )
        )


class _IntelRenderer(OpenClRenderer):
    def __init__(self, program: Program, subgroup_size: int) -> None:
        super().__init__(program)
        self._subgroup_size = subgroup_size
        self._fragment_type = "int" if subgroup_size == 8 else "short"
        nodes = list(iter_nodes(program.body))
        self._called_functions = {node.payload for node in nodes if node.op == "call"}
        self._has_matrix_tiles = any(node.op == "matrix_product" for node in nodes)

    def emit_prelude(self) -> None:
        super().emit_prelude()
        if self._called_functions & {"to_halves", "scale_halves"}:
            self.emit_line(_FP16_HELPERS)
        if self._has_matrix_tiles:
            self.emit_line(_MATRIX_TILE_HELPERS.replace("SHARE", self._fragment_type))

    def render_attributes(self) -> str:
        attributes = [super().render_attributes()]
        if self._has_matrix_tiles or _SHUFFLE_BUILTIN in self._called_functions:
            attributes.append(f"intel_reqd_sub_group_size({self._subgroup_size})")
        if self._has_matrix_tiles:  # run half as many threads, each with twice the registers
            attributes.append('annotate("num-thread-per-eu 4")')
        return ", ".join(attributes)

    def render_type(self, type: Type) -> str:
        if isinstance(type, MatrixType):
            return {"left": "Left", "right": "int8", "sums": "float8"}[type.role]
        return super().render_type(type)

    def emit_dialect_op(self, node: Node) -> None:
        if node.op == "matrix_product":
            operands = self.render_operands(node.args)
            mma_expression = f"intel_sub_group_f16_f16_matrix_mad_k16({operands})"
            self.value_names[node] = self.declare_constant(get_node_type(node), mma_expression)
        elif node.op == "matrix_store":
            pointer = self._render_tile_pointer(node)
            self.emit_line(f"store_sums({pointer}, {self.render_operands(node.args[1:])});")
        elif isinstance(node.type, MatrixType):
            role = node.type.role
            _, row_stride, transpose_flag = node.args
            if (role, transpose_flag.payload) not in (("left", 0), ("right", 1)):
                is_transposed = bool(transpose_flag.payload)
                raise TypeError(
                    f"XMX cannot load a {role!r} tile with transposed={is_transposed}, "
                    "expected an untransposed left tile or a transposed right tile"
                )
            expression = f"load_{role}({self._render_tile_pointer(node)}, {row_stride.payload})"
            self.value_names[node] = self.declare_constant(node.type, expression)
        else:
            super().emit_dialect_op(node)

    def _render_tile_pointer(self, node: Node) -> str:
        return f"(__local char*){self.render_pointer(node)}"


_FP16_HELPERS = """\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
uint to_halves(float low, float high) { return as_uint(convert_half2_rte((float2)(low, high))); }
uint scale_halves(uint x, uint bias, uint scale, uint offset) {
  return as_uint(fma(as_half2(x) + as_half2(bias), as_half2(scale), as_half2(offset)));
}"""
_MATRIX_TILE_HELPERS = """\
SHARE8 share_of_left(__local char* start, int pitch, int lane) {
  #define ROW(i) ((__local SHARE*)(start + i * pitch))[lane]
  return (SHARE8)(ROW(0), ROW(1), ROW(2), ROW(3), ROW(4), ROW(5), ROW(6), ROW(7));
}
#ifndef load_left
typedef SHARE8 Left;
#define load_left(start, pitch) share_of_left(start, pitch, get_sub_group_local_id())
#endif
int8 load_right(__local char* start, int pitch) {
  __local int4* column = (__local int4*)(start + get_sub_group_local_id() * pitch);
  return (int8)(column[0], column[1]);
}
void store_sums(__local char* start, float8 sums, int pitch) {
  #define PUT(i) ((__local float*)(start + i * pitch))[get_sub_group_local_id()] = sums.s##i
  PUT(0); PUT(1); PUT(2); PUT(3); PUT(4); PUT(5); PUT(6); PUT(7);
}"""
