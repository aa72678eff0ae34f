"""Compare speculative decoding with plain decoding on the same model, in interleaved runs.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --drafts ngram
python benchmarks/speculation.py 8b --device cuda --check 1 4 8

`--check N` times a step that verifies N draft tokens. It works with synthetic weights.

The CPU multiplies up to four tokens while streaming the weights. Larger steps first dequantize the
weights into a panel, so verifying four draft tokens costs much more than verifying three.
"""

from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from synthetic_model import get_model_path
from timing import QUANTLANE, create_parser, create_report, measure_interleaved

import quantlane as ql
from quantlane.engine.spec_decode.proposer import DraftProposer

BASELINE = "no drafts"
TEXT = " ".join(topics["objects"].split()[5:130])
CODE = """def mean_and_spread(values):
    if not values:
        raise ValueError("there is nothing to measure")
    mean = sum(values) / len(values)
    squares = [(value - mean) ** 2 for value in values]
    spread = (sum(squares) / len(squares)) ** 0.5
    return {"mean": mean, "spread": spread, "count": len(squares)}
"""
REQUESTS = {
    "copy": f"Repeat this text word for word.\n\n{TEXT}",
    "edit": f"Rename `values` to `data` in this function.\n\n```python\n{CODE}```",
    "story": "Write a story about a lighthouse keeper.",
}


def measure_decode_speed(model, start_request, usages):
    model.reset()
    usages[model] = start_request(model).result().usage
    return usages[model].generation_speed


def compare_with_baseline(report, case, start_request, model, baseline_model, round_count):
    usages = {}
    timers = [
        partial(measure_decode_speed, timed_model, start_request, usages)
        for timed_model in (model, baseline_model)
    ]
    measure_interleaved(*timers, 1)
    speed, baseline_speed = measure_interleaved(*timers, round_count).values()
    token_counts = {
        key: getattr(usages[model], f"{key}_tokens") for key in ("generated", "drafted", "accepted")
    }
    report.add_case(case, {QUANTLANE: 1 / speed, BASELINE: 1 / baseline_speed}, **token_counts)


class FixedDrafts(DraftProposer):
    """A proposer and draft policy that drafts token id 0. Rejection leaves one token per step."""

    def __init__(self, draft_length):
        self.draft_length = draft_length

    def install(self, core):
        self.token_budget = core.scheduler.token_budget
        core.runner.proposer = core.scheduler.speculation_policy = self

    def select_draft_length(self, stats, token_ids, output_length, batch_size, max_length):
        return max(min(self.draft_length, max_length), 0)

    def propose_drafts(self, requests):
        return [[0] * request.draft_length for request in requests]


def main():
    parser = create_parser(__doc__, tokens=128, device="cpu", rounds=3, threads=2, save=False)
    parser.add_argument("model", help="a file, a hub repository or a synthetic model")
    parser.add_argument("--drafts", nargs="*", default=[])
    parser.add_argument("--check", type=int, nargs="*", default=[])
    options = parser.parse_args()
    report = create_report("speculation", options)
    load_model = partial(ql.load_model, get_model_path(options.model), options.device, 1024)
    baseline_model = load_model()
    max_tokens = options.tokens
    token_ids = np.random.default_rng(0).integers(baseline_model.vocabulary_size, size=512).tolist()
    random_sampling = {"temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}

    for draft in options.drafts:
        model = load_model(draft=draft)
        requests = {
            case: partial(
                ql.Model.chat, messages=[{"role": "user", "content": text}], max_tokens=max_tokens
            )
            for case, text in REQUESTS.items()
        }
        requests["noise"] = partial(
            ql.Model.generate_ids,
            token_ids=token_ids[:64],
            max_tokens=max_tokens,
            **random_sampling,
        )
        for case, start_request in requests.items():
            compare_with_baseline(
                report,
                f"{Path(draft).name}: {case}",
                start_request,
                model,
                baseline_model,
                options.rounds,
            )
    model = load_model() if options.check else None
    for draft_length in options.check:
        model._engine.call_between_steps(FixedDrafts(draft_length).install)
        start_request = partial(ql.Model.generate_ids, token_ids=token_ids, max_tokens=max_tokens)
        compare_with_baseline(
            report,
            f"a step that checks {draft_length}",
            start_request,
            model,
            baseline_model,
            options.rounds,
        )
    report.finish(options.save)


if __name__ == "__main__":
    main()
