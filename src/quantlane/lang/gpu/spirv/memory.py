"""SPIR-V code generation for kernel arguments, global memory and shared memory."""

from itertools import accumulate

from quantlane.lang.gpu.memory_analysis import filter_memories, get_padded_bytes
from quantlane.lang.gpu.renderer import get_access_type, get_node_type, get_register_type
from quantlane.lang.gpu.spirv.module import QUEUE_FAMILY_SCOPE, WORKGROUP_SCOPE, ModuleBuilder
from quantlane.lang.trace import Memory, Node, Program
from quantlane.lang.types import Type, i32, i64, make_type, u32, u64

_GLOBAL_STORAGE_CLASS = "PhysicalStorageBuffer"
_UVEC4 = u32.x(4)


def get_push_constant_bytes(program: Program, max_push_bytes: int) -> int:
    """Return how many bytes of kernel arguments are push constants, given `max_push_bytes`.

    The arguments are the array addresses, the table addresses, the workgroup count and the scalars.
    If the arguments exceed `max_push_bytes`, the last 8 bytes hold an overflow buffer's address.
    """
    address_count = len(filter_memories(program, "argument") + filter_memories(program, "table"))
    argument_bytes = 8 * address_count + 4 + 4 * len(program.scalars)
    return argument_bytes if argument_bytes <= max_push_bytes else max_push_bytes - 8


class GlobalMemory:
    """Emits global-memory accesses through 64-bit buffer device addresses."""

    def __init__(
        self, module: ModuleBuilder, program: Program, max_push_bytes: int, is_coherent: bool
    ) -> None:
        """Load the arguments. If `is_coherent`, a barrier makes stores visible to other threads."""
        self.module = module
        self._access_flags = "Aligned|NonPrivatePointer" if is_coherent else "Aligned"
        memories = filter_memories(program, "argument") + filter_memories(program, "table")
        types = [*[u64] * len(memories), i32, *map(get_node_type, program.scalars)]
        values = self._load_arguments(types, get_push_constant_bytes(program, max_push_bytes))
        self._base_addresses = dict(zip(memories, values))
        self.workgroup_count, *self.scalars = values[len(memories) :]

    def _load_arguments(self, types: list[Type], push_bytes: int) -> list[str]:
        module = self.module
        byte_offsets = accumulate((argument_type.nbytes for argument_type in types), initial=0)
        argument_layout = list(zip(types, byte_offsets))
        overflow_arguments = [
            (type, byte_offset - push_bytes)
            for type, byte_offset in argument_layout
            if byte_offset >= push_bytes
        ]
        push_arguments = argument_layout[: len(argument_layout) - len(overflow_arguments)]
        if overflow_arguments:
            push_arguments.append((u64, push_bytes))
        members = [(module.declare_value_type(type), offset) for type, offset in push_arguments]
        struct_type = module.declare_block_type("%Arguments", members)
        push_block = module.declare_global("%arguments", "PushConstant", struct_type)
        values = []
        for i, (type, _) in enumerate(push_arguments):
            member = module.emit_value(
                "AccessChain",
                module.declare_pointer_type("PushConstant", module.declare_value_type(type)),
                push_block,
                module.declare_u32(i),
            )
            values.append(module.emit_value("Load", type, member))
        overflow_address = values.pop() if overflow_arguments else ""
        for type, byte_offset in overflow_arguments:
            pointer = self._emit_address_cast(overflow_address, byte_offset, type)
            values.append(module.emit_value("Load", type, pointer, "Aligned", type.nbytes))
        return values

    def _emit_address_cast(self, address: str, byte_offset: int, type: Type) -> str:
        module = self.module
        if byte_offset:
            address = module.emit_value(
                "IAdd", u64, address, module.declare_constant(byte_offset, u64)
            )
        return module.emit_value(
            "ConvertUToPtr",
            module.declare_pointer_type(_GLOBAL_STORAGE_CLASS, module.declare_storage_type(type)),
            address,
        )

    def _emit_pointer(self, node: Node, offset: str, type: Type) -> str:
        module = self.module
        access = node.payload
        byte_offset = module.emit_value(
            "IMul",
            u64,
            module.emit_value("SConvert", i64, offset),
            module.declare_constant(access.stride_bytes, u64),
        )
        address = module.emit_value("IAdd", u64, self._base_addresses[access.memory], byte_offset)
        return self._emit_address_cast(address, access.constant_offset, type)

    def load(self, node: Node, offset: str) -> str:
        module = self.module
        type = get_node_type(node)
        storage_type = _get_storage_type(type)
        pointer = self._emit_pointer(node, offset, storage_type)
        if node.payload.is_atomic:
            return module.emit_value(
                "AtomicLoad",
                type,
                pointer,
                module.declare_u32(QUEUE_FAMILY_SCOPE),
                module.declare_u32(0),
            )
        value = module.emit_value(
            "Load",
            module.declare_storage_type(storage_type),
            pointer,
            self._access_flags,
            type.nbytes,
        )
        if type.bits >= 32:
            return value
        return module.emit_value("SConvert" if type.type_code == "i" else "UConvert", type, value)

    def store(self, node: Node, offset: str, value: str) -> None:
        module = self.module
        type = _get_storage_type(get_access_type(node))
        pointer = self._emit_pointer(node, offset, type)
        if node.payload.is_atomic:
            return module.emit_op(
                "AtomicStore",
                pointer,
                module.declare_u32(QUEUE_FAMILY_SCOPE),
                module.declare_u32(0),
                value,
            )
        if type.bits < 32:
            value = module.emit_value("UConvert", module.declare_storage_type(type), value)
        module.emit_op("Store", pointer, value, self._access_flags, type.nbytes)

    def atomic_add(self, node: Node, offset: str, increment: str) -> str:
        module = self.module
        type = get_node_type(node)
        pointer = self._emit_pointer(node, offset, type)
        return module.emit_value(
            "AtomicIAdd",
            type,
            pointer,
            module.declare_u32(QUEUE_FAMILY_SCOPE),
            module.declare_u32(0),
            increment,
        )


