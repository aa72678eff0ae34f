"""The CPU thread pool runs each task exactly once, and runs launches in order."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from weights import make_gaussian, make_random_weight

import quantlane as ql
from quantlane.arrays import zeros
from quantlane.devices.graph_cache import GraphCache
from quantlane.lang import as_value, grid_position
from quantlane.lang.cpu.targets import call_function_pointer


def callback_kernel(function):
    call_function_pointer(function, grid_position()[0], as_value(0))


def launch_python_tasks(cpu, task_count, function):
    """Launch a kernel whose tasks each call `function(task_index)` on the executing thread."""
    native_callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(function)
    cpu.launch(callback_kernel, (task_count,), ctypes.cast(native_callback, ctypes.c_void_p).value)


def propagate_kernel(source, destination, task_counter):
    (task_index,) = grid_position()
    destination[task_index] = source[(task_index + 1) % source.shape[0]] + 1
    task_counter.base_pointer.atomic_add(1)


def assert_launches_are_ordered(cpu, task_count):
    a = zeros((task_count,), np.int64, cpu)
    b = zeros((task_count,), np.int64, cpu)
    task_counter = zeros((1,), np.int64, cpu)
    with cpu.record() as graph:
        for _ in range(200):
            cpu.launch(propagate_kernel, (task_count,), a, b, task_counter)
            cpu.launch(propagate_kernel, (task_count,), b, a, task_counter)
    for _ in range(20):
        graph.replay()
    assert np.asarray(a).tolist() == [8000] * task_count
    assert np.asarray(task_counter)[0] == 8000 * task_count


def get_worker_threads():
    return {thread for thread in threading.enumerate() if thread.name == "quantlane"}


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("thread_count", [1, 2, 8])
@pytest.mark.parametrize("task_count", [1, 2, 61])
def test_launch_observes_all_writes_of_previous_launch(cpu, thread_count, task_count):
    ql.set_num_threads(thread_count)
    assert_launches_are_ordered(cpu, task_count)


def test_all_workers_wake_after_any_idle_duration(cpu):
    ql.set_num_threads(4)
    for delay_seconds in [*np.linspace(0, 0.003, 60), 0.05]:  # spans the workers' idle timeout
        barrier = threading.Barrier(4, timeout=20)
        launch_python_tasks(cpu, 4, lambda _, barrier=barrier: barrier.wait())
        assert not barrier.broken
        time.sleep(delay_seconds)


def test_blocked_worker_does_not_delay_other_tasks(cpu):
    ql.set_num_threads(3)
    completed_tasks = []
    start_event = threading.Event()
    other_tasks_finished = threading.Event()
    wait_results = []
    leader = threading.current_thread()
    delay_lock = threading.Lock()

    def run_task(task_index):
        if threading.current_thread() is not leader and delay_lock.acquire(blocking=False):
            start_event.set()
            wait_results.append(other_tasks_finished.wait(20))
        start_event.wait(20)
        completed_tasks.append(task_index)
        if len(completed_tasks) == 99:
            other_tasks_finished.set()

    launch_python_tasks(cpu, 100, run_task)
    assert wait_results == [True]
    assert sorted(completed_tasks) == list(range(100))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_launch_resumes_after_time_slice_expires(cpu, thread_count):
    ql.set_num_threads(thread_count)
    completed_tasks = []
    launch_python_tasks(
        cpu,
        250 * thread_count,
        lambda task_index: (time.sleep(0.002), completed_tasks.append(task_index)),
    )
    assert sorted(completed_tasks) == list(range(250 * thread_count))


def test_graph_is_rerecorded_when_thread_count_changes(cpu, monkeypatch):
    w, _ = make_random_weight("Q8_0", (4096, 256), cpu)
    x = ql.asarray(make_gaussian(1, 256), cpu)
    graph_cache = GraphCache([cpu], {})
    monkeypatch.setattr(cpu, "prepare", lambda launches: lambda: replayed_launches.extend(launches))
    for thread_count in 1, 16, 1:
        ql.set_num_threads(thread_count)
        replayed_launches = []
        replay, _ = graph_cache.get_or_record("mat-vec", lambda: ql.linear(x, w))
        replay()
        assert max(launch.cells for launch in replayed_launches) == 4 * thread_count


def test_concurrent_callers_use_separate_scratch(cpu):
    w, _ = make_random_weight("Q4_K", (512, 512), cpu)
    inputs = [make_gaussian(token_count, 512) for token_count in (1, 19)] * 2
    expected = [ql.linear(x, w).tobytes() for x in inputs]
    with ThreadPoolExecutor(4) as executor:
        actual = executor.map(lambda x: {ql.linear(x, w).tobytes() for _ in range(200)}, inputs)
        assert list(actual) == [{expected_bytes} for expected_bytes in expected]


def test_old_workers_exit_when_thread_count_changes(cpu):
    existing_workers = get_worker_threads()  # the torch layers may have started a separate pool
    for thread_count in (8, 3, 5, 1, 2):
        ql.set_num_threads(thread_count)
        launch_python_tasks(cpu, 9, lambda _: None)
    wait_until(lambda: len(get_worker_threads() - existing_workers) == 1)


def test_thread_start_failure_warns_and_preserves_results(cpu, monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    ql.set_num_threads(7)
    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    with pytest.warns(UserWarning, match="running on 1 of 7 threads"):
        assert_launches_are_ordered(cpu, 9)


def test_external_pool_runs_launches_in_order(cpu):
    thread_counts = []

    def run_on_external_pool(address, argument, thread_count):
        thread_counts.append(thread_count)
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(function, [argument] * thread_count))

    with cpu.thread_pool.use_external_pool(run_on_external_pool, 3):
        assert_launches_are_ordered(cpu, 9)
    assert set(thread_counts) == {3}
