"""The WGSL renderer. WGSL has no pointer casts, and only 32-bit numeric types.

Each buffer is declared once, as an array of words or of word vectors, and every access is lowered
to accesses of those elements. A 64-bit integer is held in 32 bits, and saturates on load.
"""

from typing import NamedTuple

from quantlane.lang.gpu.memory_analysis import (
    filter_memories,
    get_padded_bytes,
    is_write,
    iter_nodes,
)
from quantlane.lang.gpu.renderer import (
    GpuRenderer,
    get_access_type,
    get_entry_point_name,
    get_node_type,
    get_register_type,
    strip_parentheses,
)
from quantlane.lang.trace import Memory, Node, Program
from quantlane.lang.types import Type, boolean, i32, make_type, u32

_HELPER_FUNCTIONS = {
    "from_half": "fn from_half(bits: u32) -> f32 { return unpack2x16float(bits).x; }",
    # WGSL rejects NaN and infinity in constant expressions; a call is evaluated at run time.
    "from_bits": "fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }",
    "saturated": "fn saturated(low: i32, high: i32) -> i32 {\n"
    "  return select((high >> 31u) ^ 0x7fffffffi, low, high == (low >> 31u));\n}",
}


class _StorageElement(NamedTuple):
    """The element type in a buffer's WGSL declaration."""

    type: Type
    is_atomic: bool


def _select_storage_element(nodes: list[Node]) -> _StorageElement:
    access_nodes = [node for node in nodes if node.op != "prefetch"]
    store_types = [get_access_type(node) for node in access_nodes if is_write(node)]
    has_subword_store = any(type.nbytes < 4 for type in store_types)
    if has_subword_store or any(node.payload.is_atomic for node in access_nodes):
        return _StorageElement(u32, is_atomic=True)
    access_types = [get_access_type(node) for node in access_nodes] or [u32]
    scalar_types = {type.scalar if type.bits == 32 else u32 for type in access_types}
    # A store to one lane may rewrite its whole vector, so the narrowest store sets the width.
    if store_types:
        lane_count = min(type.lanes for type in store_types)
    else:
        lane_count = max(type.lanes for type in access_types)
    scalar_type = scalar_types.pop() if len(scalar_types) == 1 else u32
    return _StorageElement(scalar_type.x(lane_count), is_atomic=False)


def make_binding_writable(source: str, binding: int) -> str:
    """Declare `binding` as read_write: WebGPU rejects a buffer bound with mixed access."""
    declaration_prefix = f"@binding({binding}) var<storage, read"
    return source.replace(declaration_prefix + ">", declaration_prefix + "_write>")


