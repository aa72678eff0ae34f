"""CPU kernels run on torch's OpenMP thread pool."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from weights import make_random_weight

import quantlane as ql
import quantlane.torch as qt
from quantlane.devices import get_device
from quantlane.devices.cpu.workers import NEXT_RANK_INDEX
from quantlane.torch import threads


@pytest.fixture
def linear_case():
    """Return a layer, an input, and the expected output from quantlane's thread pool."""
    torch.set_num_threads(2)
    weight = make_random_weight("Q4_K", (1024, 1024), "cpu")[0]
    x = torch.randn(4, 1024)
    return qt.Linear(weight), x, ql.linear(x, weight)


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_kernels_use_torch_thread_count(linear_case, thread_count, monkeypatch):
    layer, x, expected = linear_case
    external_pool = threads.find_openmp_pool()
    worker_counts = []
    if external_pool is None:
        assert sys.platform != "linux"
        pytest.skip("this build of torch has no GOMP_parallel")

    def run_and_count_workers(function, data, thread_count):
        external_pool(function, data, thread_count)
        worker_counts.append(
            get_device("cpu").thread_pool._pools["external"].queue[NEXT_RANK_INDEX]
        )

    monkeypatch.setattr(threads, "_get_external_pool", lambda: run_and_count_workers)
    torch.set_num_threads(thread_count)
    for _ in range(10):
        assert torch.equal(layer(x), expected)
        torch.ones(1 << 17).exp_()  # interleave a torch operation on the same threads
    assert set(worker_counts) == {thread_count}


def test_fallback_pool_matches_torch_thread_count(linear_case, monkeypatch):
    layer, x, expected = linear_case
    initial_threads = set(threading.enumerate())
    monkeypatch.setattr(threads, "_get_external_pool", lambda: None)
    torch.set_num_threads(5)
    assert all(torch.equal(layer(x), expected) for _ in range(10))
    assert len(set(threading.enumerate()) - initial_threads) == 4
    torch.set_num_threads(1)  # the next call stops the fallback workers
    assert torch.equal(layer(x), expected)


def test_concurrent_calls_return_correct_results(linear_case):
    layer, x, expected = linear_case
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda i: layer(x * 2**i) / 2**i, range(12)))
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_layer_runs_in_forked_child(linear_case):
    layer, x, expected = linear_case
    layer(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(0 if torch.equal(layer(x), expected) else 1)
    )
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
