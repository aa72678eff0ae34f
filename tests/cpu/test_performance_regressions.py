"""Regression tests for CPU slowdowns that do not affect results, checked without timing."""

import numpy as np
import pytest
from weights import make_gaussian, make_random_weight

import quantlane as ql
from quantlane.lang import Table, as_value, loop, u32, when
from quantlane.lang.cpu.code_motion import hoist_spill_stores
from quantlane.lang.cpu.targets import Avx2
from quantlane.lang.kernel import Signature, TensorSpec, trace_kernel
from quantlane.ops.matmul.cpu import Int8Microkernel, Prologue, _prepare_activations

TABLE = Table(lambda: np.arange(256, dtype=np.uint32))


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "Q6_K", "Q8_0"])
def test_zero_activations_have_exactly_zero_scale(format):
    """A near-zero scale causes subnormal products, which were 10 times slower on a Xeon."""
    w = make_random_weight(format, (8, 512), "cpu")[0]
    x = make_gaussian(1, 512)
    x[:, :256] = 0
    microkernel = Int8Microkernel.from_layout(w.layout, w.device.target, True)
    records = np.asarray(_prepare_activations(Prologue(ql.asarray(x, "cpu")), microkernel))
    activation_format = microkernel.activation_format
    scale_index = activation_format.sub_block_size // 4
    scales = records.reshape(2, -1, activation_format.record_words)[..., scale_index]
    assert (scales[0] == 0).all() and (scales[1] > 0).all()


def list_store_targets(kernel):
    """Return the target of each store in the loop of `kernel`, after spill hoisting."""
    signature = Signature(kernel, 0, (TensorSpec(u32, 1, is_dense=True, is_aligned=False),) * 2)
    (body,) = [node.body for node in trace_kernel(signature, Avx2()).body if node.body]
    ordered_nodes = list(hoist_spill_stores(body))
    assert sorted(map(id, ordered_nodes)) == sorted(map(id, body))
    assert all(
        arg not in ordered_nodes[i:] for i, node in enumerate(ordered_nodes) for arg in node.args
    )
    return [
        "spill" if node.payload.memory.is_spill_buffer else "out"
        for node in ordered_nodes
        if node.op == "store"
    ]


def test_lookup_index_spills_are_hoisted():
    def kernel(weights, out):
        for i in loop(out.shape[0]):
            for j in range(3):
                out.at(i).store(TABLE[(weights.at(i).frozen() + j).load(8) & 255])

    assert list_store_targets(kernel) == ["spill"] * 3 + ["out"] * 3


def test_spills_are_not_hoisted_across_branches_or_dependencies():
    def kernel(weights, out):
        for i in loop(out.shape[0]):
            first_indices = (weights.at(i).frozen() + 0).load(8) & 255
            second_indices = (weights.at(i).frozen() + 1).load(8) & 255
            out.at(i).store(TABLE[first_indices])
            out.at(i).store(TABLE[out.at(i).load(8)])
            with when(i > 3):
                out[0] = as_value(1, u32)
            out.at(i).store(TABLE[second_indices])

    assert list_store_targets(kernel) == ["spill", "out"] * 3