class WgslRenderer(GpuRenderer):
    """Renders WGSL. Bindings: arrays, tables, and a uniform of workgroup count and scalars."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.storage_elements = {
            memory: _select_storage_element(nodes) for memory, nodes in self.accesses.items()
        }
        self.used_helpers = {node.payload for node in iter_nodes(program.body) if node.op == "call"}

    def emit_kernel(self) -> None:
        program = self.program
        with self.open_scope("struct Scalars"):
            self.emit_line("workgroup_count: i32,")
            for node in program.scalars:
                self.emit_line(f"p{node.payload}: {self.render_type(get_node_type(node))},")
                self.value_names[node] = f"scalars.p{node.payload}"
        bound_memories = filter_memories(program, "argument") + filter_memories(program, "table")
        for i, memory in enumerate(bound_memories):
            access_mode = "read_write" if any(map(is_write, self.accesses[memory])) else "read"
            access_mode = "read_write" if self.storage_elements[memory].is_atomic else access_mode
            array_declaration = f"{memory.name}: array<{self.render_element_type(memory)}>"
            self.emit_line(
                f"@group(0) @binding({i}) var<storage, {access_mode}> {array_declaration};"
            )
        self.emit_line(f"@group(0) @binding({len(bound_memories)}) var<uniform> scalars: Scalars;")
        for memory in filter_memories(program, "shared"):
            element_count = get_padded_bytes(memory) // self.storage_elements[memory].type.nbytes
            element_type = self.render_element_type(memory)
            self.emit_line(f"var<workgroup> {memory.name}: array<{element_type}, {element_count}>;")
        self.emit_line(f"@compute @workgroup_size({program.thread_count})")
        with self.open_scope(
            f"fn {get_entry_point_name(program)}(\n    @builtin(workgroup_id) group_id: vec3<u32>,"
            "\n    @builtin(num_workgroups) grid: vec3<u32>,"
            "\n    @builtin(local_invocation_index) local_id: u32)"
        ):
            self.declare_thread_indices("(group_id.y * grid.x + group_id.x)", "local_id")
            self.emit_line("if (group >= scalars.workgroup_count) { return; }")
            self.emit_block(program.body)
        self.lines += [
            helper_source
            for name, helper_source in _HELPER_FUNCTIONS.items()
            if name in self.used_helpers
        ]

    def render_element_type(self, memory: Memory) -> str:
        storage_element = self.storage_elements[memory]
        return (
            "atomic<u32>" if storage_element.is_atomic else self.render_type(storage_element.type)
        )

    def render_type(self, type: Type) -> str:
        scalar_name = "bool" if type.scalar is boolean else f"{type.type_code}32"
        return scalar_name if type.lanes == 1 else f"vec{type.lanes}<{scalar_name}>"

    def render_declaration(
        self, name: str, type: Type, expression: str, *, is_mutable: bool = False
    ) -> str:
        return f"{'var' if is_mutable else 'let'} {name} = {expression}"

    def render_integer(self, value: int, type: Type) -> str:
        if type.type_code == "u":
            return f"{value}u" if value < 10 else f"{min(value, 2**32 - 1):#x}u"
        return "i32(-2147483648)" if value <= -(2**31) else f"{min(value, 2**31 - 1)}i"

    def render_float_bits(self, bits: int) -> str:
        self.used_helpers.add("from_bits")
        return f"from_bits({bits:#x}u)"

    def render_cast(self, expression: str, type: Type) -> str:
        return f"{self.render_type(type)}({strip_parentheses(expression)})"

    def render_bitcast(self, expression: str, source_type: Type, type: Type) -> str:
        if self.render_type(source_type) == self.render_type(type):
            return expression
        return f"bitcast<{self.render_type(type)}>({strip_parentheses(expression)})"

    def render_select(self, condition: str, a: str, b: str) -> str:
        return f"select({b}, {a}, {condition})"

    def render_vector(self, type: Type, elements: str) -> str:
        return f"{self.render_type(type)}({elements})"

    def render_operands(self, nodes: tuple[Node, ...]) -> str:
        # Without parentheses, `a < b, c > d` would be parsed as a template list.
        expressions = [self.render_operand(node) for node in nodes]
        return ", ".join(
            expression if "<" in expression else strip_parentheses(expression)
            for expression in expressions
        )

    def get_function_name(self, op: str, type: Type) -> str:
        return "round" if op == "rint" else op

    def render_infix(self, node: Node, a: str, b: str) -> str:
        right_node = node.args[1]
        if node.op in ("shl", "shr") and right_node.op == "const":
            b = f"{right_node.payload}u"
        elif node.op in ("shl", "shr") and get_node_type(right_node).type_code != "u":
            b = self.render_cast(b, u32)
        elif node.op == "ne" and get_node_type(right_node).is_float:
            return f"(!({a} == {b}))"  # `!=` may be false for NaN
        return super().render_infix(node, a, b)

    def emit_barrier(self) -> None:
        self.emit_line("storageBarrier(); " * self.needs_global_fence + "workgroupBarrier();")

    def emit_dialect_op(self, node: Node) -> None:
        if node.op != "prefetch":
            super().emit_dialect_op(node)

    def render_index(self, node: Node, element_bytes: int, byte_offset: int = 0) -> str:
        """Render the index `(address + byte_offset) // element_bytes` for the access `node`."""
        expression = self.render_operand(node.args[0])
        stride_bytes = node.payload.stride_bytes
        constant_offset = node.payload.constant_offset + byte_offset
        if stride_bytes < element_bytes and constant_offset % element_bytes:
            if constant_offset % stride_bytes:
                expression = f"({expression} * {stride_bytes}i)"
                stride_bytes = 1
            literal = self.render_literal(constant_offset // stride_bytes, i32)
            expression = f"({expression} + {literal})"
            constant_offset = 0
        if stride_bytes > element_bytes:
            expression = f"({expression} * {stride_bytes // element_bytes}i)"
        elif stride_bytes < element_bytes:
            expression = f"({expression} >> {(element_bytes // stride_bytes).bit_length() - 1}u)"
        element_offset = constant_offset // element_bytes
        if not element_offset:
            return expression
        return f"({expression} + {self.render_literal(element_offset, i32)})"

    def render_element(self, node: Node, byte_offset: int = 0) -> str:
        memory = node.payload.memory
        index = self.render_index(node, self.storage_elements[memory].type.nbytes, byte_offset)
        return f"{memory.name}[{strip_parentheses(index)}]"

    def render_bit_offset(self, node: Node) -> str:
        element_bytes = get_access_type(node).nbytes
        index = strip_parentheses(self.render_index(node, element_bytes))
        return f"((u32({index}) & {4 // element_bytes - 1}u) * {8 * element_bytes}u)"

    def render_word_load(self, node: Node, type: Type, byte_offset: int = 0) -> str:
        """Render a load of one word or of a vector of words."""
        storage_element = self.storage_elements[node.payload.memory]
        lane_count = storage_element.type.lanes
        if type.lanes < lane_count:
            word_offsets = [byte_offset + 4 * i for i in range(type.lanes)]
            components = [
                f"{self.render_element(node, word_offset)}"
                f"[{self.render_index(node, 4, word_offset)} & {lane_count - 1}i]"
                for word_offset in word_offsets
            ]
        else:
            components = [
                self.render_element(node, byte_offset + word_offset)
                for word_offset in range(0, type.nbytes, 4 * lane_count)
            ]
        if storage_element.is_atomic:
            components = [f"atomicLoad(&{component})" for component in components]
        storage_type = storage_element.type.x(type.lanes)
        expression = (
            components[0]
            if len(components) == 1
            else self.render_vector(storage_type, ", ".join(components))
        )
        return self.render_bitcast(expression, storage_type, type)

    def render_load(self, node: Node) -> str:
        type = get_node_type(node)
        if type.bits == 32:
            return self.render_word_load(node, type)
        if type.bits == 64:
            self.used_helpers.add("saturated")
            low_word = self.render_word_load(node, i32)
            high_word = self.render_word_load(node, i32, 4)
            return self.render_bitcast(f"saturated({low_word}, {high_word})", i32, type)
        word = self.render_word_load(node, get_register_type(type))
        return self.render_truncation(f"({word} >> {self.render_bit_offset(node)})", type)

    def emit_store(self, node: Node) -> None:
        type = get_access_type(node)
        value = self.render_operand(node.args[1])
        storage_element = self.storage_elements[node.payload.memory]
        if type.nbytes < 4:  # other threads may write the remaining bytes of the word
            shift = self.declare_constant(u32, self.render_bit_offset(node))
            mask = f"{(1 << type.bits) - 1:#x}u"
            bits = self.render_bitcast(value, type, u32)
            self.emit_line(f"atomicAnd(&{self.render_element(node)}, ~({mask} << {shift}));")
            self.emit_line(f"atomicOr(&{self.render_element(node)}, ({bits} & {mask}) << {shift});")
            return
        if type.bits == 64:
            high_word = f"{value} >> 31u" if type.type_code == "i" else "0u"
            type = make_type(type.type_code, 32, 2)
            value = self.render_vector(type, f"{value}, {high_word}")
        storage_type = storage_element.type.x(type.lanes)
        lane_count = storage_element.type.lanes
        components = [self.render_bitcast(value, type, storage_type)]
        if type.lanes > lane_count:
            vector_name = self.declare_constant(storage_type, components[0])
            components = [
                f"{vector_name}.{'xyzw'[i : i + lane_count]}"
                for i in range(0, type.lanes, lane_count)
            ]
        for i, component in enumerate(components):
            element = self.render_element(node, 4 * lane_count * i)
            expression = strip_parentheses(component)
            self.emit_line(
                f"atomicStore(&{element}, {expression});"
                if storage_element.is_atomic
                else f"{element} = {expression};"
            )

    def render_atomic_add(self, node: Node) -> str:
        increment = self.render_bitcast(self.render_operand(node.args[1]), get_node_type(node), u32)
        return self.render_bitcast(
            f"atomicAdd(&{self.render_element(node)}, {increment})", u32, get_node_type(node)
        )
