"""Renders a program as the LLVM IR function `void name(ptr arguments, i64 group, ptr scratch)`.

`arguments` holds 8 bytes for each array and then for each scalar, in argument order. `group` is the
task's linear index in the grid.
"""

import struct

import numpy as np

from quantlane.lang.cpu.code_motion import (
    hoist_spill_stores,
    is_rematerializable,
    sink_to_first_use,
)
from quantlane.lang.trace import Memory, MemoryAccess, Node, Program
from quantlane.lang.types import Type, bf16, f16, f32, i64

_INTEGER_OPCODES = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_SIGNED_OPCODES = {**_INTEGER_OPCODES, "div": "sdiv", "rem": "srem", "shl": "shl", "shr": "ashr"}
_UNSIGNED_OPCODES = {**_SIGNED_OPCODES, "div": "udiv", "rem": "urem", "shr": "lshr"}
_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_MATH_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd"}
_FLOAT_TYPES = {f16: "half", bf16: "bfloat", f32: "float"}
# result type of the "address" op, for intrinsics with pointer operands
POINTER_TYPE = Type("u", 64, 1)


def render_type(type: Type | None) -> str:
    if type is None:
        return "void"
    if type is POINTER_TYPE:
        return "ptr"
    scalar_name = _FLOAT_TYPES.get(type.scalar, f"i{type.bits}")
    return scalar_name if type.lanes == 1 else f"<{type.lanes} x {scalar_name}>"


def render_literal(value: float | tuple[float, ...], type: Type) -> str:
    if isinstance(value, tuple):
        scalar_name = render_type(type.scalar)
        items = (f"{scalar_name} {render_literal(item, type.scalar)}" for item in value)
        return f"<{', '.join(items)}>"
    if type.lanes > 1:
        return f"splat ({render_type(type.scalar)} {render_literal(value, type.scalar)})"
    if type.is_float:
        return "0x" + struct.pack(">d", float(np.float32(value))).hex()
    return str(value)


def _get_node_type(node: Node) -> Type:
    assert node.type is not None
    return node.type


