"""Context managers that run quantlane's server or llama-server on loopback."""

import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from typing import NamedTuple

_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    url: str
    process: subprocess.Popen

    def fetch_metrics(self):
        """Return the Prometheus samples, keyed like 'quantlane_pages{model="m",state="used"}'."""
        with _NO_PROXY_OPENER.open(f"{self.url}/metrics", timeout=60) as response:
            lines = response.read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs if "_created" not in name}

    def sum_metrics(self, pattern):
        return sum(
            value for name, value in self.fetch_metrics().items() if re.search(pattern, name)
        )

    def wait_until(self, condition, timeout_seconds=60):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"condition not met within {timeout_seconds} s; metrics: {self.fetch_metrics()}"
                )
            time.sleep(0.02)

    def wait_until_idle(self):
        self.wait_until(lambda: not self.sum_metrics('^quantlane_(queue|sequences)|state="used"'))


@contextmanager
def _run_process(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_quantlane_server(*arguments, **options):
    """Start `quantlane serve` with `arguments` on a free port. `options` go to Popen."""
    command = [sys.executable, "-m", "quantlane", "serve", "--port", 0, *arguments]
    with _run_process(command, stdout=subprocess.PIPE, **options) as process:
        if not (ready_match := re.match(r"Ready at (\S+)\.", process.stdout.readline())):
            raise RuntimeError(f"quantlane serve exited with status {process.wait()}")
        yield Server(ready_match[1], process)


@contextmanager
def start_llama_server(program, *arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + 120
    with _run_process(
        [program, "--host", "127.0.0.1", "--port", port, *arguments], **options
    ) as process:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), _NO_PROXY_OPENER.open(f"{url}/health", timeout=5):
                break
            time.sleep(0.2)
        else:
            raise RuntimeError("llama-server exited or was not ready within 120 s")
        yield Server(url, process)
