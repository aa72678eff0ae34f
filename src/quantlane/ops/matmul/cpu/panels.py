"""The arguments of a microkernel's `multiply_panel`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from quantlane.lang import Index, Pointer, Value, loop
from quantlane.lang.cpu.amx import TileRegister
from quantlane.lang.cpu.targets import get_cpu_target


@dataclass(frozen=True)
class PanelArgs:
    """The operands of `accumulator[token, tile] += panel[tile] @ x[token]`."""

    panel: Pointer
    tile_count: int  # weight tiles in the panel
    start_block: Value  # the panel's first quantization block along K
    block_count: Value
    token_count: Value
    get_token_pointer: Callable[[Index], Pointer]
    get_accumulator_pointer: Callable[[Index, Index], Pointer]
    prefetch_next_panel: Callable[[], None]  # call every 256 columns of each token group
    tile_registers: Sequence[TileRegister]  # empty unless the microkernel uses AMX
    token_stride: Index  # AMX only: the row stride of x, in words

    def iter_token_groups(
        self, max_group_size: int
    ) -> Iterator[tuple[list[Pointer], list[list[Pointer]]]]:
        """Emit loops over groups of `max_group_size` tokens, then over the remainder in pairs.

        Yield each group's token pointers and its accumulator pointers, indexed [tile][token].
        """
        main_token_count = (self.token_count + 1) // max_group_size * max_group_size
        accumulator_stride = self.tile_count * get_cpu_target().lanes
        for start, stop, group_size in (
            (0, main_token_count, max_group_size),
            (main_token_count, self.token_count, 2),
        ):
            for token_index in loop(start, stop, group_size):
                accumulator_pointers = [
                    [
                        self.get_accumulator_pointer(token_index, tile_index)
                        + i * accumulator_stride
                        for i in range(group_size)
                    ]
                    for tile_index in range(self.tile_count)
                ]
                x_pointers = [self.get_token_pointer(token_index + i) for i in range(group_size)]
                yield x_pointers, accumulator_pointers