class LlvmRenderer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.entry_lines: list[str] = []
        self.lines: list[str] = []
        self.value_names: dict[Node | Memory, str] = {}
        self.loop_exit_labels: list[str] = []  # one per enclosing loop, innermost last
        self.name_counter = 0

    def render_program(self) -> str:
        table_definitions = self.bind_parameters()
        self.emit_block(self.program.body)
        parameters = "ptr noalias %arguments, i64 %group, ptr noalias %scratch"
        header = f"define void @{self.program.name}({parameters})"
        body = [
            line if line.endswith(":") else f"  {line}" for line in self.entry_lines + self.lines
        ]
        return "\n".join(
            [
                *table_definitions,
                header + " nounwind #0 {",
                *body,
                "  ret void",
                "}",
                _FUNCTION_ATTRIBUTES,
            ]
        )

    def bind_parameters(self) -> list[str]:
        arrays = [memory for memory in self.program.memories if memory.address_space == "argument"]
        parameters: list[Node | Memory] = [*arrays, *self.program.scalars]
        for i, parameter in enumerate(parameters):
            argument_address = self.emit_instruction(f"getelementptr i64, ptr %arguments, i64 {i}")
            if isinstance(parameter, Memory):
                self.value_names[parameter] = f"%{parameter.name}"
                self.lines.append(f"%{parameter.name} = load ptr, ptr {argument_address}")
            else:
                self.value_names[parameter] = self.emit_instruction(
                    f"load {render_type(parameter.type)}, ptr {argument_address}"
                )
        table_definitions = []
        scratch_bytes = 0
        for memory in self.program.memories:
            if memory.address_space == "shared":
                self.value_names[memory] = self.emit_instruction(
                    f"getelementptr i8, ptr %scratch, i64 {scratch_bytes}"
                )
                scratch_bytes += -(-memory.element_count * memory.type.nbytes // 64) * 64
            elif memory.values is not None:
                self.value_names[memory] = name = f"@{memory.name}"
                words = ", ".join(f"i32 {word}" for word in memory.values.tolist())
                table_definitions.append(
                    f"{name} = private constant [{memory.element_count} x i32] [{words}], align 64"
                )
        if scratch_bytes > self.program.target.shared_bytes:
            raise ValueError(
                f"kernel {self.program.name} requires {scratch_bytes} bytes of scratch, "
                f"expected at most shared_bytes = {self.program.target.shared_bytes}"
            )
        return table_definitions

    def generate_name(self, prefix: str = "t") -> str:
        self.name_counter += 1
        return f"{prefix}{self.name_counter}"

    def emit_instruction(self, instruction: str) -> str:
        name = "%" + self.generate_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_alloca(self, type: Type) -> str:
        name = "%" + self.generate_name("variable")
        self.entry_lines.append(f"{name} = alloca {render_type(type)}")
        return name

    def render_operand(self, node: Node) -> str:
        if is_rematerializable(node):
            return self.emit_instruction(self.render_access(node))
        if node.op == "const":
            return render_literal(node.payload, _get_node_type(node))
        return self.value_names[node]

    def render_typed_operands(self, *nodes: Node) -> str:
        return ", ".join(f"{render_type(node.type)} {self.render_operand(node)}" for node in nodes)

    def emit_block(self, body: list[Node]) -> None:
        body = list(sink_to_first_use(hoist_spill_stores(body)))
        for node, next_node in zip(body, [*body[1:], None]):
            if node.op == "if":
                has_else = next_node is not None and next_node.op == "else"
                self.emit_branch(node, next_node if has_else else None)
            elif node.op in ("loop", "forever"):
                self.emit_loop(node)
            elif node.op != "else":
                self.emit_statement(node)

    def emit_branch(self, node: Node, else_node: Node | None) -> None:
        label = self.generate_name("if")
        condition = self.render_typed_operands(*node.args)
        self.lines.append(f"br {condition}, label %{label}, label %{label}.else")
        for branch_label, branch_node in ((label, node), (f"{label}.else", else_node)):
            self.lines.append(f"{branch_label}:")
            self.emit_block(branch_node.body or [] if branch_node else [])
            self.lines.append(f"br label %{label}.end")
        self.lines.append(f"{label}.end:")

    def emit_loop(self, node: Node) -> None:
        label = self.generate_name("loop")
        self.loop_exit_labels.append(f"{label}.end")
        if node.op == "forever":
            self.lines += [f"br label %{label}", f"{label}:"]
            self.emit_block(node.body or [])
            self.lines.append(f"br label %{label}")
        else:
            start, stop, step = map(self.render_operand, node.args)
            counter = self.emit_alloca(i64)

            def emit_loop_test(index: str) -> None:
                loop_condition = self.emit_instruction(f"icmp slt i64 {index}, {stop}")
                self.lines.append(f"store i64 {index}, ptr {counter}")
                self.lines.append(f"br i1 {loop_condition}, label %{label}, label %{label}.end")

            emit_loop_test(start)
            self.lines.append(f"{label}:")
            self.value_names[node] = self.emit_instruction(f"load i64, ptr {counter}")
            self.emit_block(node.body or [])
            emit_loop_test(self.emit_instruction(f"add nsw i64 {self.value_names[node]}, {step}"))
        self.lines.append(f"{self.loop_exit_labels.pop()}:")

    def emit_statement(self, node: Node) -> None:
        match node.op:
            case "builtin":
                self.value_names[node] = "%group"
            case "variable":
                self.value_names[node] = self.emit_alloca(_get_node_type(node))
                initial_value = self.render_typed_operands(*node.args)
                self.lines.append(f"store {initial_value}, ptr {self.value_names[node]}")
            case "write":
                value = self.render_typed_operands(node.args[1])
                self.lines.append(f"store {value}, ptr {self.render_operand(node.args[0])}")
            case "break" | "return":
                terminator = (
                    f"br label %{self.loop_exit_labels[-1]}" if node.op == "break" else "ret void"
                )
                self.lines += [terminator, self.generate_name("unreachable") + ":"]
            case _:
                is_access = isinstance(node.payload, MemoryAccess)
                instruction = self.render_access(node) if is_access else self.render_operation(node)
                if node.type is None:
                    self.lines.append(instruction)
                else:
                    self.value_names[node] = self.emit_instruction(instruction)

    def render_access(self, node: Node) -> str:
        access = node.payload
        offset, *operands = node.args
        lane_count = _get_node_type(offset).lanes
        address = self.value_names[access.memory]
        pointer_type = "ptr" if lane_count == 1 else f"<{lane_count} x ptr>"
        offset_operand = self.render_typed_operands(offset)
        address = self.emit_instruction(
            f"getelementptr [{access.stride_bytes} x i8], ptr {address}, {offset_operand}"
        )
        if access.constant_offset:
            address = self.emit_instruction(
                f"getelementptr i8, {pointer_type} {address}, i64 {access.constant_offset}"
            )
        if node.op == "address":
            return f"bitcast ptr {address} to ptr"
        if node.op == "prefetch":
            locality = 3 - access.is_l2_prefetch
            return f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 {locality}, i32 1)"
        if node.op == "atomic_add":
            return f"atomicrmw add ptr {address}, {self.render_typed_operands(*operands)} acq_rel"
        is_load = node.op == "load"
        value_operand = (
            render_type(node.type) if is_load else self.render_typed_operands(operands.pop(0))
        )
        if access.is_atomic:
            memory_order = "acquire" if is_load else "release"
            return f"{node.op} atomic {value_operand}, ptr {address} {memory_order}, align 8"
        if not operands and lane_count == 1:
            return f"{node.op} {value_operand}, ptr {address}, align 1"
        mask = (
            self.render_typed_operands(*operands)
            if operands
            else f"<{lane_count} x i1> splat (i1 true)"
        )
        intrinsic_name = node.op if lane_count == 1 else "gather" if is_load else "scatter"
        address_operands = f"{pointer_type} align 1 {address}, {mask}"
        if is_load:
            arguments = f"{address_operands}, {value_operand} zeroinitializer"
            return f"call {value_operand} @llvm.masked.{intrinsic_name}({arguments})"
        return f"call void @llvm.masked.{intrinsic_name}({value_operand}, {address_operands})"

    def render_operation(self, node: Node) -> str:
        op = node.op
        args = node.args
        result_type = render_type(node.type)
        if op == "call":
            return f"call {result_type} @{node.payload}({self.render_typed_operands(*args)})"
        if op == "call_address":
            function_pointer = self.emit_instruction(
                f"inttoptr {self.render_typed_operands(args[0])} to ptr"
            )
            return f"call {result_type} {function_pointer}({self.render_typed_operands(*args[1:])})"
        source_type = _get_node_type(args[0])
        match op:
            case "read":
                return f"load {result_type}, ptr {self.render_operand(args[0])}"
            case "opaque":
                operands = self.render_typed_operands(*args)
                return f'call {result_type} asm sideeffect "", "={node.payload},0"({operands})'
            case "lt" | "le" | "gt" | "ge" | "eq" | "ne":
                return self.render_comparison(op, *args)
            case "min" | "max" if source_type.is_float:
                condition = self.emit_instruction(
                    self.render_comparison("lt" if op == "min" else "gt", *args)
                )
                mask_type = "i1" if source_type.lanes == 1 else f"<{source_type.lanes} x i1>"
                return f"select {mask_type} {condition}, {self.render_typed_operands(*args)}"
            case "min" | "max":
                sign_prefix = "s" if source_type.type_code == "i" else "u"
                operands = self.render_typed_operands(*args)
                return f"call {result_type} @llvm.{sign_prefix}{op}({operands})"
            case "neg" if source_type.is_float:
                return f"fneg {self.render_typed_operands(*args)}"
            case "neg":
                return f"sub {result_type} zeroinitializer, {self.render_operand(args[0])}"
            case "not":
                return f"xor {self.render_typed_operands(*args)}, {render_literal(-1, source_type)}"
            case "abs" if not source_type.is_float:
                operand = self.render_typed_operands(*args)
                return f"call {result_type} @llvm.abs({operand}, i1 false)"
            case "abs" | "sqrt" | "fma":
                operands = self.render_typed_operands(*args)
                return f"call {result_type} @llvm.{_MATH_INTRINSICS[op]}({operands})"
            case "rint":
                return f"call {result_type} @llvm.rint({self.render_typed_operands(*args)})"
            case "select":
                return f"select {self.render_typed_operands(*args)}"
            case "bitcast":
                return f"bitcast {self.render_typed_operands(*args)} to {result_type}"
            case "convert":
                return self.render_conversion(args[0], _get_node_type(node))
            case "extract" | "shuffle" | "pack" | "splat":
                return self.render_vector_op(node)
        if source_type.is_float:
            opcode = _FLOAT_OPCODES[op]
        elif source_type.type_code == "i":
            opcode = _SIGNED_OPCODES[op]
        else:
            opcode = _UNSIGNED_OPCODES[op]
        return f"{opcode} {self.render_typed_operands(args[0])}, {self.render_operand(args[1])}"

    def render_comparison(self, op: str, a: Node, b: Node) -> str:
        operand_type = _get_node_type(a)
        operands = f"{self.render_typed_operands(a)}, {self.render_operand(b)}"
        if operand_type.is_float:
            return f"fcmp {'une' if op == 'ne' else 'o' + op} {operands}"
        if op in ("eq", "ne"):
            return f"icmp {op} {operands}"
        sign_prefix = "s" if operand_type.type_code == "i" else "u"
        return f"icmp {sign_prefix}{op} {operands}"

    def render_conversion(self, node: Node, result_type: Type) -> str:
        source_type = _get_node_type(node)
        if source_type.is_float and not result_type.is_float:
            # With `freeze`, a NaN or out-of-range input yields an arbitrary value, not poison.
            op = "fptosi" if result_type.type_code == "i" else "fptoui"
            type_name = render_type(result_type)
            conversion = f"{op} {self.render_typed_operands(node)} to {type_name}"
            return f"freeze {type_name} {self.emit_instruction(conversion)}"
        if result_type.is_float and source_type.is_float:
            op = "fpext" if result_type.bits > source_type.bits else "fptrunc"
        elif result_type.is_float:
            op = "sitofp" if source_type.type_code == "i" else "uitofp"
        elif result_type.bits > source_type.bits:
            op = "sext" if source_type.type_code == "i" else "zext"
        else:
            op = "trunc" if result_type.bits < source_type.bits else "bitcast"
        return f"{op} {self.render_typed_operands(node)} to {render_type(result_type)}"

    def render_vector_op(self, node: Node) -> str:
        result_type = render_type(node.type)
        lane_count = _get_node_type(node).lanes
        if node.op == "extract":
            return f"extractelement {self.render_typed_operands(*node.args)}, i32 {node.payload}"
        if node.op == "shuffle":
            shuffle_mask = ", ".join(f"i32 {lane_index}" for lane_index in node.payload)
            operands = self.render_typed_operands(*node.args)
            return f"shufflevector {operands}, <{lane_count} x i32> <{shuffle_mask}>"
        result_vector = "poison"
        for lane_index, element in enumerate(node.args):
            operand = self.render_typed_operands(element)
            result_vector = self.emit_instruction(
                f"insertelement {result_type} {result_vector}, {operand}, i32 {lane_index}"
            )
        if node.op == "pack":
            return f"bitcast {result_type} {result_vector} to {result_type}"
        splat_mask = f"<{lane_count} x i32> zeroinitializer"
        return f"shufflevector {result_type} {result_vector}, {result_type} poison, {splat_mask}"


# Without these attributes, LLVM splits 512-bit vectors on CPUs that it tunes for 256 bits.
_FUNCTION_ATTRIBUTES = (
    'attributes #0 = { "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
)
