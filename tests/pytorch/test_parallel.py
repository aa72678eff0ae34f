"""Weight sharding, and parallel layers on two gloo ranks that each run this file as a script."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import torch.distributed as dist
from weights import decode_values, make_random_bytes, make_random_weight

import quantlane as ql
import quantlane.torch as qt

SHAPES = {"up": (768, 256), "down": (75, 768)}  # three blocks per row give uneven shards


@pytest.mark.parametrize(
    ("shard_axis", "axis", "sizes"), [("rows", 1, [37, 38]), ("columns", 2, [256, 512])]
)
def test_shards_concatenate_to_full_weight(shard_axis, axis, sizes):
    weight, values = make_random_weight("Q4_K", (2, 75, 768), "cpu")
    shards = [ql.dequantize(qt.shard(weight, shard_axis, rank, 2)) for rank in range(2)]
    assert [shard.shape[axis] for shard in shards] == sizes
    np.testing.assert_allclose(np.concatenate(shards, axis), values, atol=1e-6)


def test_invalid_shard_arguments_raise():
    weight, _ = make_random_weight("Q4_K", (75, 768), "cpu")
    for message, arguments in [
        ("multiples of 256", ("columns", 0, 4)),
        ("no shard 2", ("rows", 2, 2)),
        ("'rows' or 'columns'", ("heads", 0, 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            qt.shard(weight, *arguments)


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed package")
def test_parallel_layers_match_reference_on_two_ranks(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "layers.gguf", "test")
    for name, shape in SHAPES.items():
        writer.add_tensor(
            name, make_random_bytes("Q4_K", shape), raw_dtype=gguf.GGMLQuantizationType.Q4_K
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, __file__, tmp_path, str(rank)], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def check_tensor_parallel(file, rank):
    torch.manual_seed(0)
    up, down = (
        torch.tensor(decode_values(make_random_bytes("Q4_K", shape), "Q4_K", shape))
        for shape in SHAPES.values()
    )
    x = torch.randn(80, 256, requires_grad=True)
    up_bias = torch.randn(768, requires_grad=True)
    down_bias = torch.randn(75, requires_grad=True)
    leaves = [x, up_bias, down_bias]
    expected = (x @ up.T + up_bias).relu() @ down.T + down_bias
    grad = torch.randn_like(expected)
    x_grad, up_bias_grad, down_bias_grad = torch.autograd.grad(
        expected, leaves, grad, retain_graph=True
    )

    def compute_second_derivative(y):
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x, retain_graph=True)[0]

    shard_slice = slice(*[0, 256, 768][rank : rank + 2])
    options = {"multiple": 256, "precision": "exact"}
    for use_full_tensors in False, True:
        sources = [file.load(name) if use_full_tensors else (file, name) for name in SHAPES]
        up_layer = qt.ColumnParallelLinear(
            sources[0], up_bias, gather_output=use_full_tensors, **options
        )
        down_layer = qt.RowParallelLinear(
            sources[1], down_bias, input_is_parallel=not use_full_tensors, **options
        )
        assert (
            up_layer.out_features == down_layer.in_features == shard_slice.stop - shard_slice.start
        )
        result = down_layer(up_layer(x).relu())
        actual_values = (
            result,
            compute_second_derivative(result),
            *torch.autograd.grad(result, [x, up_layer.bias, down_layer.bias], grad),
        )
        for actual, reference in zip(
            actual_values,
            [
                expected,
                compute_second_derivative(expected),
                x_grad,
                up_bias_grad[shard_slice],
                down_bias_grad,
            ],
        ):
            assert (actual - reference).norm() < 1e-5 * reference.norm()


def check_data_parallel(file, rank):
    layer = qt.Linear(file.load("down"), torch.full((75,), float(rank)))
    model = torch.nn.parallel.DistributedDataParallel(layer.requires_grad_())
    for _ in range(2):
        model(torch.ones(1 + 2 * rank, 768)).sum().backward()
    assert (layer.bias.tolist(), layer.bias.grad.tolist()) == ([0] * 75, [4] * 75)


if __name__ == "__main__":
    directory = sys.argv[1]
    rank = int(sys.argv[2])
    store = dist.FileStore(f"{directory}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    check_tensor_parallel(ql.open_gguf(f"{directory}/layers.gguf"), rank)
    check_data_parallel(ql.open_gguf(f"{directory}/layers.gguf"), rank)
    dist.destroy_process_group()
