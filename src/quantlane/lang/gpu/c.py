"""Renderers for OpenCL C 1.2 and CUDA C. Both have pointers, and inline PTX on NVIDIA GPUs."""

import json
from abc import abstractmethod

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
from quantlane.lang.types import Type, boolean, f32, i64, u16, u32, u64

_INTEGER_TYPE_NAMES = {8: "char", 16: "short", 32: "int", 64: "long"}


class _CRenderer(GpuRenderer):
    @abstractmethod
    def get_address_qualifier(self, memory: Memory) -> str:
        """Return the address-space qualifier of a pointer into `memory`."""

    def render_storage_type(self, type: Type) -> str:
        """Return the C name of `type` as it is stored in memory."""
        if type is boolean:
            return "bool"
        if type.is_float and type.bits == 16:
            return self.render_storage_type(u16)
        if type.is_float:
            scalar_name = "float"
        else:
            scalar_name = "u" * (type.type_code == "u") + _INTEGER_TYPE_NAMES[type.bits]
        return scalar_name if type.lanes == 1 else f"{scalar_name}{type.lanes}"

    def render_type(self, type: Type) -> str:
        return self.render_storage_type(get_register_type(type))

    def render_declaration(
        self, name: str, type: Type, expression: str, *, is_mutable: bool = False
    ) -> str:
        return f"{'' if is_mutable else 'const '}{self.render_type(type)} {name} = {expression}"

    def render_integer(self, value: int, type: Type) -> str:
        if type.bits == 64 or value == -(2**31):
            return f"(({self.render_type(type)}){value % 2**type.bits:#x}u)"
        if type.type_code == "i":
            return str(value)
        return f"{value}u" if value < 10 else f"{value:#x}u"

    def render_float_bits(self, bits: int) -> str:
        return self.render_bitcast(f"{bits:#x}u", u32, f32)

    def render_cast(self, expression: str, type: Type) -> str:
        return f"({self.render_type(type)}){expression}"

    def render_select(self, condition: str, a: str, b: str) -> str:
        return f"({condition} ? {a} : {b})"

    def get_function_name(self, op: str, type: Type) -> str:
        return f"f{op}" if type.is_float and op in ("min", "max", "abs") else op

    def emit_unroll_hint(self, unroll_factor: int) -> None:
        if unroll_factor != 1:  # 1 is the compiler's default, and 0 disables unrolling
            self.emit_line(f"#pragma unroll {max(unroll_factor, 1)}")

    def render_pointer_type(self, memory: Memory, type: Type) -> str:
        const_qualifier = "" if any(map(is_write, self.accesses[memory])) else "const "
        qualifiers = self.get_address_qualifier(memory) + const_qualifier
        return f"{qualifiers}{self.render_storage_type(type)}*"

    def render_pointer(self, node: Node) -> str:
        """Render the address of the access `node`. The caller casts it to the element type."""
        access = node.payload
        offset = self.render_operand(node.args[0])
        memory = access.memory
        element_bytes = access.memory.type.nbytes
        if access.stride_bytes == element_bytes and access.constant_offset % element_bytes == 0:
            base_pointer = memory.name
            constant_offset = access.constant_offset // element_bytes
        else:
            base_pointer = f"({self.get_address_qualifier(memory)}char*){memory.name}"
            constant_offset = access.constant_offset
            if access.stride_bytes != 1:
                if memory.address_space != "shared":
                    offset = self.render_cast(offset, i64)
                offset = f"{offset} * {access.stride_bytes}"
        if constant_offset:
            return f"({base_pointer} + {offset} + {constant_offset})"
        return f"({base_pointer} + {offset})"

    def render_element(self, node: Node) -> str:
        access = node.payload
        type = get_access_type(node)
        memory = access.memory
        if access.is_atomic:
            pointer_type = self.render_pointer_type(memory, type)
            return f"(*(volatile {pointer_type}){self.render_pointer(node)})"
        is_direct_index = (
            self.render_storage_type(type) == self.render_storage_type(memory.type)
            and access.stride_bytes == type.nbytes
        )
        if is_direct_index and not access.constant_offset:
            return f"{memory.name}[{strip_parentheses(self.render_operand(node.args[0]))}]"
        return f"(*({self.render_pointer_type(memory, type)}){self.render_pointer(node)})"

    def render_load(self, node: Node) -> str:
        return self.render_element(node)

    def emit_store(self, node: Node) -> None:
        element = strip_parentheses(self.render_element(node))
        value = strip_parentheses(self.render_operand(node.args[1]))
        self.emit_line(f"{element} = {value};")

    def render_atomic_operands(self, node: Node) -> str:
        pointer_type = self.render_pointer_type(node.payload.memory, get_node_type(node))
        return f"({pointer_type}){self.render_pointer(node)}, {self.render_operands(node.args[1:])}"

    def emit_dialect_op(self, node: Node) -> None:
        if node.op == "ptx":
            self.emit_inline_ptx(node)
        elif node.op == "ptx_result":
            self.value_names[node] = f"{self.value_names[node.args[0]]}_{node.payload}"
        elif node.op != "prefetch":
            super().emit_dialect_op(node)

    def emit_inline_ptx(self, node: Node) -> None:
        assembly, output_types, inout_count, is_volatile = node.payload
        name_prefix = self.value_names[node] = self.generate_name("r")
        outputs = []
        for i, type in enumerate(output_types):
            self.emit_line(f"{self.render_type(type)} {name_prefix}_{i};")
            outputs.append(f'"={_get_asm_constraint(type)}"({name_prefix}_{i})')
        operands = []
        for arg in node.args:
            expression = strip_parentheses(self.render_operand(arg))
            operands.append(f'{_get_asm_constraint(get_node_type(arg))}"({expression})')
        outputs += ['"+' + operand for operand in operands[:inout_count]]
        inputs = ['"' + operand for operand in operands[inout_count:]]
        asm_arguments = f"{json.dumps(assembly)} : {', '.join(outputs)} : {', '.join(inputs)}"
        self.emit_line(
            f'asm volatile({asm_arguments} : "memory");'
            if is_volatile
            else f"asm({asm_arguments});"
        )


