"""Measures throughput as llama-bench does, on random tokens, through the public `Model`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from quantlane.api.model import Model
from quantlane.api.outputs import Usage
from quantlane.devices import Device


def warm_up_device(run_workload: Callable[[], object], device: Device) -> None:
    """Call `run_workload` to compile it, then for `device.warmup_seconds` to raise the clock."""
    run_workload()
    deadline = time.perf_counter() + device.warmup_seconds
    while time.perf_counter() < deadline:
        run_workload()


class ThroughputBenchmark:
    """Times requests whose prompts share a cached prefix of `prefix_length` tokens."""

    def __init__(self, model: Model, prefix_length: int = 0) -> None:
        self._model = model
        self._rng = np.random.default_rng(0)
        self._prefix_ids = self._generate_random_tokens(prefix_length)
        model.reset()  # another instance has the same seed, so its prompts would be cache hits
        if prefix_length:
            list(model.generate_ids(self._prefix_ids, 1))

    def measure_prefill_speed(self, token_count: int) -> float:
        """Return prompt tokens per second, timed until the first output token is sampled."""
        return self._run_request(token_count, 1).prompt_speed

    def measure_decode_speed(self, token_count: int) -> float:
        """Return tokens per second over `token_count` greedy decode steps."""
        return self._run_request(1, 1 + token_count).generation_speed

    def measure_batch_speeds(
        self, sequence_count: int, prompt_length: int, output_length: int, **options: Any
    ) -> tuple[float, float]:
        """Return total prefill and decode tokens per second, as llama-batched-bench counts them."""
        prompts = [
            self._prefix_ids + self._generate_random_tokens(prompt_length)
            for _ in range(sequence_count)
        ]
        start_time = time.perf_counter()
        completions = self._model.generate_batch(
            prompts, 1 + output_length, checkpoint=len(self._prefix_ids) or None, **options
        )
        elapsed_seconds = time.perf_counter() - start_time
        # All prompts are prefilled first, so batched decode starts when the last prefill ends.
        decode_seconds = min(completion.usage.generation_seconds for completion in completions)
        prefill_speed = sequence_count * prompt_length / (elapsed_seconds - decode_seconds)
        decode_speed = sequence_count * output_length / decode_seconds if output_length else 0.0
        return prefill_speed, decode_speed

    def _generate_random_tokens(self, token_count: int) -> list[int]:
        tokens: list[int] = self._rng.integers(
            self._model.vocabulary_size, size=token_count
        ).tolist()
        return tokens

    def _run_request(self, prompt_length: int, output_length: int) -> Usage:
        prompt = self._prefix_ids + self._generate_random_tokens(prompt_length)
        generation = self._model.generate_ids(
            prompt, output_length, checkpoint=len(self._prefix_ids) or None
        )
        list(generation)
        return generation.usage
