"""Fixtures for GPU-only tests."""

from functools import cache

import pytest

from quantlane.devices.gpu import GpuLimits
from quantlane.devices.registry import open_gpu

MINIMUM_LIMITS = GpuLimits(
    shared_bytes=16384, max_threads=64, max_binding=1 << 20, max_groups=50, portable=True
)


@pytest.fixture
def gpu(device):
    if not device.target.is_gpu:
        pytest.skip("needs a GPU")
    return device


@cache
def _open_limited_gpu(name):
    return open_gpu(name, MINIMUM_LIMITS)


@pytest.fixture
def limited_gpu(gpu):
    """Return the same GPU, restricted to the minimum supported limits."""
    return _open_limited_gpu(gpu.name)


@pytest.fixture(params=["full", "limited"])
def any_gpu(request, gpu):
    return gpu if request.param == "full" else _open_limited_gpu(gpu.name)


@pytest.fixture
def cuda_device(gpu):
    if not gpu.name.startswith("cuda"):
        pytest.skip("needs CUDA")
    yield gpu
    gpu.set_stream_library(None)


@pytest.fixture
def torch(cuda_device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return torch
