"""The intermediate representation (IR): a tree of nodes, built by tracing a kernel."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from quantlane.lang.diagnostics import BREAK_IF_HINT, VARIABLE_HINT
from quantlane.lang.types import Type

if TYPE_CHECKING:
    from quantlane.lang.primitives import Target


@dataclass(eq=False, slots=True)
class Node:
    """One IR operation. Constants and parameters belong to no block, and are rendered inline.

    | op                                     | args                    | payload               |
    | -------------------------------------- | ----------------------- | --------------------- |
    | const                                  |                         | value                 |
    | parameter                              |                         | argument index        |
    | add sub mul div rem and or xor shl shr | a, b                    |                       |
    | lt le gt ge eq ne min max              | a, b                    |                       |
    | neg not abs sqrt rint convert bitcast  | a                       |                       |
    | fma select                             | a, b, c                 |                       |
    | pack                                   | scalars                 |                       |
    | splat                                  | scalar                  |                       |
    | extract                                | vector                  | lane index            |
    | shuffle                                | vector, vector          | lane indices          |
    | call                                   | arguments               | function name         |
    | builtin                                |                         | "group" or "thread"   |
    | load prefetch                          | offset, [mask]          | MemoryAccess          |
    | store atomic_add                       | offset, value, [mask]   | MemoryAccess          |
    | variable                               | initial value           |                       |
    | read                                   | variable                |                       |
    | write                                  | variable, new value     |                       |
    | loop (its value is the loop counter)   | start, stop, step       | unroll factor         |
    | if                                     | condition               |                       |
    | else forever break return barrier      |                         |                       |

    A target's primitives may add operations that only its renderer supports.
    """

    op: str
    type: Type | None
    args: tuple["Node", ...] = ()
    payload: Any = None
    has_side_effect: bool = False  # exempt from dead-code elimination
    body: list["Node"] | None = None


@dataclass(eq=False)
class Memory:
    """An array that a kernel can address."""

    address_space: Literal["argument", "shared", "table"]
    name: str
    type: Type
    element_count: int = 0  # 0 for an argument, whose size is a run-time value
    argument_index: int = 0  # only for an argument
    values: np.ndarray | None = None  # only for a table
    is_readonly: bool = False  # the kernel must not write to this array
    is_spill_buffer: bool = False  # scratch that is written by one store, which may be hoisted


@dataclass(frozen=True)
class MemoryAccess:
    """An access to byte address `memory + offset * stride_bytes + constant_offset`.

    `offset` is the node's first argument. A vector offset is a gather or a scatter.
    """

    memory: Memory
    stride_bytes: int
    constant_offset: int
    is_atomic: bool = False
    is_readonly: bool = False  # not written during the kernel
    is_non_temporal: bool = False  # cache hint: the data is not reused soon
    is_l2_prefetch: bool = False  # prefetch into L2, but not into L1


@dataclass
class Program:
    """A traced kernel after dead-code elimination."""

    name: str
    target: "Target"
    body: list[Node]
    scalars: list[Node]  # the live scalar parameters, sorted by argument index
    memories: list[Memory]
    thread_count: int  # threads per GPU workgroup


@dataclass
class Trace:
    target: "Target"
    grid: tuple[Node, ...] = ()
    thread_count: int = 1
    preamble: list[Node] = field(default_factory=list)
    body: list[Node] = field(default_factory=list)
    memories: list[Memory] = field(default_factory=list)
    # constants, tables and buffers that are created once per kernel
    singletons: dict[Hashable, Any] = field(default_factory=dict)
    cse_cache: dict[Hashable, Node] = field(default_factory=dict)  # pure nodes that are in scope
    # source locations for error messages
    _block_locations: dict[Node, str] = field(default_factory=dict)
    _block_stack: list[tuple[Node, list[Node], int]] = field(default_factory=list)

    def emit_pure(self, op: str, type: Type, *args: Node, payload: Hashable = None) -> Node:
        """Emit a side-effect-free node, with common subexpression elimination (CSE)."""
        key = (op, type, args, payload)
        node = self.cse_cache.get(key)
        if node is None:
            node = self.cse_cache[key] = Node(op, type, args, payload)
            self.body.append(node)
        return node

    def emit(
        self,
        op: str,
        type: Type | None,
        *args: Node,
        payload: Any = None,
        has_side_effect: bool = True,
    ) -> Node:
        node = Node(op, type, args, payload, has_side_effect)
        self.body.append(node)
        return node

    def get_constant(self, value: float | tuple[float, ...], type: Type) -> Node:
        node: Node = self.singletons.setdefault((repr(value), type), Node("const", type, (), value))
        return node

    def enter_block(self, block: Node, location: str) -> None:
        """Emit subsequent nodes into the body of `block`, until `exit_block` is called."""
        self._block_locations[block] = location
        self._block_stack.append((block, self.body, len(self.cse_cache)))
        self.body = block.body = []

    def exit_block(self, block: Node | None) -> None:
        if self._block_stack and self._block_stack[-1][0] is not block:
            location = self._block_locations[self._block_stack[-1][0]]
            raise TypeError(f"{location} exits through `break` or `return`. {BREAK_IF_HINT}")
        if block is not None:
            _, self.body, cse_cache_size = self._block_stack.pop()
            while len(self.cse_cache) > cse_cache_size:
                self.cse_cache.popitem()

    @property
    def is_in_loop(self) -> bool:
        return any(block.op in ("loop", "forever") for block, *_ in self._block_stack)

    @contextmanager
    def enter_preamble(self) -> Iterator[None]:
        """Emit nodes into the preamble, which executes before the kernel's body."""
        saved_state = self.body, self.cse_cache
        self.body = self.preamble
        self.cse_cache = {}
        yield
        self.body, self.cse_cache = saved_state

    def build_program(self, name: str) -> Program:
        live_nodes: set[Node] = set()
        self.exit_block(None)
        body = self._eliminate_dead_code(self.preamble + self.body, live_nodes)
        scalars = sorted(
            (node for node in live_nodes if node.op == "parameter"),
            key=lambda node: int(node.payload),
        )
        used_memories = {
            node.payload.memory for node in live_nodes if isinstance(node.payload, MemoryAccess)
        }
        memories = [memory for memory in self.memories if memory in used_memories]
        return Program(name, self.target, body, scalars, memories, self.thread_count)

    def _eliminate_dead_code(self, body: list[Node], live_nodes: set[Node]) -> list[Node]:
        """Return the live nodes of `body`, and raise TypeError if a value escapes from a block.

        The traversal is in reverse order, so a node in a block that is live before the block is
        visited has a use after the block.
        """
        retained_nodes = []
        for node in reversed(body):
            if node.has_side_effect or node in live_nodes:
                if node.body is not None:
                    if node in live_nodes or not live_nodes.isdisjoint(node.body):
                        location = self._block_locations[node]
                        raise TypeError(
                            f"a value defined inside {location} is used outside that block. "
                            f"{VARIABLE_HINT}"
                        )
                    node.body = self._eliminate_dead_code(node.body, live_nodes)
                live_nodes.add(node)
                live_nodes.update(node.args)
                retained_nodes.append(node)
        return retained_nodes[::-1]


active_trace: ContextVar[Trace] = ContextVar("trace")


def get_current_trace() -> Trace:
    try:
        return active_trace.get()
    except LookupError:
        raise RuntimeError(
            "no trace is active: call kernel-language functions only inside a kernel"
        ) from None
