"""Compare `quantlane serve` under load with llama-server, or with in-process `chat_batch`.

python benchmarks/serving.py 8b --device cuda --clients 1 64
python benchmarks/serving.py 1b --clients 16 --prompt 128 --generate 64 --llama-server PATH

The model is synthetic. A prompt has one token per letter, plus 20 for the chat template.
"""

import statistics
import subprocess
import time
from contextlib import ExitStack
from functools import partial

import load_generator
from servers import start_llama_server, start_quantlane_server
from synthetic_model import MODEL_DIRECTORY, MODELS, get_model_path
from timing import PAUSE_SECONDS, QUANTLANE, Report, create_parser

import quantlane as ql


def measure_in_process(model, client_count, prompts, max_tokens):
    start_time = time.perf_counter()
    token_count = sum(
        completion.usage.generated_tokens for completion in model.chat_batch(prompts, max_tokens)
    )
    return {"tokens/s": token_count / (time.perf_counter() - start_time)}


def start_backends(path, options, stack):
    context = options.prompt + options.generate + 64
    max_client_count = max(options.clients)
    flags = ["--device", options.device, "-c", context, "-t", options.threads]
    server = stack.enter_context(start_quantlane_server(path, *flags, stderr=options.log))
    backends = {QUANTLANE: partial(load_generator.measure_server, server.url)}
    if options.llama_server:
        flags = [
            "-m",
            path,
            "-np",
            max_client_count,
            "-c",
            max_client_count * context,
            "-t",
            options.threads,
            "-fa",
            "on",
        ]
        flags += ["-ngl", 0 if options.device == "cpu" else 999]
        peer = stack.enter_context(
            start_llama_server(options.llama_server, *flags, stderr=options.log)
        )
        return backends | {"llama-server": partial(load_generator.measure_server, peer.url)}
    ql.set_num_threads(options.threads)
    model = ql.load_model(path, options.device, context)
    return backends | {"in process": partial(measure_in_process, model)}


def compare_backends(backends, client_count, options, report):
    samples = {name: [] for name in backends}
    for _ in range(options.warm_up + options.rounds):
        prompts = load_generator.generate_conversations(client_count, options.prompt)
        for name, measure_backend in backends.items():
            time.sleep(PAUSE_SECONDS)
            samples[name].append(measure_backend(client_count, prompts, options.generate))
    seconds_by_backend = {}
    metrics = {}
    for name, rounds in samples.items():
        for key in rounds[0]:
            median = statistics.median(sample[key] for sample in rounds[options.warm_up :])
            metrics[key if name == QUANTLANE else f"{name} {key}"] = median
            if key == "tokens/s":
                seconds_by_backend[name] = 1 / median
    case = f"{options.model}, {client_count} x ({options.prompt} + {options.generate})"
    report.add_case(case, seconds_by_backend, group=f"{client_count} clients", **metrics)


def main():
    parser = create_parser(
        __doc__,
        device="cpu",
        prompt=512,
        generate=128,
        rounds=3,
        threads=2,
        model_directory=MODEL_DIRECTORY,
        save=False,
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument(
        "--warm-up", type=int, default=2, help="untimed rounds, to grow the KV cache"
    )
    parser.add_argument("--llama-server", help="path of a llama-server built for this machine")
    parser.add_argument("--log", action="store_const", const=None, default=subprocess.DEVNULL)
    options = parser.parse_args()
    path = get_model_path(options.model, options.model_directory, tokenizer=True)
    report = Report("serving", options.device, options.threads)
    with ExitStack() as stack:
        backends = start_backends(path, options, stack)
        for measure_backend in backends.values():
            measure_backend(
                1, load_generator.generate_conversations(1, 8), 2
            )  # faults the weights into memory
        for client_count in options.clients:
            compare_backends(backends, client_count, options, report)
    report.finish(options.save)


if __name__ == "__main__":
    main()
