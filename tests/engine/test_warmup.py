"""Device warm-up, tested with a fake clock that advances only during runs."""

from types import SimpleNamespace

import pytest

from quantlane.api import benchmark


@pytest.mark.parametrize(("warmup_seconds", "run_count"), [(0, 1), (1, 5)])
def test_compile_time_is_excluded_from_warmup(monkeypatch, warmup_seconds, run_count):
    durations = []
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    device = SimpleNamespace(warmup_seconds=warmup_seconds)
    benchmark.warm_up_device(lambda: durations.append(0.25 if durations else 10), device)
    assert len(durations) == run_count
