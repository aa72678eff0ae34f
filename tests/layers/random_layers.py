"""Attention and DeltaNet layers with random weights and inputs, checked against the references."""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from references import attention as attention_reference
from references import delta_net as delta_net_reference

from quantlane.arrays import asarray, zeros
from quantlane.devices import get_device
from quantlane.ops.attention import (
    PAGE_SIZE,
    HeadNorms,
    KVCache,
    PageLayout,
    RopeCache,
    Variant,
    attend,
)
from quantlane.ops.batch import Batch
from quantlane.ops.delta_net import DeltaNetWeights, delta_net

EPS = 1e-3  # large enough to affect the results


@dataclass(frozen=True)
class AttentionCase:
    head_count: int
    kv_head_count: int
    head_size: int
    rotary_size: int
    is_neox_style: bool = True
    has_qk_norm: bool = False
    has_gate: bool = False
    has_sinks: bool = False
    variant: Variant = Variant()  # noqa: RUF009 (immutable)
    value_size: int | None = None
    format: str = "F16"
    context_length: int = 333
    normalize_values: bool = False
    has_query_scales: bool = False


CASES = {
    "smollm2": AttentionCase(9, 3, 64, 64, is_neox_style=False),
    "qwen3": AttentionCase(8, 1, 128, 128, has_qk_norm=True),
    "qwen35": AttentionCase(4, 2, 256, 64, has_qk_norm=True, has_gate=True),
    "odd-window": AttentionCase(
        4, 2, 24, 12, is_neox_style=False, has_qk_norm=True, has_gate=True, variant=Variant(70)
    ),
    "normed-values": AttentionCase(
        4, 2, 40, 40, has_qk_norm=True, normalize_values=True, has_query_scales=True
    ),
    "softcap-sinks": AttentionCase(
        4, 2, 48, 0, has_sinks=True, variant=Variant(100, softcap=3.0), value_size=32
    ),
}
EXHAUSTIVE_CASES = {
    "ungrouped": AttentionCase(2, 2, 80, 20),
    "smallest": AttentionCase(1, 1, 8, 2, is_neox_style=False, variant=Variant(1)),
    "wide-group": AttentionCase(20, 1, 96, 96, variant=Variant(129)),
    "llama3": AttentionCase(8, 2, 128, 128, is_neox_style=False),
    "gemma4": AttentionCase(8, 1, 512, 512, has_qk_norm=True, normalize_values=True),
    "group-of-seven": AttentionCase(14, 2, 64, 64),
    "latent": AttentionCase(4, 1, 576, 64, value_size=512),
}


def compute_row_nmse(actual, expected):
    """Return the normalized mean squared error of each row."""
    return np.sum((actual - expected) ** 2, 1) / np.sum(expected**2, 1)


