"""The template renderer subprocess, under threads, forks and signals."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from text.vocabularies import make_bpe_metadata

from quantlane.text import ChatTemplate, Tokenizer

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and timers")


@pytest.fixture
def template():
    return ChatTemplate(Tokenizer(make_bpe_metadata()), "{{ messages[0].content }}")


def renders_unchanged(template, text):
    return template.render([("user", text)]) == text


def start_renderer_process(template):
    existing_children = set(psutil.Process().children())
    assert renders_unchanged(template, "Hello")
    [process] = set(psutil.Process().children()) - existing_children
    return process


def test_concurrent_renders_return_matching_responses(template):
    texts = [str(index) * (300_000 if index < 4 else 1) for index in range(1000)]
    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(renders_unchanged, [template] * len(texts), texts))


def test_renderer_exits_when_template_is_garbage_collected():
    template = ChatTemplate(Tokenizer(make_bpe_metadata()), "{{ messages[0].content }}")
    process = start_renderer_process(template)
    del template
    deadline = time.monotonic() + 60
    while process.is_running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not process.is_running()


def test_killed_renderer_is_restarted(template):
    start_renderer_process(template).kill()
    assert renders_unchanged(template, "again")


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_renders_while_parent_thread_renders(template):
    import signal

    def render_until_stopped():
        while not stop_event.is_set():
            assert renders_unchanged(template, "parent" * 50_000)
            template.encode([("user", "parent")])

    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(render_until_stopped)
        statuses = []
        for _ in range(4):
            if (child_pid := os.fork()) == 0:
                try:
                    signal.alarm(60)
                    os._exit(
                        not (
                            renders_unchanged(template, "child")
                            and template.encode([("user", "a")])
                        )
                    )
                finally:
                    os._exit(1)
            statuses.append(os.waitpid(child_pid, 0)[1])
        stop_event.set()
        future.result()
    assert statuses == [0] * 4


INTERRUPT_SCRIPT = """
import random, signal
from text.vocabularies import make_bpe_metadata
from quantlane.text import ChatTemplate, Tokenizer

tokenizer = Tokenizer(make_bpe_metadata())
source = "{{ messages[0].content }}"
template = ChatTemplate(tokenizer, source)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for iteration in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
        while True:  # never exits if an interrupt is lost
            if iteration % 200 == 0:
                template = ChatTemplate(tokenizer, source)
            assert template.render([("user", str(iteration))]) == str(iteration)
    except KeyboardInterrupt:
        pass
    assert template.render([("user", "after")]) == "after"
"""


@posix_only
def test_renderer_recovers_from_interrupt_at_any_point():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", INTERRUPT_SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, timeout=300)
    assert (process.returncode, process.stderr) == (0, b"")
