"""The SPIR-V module builder. Ids are named after their definitions, so duplicates are merged."""

import numpy as np

from quantlane.lang.gpu.matrices import MatrixType
from quantlane.lang.gpu.renderer import get_register_type
from quantlane.lang.types import Type, boolean, u32

WORKGROUP_SCOPE = 2
SUBGROUP_SCOPE = 3
QUEUE_FAMILY_SCOPE = 5
_MATRIX_ROLES = ("left", "right", "sums")
_TYPE_CAPABILITIES = {
    "f16": "Float16",
    "u8": "StorageBuffer8BitAccess",
    "u16": "StorageBuffer16BitAccess",
}
_EXTENSIONS = {"CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix"}


class ModuleBuilder:
    """Builds a module with one function. Values and types are referenced by id strings."""

    def __init__(self) -> None:
        self.capabilities = {"Shader", "Int64", "PhysicalStorageBufferAddresses"}
        self.execution_modes: list[str] = []
        self.lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._decorations: list[str] = []
        self._globals: dict[str, None] = {}
        self._locals: list[str] = []
        self._id_counter = 0

    def render_assembly(self, entry_point_name: str) -> str:
        void_type = self.declare_id("%void", "OpTypeVoid")
        function_type = self.declare_id("%function", f"OpTypeFunction {void_type}")
        capabilities = sorted({*self.capabilities, "VulkanMemoryModel"})
        lines = [
            *(f"OpCapability {capability}" for capability in capabilities),
            *(
                f'OpExtension "{_EXTENSIONS[capability]}"'
                for capability in capabilities
                if capability in _EXTENSIONS
            ),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            "OpMemoryModel PhysicalStorageBuffer64 Vulkan",
            f'OpEntryPoint GLCompute %main "{entry_point_name}" {" ".join(self._globals)}',
            *(f"OpExecutionMode %main {mode}" for mode in self.execution_modes),
            *self._decorations,
            *(f"{id} = {definition}" for id, definition in self._declarations.items()),
            f"%main = OpFunction {void_type} None {function_type}",
            "%start = OpLabel",
            *self._locals,
            *self.lines,
            "OpReturn",
            "OpFunctionEnd",
        ]
        return "\n".join(lines) + "\n"

    def generate_id(self) -> str:
        self._id_counter += 1
        return f"%{self._id_counter}"

    def emit_op(self, op: str, *operands: object) -> None:
        self.lines.append(" ".join([f"Op{op}", *map(str, operands)]))

    def emit_value(self, op: str, type: Type | str, *operands: object) -> str:
        result_id = self.generate_id()
        type_id = type if isinstance(type, str) else self.declare_value_type(type)
        self.lines.append(" ".join([f"{result_id} = Op{op} {type_id}", *map(str, operands)]))
        return result_id

    def emit_label(self, id: str) -> None:
        self.lines.append(f"{id} = OpLabel")

    def add_decoration(self, id: str, decoration: str) -> None:
        self._decorations.append(f"OpDecorate {id} {decoration}")

    def declare_id(self, id: str, definition: str, *decorations: str) -> str:
        if id not in self._declarations:
            self._declarations[id] = definition
            for decoration in decorations:
                self.add_decoration(id, decoration)
        return id

    def declare_value_type(self, type: Type) -> str:
        """Declare the register type of `type`. Narrow integers are widened to 32 bits."""
        return self.declare_storage_type(get_register_type(type))

    def declare_storage_type(self, type: Type) -> str:
        id = f"%{type}"
        if id in self._declarations:
            return id
        if isinstance(type, MatrixType):
            self.capabilities.add("CooperativeMatrixKHR")
            matrix_operands = map(
                self.declare_u32,
                (SUBGROUP_SCOPE, type.row_count, type.column_count, _MATRIX_ROLES.index(type.role)),
            )
            component_type = self.declare_storage_type(type.scalar)
            definition = f"OpTypeCooperativeMatrixKHR {component_type} {' '.join(matrix_operands)}"
        elif type.lanes > 1:
            definition = f"OpTypeVector {self.declare_storage_type(type.scalar)} {type.lanes}"
        elif type is boolean:
            definition = "OpTypeBool"
        elif type.is_float:
            definition = f"OpTypeFloat {type.bits}"
        else:
            definition = f"OpTypeInt {type.bits} {int(type.type_code == 'i')}"
        self.capabilities.add(_TYPE_CAPABILITIES.get(str(type), "Shader"))
        return self.declare_id(id, definition)

    def declare_pointer_type(self, storage_class: str, pointee: str) -> str:
        return self.declare_id(
            f"{pointee}_in_{storage_class}", f"OpTypePointer {storage_class} {pointee}"
        )

    def declare_array_type(self, element_type: Type, element_count: int) -> str:
        element_type_id = self.declare_storage_type(element_type)
        definition = f"OpTypeArray {element_type_id} {self.declare_u32(element_count)}"
        return self.declare_id(f"%{element_count}_of_{element_type}", definition)

    def declare_block_type(self, id: str, members: list[tuple[str, int]]) -> str:
        """Declare a Block-decorated struct. `members` are pairs of a type id and a byte offset."""
        for i, (_, offset) in enumerate(members):
            self._decorations.append(f"OpMemberDecorate {id} {i} Offset {offset}")
        return self.declare_id(id, f"OpTypeStruct {' '.join(type for type, _ in members)}", "Block")

    def declare_global(self, id: str, storage_class: str, type: str, *decorations: str) -> str:
        self._globals[id] = None
        return self.declare_id(
            id,
            f"OpVariable {self.declare_pointer_type(storage_class, type)} {storage_class}",
            *decorations,
        )

    def declare_local(self, type: Type) -> str:
        id = self.generate_id()
        pointer = self.declare_pointer_type("Function", self.declare_value_type(type))
        self._locals.append(f"{id} = OpVariable {pointer} Function")
        return id

    def declare_u32(self, value: int) -> str:
        return self.declare_constant(value, u32)

    def declare_constant(self, value: float, type: Type) -> str:
        type = get_register_type(type)
        if type is not type.scalar:
            components = [self.declare_constant(value, type.scalar)] * type.lanes
            definition = (
                f"OpConstantComposite {self.declare_value_type(type)} {' '.join(components)}"
            )
            return self.declare_id(f"{components[0]}_as_{type}", definition)
        if type is boolean:
            return self.declare_id(
                f"%{bool(value)}", f"OpConstant{bool(value)} {self.declare_value_type(type)}"
            )
        if type.is_float:
            with np.errstate(over="ignore"):
                value = int(np.float32(value).view(np.uint32))
        bits = int(value) % (1 << type.bits)
        words = " ".join(f"!{bits >> i & 0xFFFFFFFF:#x}" for i in range(0, type.bits, 32))
        return self.declare_id(
            f"%{type}_{bits:x}", f"OpConstant {self.declare_value_type(type)} {words}"
        )
