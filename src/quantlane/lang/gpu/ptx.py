"""Inline PTX, for NVIDIA instructions that have no C equivalent."""

from collections.abc import Sequence

from quantlane.lang.memory import Pointer
from quantlane.lang.trace import get_current_trace
from quantlane.lang.types import Type, boolean, u32, u64
from quantlane.lang.values import Number, Value, Variable, as_value


def emit_ptx(
    assembly: str,
    *inputs: Number,
    output_types: Sequence[Type] = (),
    inout_variables: Sequence[Variable] = (),
    volatile: bool = False,
) -> list[Value]:
    """Emit `assembly`, whose operands %0, %1, ... are the outputs, `inout_variables` and `inputs`.

    Operands have 32 or 64 bits; a boolean is passed as 0 or 1. Assembly that accesses memory or
    communicates between threads must be `volatile`, which preserves its order relative to loads,
    stores and other volatile assembly.
    """
    trace = get_current_trace()
    values = [as_value(operand) for operand in inputs]
    args = [variable._node for variable in inout_variables]
    args += [(operand.to(u32) if operand.type is boolean else operand).node for operand in values]
    payload = (assembly, tuple(output_types), len(inout_variables), volatile)
    if volatile or inout_variables:
        node = trace.emit("ptx", None, *args, payload=payload)
    else:
        node = trace.emit_pure("ptx", output_types[0], *args, payload=payload)
    return [
        Value(trace.emit_pure("ptx_result", type, node, payload=i))
        for i, type in enumerate(output_types)
    ]


def emit_pure_ptx(assembly: str, result_type: Type, *inputs: Number) -> Value:
    """Emit side-effect-free `assembly` with one result, %0, that depends only on `inputs`."""
    return emit_ptx(assembly, *inputs, output_types=[result_type])[0]


def get_address(pointer: Pointer, *, is_write: bool = False) -> Value:
    """Return the state-space address of `pointer`: a u32 for shared memory, a u64 for global.

    Memory analysis treats this as a read of the array, or as a write if `is_write`.
    """
    offset, access = pointer.get_offset_and_access()
    address_type = u32 if access.memory.address_space == "shared" else u64
    op = "address_to_write" if is_write else "address"
    return Value(get_current_trace().emit_pure(op, address_type, offset, payload=access))


def permute_bytes(low: Number, high: Number, selector: Number) -> Value:
    """Emit `prmt`: nibble i of `selector` selects result byte i from the bytes of `low`, `high`.

    If bit 3 of the nibble is set, the result byte is filled with the selected byte's sign bit.
    """
    operands = (as_value(operand, u32) for operand in (low, high, selector))
    return emit_pure_ptx("prmt.b32 %0, %1, %2, %3;", u32, *operands)
