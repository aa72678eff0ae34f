"""Batch generation: many prompts in one blocking call."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from quantlane.api.generation import Generation
from quantlane.api.outputs import Completion
from quantlane.engine.loop import Engine
from quantlane.errors import QuantlaneError, prefix_errors
from quantlane.progress import show_progress_bar


def create_generations(
    create_generation: Callable[..., Generation[Any]],
    prompts: Iterable[Any],
    options: dict[str, Any],
) -> list[Generation[Any]]:
    """Create a generation for each prompt, so that all prompts are validated up front."""
    if isinstance(prompts, str | bytes | Mapping):
        raise TypeError(f"a batch must be a list of prompts, not one {type(prompts).__name__}")
    options = {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in options.items()
    }
    generations = []
    for index, prompt in enumerate(prompts):
        with prefix_errors(f"prompt {index} of the batch", TypeError, ValueError, QuantlaneError):
            generations.append(create_generation(prompt, **options))
    return generations


def run_to_completion(
    engine: Engine, generations: Sequence[Generation[Any]], show_progress: bool = True
) -> list[Completion]:
    """Run all generations, and return their completions.

    At most `2 * engine.max_batch` generations are queued, which bounds the scheduler's work and the
    queueing delay of other callers. The first error is raised after all generations have finished.
    The error's `completions` attribute has every result, with None for each failure.
    """
    pending_generations = iter(generations)
    active_generations = list[Generation[Any]]()
    max_active_count = 2 * engine.max_batch
    for generation in generations:
        generation.request.is_streamed = False
    is_progress_visible = bool(show_progress and generations and sys.stderr and sys.stderr.isatty())
    try:
        with show_progress_bar(
            "Generating", len(generations), is_progress_visible, show_counts=True, transient=True
        ) as advance_progress:
            while active_generations := [
                *active_generations,
                *islice(pending_generations, max_active_count - len(active_generations)),
            ]:
                requests = [generation.request for generation in active_generations]
                engine.run_until(partial(_has_pending_output, active_generations), requests)
                for generation in active_generations:
                    while generation.has_pending_output() and not generation.is_finished:
                        generation.process_next_output()
                active_generations = [
                    generation for generation in active_generations if not generation.is_finished
                ]
                advance_progress(len(requests) - len(active_generations))
    finally:
        for generation in active_generations:
            generation.close()
    return _collect_completions(generations)


def _has_pending_output(generations: Sequence[Generation[Any]]) -> bool:
    return any(generation.has_pending_output() for generation in generations)


def _collect_completions(generations: Sequence[Generation[Any]]) -> list[Completion]:
    completions: list[Any] = []
    errors: dict[int, Any] = {}
    for index, generation in enumerate(generations):
        try:
            completions.append(generation.result())
        except Exception as error:
            completions.append(None)
            errors[index] = error
    for index, first_error in errors.items():
        first_error.completions = completions
        first_error.add_note(
            f"{len(errors)} of {len(generations)} prompts failed; this is prompt {index}'s error. "
            "The other results are in this error's `completions` attribute."
        )
        raise first_error
    return completions
