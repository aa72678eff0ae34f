"""Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from quantlane.api.model import Model
from quantlane.api.outputs import Usage

_LATENCY_BUCKETS_SECONDS = [
    mantissa * 10.0**exponent for exponent in range(-2, 3) for mantissa in (1, 2.5, 5)
]


def count_cached_tokens(usage: Usage) -> int:
    """Return the number of prompt tokens from the prefix cache, or 0 if nothing was generated."""
    if not usage.generated_tokens:
        return 0
    return max(usage.prompt_tokens - usage.computed_prompt_tokens, 0)


class Metrics(Collector):
    def __init__(self, models: Mapping[str, Model], get_queue_size: Callable[[], int]) -> None:
        self._models = models
        registry = CollectorRegistry()
        self.registry = registry
        self._request_counter = Counter(
            "quantlane_requests", "Finished requests.", ["route", "status"], registry=registry
        )
        self._token_counter = Counter(
            "quantlane_tokens",
            "Tokens of finished completions.",
            ["model", "kind"],
            registry=registry,
        )
        self._request_latency = Histogram(
            "quantlane_request_seconds",
            "End-to-end request latency.",
            ["route"],
            registry=registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        self._first_token_latency = Histogram(
            "quantlane_first_token_seconds",
            "Time to first token.",
            ["model"],
            registry=registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        queue_gauge = Gauge("quantlane_queue", "Queue slots in use.", registry=registry)
        queue_gauge.set_function(get_queue_size)
        ProcessCollector(registry=registry)
        registry.register(self)

    def record_request(self, route: str, status_code: int, latency_seconds: float) -> None:
        self._request_counter.labels(route, status_code).inc()
        self._request_latency.labels(route).observe(latency_seconds)

    def record_first_token(self, model_name: str, latency_seconds: float) -> None:
        self._first_token_latency.labels(model_name).observe(latency_seconds)

    def record_usage(self, model_name: str, usage: Usage) -> None:
        self._token_counter.labels(model_name, "prompt").inc(usage.prompt_tokens)
        self._token_counter.labels(model_name, "cached").inc(count_cached_tokens(usage))
        self._token_counter.labels(model_name, "generated").inc(usage.generated_tokens)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the engine gauges. Reading `Model.stats` can block until the current step ends."""
        labels = ["model", "state"]
        sequence_gauge = GaugeMetricFamily(
            "quantlane_sequences", "Sequences in the engine.", labels=labels
        )
        page_gauge = GaugeMetricFamily("quantlane_pages", "KV cache pages.", labels=labels)
        for model_name, model in self._models.items():
            for field, value in model.stats._asdict().items():
                gauge = page_gauge if field.startswith("pages_") else sequence_gauge
                gauge.add_metric([model_name, field.removeprefix("pages_")], value)
        yield from (sequence_gauge, page_gauge)
