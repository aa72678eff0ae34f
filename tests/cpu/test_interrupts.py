"""Interrupt safety and fork safety on every device. SIGALRM simulates Ctrl-C."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")

WORKLOAD_SCRIPT = """
from quantlane.arrays import asarray, to_contiguous

device = get_device(os.environ.get("DEVICE", "cpu"))
row = values[0]

def run_workload():
    x = asarray(row, device)
    with device.record() as graph:
        reversed_x = to_contiguous(x[::-1])
    graph.replay()
    assert (np.asarray(reversed_x) == row[::-1]).all()
    assert (np.asarray(to_contiguous(reversed_x[::-1])) == row).all()
    if device == "cpu":
        w = ql.quantize(values[:64], "F32")
        assert all((ql.linear(row, w) == values[:64] @ row).all() for _ in range(2))

def can_run_on_new_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(run_workload()), daemon=True)
    thread.start()
    thread.join(30)
    return bool(results)
"""

INTERRUPT_SCRIPT = """
def run_with_interrupts(action, interrupt_count):
    sys.unraisablehook = lambda error: (print(error, file=sys.stderr), os._exit(1))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    action()
    start = time.perf_counter()
    action()
    duration_seconds = time.perf_counter() - start
    retained_errors = []
    delays = np.random.default_rng(0).uniform(1e-6, duration_seconds, interrupt_count)
    for iteration, delay in enumerate(delays):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            deadline = time.monotonic() + 30
            while time.monotonic() < deadline:
                action()
            sys.exit("an interrupt was lost")
        except KeyboardInterrupt as error:
            retained_errors.append(error)  # keeps the traceback's frames alive, as notebooks do
        assert not device.is_capturing_for_replay
        assert iteration % 50 or can_run_on_new_thread()
    action()
    assert can_run_on_new_thread()
"""


@pytest.mark.smoke
def test_every_interrupt_is_raised_and_device_recovers(python, device):
    script = "ql.set_num_threads(2); run_with_interrupts(run_workload, 1000)"
    assert python.run(WORKLOAD_SCRIPT + INTERRUPT_SCRIPT + script, DEVICE=device)[1] == ""


def test_compilation_and_thread_startup_are_interrupt_safe(python, tmp_path):
    script = """
from pathlib import Path

cache = Path(os.environ["QUANTLANE_CACHE"], "kernels")

def run_with_cold_cache():
    ql.set_num_threads(device.thread_pool.thread_count % 3 + 1)
    device.kernels.clear()
    for name in os.listdir(cache):
        assert not name.endswith(".part")
        os.remove(cache / name)
    assert (np.asarray(to_contiguous(asarray(row)[::-1])) == row[::-1]).all()

run_with_interrupts(run_with_cold_cache, 100)
"""
    assert (
        python.run(WORKLOAD_SCRIPT + INTERRUPT_SCRIPT + script, QUANTLANE_CACHE=tmp_path)[1] == ""
    )


def test_interrupt_in_finalizer_is_redelivered(python):
    python.run("""
        from quantlane.process import register_finalizer

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            register_finalizer(np.ones(1), lambda: signal.raise_signal(signal.SIGINT))
            for _ in range(3000):
                time.sleep(0.01)
        except KeyboardInterrupt:
            sys.exit(0)
        sys.exit("the KeyboardInterrupt was not redelivered")
    """)


@pytest.mark.smoke
def test_deallocation_runs_only_interrupt_safe_finalizers(python, device):
    script = """
        def record_call(frame, event, _):
            if event == "call" and frame.f_back is top_frame:
                called_functions.add(frame.f_code.co_qualname)

        top_frame = sys._getframe()
        called_functions = set()
        block = get_device(os.environ["DEVICE"]).new_block(1024)
        sys.setprofile(record_call)
        del block
        sys.setprofile(None)
        assert called_functions <= {"register_finalizer.<locals>.run_finalizer"}, called_functions
    """
    python.run(script, DEVICE=device)


def test_child_forked_during_initialization_runs_kernels(python, tmp_path):
    """Fork while a thread opens the device, imports packages, probes a format and compiles."""
    script = """
        def run_first_matmul():
            x = np.ones(32, np.float32)
            w = ql.QuantizedTensor.from_bytes(bytes(18), "IQ4_NL", (1, 32))
            assert ql.linear(x, w, out_dtype="bfloat16") == 0

        thread = threading.Thread(target=run_first_matmul)
        child_pids = []
        thread.start()
        while thread.is_alive() and len(child_pids) < 6:
            time.sleep(0.002)
            if (child_pid := os.fork()) == 0:
                signal.alarm(90)
                run_first_matmul()
                os._exit(0)
            child_pids.append(child_pid)
        assert {os.waitpid(child_pid, 0)[1] for child_pid in child_pids} == {0}
    """
    _, stderr = python.run(script, QUANTLANE_CACHE=tmp_path, PYTHONWARNINGS="ignore")
    assert stderr == ""
