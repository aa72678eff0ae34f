"""Routings, which map output rows to weight matrices and build the `GroupedTiles` of a kernel."""

from dataclasses import dataclass, field

import numpy as np

from quantlane.arrays import Array, asarray, empty
from quantlane.devices import Device
from quantlane.lang import ceil_div
from quantlane.ops.matmul import sorting
from quantlane.ops.matmul.gpu import workgroup_sort
from quantlane.ops.matmul.grouped_tiles import GroupedTiles, PerHeadTiles


@dataclass
class Routing:
    """Dense routing: all output rows use matrix 0."""

    device: Device
    output_row_count: int
    _tiles_cache: dict[int, GroupedTiles] = field(default_factory=dict, init=False)

    @property
    def mean_rows_per_expert(self) -> int:
        """The mean number of output rows per matrix, used to select a kernel."""
        return self.output_row_count

    @property
    def is_uniform(self) -> bool:
        """Whether every matrix has exactly `mean_rows_per_expert` output rows."""
        return True

    @property
    def should_sort(self) -> bool:
        """Whether enough output rows share a matrix that sorting them by matrix is faster."""
        return True

    def get_grouped_tiles(self, block_n: int) -> GroupedTiles:
        """Return tiles of up to `block_n` rows, cached so that matmuls share one sort."""
        if block_n not in self._tiles_cache:
            self._tiles_cache[block_n] = self._build_grouped_tiles(block_n)
        return self._tiles_cache[block_n]

    def _build_grouped_tiles(self, block_n: int) -> GroupedTiles:
        return GroupedTiles(self.output_row_count, block_n)


@dataclass
class BatchedRouting(Routing):
    """Equal-sized batches of output rows. Batch b uses `matrix_ids[b]`, a host array."""

    matrix_ids: np.ndarray

    @property
    def mean_rows_per_expert(self) -> int:
        return self.output_row_count // len(self.matrix_ids)

    def _build_grouped_tiles(self, block_n: int) -> GroupedTiles:
        rows_per_batch = self.mean_rows_per_expert
        tile_offsets = np.arange(0, rows_per_batch, block_n)
        tile_starts = np.arange(len(self.matrix_ids))[:, None] * rows_per_batch + tile_offsets
        row_counts = np.minimum(block_n, rows_per_batch - tile_offsets)
        table_columns = np.broadcast_arrays(self.matrix_ids[:, None], tile_starts, row_counts)
        tile_table = np.stack(table_columns, axis=-1).reshape(-1, 3).astype(np.int32)
        return GroupedTiles(self.output_row_count, block_n, asarray(tile_table, self.device))


@dataclass
class PerHeadRouting(Routing):
    """Output row i uses matrix `i % head_count`."""

    head_count: int

    @property
    def mean_rows_per_expert(self) -> int:
        return self.output_row_count // self.head_count

    def _build_grouped_tiles(self, block_n: int) -> GroupedTiles:
        return PerHeadTiles(self.output_row_count, block_n, matrix_count=self.head_count)


@dataclass
class _RaggedRouting(Routing):
    matrix_count: int

    @property
    def mean_rows_per_expert(self) -> int:
        return int(ceil_div(self.output_row_count, max(self.matrix_count, 1)))

    @property
    def is_uniform(self) -> bool:
        return False

    @property
    def should_sort(self) -> bool:
        return 2 * self.output_row_count >= self.matrix_count and self.output_row_count > 16

    def _allocate_tile_table(self, block_n: int) -> Array:
        """Allocate a table with the worst-case number of tiles.

        Each matrix may end in a partial tile, and so may the leading and trailing skipped rows.
        """
        max_tile_count = min(
            self.output_row_count, self.output_row_count // block_n + self.matrix_count + 2
        )
        return empty((max_tile_count, 3), np.int32, self.device)

    @property
    def _counter_capacity(self) -> int | None:
        """The counter count for `workgroup_sort`, or None if a single thread must sort."""
        target = self.device.target
        if not target.is_gpu:
            return None
        return workgroup_sort.get_counter_capacity(self.matrix_count, target)


@dataclass
class GroupedRouting(_RaggedRouting):
    """Output rows `offsets[e]:offsets[e + 1]` use matrix e."""

    offsets: Array

    def _build_grouped_tiles(self, block_n: int) -> GroupedTiles:
        tile_table = self._allocate_tile_table(block_n)
        launch = self.device.launch
        args = (self.offsets, tile_table, self.output_row_count)
        if capacity := self._counter_capacity:
            kernel = workgroup_sort.build_group_table
            launch(kernel, (1,), *args, block_n=block_n, capacity=capacity)
        else:
            launch(sorting.build_group_table, (1,), *args, block_n)
        return GroupedTiles(self.output_row_count, block_n, tile_table)


@dataclass
class TopKRouting(_RaggedRouting):
    """Output row i uses matrix `ids[i]` and input row `i // repeat_count`.

    Rows are sorted by matrix unless `block_n` is 1.
    """

    ids: Array
    repeat_count: int = 1

    def with_repeat_count(self, repeat_count: int) -> "TopKRouting":
        """Return a routing with another `repeat_count` that shares the ids and the cached sort."""
        routing = TopKRouting(
            self.device, self.output_row_count, self.matrix_count, self.ids, repeat_count
        )
        routing._tiles_cache = self._tiles_cache
        return routing

    def get_grouped_tiles(self, block_n: int) -> GroupedTiles:
        return super().get_grouped_tiles(block_n)._replace(repeat_count=self.repeat_count)

    def _build_grouped_tiles(self, block_n: int) -> GroupedTiles:
        if block_n == 1:
            return GroupedTiles(
                self.output_row_count, 1, ids=self.ids, matrix_count=self.matrix_count
            )
        tile_table = self._allocate_tile_table(block_n)
        sorted_rows = empty((self.output_row_count,), np.int32, self.device)
        launch = self.device.launch
        args = (self.ids, tile_table, sorted_rows)
        if capacity := self._counter_capacity:
            kernel = workgroup_sort.sort_by_expert
            launch(kernel, (1,), *args, self.matrix_count, block_n=block_n, capacity=capacity)
        else:
            cursors = empty((self.matrix_count + 1,), np.int32, self.device)
            launch(sorting.sort_by_expert, (1,), *args, cursors, block_n)
        return GroupedTiles(self.output_row_count, block_n, tile_table, sorted_rows)
