"""Tracing of a kernel function and its argument types into a `Program`.

Positional arrays are passed at run time as `Tensor`s, and positional integers and floats as
`Value`s, including those in tuples and named tuples. Any other argument (None, a bool, a format, a
function), and every keyword argument, is a compile-time constant that specializes the kernel.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, count, repeat
from typing import Any, NamedTuple

from quantlane.lang.memory import Pointer, Tensor
from quantlane.lang.primitives import Target
from quantlane.lang.trace import Memory, Node, Program, Trace, active_trace
from quantlane.lang.types import Type, f32
from quantlane.lang.values import Index, Value

Kernel = Callable[..., None]


class TensorSpec(NamedTuple):
    """The type of an array argument. It is passed as data, offset, shape and strides, in order."""

    type: Type
    ndim: int
    is_dense: bool
    is_aligned: bool
    is_readonly: bool = False


class TupleSpec(NamedTuple):
    constructor: Any
    items: tuple[Hashable, ...]


class Signature(NamedTuple):
    """The specialization key of a kernel. The grid sizes precede the other run-time arguments."""

    function: Kernel
    grid_ndim: int
    arguments: tuple[Hashable, ...]  # TensorSpec, TupleSpec, `int`, `float` or a constant
    constants: tuple[tuple[str, Hashable], ...] = ()


def trace_kernel(signature: Signature, target: Target) -> Program:
    trace = Trace(target)
    argument_indices = count()
    context_token = active_trace.set(trace)
    try:
        trace.grid = tuple(
            _create_scalar_parameter(target.index_type, argument_indices).node
            for _ in range(signature.grid_ndim)
        )
        parameter_names = chain(inspect.signature(signature.function).parameters, repeat("more"))
        arguments = [
            _create_argument(argument_spec, parameter_name, trace, argument_indices)
            for argument_spec, parameter_name in zip(signature.arguments, parameter_names)
        ]
        signature.function(*arguments, **dict(signature.constants))
    finally:
        active_trace.reset(context_token)
    return trace.build_program(_build_kernel_name(signature))


def _create_scalar_parameter(type: Type, argument_indices: Iterator[int]) -> Value:
    return Value(Node("parameter", type, payload=next(argument_indices)))


def _create_argument(
    argument_spec: Hashable, parameter_name: str, trace: Trace, argument_indices: Iterator[int]
) -> Any:
    if argument_spec is int or argument_spec is float:
        scalar_type = trace.target.index_type if argument_spec is int else f32
        return _create_scalar_parameter(scalar_type, argument_indices)
    if isinstance(argument_spec, TupleSpec):
        field_names = getattr(
            argument_spec.constructor, "_fields", [parameter_name] * len(argument_spec.items)
        )
        items = [
            _create_argument(item_spec, field_name, trace, argument_indices)
            for item_spec, field_name in zip(argument_spec.items, field_names)
        ]
        constructor = argument_spec.constructor
        return tuple(items) if constructor is tuple else constructor(*items)
    if not isinstance(argument_spec, TensorSpec):
        return argument_spec
    argument_index = next(argument_indices)
    memory = Memory(
        "argument",
        f"{parameter_name.strip('_')}_{argument_index}",
        argument_spec.type,
        argument_index=argument_index,
        is_readonly=argument_spec.is_readonly,
    )
    trace.memories.append(memory)
    offset, *shape_and_strides = (
        _create_scalar_parameter(trace.target.index_type, argument_indices)
        for _ in range(1 + 2 * argument_spec.ndim)
    )
    strides: list[Index] = list(shape_and_strides[argument_spec.ndim :])
    if argument_spec.is_dense and strides:
        strides[-1] = 1
    base_pointer = Pointer(memory, argument_spec.type)
    if not trace.target.has_addresses:
        base_pointer += offset
    return Tensor(
        base_pointer,
        tuple(shape_and_strides[: argument_spec.ndim]),
        tuple(strides),
        argument_spec.is_aligned,
    )


def _build_kernel_name(signature: Signature) -> str:
    """Join the names of the function and of its constant arguments, as in `matvec_Q4_K`."""

    def iter_labels(argument_spec: Hashable) -> Iterator[str]:
        if isinstance(argument_spec, TupleSpec):
            for item_spec in argument_spec.items:
                yield from iter_labels(item_spec)
        elif isinstance(label := getattr(argument_spec, "name", None), str):
            yield label

    argument_specs = (*signature.arguments, *(value for _, value in signature.constants))
    name_components = [signature.function.__name__.strip("_")]
    for argument_spec in argument_specs:
        name_components += iter_labels(argument_spec)
    return re.sub(r"[^A-Za-z0-9]+", "_", "_".join(dict.fromkeys(name_components)))
