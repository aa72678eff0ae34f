"""Code motion before LLVM IR is emitted. LLVM's instruction scheduler largely keeps this order.

Decoding is deferred to the first use of its results. A decoder yields a whole sub-block at once,
and loads a word once for all sub-blocks that share it. In that order LLVM spills the words to the
stack, although reloading them from their source has no extra cost.
"""

from collections.abc import Iterable, Iterator

from quantlane.lang.trace import MemoryAccess, Node


def is_rematerializable(node: Node) -> bool:
    """Return whether `node` is a plain read-only load, which is re-emitted at each use."""
    if not (
        isinstance(node.payload, MemoryAccess) and node.payload.is_readonly and node.op == "load"
    ):
        return False
    # The index of a table load is a decoded value, so the load is deferred like other decoding.
    if node.payload.memory.address_space == "table":
        return False
    offset, *mask = node.args
    return not mask and offset.type is not None and offset.type.lanes == 1


def sink_to_first_use(body: Iterable[Node]) -> Iterator[Node]:
    """Yield `body` with each node derived from a rematerializable load moved to its first use."""
    load_derived_nodes: set[Node] = set()
    deferred_nodes: dict[Node, None] = {}

    def flush_node(node: Node) -> Iterator[Node]:
        deferred_nodes.pop(node, None)
        for arg in node.args:
            if arg in deferred_nodes:
                yield from flush_node(arg)
        yield node

    for node in body:
        if is_rematerializable(node):
            load_derived_nodes.add(node)
        elif _can_move(node) and not load_derived_nodes.isdisjoint(node.args):
            load_derived_nodes.add(node)
            deferred_nodes[node] = None
        else:
            while node.body is not None and deferred_nodes:
                yield from flush_node(next(iter(deferred_nodes)))
            yield from flush_node(node)


def hoist_spill_stores(body: list[Node]) -> Iterator[Node]:
    """Yield `body` with the spill-buffer stores of each basic block hoisted to the first store.

    Loading part of a vector immediately after storing it causes a store-forwarding stall.
    """
    deferred_nodes: dict[Node, None] = {}  # nodes after the basic block's first spill store
    immovable_nodes: set[Node] = set()  # deferred nodes that cannot be hoisted

    def hoist_node(node: Node) -> Iterator[Node]:
        for arg in node.args:
            if arg in deferred_nodes:
                del deferred_nodes[arg]
                yield from hoist_node(arg)
        yield node

    is_collecting = False
    for node in body:
        if node.body is not None:
            yield from (*deferred_nodes, node)
            deferred_nodes.clear()
            immovable_nodes.clear()
            is_collecting = False
        elif (
            node.op == "store"
            and node.payload.memory.is_spill_buffer
            and immovable_nodes.isdisjoint(node.args)
        ):
            yield from hoist_node(node)
            is_collecting = True
        elif is_collecting:
            deferred_nodes[node] = None
            if not (_can_move(node) and immovable_nodes.isdisjoint(node.args)):
                immovable_nodes.add(node)
        else:
            yield node
    yield from deferred_nodes


def _can_move(node: Node) -> bool:
    is_mutable_load = node.op == "load" and not node.payload.is_readonly
    return not (node.has_side_effect or is_mutable_load or node.op in ("read", "variable"))
