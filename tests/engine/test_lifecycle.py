"""The engine's thread: when it starts and stops, and when a model's memory is freed."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from split_models import AllocationTracker, create_second_cpu
from tiny_encoders import get_tiny_encoder
from tiny_models import get_tiny_model

import quantlane as ql

PROMPT = list(range(5, 75))


def load_tiny_model(device="cpu", **options):
    return ql.load_model(get_tiny_model("llama").to_gguf(), device, 256, **options)


def list_engine_threads():
    return {thread for thread in threading.enumerate() if thread.name == "quantlane-engine"}


@pytest.fixture
def disabled_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disabled_gc")
@pytest.mark.parametrize("draft", [None, "ngram"])
@pytest.mark.parametrize("release", ["close", "drop"])
def test_memory_is_freed_and_thread_stops(release, draft, monkeypatch):
    device = create_second_cpu()
    tracker = AllocationTracker(monkeypatch, device)
    existing_threads = list_engine_threads()
    model = load_tiny_model(device, draft=draft)
    assert list_engine_threads() <= existing_threads
    generation = model.generate_ids(PROMPT, 9)
    next(generation)
    [thread] = list_engine_threads() - existing_threads
    if release == "close":
        model.close()
    else:
        del model, generation
    device.pool.clear()
    assert tracker.current_bytes[device.name] == 0
    thread.join(30)
    assert not thread.is_alive()


def test_generation_continues_after_model_reference_is_deleted():
    expected = list(load_tiny_model().generate_ids(PROMPT, 9))
    generation = load_tiny_model().generate_ids(PROMPT, 9)
    gc.collect()
    assert list(generation) == expected


def test_closed_model_raises_from_every_method():
    with load_tiny_model() as model:
        generation = model.generate_ids(PROMPT, 9)
        next(generation)
    model.close()
    for call in [
        lambda: next(generation),
        lambda: model.generate("Hi"),
        lambda: model.chat([{"role": "user", "content": "Hi"}]),
        lambda: model.generate_batch([PROMPT]),
        lambda: model.logits(PROMPT),
        lambda: model.score(PROMPT, [[5]]),
        lambda: model.embed("Hi", pooling="mean"),
        lambda: model.stats,
        model.reset,
        model.warm_up,
    ]:
        with pytest.raises(ql.QuantlaneError, match="the model is closed"):
            call()
    assert model.tokenizer.decode(model.tokenizer.encode("Hi", False)).strip() == "Hi"


def test_closed_encoder_raises():
    with ql.load_model(get_tiny_encoder("bert").to_gguf(), "cpu") as model:
        model.embed("Hi")
    with pytest.raises(ql.QuantlaneError, match="the model is closed"):
        model.embed("Hi")


def test_close_wakes_waiting_threads_and_tasks():
    model = load_tiny_model()
    start_barrier = threading.Barrier(3)

    def read_in_thread():
        start_barrier.wait(60)
        while True:
            list(model.generate_ids(PROMPT, 100))

    async def read_in_task():
        start_barrier.wait(60)
        while True:
            async for _ in model.generate_ids(PROMPT, 100):
                pass

    with ThreadPoolExecutor(2) as executor:
        futures = executor.submit(read_in_thread), executor.submit(asyncio.run, read_in_task())
        start_barrier.wait(60)
        time.sleep(0.05)
        model.close()
        for future in futures:
            with pytest.raises(ql.QuantlaneError, match="the model is closed"):
                future.result(60)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_inherits_prefix_cache_and_active_generation():
    model = load_tiny_model(precision="exact")
    expected = list(model.generate_ids(PROMPT, 9))
    generation = model.generate_ids(PROMPT, 9)
    first_token = next(generation)
    if not (child := os.fork()):
        try:
            completion = model.generate_ids(PROMPT, 9).result()
            assert completion.usage.computed_prompt_tokens == 0
            assert completion.token_ids == [first_token, *generation] == expected
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("delay_seconds", [0.05, 0.5])
def test_ctrl_c_during_compilation_exits_cleanly(delay_seconds, tmp_path):
    script = """if True:
        import signal, sys
        import quantlane as ql

        model = ql.load_model(sys.argv[1], "cpu", 256)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, float(sys.argv[2]))
            while True:
                list(model.generate_ids(range(70), 9))
        except KeyboardInterrupt:
            sys.exit(130)
    """
    command = [sys.executable, "-c", script, get_tiny_model("llama").to_gguf(), str(delay_seconds)]
    environment = os.environ | {"QUANTLANE_CACHE": str(tmp_path)}
    process = subprocess.run(command, env=environment, capture_output=True, timeout=120)
    assert (process.returncode, process.stderr) == (130, b"")
