"""Short convolution and Mamba-2, on varying batches of sequences with shuffled state indices."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import expit

from quantlane.arrays import asarray, zeros
from quantlane.ops import mamba
from quantlane.ops.batch import Batch
from quantlane.ops.short_conv import Filter, short_conv

# Each chunk is (sequence index, start, stop). The sequence index is also the state index.
STEPS = [[(2, 0, 37), (0, 0, 2)], [(0, 2, 3), (2, 37, 38), (1, 0, 1)], [(1, 1, 40), (0, 3, 20)]]


def make_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_steps(run_layer, sequences, expected, device):
    for chunks in STEPS:
        metadata = [(stop - start, start, i) for i, start, stop in chunks]
        batch = Batch.of(metadata, device, padding_count=2)
        rows = np.concatenate([sequences[i, start:stop] for i, start, stop in chunks])
        padded_rows = np.pad(rows, [(0, 2), (0, 0)], constant_values=np.nan)
        actual = run_layer(asarray(padded_rows, device), batch)
        expected_rows = np.concatenate([expected[i][start:stop] for i, start, stop in chunks])
        np.testing.assert_allclose(np.asarray(actual)[:-2], expected_rows, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dilation", [1, 4])
def test_short_conv_matches_reference(dilation, device):
    sequences = make_normal(3, 40, 3 * 270)
    taps = make_normal(4, 270)
    bias = make_normal(270)
    impulse_response = np.zeros((3 * dilation + 1, 270))
    impulse_response[::dilation] = taps[::-1]
    x, input_gate, output_gate = np.split(sequences, 3, -1)
    conv_output = np.stack(
        [lfilter(impulse_response[:, i], 1, (x * input_gate)[..., i]) for i in range(270)], -1
    )
    filter = Filter(asarray(taps, device), asarray(bias, device), "silu")
    conv_state = zeros((3, 3 * dilation, 270), np.float32, device)

    def run_layer(x, batch):
        return short_conv(
            x[:, :270], filter, batch, conv_state, input_gate=x[:, 270:540], output_gate=x[:, 540:]
        )

    expected = (conv_output + bias) * expit(conv_output + bias) * output_gate
    check_steps(run_layer, sequences, expected, device)


@pytest.mark.parametrize(
    "sizes", [mamba.MambaSizes(6, 24, 2, 24, 4), mamba.MambaSizes(2, 64, 1, 128, 4)]
)
def test_mamba_matches_reference(sizes, device):
    head_count = sizes.head_count
    group_count = sizes.group_count
    inner_size = sizes.inner_size
    channel_count = sizes.channel_count
    sequences = make_normal(3, 40, channel_count + inner_size + head_count)
    norm_weight = make_normal(inner_size)
    sequences[..., :inner_size] *= 1e6  # overflows f16
    decay = -np.geomspace(0.01, 9e3, head_count)
    bias = np.linspace(1, -12, head_count)
    skip = make_normal(head_count)

    def iter_reference_outputs(sequence):
        state = np.zeros((head_count, sizes.head_size, sizes.state_size))
        for row in sequence.astype(float):
            x, bc, z, dt = np.split(row, [inner_size, channel_count, channel_count + inner_size])
            b, c = np.repeat(bc.reshape(2, group_count, 1, -1), head_count // group_count, 1)
            x = x.reshape(head_count, -1, 1)
            time_step = np.logaddexp(0, dt + bias)[:, None, None]
            state = state * np.exp(decay[:, None, None] * time_step) + time_step * x * b
            y = ((state * c).sum(-1) + skip[:, None] * x[..., 0]).ravel() * z * expit(z)
            y = y.reshape(group_count, -1)
            yield (y / np.sqrt(np.mean(y * y, -1, keepdims=True))).ravel() * norm_weight

    head_params = np.stack([decay, bias, skip], dtype=np.float32)
    weights = mamba.MambaWeights(asarray(head_params, device), asarray(norm_weight, device), 1e-5)
    states = zeros((3, *sizes.state_shape), np.float32, device)

    def run_layer(x, batch):
        projections = (
            x[:, :channel_count],
            x[:, channel_count + inner_size :],
            x[:, channel_count : channel_count + inner_size],
        )
        return mamba.mamba(*projections, weights, sizes, batch, states)

    expected = [np.array([*iter_reference_outputs(sequence)]) for sequence in sequences]
    check_steps(run_layer, sequences, expected, device)