def _get_asm_constraint(type: Type) -> str:
    return "f" if type.is_float else "l" if type.bits == 64 else "r"


class OpenClRenderer(_CRenderer):
    """Renders OpenCL C. Parameters: arrays, tables, and a struct of workgroup count and scalars."""

    def emit_prelude(self) -> None:
        if any(
            node.op == "call" and "half" in node.payload for node in iter_nodes(self.program.body)
        ):
            self.emit_line(_OPENCL_FP16_HELPERS)

    def render_attributes(self) -> str:
        return f"reqd_work_group_size({self.program.thread_count}, 1, 1)"

    def emit_kernel(self) -> None:
        program = self.program
        self.emit_prelude()
        with self.open_scope("typedef struct", "} Scalars;"):
            self.emit_line("int workgroup_count;")
            for node in program.scalars:
                self.emit_line(f"{self.render_type(get_node_type(node))} p{node.payload};")
                self.value_names[node] = f"scalars.p{node.payload}"
        arrays = filter_memories(program, "argument") + filter_memories(program, "table")
        parameters = [
            f"{self.render_pointer_type(memory, memory.type)} {memory.name}" for memory in arrays
        ]
        self.emit_line(f"__kernel __attribute__(({self.render_attributes()}))")
        parameter_list = ",\n    ".join([*parameters, "const Scalars scalars"])
        with self.open_scope(f"void {get_entry_point_name(program)}(\n    {parameter_list})"):
            for memory in filter_memories(program, "shared"):
                type_name = self.render_storage_type(memory.type)
                array_declaration = f"{type_name} {memory.name}[{memory.element_count}]"
                self.emit_line(f"__local {array_declaration} __attribute__((aligned(16)));")
            self.declare_thread_indices("get_group_id(0)", "get_local_id(0)")
            self.emit_block(program.body)
            # PoCL workaround: after a conditional barrier, all threads follow the first thread's
            # branches until the next barrier. A trailing barrier is safe if every thread that
            # returns early also skips another barrier.
            barrier_and_return_ops = [
                node.op for node in iter_nodes(program.body) if node.op in ("barrier", "return")
            ]
            if barrier_and_return_ops[-1:] == ["barrier"]:
                self.emit_barrier()

    def get_address_qualifier(self, memory: Memory) -> str:
        return "__local " if memory.address_space == "shared" else "__global "

    def render_bitcast(self, expression: str, source_type: Type, type: Type) -> str:
        return f"as_{self.render_type(type)}({strip_parentheses(expression)})"

    def render_vector(self, type: Type, elements: str) -> str:
        return f"(({self.render_type(type)})({elements}))"

    def get_function_name(self, op: str, type: Type) -> str:
        name = super().get_function_name(op, type)
        # OpenCL's integer `abs` returns an unsigned type.
        return f"({self.render_type(type)})abs" if name == "abs" else name

    def render_atomic_add(self, node: Node) -> str:
        return f"atomic_add({self.render_atomic_operands(node)})"

    def emit_barrier(self) -> None:
        self.emit_line(
            f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * self.needs_global_fence});"
        )


_OPENCL_FP16_HELPERS = """\
float from_half(uint bits) { ushort h = bits; return vload_half(0, (const half*)&h); }
uint to_half(float x) { ushort h; vstore_half_rte(x, 0, (half*)&h); return h; }"""