class RandomAttentionLayer:
    """Random projections of entire sequences, and a NaN-initialized cache with shuffled pages.

    A chunk is a tuple (sequence index, start position, stop position).
    """

    TOLERANCE = 1e-7  # NMSE per token; a few keys round to a different f16 than in the reference
    # Tensor cores also round queries and probabilities to f16, which adds about 2e-7.
    TENSOR_CORE_TOLERANCE = 2e-6

    def __init__(self, case, device, sequence_count=1):
        has_matrix_shapes = getattr(get_device(device).target, "matrix_shapes", ())
        uses_f16_matmul = str(device).startswith("cuda") or has_matrix_shapes
        self.tolerance = self.TENSOR_CORE_TOLERANCE if uses_f16_matmul else self.TOLERANCE
        rng = np.random.default_rng(0)
        head_size = case.head_size
        self.case = case
        self.device = get_device(device)
        self.scale = 2 / np.sqrt(head_size)
        projection_count = 2 * (case.head_count + case.kv_head_count)
        shape = sequence_count, case.context_length, projection_count, head_size
        self.projections = rng.standard_normal(shape, np.float32)
        frequencies = 1e4 ** -np.linspace(0, 1, case.rotary_size // 2)
        angles = np.arange(case.context_length)[:, None] * frequencies
        cos_sin_cache = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
        weights = rng.uniform(0.5, 1.5, (2, head_size)).astype(np.float32)
        sinks = 3 + 2 * rng.standard_normal(case.head_count, np.float32) if case.has_sinks else None
        query_scales = None
        if case.has_query_scales:
            query_scales = np.linspace(1, 2, case.context_length, dtype="f4")
        rope = RopeCache(cos_sin_cache, case.is_neox_style, query_scales)
        self.options = {
            "rope": rope if case.rotary_size else None,
            "norms": HeadNorms(weights, EPS, case.normalize_values) if case.has_qk_norm else None,
            "variant": case.variant._replace(sinks=sinks),
        }
        self.device_options = {name: self.upload(option) for name, option in self.options.items()}
        self.layout = PageLayout.from_format(case.format, head_size, case.value_size or head_size)
        page_count = sequence_count * -(-case.context_length // PAGE_SIZE)
        self.page_ids = rng.permutation(page_count).reshape(sequence_count, -1)
        self.cache_pages = self.layout.allocate_pages(page_count, case.kv_head_count, self.device)
        self.cache_pages.fill_from(np.full(self.cache_pages.shape, 0xFFFFFFFF))

    def upload(self, x):
        if isinstance(x, tuple):
            return x._make(map(self.upload, x))
        return asarray(x, device=self.device) if isinstance(x, np.ndarray) else x

    def split_projections(self, x):
        query_stop = 2 * self.case.head_count
        key_stop = query_stop + self.case.kv_head_count
        values = x[..., : self.layout.head_sizes[1]]
        gate = values[:, 1:query_stop:2] if self.case.has_gate else None
        return x[:, :query_stop:2], x[:, query_stop:key_stop], values[:, key_stop:], gate

    def make_inputs(self, *chunks, padding_count=0):
        """Return the projections, the batch and the page table for `chunks`."""
        rows = np.concatenate([self.projections[i, start:stop] for i, start, stop in chunks])
        rows = np.pad(rows, [(0, padding_count), (0, 0), (0, 0)], constant_values=np.nan)
        batch = Batch.of(
            [(stop - start, start, 0) for _, start, stop in chunks], self.device, padding_count
        )
        sequence_indices = [chunk[0] for chunk in chunks] + [0] * padding_count
        page_table = self.page_ids[sequence_indices].T
        return self.upload(rows), batch, self.upload(np.ascontiguousarray(page_table, np.int32))

    def launch(self, x, batch, page_table, **overrides):
        q, k, v, gate = self.split_projections(x)
        cache = KVCache(self.cache_pages, page_table, self.layout)
        arguments = {"q": q, "k": k, "v": v, "gate": gate, "batch": batch, "cache": cache}
        return attend(**arguments | self.device_options | overrides, scale=self.scale)

    def run_batch(self, *chunks, padding_count=0):
        actual = np.asarray(self.launch(*self.make_inputs(*chunks, padding_count=padding_count)))
        return actual[: len(actual) - padding_count]

    def compute_expected(self, sequence_index, start, stop):
        q, k, v, gate = self.split_projections(self.projections[sequence_index, :stop])
        gate = None if gate is None else gate[start:]
        return attention_reference.attend(
            q[start:], k, v, scale=self.scale, gate=gate, **self.options
        )

    def check_output(self, *chunks, actual=None, padding_count=0):
        actual = self.run_batch(*chunks, padding_count=padding_count) if actual is None else actual
        expected = np.concatenate([self.compute_expected(*chunk) for chunk in chunks])
        assert compute_row_nmse(actual, expected).max() < self.tolerance, chunks

    def check_in_steps(self, *stops):
        for start, stop in itertools.pairwise([0, *stops]):
            self.check_output((0, start, stop))

    def check_batches(self):
        """Check prefill, decode and mixed batches of three sequences in varying order."""
        self.check_output((0, 0, 130), (1, 0, 3), padding_count=5)
        self.check_output((2, 0, 1), (0, 130, 131), (1, 3, 4))
        self.check_output((1, 4, 64), (2, 1, 2), (0, 131, 200))
        self.check_output((1, 64, 65), (0, 200, 201), padding_count=2)

    def generate_exactly_quantizable_kv(self):
        """Generate keys and values that quantize exactly after the Hadamard transform."""
        rng = np.random.default_rng(1)
        zero_point = self.layout.format.zero_point
        for sequence in self.projections:
            for kv_array in self.split_projections(sequence)[1:3]:
                codes = rng.integers(-zero_point + 1, zero_point, kv_array.shape).reshape(-1, 32)
                codes[np.arange(len(codes)), rng.integers(32, size=len(codes))] = -zero_point
                blocks = codes * rng.choice([-2, -1, 1, 2], (len(codes), 1)) / zero_point
                order = kv_array.shape[-1] & -kv_array.shape[-1]
                values = blocks.reshape(-1, order) @ scipy.linalg.hadamard(order) / np.sqrt(order)
                kv_array[:] = values.reshape(kv_array.shape)
        # The reference rounds keys and values to f16.
        self.tolerance = max(self.tolerance, 2e-6)


class RandomDeltaNetLayer:
    def __init__(self, sizes, device, token_count=150):
        rng = np.random.default_rng(0)
        head_count = sizes.value_head_count
        self.sizes = sizes
        self.device = device
        self.column_offsets = np.cumsum(
            [0, sizes.channel_count, head_count * sizes.value_size, head_count, head_count]
        )
        self.projections = rng.standard_normal((token_count, self.column_offsets[-1]), np.float32)
        self.weights = {
            "conv_weight": rng.standard_normal(
                (sizes.channel_count, sizes.conv_kernel_size), np.float32
            ),
            "decay": -np.geomspace(0.01, 3, head_count, dtype=np.float32),  # slow to fast decay
            "bias": rng.standard_normal(head_count, np.float32),
            "norm_weight": rng.uniform(0.5, 1.5, sizes.value_size).astype(np.float32),
        }
        self.device_weights = DeltaNetWeights(sizes, **self.weights, eps=EPS, device=device)
        self.states = zeros((3, *sizes.state_shape), np.float32, device)

    def split_projections(self, x):
        return [x[:, start:stop] for start, stop in itertools.pairwise(self.column_offsets)]

    def launch(self, x, batch):
        return delta_net(*self.split_projections(x), self.device_weights, batch, self.states)

    def run_batch(self, *chunks, padding_count=0):
        """Run one batch, in which each chunk is (state index, start position, stop position)."""
        rows = np.concatenate([self.projections[start:stop] for _, start, stop in chunks])
        x = np.pad(rows, [(0, padding_count), (0, 0)], constant_values=np.nan)
        sequences = [(stop - start, start, state_index) for state_index, start, stop in chunks]
        batch = Batch.of(sequences, self.states.device, padding_count)
        return np.asarray(self.launch(asarray(x, device=self.device), batch))[: len(rows)]

    def run_sequence(self, *stops, state_index=1):
        return np.concatenate(
            [self.run_batch((state_index, *bounds)) for bounds in itertools.pairwise(stops)]
        )

    def compute_expected(self):
        return delta_net_reference.delta_net(
            *self.split_projections(self.projections), self.sizes, **self.weights, eps=EPS
        )


def assert_close(actual, expected):
    # The kernels compute in f32, but RMS norm amplifies the error of outputs near zero.
    assert compute_row_nmse(actual, expected).max() < 1e-9
