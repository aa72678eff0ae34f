"""The mat-vec kernel, for a few tokens. Weights are loaded into registers and decoded there.

A workgroup computes `block_m` weight rows. The workgroup stages the activations in shared memory,
one chunk of K at a time if they do not all fit. A work item is one 16-row tile by one K tile. Each
group of 16 threads processes items in sequence, one row per thread, and synchronizes with the other
groups only at the end of a chunk.

Several tokens take longer than a single token, although the weights are read once: every workgroup
stages the activations of all tokens, and the arithmetic is no longer hidden by the weight loads.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

from quantlane.lang import (
    Value,
    Variable,
    as_value,
    barrier,
    break_if,
    f32,
    forever,
    grid_position,
    grid_shape,
    loop,
    minimum,
    otherwise,
    shared,
    when,
    workgroup,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.ops.matmul.gpu.matvec.activations import SharedActivations
from quantlane.ops.matmul.gpu.matvec.tiling import ROWS_PER_TILE, KTiling, MatvecTiling
from quantlane.ops.matmul.gpu.matvec.weights import WeightPipeline
from quantlane.ops.matmul.gpu.output_tile import MatmulArgs, OutputTile
from quantlane.ops.matmul.problem import Prologue


class MatvecPlan(NamedTuple):
    """The weights of one mat-vec. `m_block_ends` holds their cumulative M block counts."""

    prologue: Prologue
    weight_args: tuple[MatmulArgs, ...]
    m_block_ends: tuple[Any, ...]
    k_tilings: tuple[KTiling, ...]
    tiling: MatvecTiling

    @property
    def grid(self) -> tuple[int, int]:
        return self.weight_args[0].grouped_tiles.tile_count, self.m_block_ends[-1]

    def emit_workgroup(self, thread_index: Value, n_block: Value, m_block: Value) -> None:
        m_block_starts = (as_value(0), *self.m_block_ends)
        has_several_weights = len(self.weight_args) > 1
        for matmul_args, k_tiling, start_block, end_block in zip(
            self.weight_args, self.k_tilings, m_block_starts, self.m_block_ends
        ):
            with (
                when((m_block >= start_block) & (m_block < end_block))
                if has_several_weights
                else nullcontext()
            ):
                if matmul_args.is_routed:
                    gpu().wait_for_inputs()
                program_ids = (n_block, m_block - start_block)
                output_tile = OutputTile(matmul_args, self.tiling.block_m, program_ids)
                _MatvecWorkgroup(
                    self.prologue, output_tile, k_tiling, self.tiling, thread_index
                ).emit_matvec()


def matvec_kernel(main_plan: MatvecPlan, paired_plan: MatvecPlan | None) -> None:
    """Run `main_plan`. Workgroups past its M blocks run the one grouped tile of `paired_plan`."""
    thread_index = workgroup(main_plan.tiling.thread_count)
    n_block, m_block = grid_position()
    gpu().min_blocks(1)
    with nullcontext() if paired_plan is None else when(m_block < main_plan.m_block_ends[-1]):
        main_plan.emit_workgroup(thread_index, n_block, m_block)
    if paired_plan is not None:
        with otherwise():
            paired_n_block = as_value(0)
            paired_m_block = (m_block - main_plan.m_block_ends[-1]) * grid_shape()[0] + n_block
            paired_plan.emit_workgroup(thread_index, paired_n_block, paired_m_block)


class _MatvecWorkgroup:
    def __init__(
        self,
        prologue: Prologue,
        output_tile: OutputTile,
        k_tiling: KTiling,
        tiling: MatvecTiling,
        thread_index: Value,
    ) -> None:
        self.prologue = prologue
        self.output_tile = output_tile
        self.thread_index = thread_index
        self.k_tiling = k_tiling
        self.tiling = tiling
        self.activations = SharedActivations(prologue, output_tile, k_tiling, tiling, thread_index)
        # [token, K tile, row]
        self.partial_sums = shared(f32, tiling.block_n * k_tiling.tiles_per_chunk * tiling.block_m)
        # Each output element is assigned to one thread, which sums its partial sums over K tiles.
        self.output_indices = [
            thread_index + i
            for i in range(0, tiling.block_n * output_tile.column_count, tiling.thread_count)
        ]
        self.accumulators = [
            [Variable(0.0) for _ in range(output_tile.half_count)] for _ in self.output_indices
        ]
        lora_delta_count = output_tile.half_count if output_tile.args.epilogue.lora_update else 0
        self.lora_deltas = [
            [Variable(0.0) for _ in range(lora_delta_count)] for _ in self.output_indices
        ]

    def emit_matvec(self) -> None:
        k_tiling = self.k_tiling
        tiling = self.tiling
        norm = self.prologue.norm
        pipeline = WeightPipeline(self.output_tile, k_tiling, tiling, self.thread_index)
        # Weight loads would delay the activation loads. Weight loads are issued first only with
        # programmatic dependent launch, while the previous kernel is still running.
        early_fetch_count = int(gpu().supports_pdl)
        pipeline.fill_queue(range(early_fetch_count))
        if norm is not None:
            line_stride = 32 * tiling.thread_count
            for line_offset in loop(32 * self.thread_index, norm.weight.shape[0], line_stride):
                norm.weight.at(line_offset).prefetch()
        self.output_tile.prefetch_lora(self.thread_index)
        if not self.output_tile.args.is_routed:
            gpu().wait_for_inputs()
        for start_k_tile in loop(0, pipeline.k_tile_count, k_tiling.tiles_per_chunk, unroll=0):
            k_tile_count = minimum(k_tiling.tiles_per_chunk, pipeline.k_tile_count - start_k_tile)
            self.activations.load_chunk(
                start_k_tile * k_tiling.tile_k,
                lambda: pipeline.fill_queue(range(early_fetch_count, pipeline.queue_depth)),
            )
            barrier()
            if self.lora_deltas[0]:
                with when(start_k_tile == 0):
                    self.expand_lora()
            self.multiply_chunk(pipeline, start_k_tile, k_tile_count)
            barrier()
            self.reduce_partial_sums(k_tile_count)
        self.store_results()

    def multiply_chunk(
        self, pipeline: WeightPipeline, start_k_tile: Value, k_tile_count: Value
    ) -> None:
        """Multiply this thread group's work items in the staged chunk into `partial_sums`."""
        k_tiling = self.k_tiling
        tiling = self.tiling
        x_token_stride = k_tiling.tiles_per_chunk * k_tiling.stride_words
        sum_token_stride = k_tiling.tiles_per_chunk * tiling.block_m
        with forever():
            break_if(pipeline.item_index >= (start_k_tile + k_tile_count) * tiling.tiles_per_block)
            k_tile, tile_index = pipeline.get_item_coordinates(pipeline.item_index)
            x = self.activations.records + (k_tile - start_k_tile) * k_tiling.stride_words
            routing_weight = pipeline.get_routing_weight(k_tile, tile_index)
            tile_offset = (k_tile - start_k_tile) * tiling.block_m + tile_index * ROWS_PER_TILE
            partial_sum_pointer = self.partial_sums + (tile_offset + pipeline.row)
            x_pointers = [x + token_index * x_token_stride for token_index in range(tiling.block_n)]
            for token_index, value in enumerate(pipeline.multiply_item(x_pointers)):
                partial_sum_pointer[token_index * sum_token_stride] = value * routing_weight

    def expand_lora(self) -> None:
        """Compute the LoRA terms early, so that their loads overlap the weight loads."""
        output_tile = self.output_tile
        epilogue = output_tile.args.epilogue
        for output_index, lora_deltas in zip(self.output_indices, self.lora_deltas):
            token_index = output_index // output_tile.column_count
            column = output_index % output_tile.column_count
            with output_tile.guard_output(token_index, column) as output_coordinates:
                values = epilogue.compute_lora_deltas(*output_coordinates, 1)
                for lora_delta, value in zip(lora_deltas, values):
                    lora_delta.set(value)

    def reduce_partial_sums(self, k_tile_count: Value) -> None:
        block_m = self.tiling.block_m
        column_count = self.output_tile.column_count
        token_stride = self.k_tiling.tiles_per_chunk * block_m
        for output_index, accumulators in zip(self.output_indices, self.accumulators):
            with when(output_index < self.tiling.block_n * column_count):
                offset = output_index // column_count * token_stride + output_index % column_count
                partial_sums = self.partial_sums + offset
                for k_tile in loop(k_tile_count, unroll=16):
                    for half_index, accumulator in enumerate(accumulators):
                        accumulator += partial_sums[k_tile * block_m + half_index * column_count]

    def store_results(self) -> None:
        get_sum_of_squares = None
        if self.prologue.norm is not None:
            thread_sums = [variable.get() for variable in self.activations.sum_of_squares]
            get_sum_of_squares = gpu().reduce_sums(thread_sums)
        for output_index, accumulators, lora_deltas in zip(
            self.output_indices, self.accumulators, self.lora_deltas
        ):
            token_index = output_index // self.output_tile.column_count
            column = output_index % self.output_tile.column_count
            norm_scale: Value | float = 1.0
            if get_sum_of_squares is not None:
                norm_scale = self.prologue.compute_inverse_rms(get_sum_of_squares(token_index))
            scaled_sums = [accumulator * norm_scale for accumulator in accumulators]
            self.output_tile.store_result(token_index, column, scaled_sums, lora_deltas)