def compute_shared_layout(program: Program) -> tuple[dict[Memory, int], int]:
    """Return the byte offset of each CUDA shared array, and their total size in bytes.

    Each array is aligned to 128 bytes, or to 1024 bytes if its size is a multiple of 1024.
    """
    offsets = {}
    total_bytes = 0
    for memory in sorted(
        filter_memories(program, "shared"),
        key=lambda allocation: get_padded_bytes(allocation) % 1024 > 0,
    ):
        offsets[memory] = total_bytes
        total_bytes += get_padded_bytes(memory, 128)
    return offsets, total_bytes


class CudaRenderer(_CRenderer):
    """Renders CUDA C. The kernel's parameters are the arrays and then the scalars.

    No pointer is `__restrict__`: the compiler would hoist loads above `griddepcontrol.wait`.
    """

    def __init__(self, program: Program, *, use_pdl: bool) -> None:
        super().__init__(program)
        self.use_pdl = use_pdl

    def emit_kernel(self) -> None:
        program = self.program
        nodes = list(iter_nodes(self.program.body))
        self.emit_line("typedef unsigned char uchar; typedef unsigned short ushort;")
        self.emit_line(
            "typedef unsigned uint; typedef long long int64; typedef unsigned long long uint64;"
        )
        for memory in filter_memories(program, "table"):
            assert memory.values is not None
            with self.open_scope(f"__device__ const uint {memory.name}[] =", "};"):
                for offset in range(0, memory.element_count, 8):
                    self.emit_line(
                        " ".join(f"{word:#010x}," for word in memory.values[offset : offset + 8])
                    )
        arrays = filter_memories(program, "argument")
        parameters = [
            f"{self.render_pointer_type(memory, memory.type)} {memory.name}" for memory in arrays
        ]
        for node in program.scalars:
            self.value_names[node] = f"p{node.payload}"
            parameters.append(f"const {self.render_type(get_node_type(node))} p{node.payload}")
        launch_bounds = [
            program.thread_count,
            *[node.payload for node in nodes if node.op == "min_blocks"][:1],
        ]
        self.emit_line(
            f'extern "C" __global__ __launch_bounds__({", ".join(map(str, launch_bounds))})'
        )
        parameter_list = ",\n    ".join(parameters)
        with self.open_scope(f"void {get_entry_point_name(program)}(\n    {parameter_list})"):
            self.emit_line("extern __shared__ __align__(1024) char scratch[];")
            for memory, offset in compute_shared_layout(program)[0].items():
                type_name = self.render_storage_type(memory.type)
                self.emit_line(
                    f"{type_name}* const {memory.name} = ({type_name}*)(scratch + {offset});"
                )
            self.declare_thread_indices("blockIdx.x", "threadIdx.x")
            if self.use_pdl:
                self.emit_line('asm volatile("griddepcontrol.launch_dependents;");')
            if not any(node.op == "wait_for_inputs" for node in nodes):
                self.emit_grid_dependency_wait()
            self.emit_block(program.body)

    def emit_grid_dependency_wait(self) -> None:
        if self.use_pdl:
            self.emit_line('asm volatile("griddepcontrol.wait;" ::: "memory");')

    def get_address_qualifier(self, memory: Memory) -> str:
        return ""

    def render_storage_type(self, type: Type) -> str:
        # Replace `long` with `int64`, because `long` has 32 bits on Windows.
        return super().render_storage_type(type).replace("long", "int64")

    def render_bitcast(self, expression: str, source_type: Type, type: Type) -> str:
        if source_type.lanes != type.lanes:
            raise TypeError(f"cannot bitcast {source_type} to {type} on a GPU: lane counts differ")
        if source_type.is_float == type.is_float:
            return self.render_cast(expression, type)
        intrinsic_name = f"__{self.render_type(source_type)}_as_{self.render_type(type)}"
        return f"{intrinsic_name}({strip_parentheses(expression)})"

    def render_vector(self, type: Type, elements: str) -> str:
        return f"make_{self.render_type(type)}({elements})"

    def get_function_name(self, op: str, type: Type) -> str:
        return super().get_function_name(op, type) + "f" * type.is_float

    def render_atomic_add(self, node: Node) -> str:
        return f"atomicAdd({self.render_atomic_operands(node)})"

    def emit_barrier(self) -> None:
        self.emit_line("__syncthreads();")

    def render_load(self, node: Node) -> str:
        element = self.render_element(node)
        return f"__ldcs(&{element})" if node.payload.is_non_temporal else element

    def emit_dialect_op(self, node: Node) -> None:
        match node.op:
            case "wait_for_inputs":
                self.emit_grid_dependency_wait()
            case "address" | "address_to_write":
                address_space = "shared" if node.type is u32 else "global"
                self.value_names[node] = self.declare_constant(
                    get_node_type(node),
                    f"__cvta_generic_to_{address_space}{self.render_pointer(node)}",
                )
            case "prefetch":
                address = self.render_cast(self.render_pointer(node), u64)
                self.emit_line(f'asm volatile("prefetch.global.L2 [%0];" :: "l"({address}));')
            case "min_blocks":
                pass
            case _:
                super().emit_dialect_op(node)
