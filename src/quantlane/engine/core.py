"""One step of the engine: schedule, execute, sample and update. This module starts no thread."""

from collections.abc import Callable, Iterable

from quantlane.engine.interface import RunnerOutput
from quantlane.engine.kv_cache.storage import CacheGrowthError
from quantlane.engine.request import Request
from quantlane.engine.runner.model_runner import ModelRunner
from quantlane.engine.scheduler import Scheduler


class EngineCore:
    """Connects a scheduler to a runner. Only one thread at a time may call it."""

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, use_async_scheduling: bool
    ) -> None:
        """With `use_async_scheduling`, a step is launched while the previous step is running."""
        self.scheduler = scheduler
        self.runner = runner
        self._use_async_scheduling = use_async_scheduling
        self._fetch_output: Callable[[], RunnerOutput] | None = None  # for the in-flight step

    def step(self, requests: Iterable[Request] = ()) -> None:
        """Add `requests`, and run one step. A failure sets `error` on the affected requests."""
        self.scheduler.add_requests(requests)
        self._call_with_recovery(self._run_step)

    def synchronize(self) -> None:
        """Finish the step in flight, and release the pages of finished requests."""
        self._call_with_recovery(self._finish_step)
        self.scheduler.remove_finished_requests()

    def reset_after_fork(self, was_stepping: bool) -> None:
        """Remove the parent's requests. Clear the prefix cache if a step was in progress."""
        self.runner.reset_after_fork(was_stepping)
        if was_stepping or self._fetch_output:
            self._restart()
        self.scheduler.remove_all_requests()

    def _run_step(self) -> None:
        scheduler = self.scheduler
        if self._fetch_output and scheduler.should_draft():
            self._finish_step()  # a draft continues from the last token
        step = scheduler.schedule()
        if step is None:
            self._finish_step()
            return
        try:
            forward_pass = self.runner.execute(step)
        except CacheGrowthError:  # the pools are smaller than the scheduler assumed
            self._finish_step()
            self._restart()
            return
        self._finish_step()
        logits_edits = scheduler.build_logits_edits(forward_pass.draft_tokens)
        self._fetch_output = self.runner.sample(forward_pass, logits_edits)

        # A first token must not wait for the next step, which may need compiling.
        has_first_token = step.is_prefill and step.has_sampling
        if not self._use_async_scheduling or has_first_token or step.has_drafts or step.has_scoring:
            self._finish_step()

    def _finish_step(self) -> None:
        if fetch_output := self._fetch_output:
            self._fetch_output = None
            self.scheduler.update_from_output(fetch_output())

    def _call_with_recovery(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:
            for request in self.scheduler.running or self.scheduler.requests:
                request.error = error
            self._restart()

    def _restart(self) -> None:
        self._fetch_output = None
        self.scheduler.restart(self.runner.cancel_cache_growth())
