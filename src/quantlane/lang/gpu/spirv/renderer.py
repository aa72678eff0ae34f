"""Renders a program as SPIR-V assembly. The driver promotes local variables to registers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from quantlane.lang.gpu.renderer import (
    check_access,
    check_limits,
    get_entry_point_name,
    get_node_type,
    get_register_type,
    has_read_write_argument,
)
from quantlane.lang.gpu.spirv.memory import GlobalMemory, SharedMemory
from quantlane.lang.gpu.spirv.module import SUBGROUP_SCOPE, WORKGROUP_SCOPE, ModuleBuilder
from quantlane.lang.trace import Node, Program
from quantlane.lang.types import Type, boolean, f16, f32, i32, make_type, u32

if TYPE_CHECKING:
    from quantlane.lang.gpu.spirv.target import Vulkan

_ORDERED_COMPARISONS = {
    "lt": "LessThan",
    "le": "LessThanEqual",
    "gt": "GreaterThan",
    "ge": "GreaterThanEqual",
}
# The opcodes of each operation, indexed like `_TYPE_CODES`: float, signed, unsigned, boolean.
_INSTRUCTIONS = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "sub": ("FSub", "ISub", "ISub"),
    "mul": ("FMul", "IMul", "IMul"),
    "div": ("FDiv", "SDiv", "UDiv"),
    "rem": ("", "", "UMod"),
    "neg": ("FNegate", "SNegate", "SNegate"),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "not": ("", "Not", "Not", "LogicalNot"),
    "shl": ("", "ShiftLeftLogical", "ShiftLeftLogical"),
    "shr": ("", "ShiftRightArithmetic", "ShiftRightLogical"),
    "eq": ("FOrdEqual", "IEqual", "IEqual", "LogicalEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual", "LogicalNotEqual"),
    **{op: (f"FOrd{name}", f"S{name}", f"U{name}") for op, name in _ORDERED_COMPARISONS.items()},
}
# Functions of the GLSL.std.450 extended instruction set, indexed like `_TYPE_CODES`.
_GLSL_FUNCTIONS = {
    "min": ("FMin", "SMin", "UMin"),
    "max": ("FMax", "SMax", "UMax"),
    "abs": ("FAbs", "SAbs"),
    "sqrt": ("Sqrt",),
    "rint": ("RoundEven",),
    "fma": ("Fma",),
}
_TYPE_CODES = ("f", "i", "u", "bool")
# Memory semantics flags: AcquireRelease | MakeAvailable | MakeVisible | WorkgroupMemory.
_SHARED_MEMORY_SEMANTICS = 0x8 | 0x2000 | 0x4000 | 0x100
_GLOBAL_MEMORY_SEMANTICS = 0x40  # UniformMemory


class SpirvRenderer:
    def __init__(self, program: Program, target: "Vulkan") -> None:
        check_limits(program)
        self.program = program
        self.target = target
        self.module = ModuleBuilder()
        self._needs_global_fence = has_read_write_argument(program)
        self._global_memory = GlobalMemory(
            self.module, program, target.max_push_constant_bytes, self._needs_global_fence
        )
        self._shared_memory = SharedMemory(self.module, program)
        self._value_ids = dict(zip(program.scalars, self._global_memory.scalars))
        self._loop_exit_labels: list[str] = []
        self._thread_indices = self._emit_thread_indices()

    def render_program(self) -> str:
        module = self.module
        group_index = self._thread_indices["group"]
        workgroup_count = self._global_memory.workgroup_count
        is_in_grid = module.emit_value("SLessThan", boolean, group_index, workgroup_count)
        with self._emit_conditional(is_in_grid):
            self._emit_block(self.program.body)
        module.execution_modes.append(f"LocalSize {self.program.thread_count} 1 1")
        for mode, bit_width in self.target.float_modes:
            if bit_width == 32 or "Float16" in module.capabilities:
                module.capabilities.add(mode)
                module.execution_modes.append(f"{mode} {bit_width}")
        return module.render_assembly(get_entry_point_name(self.program))

    def _emit_thread_indices(self) -> dict[str, str]:
        """Emit the workgroup and thread indices, masked to be provably non-negative.

        The mask lets the driver's compiler emit cheaper divisions.
        """
        module = self.module

        def load_builtin(name: str, axis: int) -> str:
            variable = module.declare_global(
                f"%{name}", "Input", module.declare_value_type(u32.x(3)), f"BuiltIn {name}"
            )
            return module.emit_value(
                "CompositeExtract", u32, module.emit_value("Load", u32.x(3), variable), axis
            )

        group_offset = module.emit_value(
            "IMul", u32, load_builtin("WorkgroupId", 1), load_builtin("NumWorkgroups", 0)
        )
        group_index = module.emit_value("IAdd", u32, group_offset, load_builtin("WorkgroupId", 0))
        thread_index = load_builtin("LocalInvocationId", 0)
        thread_index_bits = (self.program.thread_count - 1).bit_length()
        return {
            "group": module.emit_value(
                "BitwiseAnd", i32, group_index, module.declare_u32((1 << 31) - 1)
            ),
            "thread": module.emit_value(
                "BitwiseAnd", i32, thread_index, module.declare_u32((1 << thread_index_bits) - 1)
            ),
        }

    def _get_value_id(self, node: Node) -> str:
        if node.op == "const":
            return self.module.declare_constant(node.payload, get_node_type(node))
        return self._value_ids[node]

    def _emit_block(self, body: list[Node]) -> None:
        for node, next_node in zip(body, [*body[1:], None]):
            args = [self._get_value_id(arg) for arg in node.args]
            if node.op == "if":
                else_body = next_node.body if next_node and next_node.op == "else" else None
                with self._emit_conditional(args[0], else_body):
                    self._emit_block(node.body or [])
            elif node.type is None or node.op == "loop":
                self._emit_statement(node, args)
            else:
                self._value_ids[node] = self._emit_value(node, node.type, args)

    @contextmanager
    def _emit_conditional(
        self, condition: str, else_body: list[Node] | None = None
    ) -> Iterator[None]:
        module = self.module
        then_label = module.generate_id()
        else_label = module.generate_id()
        merge_label = module.generate_id()
        module.emit_op("SelectionMerge", merge_label, "None")
        module.emit_op(
            "BranchConditional", condition, then_label, else_label if else_body else merge_label
        )
        module.emit_label(then_label)
        yield
        module.emit_op("Branch", merge_label)
        if else_body:
            module.emit_label(else_label)
            self._emit_block(else_body)
            module.emit_op("Branch", merge_label)
        module.emit_label(merge_label)

    def _emit_counted_loop(self, node: Node, start: str, stop: str, step: str) -> None:
        """Emit a counted loop as a guarded do-while loop.

        With the exit test at the top, lavapipe executes the body once more with all threads masked
        off, and still performs the loads whose address is uniform.
        """
        module = self.module
        counter = self.module.declare_local(i32)

        def emit_loop_condition() -> str:
            next_index = module.emit_value("IAdd", i32, self._value_ids[node], step)
            module.emit_op("Store", counter, next_index)
            return module.emit_value("SLessThan", boolean, next_index, stop)

        module.emit_op("Store", counter, start)
        loop_control = {1: "None", 0: "DontUnroll"}.get(
            node.payload, f"PartialCount {node.payload}"
        )
        with (
            self._emit_conditional(module.emit_value("SLessThan", boolean, start, stop)),
            self._emit_loop(loop_control, emit_loop_condition),
        ):
            self._value_ids[node] = module.emit_value("Load", i32, counter)
            self._emit_block(node.body or [])

    @contextmanager
    def _emit_loop(
        self, loop_control: str, emit_loop_condition: Callable[[], str]
    ) -> Iterator[None]:
        module = self.module
        header_label = module.generate_id()
        body_label = module.generate_id()
        continue_label = module.generate_id()
        merge_label = module.generate_id()
        module.emit_op("Branch", header_label)
        module.emit_label(header_label)
        module.emit_op("LoopMerge", merge_label, continue_label, loop_control)
        module.emit_op("Branch", body_label)
        module.emit_label(body_label)
        self._loop_exit_labels.append(merge_label)
        yield
        self._loop_exit_labels.pop()
        module.emit_op("Branch", continue_label)
        module.emit_label(continue_label)
        module.emit_op("BranchConditional", emit_loop_condition(), header_label, merge_label)
        module.emit_label(merge_label)

    def _emit_statement(self, node: Node, args: list[str]) -> None:
        module = self.module
        match node.op:
            case "loop":
                self._emit_counted_loop(node, *args)
            case "forever":
                with self._emit_loop("None", lambda: module.declare_constant(True, boolean)):
                    self._emit_block(node.body or [])
            case "break" | "return":
                module.emit_op(
                    *("Branch", self._loop_exit_labels[-1]) if node.op == "break" else ("Return",)
                )
                # Start an unreachable basic block for any instructions after the terminator.
                module.emit_label(module.generate_id())
            case "write":
                module.emit_op("Store", *args)
            case "store":
                check_access(node)
                self._emit_masked(
                    args[2:], lambda: self._select_memory(node).store(node, *args[:2])
                )
            case "matrix_store":
                pointer, *layout_operands = self._shared_memory.emit_matrix_operands(
                    node, args[0], node.args[2].payload
                )
                module.emit_op("CooperativeMatrixStoreKHR", pointer, args[1], *layout_operands)
            case "barrier":
                memory_semantics = module.declare_u32(
                    _SHARED_MEMORY_SEMANTICS | _GLOBAL_MEMORY_SEMANTICS * self._needs_global_fence
                )
                module.emit_op(
                    "ControlBarrier",
                    module.declare_u32(WORKGROUP_SCOPE),
                    module.declare_u32(WORKGROUP_SCOPE),
                    memory_semantics,
                )
            case "else" | "prefetch":
                pass
            case _:
                raise TypeError(f"the SPIR-V renderer does not support op {node.op!r}")

    def _emit_masked(self, masks: list[str], emit_body: Callable[[], None]) -> None:
        if not masks:
            return emit_body()
        with self._emit_conditional(masks[0]):
            emit_body()

    def _select_memory(self, node: Node) -> GlobalMemory | SharedMemory:
        is_shared = node.payload.memory.address_space == "shared"
        return self._shared_memory if is_shared else self._global_memory

    def _emit_load(self, node: Node, type: Type, offset: str, *masks: str) -> str:
        check_access(node)
        if not masks:
            return self._select_memory(node).load(node, offset)
        module = self.module
        result = module.declare_local(type)
        module.emit_op("Store", result, module.declare_constant(0, type))
        with self._emit_conditional(masks[0]):
            module.emit_op("Store", result, self._select_memory(node).load(node, offset))
        return module.emit_value("Load", type, result)

    def _emit_value(self, node: Node, type: Type, args: list[str]) -> str:
        module = self.module
        match node.op:
            case "builtin":
                return self._thread_indices[node.payload]
            case "variable":
                variable = module.declare_local(type)
                module.emit_op("Store", variable, args[0])
                return variable
            case "read":
                return module.emit_value("Load", type, *args)
            case "load":
                return self._emit_load(node, type, *args)
            case "atomic_add":
                return self._select_memory(node).atomic_add(node, *args)
            case "matrix_load":
                layout = (arg.payload for arg in node.args[1:])
                matrix_operands = self._shared_memory.emit_matrix_operands(node, args[0], *layout)
                return module.emit_value("CooperativeMatrixLoadKHR", type, *matrix_operands)
            case "matrix_product":
                return module.emit_value("CooperativeMatrixMulAddKHR", type, *args)
            case "select":
                return module.emit_value("Select", type, *args)
            case "pack":
                return module.emit_value("CompositeConstruct", type, *args)
            case "extract":
                return module.emit_value("CompositeExtract", type, *args, node.payload)
            case "call":
                return self._emit_call(node.payload, type, args)
        return self._emit_truncation(self._emit_arithmetic(node, type, args), type)

    def _emit_arithmetic(self, node: Node, type: Type, args: list[str]) -> str:
        module = self.module
        op = node.op
        source_type = get_node_type(node.args[0])
        type_code_index = _TYPE_CODES.index(source_type.type_code)
        source_register_type = get_register_type(source_type)
        register_type = get_register_type(type)
        if op in ("convert", "bitcast") and source_register_type is register_type:
            return args[0]
        if op == "bitcast":
            return module.emit_value("Bitcast", type, *args)
        if op == "convert":
            return self._emit_conversion(args[0], source_register_type, register_type)
        if op == "abs" and source_type.type_code == "u":
            return args[0]
        if op == "fma" and not type.is_float:
            product = module.emit_value("IMul", type, *args[:2])
            return module.emit_value("IAdd", type, product, args[2])
        # In Vulkan, OpSRem is undefined for negative operands.
        if op == "rem" and source_type.type_code == "i":
            quotient = module.emit_value("SDiv", type, *args)
            product = module.emit_value("IMul", type, quotient, args[1])
            return module.emit_value("ISub", type, args[0], product)
        if op in _GLSL_FUNCTIONS:
            return module.emit_value(
                "ExtInst", type, "%glsl", _GLSL_FUNCTIONS[op][type_code_index], *args
            )
        if op not in _INSTRUCTIONS:
            raise TypeError(f"the SPIR-V renderer does not support op {op!r} with type {type}")
        return module.emit_value(_INSTRUCTIONS[op][type_code_index], type, *args)

    def _emit_conversion(self, value: str, source_type: Type, type: Type) -> str:
        module = self.module
        if source_type is boolean:
            return module.emit_value(
                "Select",
                type,
                value,
                module.declare_constant(1, type),
                module.declare_constant(0, type),
            )
        if type is boolean:
            not_equal_opcode = _INSTRUCTIONS["ne"][_TYPE_CODES.index(source_type.type_code)]
            return module.emit_value(
                not_equal_opcode, type, value, module.declare_constant(0, source_type)
            )
        if source_type.is_float or type.is_float:
            type_prefixes = (
                {"i": "S", "u": "U", "f": "F"}[operand_type.type_code]
                for operand_type in (source_type, type)
            )
            return module.emit_value("Convert{}To{}".format(*type_prefixes), type, value)
        if source_type.bits != type.bits:
            resized_type = make_type(source_type.type_code, type.bits, type.lanes)
            value = module.emit_value(
                "SConvert" if source_type.type_code == "i" else "UConvert", resized_type, value
            )
        if source_type.type_code == type.type_code:
            return value
        return module.emit_value("Bitcast", type, value)

    def _emit_truncation(self, value: str, type: Type) -> str:
        """Truncate a 32-bit register to the width of `type`, and sign- or zero-extend it."""
        if get_register_type(type) is type:
            return value
        module = self.module
        op = f"BitField{'S' if type.type_code == 'i' else 'U'}Extract"
        return module.emit_value(
            op, type, value, module.declare_u32(0), module.declare_u32(type.bits)
        )

    def _emit_call(self, name: str, type: Type, args: list[str]) -> str:
        """Emit the primitive `name` of the `Vulkan` target."""
        module = self.module
        match name:
            case "dot4":
                module.capabilities |= {"DotProduct", "DotProductInput4x8BitPacked"}
                return module.emit_value("SDot", type, *args, "PackedVectorFormat4x8Bit")
            case "shuffle_xor":
                module.capabilities.add("GroupNonUniformShuffle")
                return module.emit_value(
                    "GroupNonUniformShuffleXor", type, module.declare_u32(SUBGROUP_SCOPE), *args
                )
            case "from_half":
                float_pair = module.emit_value(
                    "ExtInst", f32.x(2), "%glsl", "UnpackHalf2x16", *args
                )
                return module.emit_value("CompositeExtract", type, float_pair, 0)
            case "to_halves":
                float_pair = module.emit_value("CompositeConstruct", f32.x(2), *args)
                return module.emit_value(
                    "Bitcast", type, module.emit_value("FConvert", f16.x(2), float_pair)
                )
            case "scale_halves":
                a, b, *fma_operands = (module.emit_value("Bitcast", f16.x(2), arg) for arg in args)
                biased_value = module.emit_value("FAdd", f16.x(2), a, b)
                module.add_decoration(biased_value, "NoContraction")
                result = module.emit_value(
                    "ExtInst", f16.x(2), "%glsl", "Fma", biased_value, *fma_operands
                )
                return module.emit_value("Bitcast", type, result)
        return module.emit_value("ExtInst", type, "%glsl", name.capitalize(), *args)
