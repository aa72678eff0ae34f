"""The base renderer for WGSL, OpenCL C and CUDA C.

Integers narrower than 32 bits are held in 32-bit registers, sign- or zero-extended.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from quantlane.lang.gpu.memory_analysis import (
    collect_accesses,
    filter_memories,
    get_padded_bytes,
    is_write,
    iter_nodes,
)
from quantlane.lang.trace import MemoryAccess, Node, Program
from quantlane.lang.types import Type, boolean, i32, make_type

_ARITHMETIC_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}
_BITWISE_OPERATORS = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_COMPARISON_OPERATORS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX_OPERATORS = _ARITHMETIC_OPERATORS | _BITWISE_OPERATORS | _COMPARISON_OPERATORS
# Pairs of a lane count and a bit width.
_SUPPORTED_ACCESS_SHAPES = {(1, 8), (1, 16), (1, 32), (1, 64), (2, 32), (4, 32)}
_MATH_FUNCTIONS = ("min", "max", "abs", "sqrt", "rint", "fma")
_INLINABLE_OPS = {
    *_INFIX_OPERATORS,
    *_MATH_FUNCTIONS,
    "neg",
    "not",
    "convert",
    "bitcast",
    "select",
    "pack",
    "read",
}
_MAX_INLINE_LENGTH = 56


def get_node_type(node: Node) -> Type:
    assert node.type is not None
    return node.type


def get_access_type(access_node: Node) -> Type:
    """Return the type of the value that `access_node` loads or stores."""
    return access_node.type or get_node_type(access_node.args[1])


def get_register_type(type: Type) -> Type:
    if type.type_code in "iu" and type.bits < 32:
        return make_type(type.type_code, 32, type.lanes)
    return type


def get_entry_point_name(program: Program) -> str:
    """Return the kernel's name with a suffix that avoids collisions with reserved words."""
    return f"{program.name}_kernel"


def has_read_write_argument(program: Program) -> bool:
    """Return whether an argument is both read and written, so barriers must fence global memory."""
    return any(
        any(map(is_write, nodes)) and any(node.op == "load" for node in nodes)
        for memory, nodes in collect_accesses(program).items()
        if memory.address_space == "argument"
    )


def check_limits(program: Program) -> None:
    target = program.target
    shared_bytes = sum(map(get_padded_bytes, filter_memories(program, "shared")))
    if shared_bytes > target.shared_bytes or program.thread_count > target.max_threads:
        raise ValueError(
            f"kernel {program.name} requires {program.thread_count} threads and {shared_bytes} "
            f"bytes of shared memory, expected at most max_threads = {target.max_threads} and "
            f"shared_bytes = {target.shared_bytes}"
        )


def check_access(node: Node) -> None:
    type = get_access_type(node)
    is_gather = get_node_type(node.args[0]).lanes > 1
    if is_gather or (type.lanes, type.bits) not in _SUPPORTED_ACCESS_SHAPES:
        raise TypeError(
            f"unsupported GPU {node.op} of {type} with an offset of type {node.args[0].type}, "
            "expected a scalar, or 2 or 4 contiguous 32-bit words"
        )


def strip_parentheses(expression: str) -> str:
    """Remove one pair of parentheses, if it encloses the whole `expression`."""
    depth = 0
    for i, character in enumerate(expression):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return expression[1:-1] if 0 < i == len(expression) - 1 else expression
    return expression