def _get_storage_type(type: Type) -> Type:
    return make_type("u", type.bits, 1) if type.bits < 32 else type


class SharedMemory:
    """Emits shared-memory accesses. All shared arrays use one uvec4 array, because SPIR-V has
    no pointer casts.
    """

    def __init__(self, module: ModuleBuilder, program: Program) -> None:
        self.module = module
        memories = filter_memories(program, "shared")
        *base_offsets, self._nbytes = accumulate(map(get_padded_bytes, memories), initial=0)
        self._base_offsets: dict[Memory, int] = dict(zip(memories, base_offsets))

    def _emit_index(self, node: Node, offset: str, element_bytes: int, byte_offset: int = 0) -> str:
        """Emit the index `(address + byte_offset) // element_bytes` for the access `node`."""
        module = self.module
        stride_bytes = node.payload.stride_bytes
        element_offset, remainder_bytes = divmod(
            self._base_offsets[node.payload.memory] + node.payload.constant_offset + byte_offset,
            element_bytes,
        )
        if remainder_bytes:
            offset = module.emit_value(
                "IAdd",
                i32,
                module.emit_value("IMul", i32, offset, module.declare_u32(stride_bytes)),
                module.declare_u32(remainder_bytes),
            )
            stride_bytes = 1
        if stride_bytes > element_bytes:
            offset = module.emit_value(
                "IMul", i32, offset, module.declare_u32(stride_bytes // element_bytes)
            )
        elif stride_bytes < element_bytes:
            shift = module.declare_u32((element_bytes // stride_bytes).bit_length() - 1)
            offset = module.emit_value("ShiftRightArithmetic", i32, offset, shift)
        if not element_offset:
            return offset
        return module.emit_value("IAdd", i32, offset, module.declare_constant(element_offset, i32))

    def _emit_pointer(
        self, node: Node, offset: str, chunk_type: Type = u32, byte_offset: int = 0
    ) -> str:
        module = self.module
        access_chain = [self._emit_index(node, offset, _UVEC4.nbytes, byte_offset)]
        if chunk_type is u32:
            word_index = self._emit_index(node, offset, 4, byte_offset)
            component_index = module.emit_value(
                "BitwiseAnd", u32, word_index, module.declare_u32(3)
            )
            access_chain.append(component_index)
        array = module.declare_global(
            "%shared", "Workgroup", module.declare_array_type(_UVEC4, self._nbytes // _UVEC4.nbytes)
        )
        return module.emit_value(
            "AccessChain",
            module.declare_pointer_type("Workgroup", module.declare_value_type(chunk_type)),
            array,
            *access_chain,
        )

    def _split_access(self, node: Node, offset: str) -> tuple[Type, Type, list[str]]:
        """Return the access's type as words, its chunk type, and a pointer for each chunk."""
        words_type = u32.x(max(get_access_type(node).nbytes // 4, 1))
        chunk_type = words_type if words_type is _UVEC4 else u32
        byte_offsets = range(0, words_type.nbytes, chunk_type.nbytes)
        pointers = [self._emit_pointer(node, offset, chunk_type, start) for start in byte_offsets]
        return words_type, chunk_type, pointers

    def _emit_bit_offset(self, node: Node, offset: str) -> str:
        module = self.module
        byte_index = module.emit_value(
            "BitwiseAnd", u32, self._emit_index(node, offset, 1), module.declare_u32(3)
        )
        return module.emit_value("IMul", u32, byte_index, module.declare_u32(8))

    def _emit_bitcast(self, value: str, source_type: Type, type: Type) -> str:
        return value if source_type is type else self.module.emit_value("Bitcast", type, value)

    def load(self, node: Node, offset: str) -> str:
        module = self.module
        type = get_node_type(node)
        words_type, chunk_type, pointers = self._split_access(node, offset)
        if node.payload.is_atomic:
            components = [
                module.emit_value(
                    "AtomicLoad",
                    u32,
                    pointers[0],
                    module.declare_u32(WORKGROUP_SCOPE),
                    module.declare_u32(0),
                )
            ]
        else:
            components = [
                module.emit_value("Load", chunk_type, pointer, "NonPrivatePointer")
                for pointer in pointers
            ]
        value = (
            components[0]
            if chunk_type is words_type
            else module.emit_value("CompositeConstruct", words_type, *components)
        )
        value = self._emit_bitcast(value, words_type, get_register_type(type))
        if type.bits >= 32:
            return value
        op = f"BitField{'S' if type.type_code == 'i' else 'U'}Extract"
        return module.emit_value(
            op, type, value, self._emit_bit_offset(node, offset), module.declare_u32(type.bits)
        )

    def store(self, node: Node, offset: str, value: str) -> None:
        module = self.module
        type = get_access_type(node)
        words_type, chunk_type, pointers = self._split_access(node, offset)
        value = self._emit_bitcast(value, get_register_type(type), words_type)
        atomic_operands = pointers[0], module.declare_u32(WORKGROUP_SCOPE), module.declare_u32(0)
        if type.bits < 32:  # other threads may write the remaining bytes of the word
            bit_range = self._emit_bit_offset(node, offset), module.declare_u32(type.bits)
            for op, base_bits, inserted_bits in (
                ("And", module.declare_u32(-1), module.declare_u32(0)),
                ("Or", module.declare_u32(0), value),
            ):
                bits = module.emit_value(
                    "BitFieldInsert", u32, base_bits, inserted_bits, *bit_range
                )
                module.emit_value(f"Atomic{op}", u32, *atomic_operands, bits)
        elif node.payload.is_atomic:
            module.emit_op("AtomicStore", *atomic_operands, value)
        else:
            for i, pointer in enumerate(pointers):
                component = (
                    value
                    if chunk_type is words_type
                    else module.emit_value("CompositeExtract", u32, value, i)
                )
                module.emit_op("Store", pointer, component, "NonPrivatePointer")

    def atomic_add(self, node: Node, offset: str, increment: str) -> str:
        module = self.module
        type = get_node_type(node)
        atomic_operands = (
            self._emit_pointer(node, offset),
            module.declare_u32(WORKGROUP_SCOPE),
            module.declare_u32(0),
        )
        previous_value = module.emit_value(
            "AtomicIAdd", u32, *atomic_operands, self._emit_bitcast(increment, type, u32)
        )
        return self._emit_bitcast(previous_value, u32, type)

    def emit_matrix_operands(
        self, node: Node, offset: str, row_stride_bytes: int, is_transposed: int = 0
    ) -> list[str]:
        """Return the pointer, layout, stride and access operands of a cooperative matrix access."""
        layout_operands = map(
            self.module.declare_u32, (is_transposed, row_stride_bytes // _UVEC4.nbytes)
        )
        return [self._emit_pointer(node, offset, _UVEC4), *layout_operands, "NonPrivatePointer"]
