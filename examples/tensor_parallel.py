"""Run a model's first feed-forward layer with tensor parallelism. Each rank loads only its shard.

torchrun --standalone --nproc-per-node=2 examples/tensor_parallel.py model.gguf
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.functional import silu

import quantlane as ql
import quantlane.torch as qt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a GGUF file of a model without experts")
parser.add_argument("--cuda", action="store_true", help="use one GPU per process")
options = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if options.cuda else "cpu"
if options.cuda:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if options.cuda else "gloo")

file = ql.open_gguf(options.model)
names = [f"blk.0.ffn_{projection}.weight" for projection in ("gate", "up", "down")]
layer_options = {"device": device, "precision": "exact"}
down = qt.RowParallelLinear((file, names[2]), **layer_options)
# The row shards of `gate` and `up` must match the column shards of `down`.
gate = qt.ColumnParallelLinear((file, names[0]), multiple=down.multiple, **layer_options)
up = qt.ColumnParallelLinear((file, names[1]), multiple=down.multiple, **layer_options)
print(f"rank {dist.get_rank()}: {down}")

torch.manual_seed(0)
x = torch.randn(8, gate.in_features).to(device)
result = down(silu(gate(x)) * up(x))  # the only collective is the all-reduce in `down`

if dist.get_rank() == 0:
    gate, up, down = (qt.Linear(file.load(name, device), precision="exact") for name in names)
    expected = down(silu(gate(x)) * up(x))
    relative_error = (result - expected).norm() / expected.norm()
    print(f"relative difference from one process: {relative_error:.1e}")
dist.destroy_process_group()
