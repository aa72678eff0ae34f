"""The CPU thread pool while the process is idle, interrupted, forked or exiting."""

import os
import sys

import pytest

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")

IDLE_SCRIPT = """
def assert_idle():
    time.sleep(0.3)
    start_cpu_seconds = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start_cpu_seconds < 0.003
"""


def test_thread_pool_starts_lazily_and_uses_no_cpu_when_idle(python, tmp_path):
    script = """
assert threading.active_count() == 1 and not os.listdir(os.environ["QUANTLANE_CACHE"])
ql.set_num_threads(8)
check_matmul()
assert threading.active_count() == 8 and os.listdir(os.environ["QUANTLANE_CACHE"])
assert_idle()
"""
    python.run(IDLE_SCRIPT + script, QUANTLANE_CACHE=tmp_path)


@requires_posix
def test_sigint_interrupts_replay_within_one_second(python):
    script = """
from quantlane.arrays import asarray, zeros

signal.signal(signal.SIGINT, signal.default_int_handler)
ql.set_num_threads(2)
cpu = get_device("cpu")
small_weight = ql.quantize(values, "F32")
large_weight = ql.quantize(np.ones((2048, 16384), np.float32), "F32")
x = zeros((8192, 16384), np.float32, cpu)
out = zeros((8192, 2048), np.float32, cpu)
with cpu.record() as long_launch_graph:
    ql.linear(x, large_weight, out=out)
with cpu.record() as many_launch_graph:
    ql.linear(asarray(values[:16], cpu), small_weight)
many_launch_graph.replay = cpu.prepare(many_launch_graph.launches * 50_000)

for graph in (long_launch_graph, many_launch_graph):
    signal_time = time.monotonic() + 0.7
    threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        while True:
            graph.replay()
    except KeyboardInterrupt:
        assert time.monotonic() - signal_time < 1
    assert_idle()  # no worker may still write to memory that can now be freed
    check_matmul()
"""
    python.run(IDLE_SCRIPT + script)


@requires_posix
def test_signal_handler_can_launch_kernels_or_raise(python):
    script = """
class HandlerError(Exception):
    pass

def handle_alarm(*_):
    if len(delays) % 2:
        raise HandlerError
    check_matmul()

delays = []
signal.signal(signal.SIGALRM, handle_alarm)
ql.set_num_threads(3)
check_matmul()
for delay in np.linspace(1e-6, 2e-3, 300):
    delays.append(delay)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            check_matmul()
        time.sleep(0.001)
    except HandlerError:
        pass
assert_idle()
check_matmul()
"""
    python.run(IDLE_SCRIPT + script)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_compiles_and_runs_kernels(python, tmp_path):
    script = """
        def compile_continuously():
            while True:
                check_matmul()
                get_device("cpu").kernels.clear()

        ql.set_num_threads(2)
        check_matmul()
        threading.Thread(target=compile_continuously, daemon=True).start()
        for _ in range(4):
            if (child_pid := os.fork()) == 0:
                signal.alarm(60)
                check_matmul()
                assert ql.argmax(np.float32([1, 3, 2])) == 1
                os._exit(0)
            assert os.waitpid(child_pid, 0)[1] == 0
        check_matmul()
    """
    python.run(script, QUANTLANE_CACHE=tmp_path)


@pytest.mark.parametrize(
    "exit_script",
    [
        "check_matmul()",
        "import atexit; atexit.register(check_matmul)",
        "def run_matmuls():\n while True: check_matmul()\n"
        "check_matmul(); threading.Thread(target=run_matmuls, daemon=True).start()\n"
        "time.sleep(0.05)",
    ],
    ids=["spinning_workers", "first_launch_in_atexit", "daemon_thread_in_kernel"],
)
def test_interpreter_exits_cleanly(python, exit_script):
    script = f"ql.set_num_threads(4)\n{exit_script}"
    _, stderr = python.run(script, PYTHONWARNINGS="ignore:cannot start a worker")
    assert stderr == ""
