"""Control flow, grid and thread indices, and barriers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from quantlane.lang.diagnostics import ControlFlowChecker
from quantlane.lang.trace import Node, get_current_trace
from quantlane.lang.types import boolean
from quantlane.lang.values import Index, Value, as_value


def _trace_block(keyword: str, block: Node) -> Iterator[Value]:
    trace = get_current_trace()
    checker = ControlFlowChecker(keyword, sys._getframe(2))
    trace.enter_block(block, checker.location)
    yield Value(block)
    trace.exit_block(block)
    checker.check_block()


def loop(
    start: Index, stop: "Index | None" = None, step: Index = 1, *, unroll: int = 1
) -> Iterator[Value]:
    """Iterate over an increasing `range` at run time. Python's `range` unrolls while tracing."""
    if not isinstance(step, Value) and step < 1:
        raise ValueError(f"`loop` has step {step}, expected a positive step")
    trace = get_current_trace()
    bounds = (0, start, step) if stop is None else (start, stop, step)
    index_type = trace.target.index_type
    node = trace.emit(
        "loop", index_type, *(as_value(bound, index_type).node for bound in bounds), payload=unroll
    )
    yield from _trace_block("loop", node)


@contextmanager
def forever() -> Iterator[object]:
    """Repeat the block until `break_if` or `leave` exits it."""
    yield from _trace_block("forever", get_current_trace().emit("forever", None))


@contextmanager
def when(condition: Value | bool) -> Iterator[object]:
    node = get_current_trace().emit("if", None, as_value(condition, boolean).node)
    yield from _trace_block("when", node)


@contextmanager
def otherwise() -> Iterator[object]:
    trace = get_current_trace()
    if not trace.body or trace.body[-1].op != "if":
        raise RuntimeError("`otherwise` must immediately follow a `when` block")
    yield from _trace_block("otherwise", trace.emit("else", None))


def break_if(condition: Value) -> None:
    if not get_current_trace().is_in_loop:
        raise RuntimeError(
            "`break_if` must be inside `loop` or `forever`; use `leave` to return from the kernel"
        )
    with when(condition):
        get_current_trace().emit("break", None)


def leave() -> None:
    """Return from the kernel."""
    get_current_trace().emit("return", None)


def grid_position() -> tuple[Value, ...]:
    """Return the grid coordinates of this CPU task or GPU workgroup.

    The last axis varies fastest.
    """
    trace = get_current_trace()
    flat_index = Value(trace.emit_pure("builtin", trace.target.index_type, payload="group"))
    coordinates = []
    for axis_size in grid_shape()[:0:-1]:
        coordinates.append(flat_index % axis_size)
        flat_index = flat_index // axis_size
    return (flat_index, *coordinates[::-1])


def grid_shape() -> tuple[Value, ...]:
    return tuple(map(Value, get_current_trace().grid))


def workgroup(threads: int) -> Value:
    """Set the workgroup size of a GPU kernel to `threads`, and return the local thread index."""
    get_current_trace().thread_count = threads
    return thread_index()


def thread_index() -> Value:
    trace = get_current_trace()
    return Value(trace.emit_pure("builtin", trace.target.index_type, payload="thread"))


def barrier() -> None:
    """Synchronize the workgroup, and make its shared-memory writes visible to all its threads."""
    get_current_trace().emit("barrier", None)
