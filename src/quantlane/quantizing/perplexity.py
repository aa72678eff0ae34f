"""Perplexity and KL divergence from a reference model, computed as in llama-perplexity."""

import math
from typing import NamedTuple

import numpy as np

from quantlane.api.model import Model
from quantlane.errors import FormatError
from quantlane.progress import show_progress_bar


class Estimate(NamedTuple):
    value: float
    standard_error: float  # assumes independent tokens


def measure_quality(
    model: Model, chunks: np.ndarray, reference: Model | None = None, show_progress: bool = False
) -> dict[str, Estimate]:
    """Estimate perplexity and KL divergence, scoring only the second half of each chunk."""
    if reference and reference.vocabulary_size != model.vocabulary_size:
        raise FormatError(
            f"the reference has vocabulary_size {reference.vocabulary_size}, "
            f"expected the model's {model.vocabulary_size}"
        )
    start_position = chunks.shape[1] // 2
    chunk_metrics = []
    with show_progress_bar("Evaluating", len(chunks), show_progress) as advance_progress:
        for chunk in chunks:
            logprobs = log_softmax(model.logits(chunk, start=start_position)[:-1])
            token_metrics = [-logprobs[np.arange(len(logprobs)), chunk[start_position + 1 :]]]
            if reference:
                reference_logprobs = log_softmax(reference.logits(chunk, start=start_position)[:-1])
                token_metrics += [
                    compute_kl_divergences(reference_logprobs, logprobs),
                    reference_logprobs.argmax(axis=1) == logprobs.argmax(axis=1),
                ]
            chunk_metrics.append(np.array(token_metrics, np.float64))
            advance_progress(1)
    negative_logprobs, *comparison_metrics = np.concatenate(chunk_metrics, axis=1)
    mean, standard_error = _estimate_mean(negative_logprobs)
    estimates = {"perplexity": Estimate(float(np.exp(mean)), float(np.exp(mean)) * standard_error)}
    if comparison_metrics:
        kl_divergences, top_token_matches = comparison_metrics
        estimates |= {
            "kl": _estimate_mean(kl_divergences),
            "kl_99": _estimate_quantile(kl_divergences, 0.99),
            "same_top": _estimate_mean(top_token_matches),
        }
    return estimates


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Apply log-softmax to each row of `logits` in place, and return `logits`."""
    for row in logits:  # one row at a time fits in the CPU cache
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits


def compute_kl_divergences(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return KL(expected || actual) for each row of log-probabilities."""
    return np.array([(np.exp(p) * (p - q)).sum() for p, q in zip(expected, actual)])


def _estimate_mean(values: np.ndarray) -> Estimate:
    return Estimate(float(values.mean()), float(values.std() / math.sqrt(max(len(values) - 1, 1))))


def _estimate_quantile(values: np.ndarray, probability: float) -> Estimate:
    """Estimate a quantile, with a standard error from the binomial distribution of its rank."""
    standard_deviation = math.sqrt(probability * (1 - probability) / len(values))
    probabilities = np.clip(probability + standard_deviation * np.array([-1, 0, 1]), 0, 1)
    lower_bound, quantile, upper_bound = np.quantile(values, probabilities)
    return Estimate(float(quantile), float(upper_bound - lower_bound) / 2)