class GpuRenderer(ABC):
    """A source renderer. Every returned expression can be an operand without more parentheses."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.accesses = collect_accesses(program)
        self.value_names: dict[Node, str] = {}
        self.lines: list[str] = []
        self._indent_level = 0
        self._name_counter = 0
        self._use_counts = Counter(arg for node in iter_nodes(program.body) for arg in node.args)
        self.needs_global_fence = has_read_write_argument(program)

    @abstractmethod
    def emit_kernel(self) -> None:
        """Emit the declarations and the entry point, whose body is `self.program.body`."""

    @abstractmethod
    def render_type(self, type: Type) -> str: ...

    @abstractmethod
    def render_declaration(
        self, name: str, type: Type, expression: str, *, is_mutable: bool = False
    ) -> str: ...

    @abstractmethod
    def render_integer(self, value: int, type: Type) -> str: ...

    @abstractmethod
    def render_float_bits(self, bits: int) -> str: ...

    @abstractmethod
    def render_cast(self, expression: str, type: Type) -> str: ...

    @abstractmethod
    def render_bitcast(self, expression: str, source_type: Type, type: Type) -> str: ...

    @abstractmethod
    def render_select(self, condition: str, a: str, b: str) -> str: ...

    @abstractmethod
    def render_vector(self, type: Type, elements: str) -> str: ...

    @abstractmethod
    def get_function_name(self, op: str, type: Type) -> str:
        """Return this dialect's function name for `op`: min, max, abs, sqrt, rint or fma."""

    @abstractmethod
    def render_load(self, node: Node) -> str: ...

    @abstractmethod
    def emit_store(self, node: Node) -> None: ...

    @abstractmethod
    def render_atomic_add(self, node: Node) -> str: ...

    @abstractmethod
    def emit_barrier(self) -> None: ...

    def emit_unroll_hint(self, unroll_factor: int) -> None:  # noqa: B027
        """Emit a loop-unrolling hint, if the dialect supports unrolling hints."""

    def emit_dialect_op(self, node: Node) -> None:
        """Emit an operation that is specific to this dialect."""
        raise TypeError(
            f"{type(self).__name__} does not support op {node.op!r} with type {node.type}"
        )

    def render_program(self) -> str:
        check_limits(self.program)
        self.emit_kernel()
        return "\n".join(self.lines) + "\n"

    def declare_thread_indices(self, group_expression: str, thread_expression: str) -> None:
        """Declare the workgroup and thread indices, masked to be provably non-negative.

        The mask lets the compiler emit cheaper divisions.
        """
        group_mask = (1 << 31) - 1
        thread_mask = (1 << (self.program.thread_count - 1).bit_length()) - 1
        for name, expression, mask in (
            ("group", group_expression, group_mask),
            ("thread", thread_expression, thread_mask),
        ):
            index = self.render_cast(f"({expression} & {mask:#x}u)", i32)
            self.emit_line(self.render_declaration(name, i32, index) + ";")

    def emit_line(self, line: str) -> None:
        self.lines.append("  " * self._indent_level + line)

    @contextmanager
    def open_scope(self, header: str, footer: str = "}") -> Iterator[None]:
        self.emit_line(header + " {")
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self.emit_line(footer)

    def generate_name(self, prefix: str = "t") -> str:
        self._name_counter += 1
        return f"{prefix}{self._name_counter}"

    def declare_constant(self, type: Type, expression: str) -> str:
        name = self.generate_name()
        self.emit_line(self.render_declaration(name, type, strip_parentheses(expression)) + ";")
        return name

    def declare_variable(self, type: Type, expression: str) -> str:
        name = self.generate_name("v")
        initializer = strip_parentheses(expression)
        self.emit_line(self.render_declaration(name, type, initializer, is_mutable=True) + ";")
        return name

    def render_operand(self, node: Node) -> str:
        if node.op == "const":
            return self.render_literal(node.payload, get_node_type(node))
        return self.value_names[node]

    def render_operands(self, nodes: tuple[Node, ...]) -> str:
        return ", ".join(strip_parentheses(self.render_operand(node)) for node in nodes)

    def render_literal(self, value: float, type: Type) -> str:
        if type.lanes > 1:
            return self.render_vector(
                type, ", ".join([self.render_literal(value, type.scalar)] * type.lanes)
            )
        if type is boolean:
            return "true" if value else "false"
        if type.is_float:
            with np.errstate(over="ignore"):
                float32_value = np.float32(value)
            if not math.isfinite(float32_value):
                return self.render_float_bits(int(float32_value.view(np.uint32)))
            literal = f"{float32_value!s}f"
        else:
            literal = self.render_integer(int(value), get_register_type(type))
        return f"({literal})" if literal.startswith("-") else literal

    def emit_block(self, body: list[Node]) -> None:
        inlinable_nodes = self._find_inlinable_nodes(body)
        for node in body:
            if node.op in _INLINABLE_OPS:
                expression = self.render_expression(node)
                should_inline = node in inlinable_nodes and len(expression) <= _MAX_INLINE_LENGTH
                if not should_inline:
                    expression = self.declare_constant(get_node_type(node), expression)
                self.value_names[node] = expression
            elif isinstance(node.payload, MemoryAccess) and node.op in ("load", "store"):
                self.emit_access(node)
            else:
                self.emit_statement(node)

    def _find_inlinable_nodes(self, body: list[Node]) -> set[Node]:
        """Return the nodes that have one use, with no side effect between definition and use."""
        inlinable_nodes: set[Node] = set()
        candidate_nodes: set[Node] = set()
        for node in body:
            if node.op != "loop":  # a loop's bounds are re-evaluated on every iteration
                inlinable_nodes.update(
                    arg
                    for arg in node.args
                    if arg in candidate_nodes and self._use_counts[arg] == 1
                )
            if node.has_side_effect:
                candidate_nodes = set()
            candidate_nodes.add(node)
        return inlinable_nodes

    def emit_statement(self, node: Node) -> None:
        args = [self.render_operand(arg) for arg in node.args if arg.type is not None]
        match node.op:
            case "builtin":
                self.value_names[node] = node.payload
            case "extract":
                self.value_names[node] = f"{args[0]}.{'xyzw'[node.payload]}"
            case "variable":
                self.value_names[node] = self.declare_variable(get_node_type(node), args[0])
            case "write":
                self.emit_line(f"{args[0]} = {strip_parentheses(args[1])};")
            case "call":
                self.value_names[node] = self.declare_constant(
                    get_node_type(node), f"{node.payload}({self.render_operands(node.args)})"
                )
            case "atomic_add":
                self.value_names[node] = self.declare_constant(
                    get_node_type(node), self.render_atomic_add(node)
                )
            case "barrier":
                self.emit_barrier()
            case "break" | "return":
                self.emit_line(f"{node.op};")
            case "if" | "else" | "forever" | "loop":
                with self.open_scope(self._render_block_header(node, args)):
                    self.emit_block(node.body or [])
            case _:
                self.emit_dialect_op(node)

    def _render_block_header(self, node: Node, args: list[str]) -> str:
        if node.op != "loop":
            condition = strip_parentheses(args[0]) if args else "true"
            return {"if": f"if ({condition})", "else": "else", "forever": "for (;;)"}[node.op]
        counter = self.value_names[node] = self.generate_name("k")
        self.emit_unroll_hint(node.payload)
        initializer = self.render_declaration(counter, i32, args[0], is_mutable=True)
        return f"for ({initializer}; {counter} < {args[1]}; {counter} += {args[2]})"

    def emit_access(self, node: Node) -> None:
        check_access(node)
        type = get_access_type(node)
        masks = node.args[1 if node.op == "load" else 2 :]
        if not masks and node.op == "load":
            self.value_names[node] = self.declare_constant(type, self.render_load(node))
        elif not masks:
            self.emit_store(node)
        else:
            if node.op == "load":
                self.value_names[node] = self.declare_variable(type, self.render_literal(0, type))
            with self.open_scope(f"if ({self.render_operands(masks)})"):
                if node.op == "load":
                    value = strip_parentheses(self.render_load(node))
                    self.emit_line(f"{self.value_names[node]} = {value};")
                else:
                    self.emit_store(node)

    def render_expression(self, node: Node) -> str:
        op = node.op
        type = get_node_type(node)
        source_type = get_node_type(node.args[0])
        args = [self.render_operand(arg) for arg in node.args]
        match op:
            case "read":
                return args[0]
            case "select":
                return self.render_select(*args)
            case "pack":
                return self.render_vector(type, self.render_operands(node.args))
            case "convert":
                is_same_type = self.render_type(type) == self.render_type(source_type)
                expression = args[0] if is_same_type else self.render_cast(args[0], type)
            case "bitcast":
                expression = self.render_bitcast(
                    args[0], get_register_type(source_type), get_register_type(type)
                )
            case "not":
                expression = f"({'!' if type is boolean else '~'}{args[0]})"
            case "neg" if type.type_code == "u":
                expression = f"({self.render_literal(0, type)} - {args[0]})"
            case "neg":
                expression = f"(-{args[0]})"
            case _ if op in _MATH_FUNCTIONS:
                function_name = self.get_function_name(op, type)
                expression = f"{function_name}({self.render_operands(node.args)})"
            case _:
                expression = self.render_infix(node, *args)
        return self.render_truncation(expression, type)

    def render_infix(self, node: Node, a: str, b: str) -> str:
        op = "ne" if node.op == "xor" and node.type is boolean else node.op
        return f"({a} {_INFIX_OPERATORS[op]} {b})"

    def render_truncation(self, expression: str, type: Type) -> str:
        """Truncate a 32-bit register to the width of `type`, and sign- or zero-extend it."""
        if get_register_type(type) is type:
            return expression
        if type.type_code == "u":
            return f"({expression} & {(1 << type.bits) - 1:#x}u)"
        return f"(({expression} << {32 - type.bits}u) >> {32 - type.bits}u)"
