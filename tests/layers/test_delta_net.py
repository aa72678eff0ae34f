"""Gated DeltaNet against its NumPy reference, and that reference against transformers."""

import numpy as np
import pytest
from layers.random_layers import RandomDeltaNetLayer, assert_close
from references import delta_net as reference

from quantlane.arrays import asarray
from quantlane.ops.batch import Batch
from quantlane.ops.delta_net import DeltaNetSizes, DeltaNetWeights, delta_net

ODD_SIZES = DeltaNetSizes(key_head_count=2, value_head_count=6, key_size=24, value_size=40)
SIZES = [
    pytest.param(DeltaNetSizes(2, 2, 128, 128), id="qwen35"),
    pytest.param(ODD_SIZES, id="odd"),
    pytest.param(DeltaNetSizes(2, 6, 32, 32), id="idle-threads"),
    pytest.param(
        DeltaNetSizes(1, 1, 8, 8, conv_kernel_size=2), id="smallest", marks=pytest.mark.exhaustive
    ),
    pytest.param(
        DeltaNetSizes(1, 2, 256, 256, conv_kernel_size=5),
        id="largest",
        marks=pytest.mark.exhaustive,
    ),
]


@pytest.mark.parametrize("sizes", SIZES)
def test_mixed_prefill_and_decode_match_reference(device, sizes):
    layer = RandomDeltaNetLayer(sizes, device)
    assert_close(
        layer.run_sequence(0, 1, 3, 4, 5, 8, 72, 73, 75, 149, 150), layer.compute_expected()
    )
    assert_close(layer.run_sequence(0, 150, state_index=2), layer.compute_expected())


def test_saturated_gates_and_repeated_tokens_match_reference(device):
    layer = RandomDeltaNetLayer(ODD_SIZES, device)
    qkv, _, beta, alpha = layer.split_projections(layer.projections)
    alpha[10] = 3e4
    alpha[11:40] = -200
    beta[20:23] = -200
    beta[50:100] = 200
    qkv[50:100] = qkv[50]
    assert_close(layer.run_sequence(0, 10, 11, 12, 150), layer.compute_expected())


def test_batched_sequences_have_independent_states(device):
    layer = RandomDeltaNetLayer(ODD_SIZES, device)
    expected = layer.compute_expected()
    for padding_count, *chunks in [
        (3, (2, 0, 70), (0, 0, 2)),
        (0, (1, 0, 1), (0, 2, 3), (2, 70, 71)),
        (0, (0, 3, 36), (2, 71, 72), (1, 1, 33)),
        (1, (1, 33, 34), (0, 36, 37)),
        (0, (0, 37, 38)),
    ]:
        expected_rows = np.concatenate([expected[start:stop] for _, start, stop in chunks])
        assert_close(layer.run_batch(*chunks, padding_count=padding_count), expected_rows)


@pytest.mark.parametrize("token_count", [1, 37])
def test_graph_replay_continues_from_state(device, token_count):
    layer = RandomDeltaNetLayer(ODD_SIZES, device, 4 * token_count)
    x = asarray(layer.projections[:token_count].copy(), device=device)
    batch = Batch.of([(token_count, 0, 0)], device)
    with device.record() as graph:
        out = layer.launch(x, batch)
    for projections, expected in zip(
        np.split(layer.projections, 4), np.split(layer.compute_expected(), 4)
    ):
        x.fill_from(projections)
        graph.replay()
        assert_close(np.asarray(out), expected)


def test_invalid_arguments_raise(device):
    layer = RandomDeltaNetLayer(ODD_SIZES, device)
    qkv, z, beta, alpha = layer.split_projections(asarray(layer.projections, device=device))
    batch = Batch.of([(len(qkv), 0, 0)], device)
    with pytest.raises(ValueError, match="z must have the shape"):
        delta_net(qkv, z[1:], beta, alpha, layer.device_weights, batch, layer.states)
    with pytest.raises(ValueError, match="states must have the shape"):
        delta_net(qkv, z, beta, alpha, layer.device_weights, batch, layer.states[:, 1:])
    with pytest.raises(ValueError, match="conv_weight must have the shape"):
        DeltaNetWeights(DeltaNetSizes(1, 1, 8, 8), **layer.weights, eps=1e-6, device=device)
    with pytest.raises(ValueError, match="multiple of key_head_count"):
        DeltaNetSizes(2, 3, 8, 8)


def test_reference_matches_transformers():
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    config = qwen.Qwen3_5TextConfig(
        hidden_size=240,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=24,
        linear_value_head_dim=40,
        # transformers hard-codes eps=1e-6 for the QK norm; GGUF has one eps for both norms
        rms_norm_eps=1e-6,
    )
    torch.manual_seed(0)
    module = qwen.Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    x = torch.randn(1, 70, 240)
    module.out_proj = torch.nn.Identity()
    module.A_log.uniform_(-4, 1)
    module.dt_bias.normal_()
    module.norm.weight.uniform_(0.5, 1.5)

    head_order = np.array([0, 3, 1, 4, 2, 5])  # GGUF's order of the value heads
    value_order = np.arange(240).reshape(6, 40)[head_order].ravel()
    channel_order = np.concatenate([np.arange(96), 96 + value_order])
    actual = reference.delta_net(
        module.in_proj_qkv(x)[0].numpy()[:, channel_order],
        module.in_proj_z(x)[0].numpy()[:, value_order],
        module.in_proj_b(x)[0].numpy()[:, head_order],
        module.in_proj_a(x)[0].numpy()[:, head_order],
        ODD_SIZES,
        module.conv1d.weight[channel_order, 0].numpy(),
        -module.A_log.exp()[head_order].numpy(),
        module.dt_bias[head_order].numpy(),
        module.norm.weight.numpy(),
        1e-6,
    )
    assert_close(actual, module(x)[0].numpy()[:, value_order])
