"""Compare embedding throughput at Q8_0 with llama.cpp (same file) and sentence-transformers (f32).

Timings include tokenization. Each peer runs with its fastest batch size.
"""

from functools import partial

import numpy as np
import torch
from peers.llama_pooling import LlamaPooling
from sentence_transformers import SentenceTransformer
from timing import LLAMA_CPP, QUANTLANE, Report, Workload, create_parser, time_workloads

import quantlane as ql
from quantlane.quantizing.convert import open_cached_conversion

SENTENCE_TRANSFORMERS = "sentence-transformers"


def generate_texts(model, text_count, max_word_count):
    """Return `text_count` random texts of at most `max_word_count` single-token words."""
    rng = np.random.default_rng(0)
    tokens = model.metadata["tokenizer.ggml.tokens"]
    single_token_words = np.array(
        [token[1:] for token in tokens if token[0] == "▁" and token[1:].isalpha()]
    )
    lengths = rng.integers(max_word_count // 6, max_word_count, text_count, endpoint=True)
    return [" ".join(rng.choice(single_token_words, length)) + "." for length in lengths]


def select_fastest(functions, texts):
    workloads = {i: Workload(partial(function, texts)) for i, function in enumerate(functions)}
    median_seconds = time_workloads(workloads, round_count=1)
    return functions[min(median_seconds, key=median_seconds.get)]


def main():
    parser = create_parser(__doc__, threads=2, rounds=3, save=False)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    ql.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    model_directory = ql.files.locate(options.model)
    report = Report("embeddings", "cpu", options.threads)
    path = open_cached_conversion(model_directory).path
    model = ql.load_model(path, "cpu")
    reference_model = SentenceTransformer(str(model_directory), device="cpu")
    encode = partial(reference_model.encode, normalize_embeddings=True)
    peers = [
        LlamaPooling(path, threads=options.threads, batch=batch_size) for batch_size in (256, 512)
    ]

    for text_count, max_word_count in (2000, 24), (100, 240), (1, 24):
        texts = generate_texts(model, text_count, max_word_count)
        batch_encoders = [partial(encode, batch_size=batch_size) for batch_size in (8, 32, 128)]
        functions = {
            QUANTLANE: model.embed,
            LLAMA_CPP: select_fastest([peer.embed for peer in peers], texts[: 1 + text_count // 4]),
            SENTENCE_TRANSFORMERS: select_fastest(batch_encoders, texts[: 1 + text_count // 4]),
        }
        workloads = {
            name: Workload(partial(embed_texts, texts)) for name, embed_texts in functions.items()
        }
        mean_token_count = sum(len(model.tokenizer.encode(text)) for text in texts) / text_count
        report.add_case(
            f"{text_count} x {mean_token_count:.0f} tokens",
            time_workloads(workloads, round_count=options.rounds),
        )
    report.finish(options.save)


if __name__ == "__main__":
    main()
