"""Soak-test a server running a tiny model with mixed requests, 10% cancelled or malformed.

python benchmarks/soak.py [--requests 10000]

The test fails on a 5xx response, a failed valid request, a leaked KV page or queue slot, or memory
growth during the second half of the run.
"""

import argparse
import asyncio
import copy
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import load_generator
import psutil
import synthetic_model
from servers import start_quantlane_server

TINY_MODEL = synthetic_model.SyntheticConfig("llama", 1, 256, 4, 2, 64, 256, 512)
MAX_MEMORY_GROWTH = 0.02  # as a fraction of resident memory
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    2**70,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"type": {}},
    [{}],
]


def generate_valid_request(rng):
    prefix = rng.choice("abcdefgh") * rng.choice([0, 30, 100])
    text = prefix + "".join(rng.choices("xyz <|im_end|>é", k=rng.randint(1, 60)))
    messages = [{"role": "user", "content": text}]
    max_tokens = rng.randint(1, 12)
    tool_call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [tool_call]}, {"role": "tool", "content": text}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    chat_body = {"messages": messages, "max_tokens": max_tokens}
    route, body = rng.choice(
        [
            ("/v1/chat/completions", chat_body),
            ("/v1/chat/completions", chat_body | {"n": 3, "stop": ["w1"], "seed": 1}),
            ("/v1/chat/completions", chat_body | {"top_logprobs": 2, "presence_penalty": 1}),
            ("/v1/chat/completions", chat_body | {"response_format": response_format}),
            ("/v1/chat/completions", chat_body | {"messages": messages + history, "tools": tools}),
            ("/v1/completions", {"prompt": [text, prefix + "!"], "max_tokens": max_tokens}),
            ("/v1/completions", {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}),
            (
                "/v1/responses",
                {"input": messages, "instructions": prefix, "max_output_tokens": max_tokens},
            ),
            ("/v1/messages", chat_body | {"system": prefix, "top_k": 5}),
            ("/v1/messages/count_tokens", chat_body),
            ("/tokenize", {"content": text}),
        ]
    )
    return route, body | {"stream": rng.random() < 0.5}


def corrupt_body(body, rng):
    """Truncate `body`, or replace one value at any depth. The result may still be valid."""
    if rng.random() < 0.2:
        text = json.dumps(body).encode()
        return text[: rng.randrange(len(text))]
    container = body = copy.deepcopy(body)
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if not isinstance(container[key], dict | list) or rng.random() < 0.3:
            container[key] = rng.choice(INVALID_VALUES)
            return body
        container = container[key]


async def send_random_request(url, rng):
    route, body = generate_valid_request(rng)
    random_value = rng.random()
    if random_value < 0.05:
        body |= {"max_tokens": 400, "max_output_tokens": 400}
        try:
            await load_generator.post_request(url, route, body, timeout_seconds=rng.uniform(0, 0.3))
        except TimeoutError:
            return "cancelled"
        return "finished before cancellation"
    is_valid = random_value >= 0.1
    status, response_body, _ = await load_generator.post_request(
        url, route, body if is_valid else corrupt_body(body, rng), 120
    )
    has_failed = any(error_type in response_body for error_type in (b"server_error", b"api_error"))
    if has_failed or status >= 500 or (is_valid and status != 200):
        print(route, body, status, response_body[-300:], file=sys.stderr)
        return "failed"
    return f"{'valid' if is_valid else 'malformed'}: {status}"


def run_soak_test(server, request_count, client_count):
    """Return the outcome counts, and the server's RSS in MB after every 10% of the requests."""
    outcomes = Counter()
    rss_megabytes = []
    request_ids = iter(range(1, request_count + 1))

    async def run_client():
        for request_id in request_ids:
            outcome = await send_random_request(server.url, random.Random(request_id))
            outcomes[outcome] += 1
            if request_id % (request_count // 10) == 0:
                rss_megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)

    async def run_clients():
        await asyncio.gather(*(run_client() for _ in range(client_count)))
        await asyncio.sleep(1)  # lets the server detect the last disconnect

    asyncio.run(run_clients())
    return outcomes, rss_megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, open(Path(directory, "log"), "w") as log:
        path = synthetic_model.write_model(TINY_MODEL, Path(directory, "tiny.gguf"), tokenizer=True)
        flags = ["--device", options.device, "--threads", 1, "--context", 512]
        with start_quantlane_server(path, *flags, stderr=log) as server:
            outcomes, rss_megabytes = run_soak_test(server, options.requests, options.clients)
            failures = {
                "failed requests": outcomes["failed"],
                "5xx responses": server.sum_metrics('status="5'),
                "leaked sequences": server.sum_metrics("^quantlane_sequences"),
                "leaked queue slots": server.sum_metrics("^quantlane_queue"),
                "leaked KV pages": server.sum_metrics('state="used"'),
                "memory growth": rss_megabytes[-1] > (1 + MAX_MEMORY_GROWTH) * rss_megabytes[4],
            }
    for name, outcome_count in (dict(sorted(outcomes.items())) | failures).items():
        print(f"{outcome_count:6.0f} {name}")
    print(
        "RSS in MB after every 10% of the requests:",
        *(f"{sample_megabytes:.1f}" for sample_megabytes in rss_megabytes),
    )
    sys.exit(any(failures.values()))


if __name__ == "__main__":
    main()
