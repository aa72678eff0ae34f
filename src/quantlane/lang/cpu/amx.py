"""Intel AMX: eight tile registers of 16 rows of 64 bytes, and their matrix multiplication.

Each row of the right operand holds one word for each of 16 columns, so a lane corresponds to a
weight row, as in the other kernels. `row_stride` is in elements of the pointer's type.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quantlane.lang.cpu.targets import emit_address
from quantlane.lang.memory import Pointer, shared
from quantlane.lang.trace import Node, get_current_trace
from quantlane.lang.types import i8, i64, u8
from quantlane.lang.values import Index, as_value, vector

TILE_ROW_COUNT = 16
TILE_ROW_BYTES = 64
_TILE_REGISTER_COUNT = 8


@dataclass(frozen=True)
class TileRegister:
    register_index: int

    def load(self, pointer: Pointer, row_stride: Index) -> None:
        _emit_intrinsic(
            "tileloadd64", self._index_node, *_get_address_operands(pointer, row_stride)
        )

    def store(self, pointer: Pointer, row_stride: Index) -> None:
        _emit_intrinsic(
            "tilestored64", self._index_node, *_get_address_operands(pointer, row_stride)
        )

    def add_product(self, left: "TileRegister", right: "TileRegister") -> None:
        """Accumulate the product of two bf16 tiles into this f32 tile."""
        _emit_intrinsic("tdpbf16ps", self._index_node, left._index_node, right._index_node)

    @property
    def _index_node(self) -> Node:
        return as_value(self.register_index, i8).node


@contextmanager
def acquire_tile_registers() -> Iterator[list[TileRegister]]:
    """Configure and yield the tile registers, which add 8 KiB of state to each context switch.

    On exit, the thread's previous tile configuration, if any, is restored: ggml configures its
    tiles only once, and would otherwise crash.
    """
    tile_config = bytearray(64)
    tile_config[0] = 1  # palette id
    for i in range(_TILE_REGISTER_COUNT):
        tile_config[48 + i] = TILE_ROW_COUNT
        tile_config[16 + 2 * i] = TILE_ROW_BYTES
    config_buffer = shared(u8, len(tile_config))
    saved_config = shared(u8, len(tile_config))
    _emit_intrinsic("sttilecfg", emit_address(saved_config))
    config_buffer.store(vector(tile_config, u8))
    _emit_intrinsic("ldtilecfg", emit_address(config_buffer))
    yield [TileRegister(register_index) for register_index in range(_TILE_REGISTER_COUNT)]
    _emit_intrinsic("ldtilecfg", emit_address(saved_config))


def _emit_intrinsic(intrinsic_name: str, *args: Node) -> None:
    get_current_trace().emit("call", None, *args, payload=f"llvm.x86.{intrinsic_name}")


def _get_address_operands(pointer: Pointer, row_stride: Index) -> tuple[Node, Node]:
    return emit_address(pointer), as_value(row_stride * pointer.type.nbytes, i64).node
