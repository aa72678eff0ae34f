"""Measure the overhead of structured output, penalties and logprobs over plain sampling.

python benchmarks/structured_output.py qwen35 --vocabulary ggml-vocab-qwen35.gguf

A synthetic model has no tokenizer, so `--vocabulary` supplies one from another GGUF file.
"""

from functools import partial

import synthetic_model
from timing import QUANTLANE, create_parser, create_report, measure_interleaved

import quantlane as ql

PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["reader", "writer", "owner"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
CASES = {
    "json_schema": {"json_schema": {"type": "array", "items": PERSON_SCHEMA, "minItems": 50}},
    "penalties": {"repeat_penalty": 1.1, "presence_penalty": 0.5},
    "logprobs=5": {"logprobs": 5},
}


def measure_decode_speed(model, sequence_count, max_tokens, **options):
    prompts = [f"List {50 + i} people in JSON." for i in range(sequence_count)]
    completions = model.generate_batch(prompts, max_tokens, temperature=0.8, seed=0, **options)
    return sum(completion.usage.generation_speed for completion in completions)


def main():
    parser = create_parser(
        __doc__, sequences=[1], tokens=128, device="cpu", rounds=3, threads=2, save=False
    )
    parser.add_argument("model", help="a file, a hub repository or a synthetic model")
    parser.add_argument("--vocabulary", help="GGUF file to load the tokenizer from")
    options = parser.parse_args()
    report = create_report("structured_output", options)
    model = ql.load_model(synthetic_model.get_model_path(options.model), options.device, 1024)
    if options.vocabulary:
        model.tokenizer = ql.Tokenizer.from_gguf(options.vocabulary)
    for sequence_count in options.sequences:
        measure_baseline = partial(measure_decode_speed, model, sequence_count, options.tokens)
        for case, request_options in CASES.items():
            measure_interleaved(partial(measure_baseline, **request_options), measure_baseline, 1)
            speed, baseline_speed = measure_interleaved(
                partial(measure_baseline, **request_options), measure_baseline, options.rounds
            ).values()
            seconds_per_token = {QUANTLANE: 1 / speed, "plain": 1 / baseline_speed}
            report.add_case(
                f"{case}, batch of {sequence_count}", seconds_per_token, **{"tokens/s": speed}
            )
    report.finish(options.save)


if __name__ == "__main__":
    main()
