"""Tests that use the `torch_device` fixture run on the CPU, and on CUDA if it is available."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    import torch

    selected_devices = request.config.getoption("--devices")
    if selected_devices and request.param not in selected_devices.split(","):
        pytest.skip("not among --devices")
    if request.param == "cuda" and not selected_devices and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    return request.param


@pytest.fixture
def nmse():
    def compute_nmse(actual, expected):
        assert actual.shape == expected.shape
        actual = actual.detach().cpu().double()
        expected = expected.detach().cpu().double()
        return float((actual - expected).square().sum() / expected.square().sum())

    return compute_nmse


@pytest.fixture(autouse=True)
def _seed_and_limit_threads():
    """Seed torch and use one thread: OpenMP barriers stall when parallel tests share the cores."""
    import torch

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(original_thread_count)
