"""Load-test any chat completions server with streaming clients, using only the standard library.

python benchmarks/load_generator.py http://127.0.0.1:8080 --clients 16

Each client sends its next request when the previous one completes. Prompts are random, so prefix
caching has no effect. Throughput is the server-reported completion tokens divided by wall time.
"""

import argparse
import asyncio
import http.client
import io
import json
import random
import re
import statistics
import string
import time
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import urlsplit

_CONTENT_PATTERN = re.compile(rb'"content": ?"[^"]')


class TimedResponse(NamedTuple):
    status: int
    body: bytes
    arrival_times: list[float]  # one per content delta, in seconds since the request started


async def post_request(url, route, body, timeout_seconds=600):
    """POST `body` and time the response. Parsing is deferred so that it cannot delay reads."""
    address = urlsplit(url)
    start_time = time.perf_counter()
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = f"POST {address.path.rstrip('/')}{route} HTTP/1.1\r\nHost: {address.netloc}\r\n"
    headers += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
    response_buffer = io.BytesIO()
    arrival_times = []
    reader, writer = await asyncio.open_connection(address.hostname, address.port or 80)
    try:
        writer.write(f"{headers}Connection: close\r\n\r\n".encode() + data)
        async with asyncio.timeout(timeout_seconds):
            while chunk := await reader.read(1 << 16):
                arrival_times += [time.perf_counter() - start_time] * len(
                    _CONTENT_PATTERN.findall(chunk)
                )
                response_buffer.write(chunk)
    finally:
        writer.close()
    response_buffer.seek(0)
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: response_buffer))
    response.begin()
    return TimedResponse(response.status, response.read(), arrival_times)


def generate_conversations(conversation_count, letter_count):
    texts = (
        "".join(random.choices(string.ascii_lowercase, k=letter_count))
        for _ in range(conversation_count)
    )
    return [[{"role": "user", "content": text}] for text in texts]


def measure_server(url, client_count, prompts, max_tokens, model=""):
    pending_prompts = iter(prompts)
    responses = []
    request_fields = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    request_fields["stream_options"] = {"include_usage": True}

    async def run_client():
        for messages in pending_prompts:
            body = request_fields | {"messages": messages}
            responses.append(await post_request(url, "/v1/chat/completions", body))

    async def run_clients():
        start_time = time.perf_counter()
        await asyncio.gather(*(run_client() for _ in range(client_count)))
        return time.perf_counter() - start_time

    elapsed_seconds = asyncio.run(run_clients())
    first_token_latencies = [
        delay for response in responses for delay in response.arrival_times[:1]
    ]
    inter_token_latencies = [
        current_time - previous_time
        for response in responses
        for previous_time, current_time in pairwise(response.arrival_times)
    ]
    metrics = {"tokens/s": sum(map(_get_completion_token_count, responses)) / elapsed_seconds}
    for name, latencies in (
        ("first token", first_token_latencies),
        ("between tokens", inter_token_latencies),
    ):
        latencies = sorted(latencies) or [float("nan")]
        metrics[f"{name} ms"] = 1e3 * statistics.median(latencies)
        metrics[f"{name} p99 ms"] = 1e3 * latencies[int(0.99 * len(latencies))]
    return metrics


def _get_completion_token_count(response):
    token_counts = re.findall(rb'"completion_tokens": ?(\d+)', response.body)
    if response.status != 200 or not token_counts:
        raise RuntimeError(
            f"expected status 200 with usage, got status {response.status}: "
            f"{response.body[-300:]!r}"
        )
    return int(token_counts[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="base URL, without /v1")
    parser.add_argument("--model", default="")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=2, help="requests per client")
    parser.add_argument("--prompt", type=int, default=512, help="prompt length in letters")
    parser.add_argument("--generate", type=int, default=128, help="max_tokens per request")
    options = parser.parse_args()
    prompts = generate_conversations(options.clients * options.requests, options.prompt)
    metrics = measure_server(options.url, options.clients, prompts, options.generate, options.model)
    for name, value in metrics.items():
        print(f"{value:10,.1f} {name}")


if __name__ == "__main__":
    main()
