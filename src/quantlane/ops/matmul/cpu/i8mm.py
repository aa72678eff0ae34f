"""The Arm i8mm microkernel for panels. One instruction multiplies two rows by two tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantlane.formats import Run
from quantlane.lang import Pointer, Value, as_value, i32, pack, shuffle
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.ops.matmul.cpu.int8 import Int8Microkernel

_ZIP_INDICES = (0, 4, 1, 5), (2, 6, 3, 7)
_HALF_INDICES = (0, 1, 4, 5), (2, 3, 6, 7)  # the low halves of two vectors, then the high halves


@dataclass(frozen=True)
class I8mmMicrokernel(Int8Microkernel):
    def _get_panel_codes(self, sub_block: Run) -> list[Value]:
        """Reorder codes so that a vector holds 8 codes of rows 0 and 1, or of rows 2 and 3."""
        pairs = zip(sub_block.words[::2], sub_block.words[1::2])
        return [
            shuffle(a, shuffle_indices, b) for a, b in pairs for shuffle_indices in _ZIP_INDICES
        ]

    def _compute_panel_dots(
        self,
        code_loaders: Sequence[Callable[[int], Value]],
        sub_scales: list[Value],
        records: list[Pointer],
    ) -> list[list[Value]]:
        target = get_cpu_target()
        pairs = list(zip(records[::2], records[1::2]))
        accumulators = [
            [[self._load_corrections(pair)] * 2 for pair in pairs] for _ in code_loaders
        ]
        for i in range(0, self.activation_format.sub_block_size // 4, 4):
            x_codes = [[(record.cast(i32) + i).load(4) for record in pair] for pair in pairs]
            for half, shuffle_indices in enumerate(_HALF_INDICES):
                x_values = [
                    target.insert_optimization_barrier(shuffle(a, shuffle_indices, b))
                    for a, b in x_codes
                ]
                for load_codes, tile_accumulators in zip(code_loaders, accumulators):
                    for row_pair_index in range(2):
                        codes = load_codes(i + 2 * half + row_pair_index)
                        for x, accumulator_pair in zip(x_values, tile_accumulators):
                            accumulator_pair[row_pair_index] = target.insert_optimization_barrier(
                                target.dot2x2(codes, x, accumulator_pair[row_pair_index])
                            )
        return [
            [
                shuffle(a, shuffle_indices, b)
                for a, b in tile_accumulators
                for shuffle_indices in _HALF_INDICES
            ]
            for tile_accumulators in accumulators
        ]

    def _load_corrections(self, records: Sequence[Pointer]) -> Value:
        if not self.activation_format.zero_point:
            return as_value(0, i32.x(4))
        get_pointer = self.activation_format.get_correction_pointer
        corrections = [get_pointer(record).load() for record in records]
        return pack([corrections[0], corrections[0], corrections[1], corrections[1]])
