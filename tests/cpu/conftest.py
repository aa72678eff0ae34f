"""Fixtures for the tests of the CPU backend."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from quantlane.devices import get_device

# Prepended to every script. The matmul is large enough to use all threads.
PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import quantlane as ql
from quantlane.devices import get_device

values = np.random.default_rng(0).integers(-9, 9, (2048, 256)).astype(np.float32)

def check_matmul():
    assert (ql.linear(values[0], ql.quantize(values, "F32")) == (values * values[0]).sum(1)).all()
"""


class PythonRunner:
    """A runner of scripts in subprocesses, so that a crash or a hang fails only one test."""

    def start(self, *arguments, **environment):
        python_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path[1:]])
        overrides = {name: str(value) for name, value in environment.items()}
        return subprocess.Popen(
            [sys.executable, *arguments],
            env={**os.environ, "PYTHONPATH": python_path, **overrides},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def start_script(self, text, **environment):
        return self.start("-c", PRELUDE + textwrap.dedent(text), **environment)

    def wait_for_success(self, process, timeout=120):
        """Assert that `process` exits with code 0, and return its stdout and stderr."""
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
        assert process.returncode == 0, (stdout + stderr)[-4000:]
        return stdout, stderr

    def run(self, text, **environment):
        return self.wait_for_success(self.start_script(text, **environment))


@pytest.fixture
def python():
    return PythonRunner()


@pytest.fixture
def cpu():
    """Yield the CPU device, and restore its thread count after the test."""
    device = get_device("cpu")
    original_thread_count = device.thread_pool.thread_count
    yield device
    device.thread_pool.thread_count = original_thread_count
