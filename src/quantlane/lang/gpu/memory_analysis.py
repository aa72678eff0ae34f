"""Analysis of a program's memory accesses, for renderers and for devices that bind buffers."""

from collections.abc import Iterator

from quantlane.lang.trace import Memory, MemoryAccess, Node, Program


def iter_nodes(body: list[Node]) -> Iterator[Node]:
    for node in body:
        yield node
        if node.body:
            yield from iter_nodes(node.body)


def collect_accesses(program: Program) -> dict[Memory, list[Node]]:
    accesses_by_memory: dict[Memory, list[Node]] = {memory: [] for memory in program.memories}
    for node in iter_nodes(program.body):
        if isinstance(node.payload, MemoryAccess):
            accesses_by_memory[node.payload.memory].append(node)
    return accesses_by_memory


def is_write(node: Node) -> bool:
    return node.op in ("store", "atomic_add", "address_to_write", "matrix_store")


def filter_memories(program: Program, address_space: str) -> list[Memory]:
    return [memory for memory in program.memories if memory.address_space == address_space]


def find_written_arguments(program: Program) -> list[int]:
    """Return the indices of the array arguments that the kernel may write."""
    accesses_by_memory = collect_accesses(program)
    arguments = filter_memories(program, "argument")
    return [
        i for i, memory in enumerate(arguments) if any(map(is_write, accesses_by_memory[memory]))
    ]


def find_pre_wait_arguments(program: Program) -> list[int]:
    """Return the indices of the array arguments that may be read before `wait_for_inputs`."""

    def iter_pre_wait_reads(body: list[Node]) -> Iterator[Memory]:
        for node in body:
            if node.op == "wait_for_inputs":
                return
            if node.op in ("load", "address"):
                yield node.payload.memory
            yield from iter_pre_wait_reads(node.body or [])

    if not any(node.op == "wait_for_inputs" for node in iter_nodes(program.body)):
        return []
    pre_wait_memories = set(iter_pre_wait_reads(program.body))
    arguments = filter_memories(program, "argument")
    return [i for i, memory in enumerate(arguments) if memory in pre_wait_memories]


def get_padded_bytes(memory: Memory, alignment: int = 16) -> int:
    return -(-memory.element_count * memory.type.nbytes // alignment) * alignment
