"""State shared by all requests: the model registry, the queue and the worker thread limit."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from anyio import CapacityLimiter, to_thread

from quantlane.api.model import Model
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.server.defaults import RequestDefaults
from quantlane.server.errors import APIError, create_overload_error
from quantlane.server.metrics import Metrics
from quantlane.validation import validate_integer


class ServedModel(NamedTuple):
    name: str
    model: Model
    adapter: str | None = None


class ModelService:
    def __init__(
        self,
        models: Mapping[str, Model],
        max_queue_size: int,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(models, Mapping) or not models:
            raise TypeError(
                f'models must be a non-empty mapping, such as {{"name": ql.load_model(...)}}, '
                f"got {models!r:.80}"
            )
        self.served_models: dict[str, ServedModel] = {}
        for name, model in models.items():
            if not isinstance(model, Model):
                raise TypeError(
                    f"models[{name!r}] must be a loaded model, not {type(model).__name__}"
                )
            adapters = [ServedModel(adapter, model, adapter) for adapter in model.adapters]
            for served_model in ServedModel(name, model), *adapters:
                if served_model.name in self.served_models:
                    raise ValueError(f"duplicate model or adapter name {served_model.name!r}")
                self.served_models[served_model.name] = served_model
        self.max_queue_size = validate_integer("max_queue", max_queue_size)
        self.defaults = RequestDefaults.model_validate(defaults or {})
        self.failed_models: set[Model] = set()  # their last request ended in a device error
        self.queue_size = 0
        self.max_slots_per_request = max(self.max_queue_size // 8, 1)
        self.large_tokenization_lock = threading.Lock()
        self.metrics = Metrics(dict(models), lambda: self.queue_size)
        self.created_timestamp = int(time.time())
        self._is_single_model = len(models) == 1
        # Larger than the queue, because a thread keeps running after its client disconnects.
        self._thread_limiter = CapacityLimiter(2 * self.max_queue_size + 8)

    def resolve_model(self, name: str | None, task: str | None = None) -> ServedModel:
        """Return the model called `name`, or by default the first model that supports `task`.

        `task` is one of `Model.tasks`. A server with a single model accepts any name.
        """
        if name and name not in self.served_models and not self._is_single_model:
            message = f"unknown model {name[:100]!r}; choose from {', '.join(self.served_models)}"
            raise APIError(404, message, "model", "model_not_found")
        if name in self.served_models:
            candidates = [self.served_models[name]]
        else:
            candidates = list(self.served_models.values())
        for served_model in candidates:
            if task is None or task in served_model.model.tasks:
                return served_model
        name, model, _ = candidates[0]
        hint = f", only {' and '.join(sorted(model.tasks))}" if model.tasks else ""
        raise APIError(400, f"{name} does not support the task {task}{hint}", "model")

    async def run_in_thread[T](self, function: Callable[[], T]) -> T:
        """Run `function` in a worker thread, or raise a 429 error at the thread limit.

        Concurrent calls get separate threads, so that slow grammar compilation or tokenization
        does not delay other requests. Idle threads exit, which frees their tokenizer caches.
        """
        if not self._thread_limiter.available_tokens:
            raise self.create_queue_full_error()
        return await to_thread.run_sync(
            function, abandon_on_cancel=True, limiter=self._thread_limiter
        )

    @contextmanager
    def track_device_errors(self, model: Model) -> Iterator[None]:
        """Add `model` to `failed_models` if its device fails, and remove it after a success."""
        try:
            yield
        except DeviceError as error:
            if not isinstance(error, OutOfMemoryError):
                self.failed_models.add(model)
            raise
        self.failed_models.discard(model)

    def create_queue_full_error(self) -> APIError:
        return create_overload_error(f"the queue is full (max_queue = {self.max_queue_size})")
