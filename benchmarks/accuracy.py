"""Measure the KL divergence of quantized models from their F16 model, in quantlane and llama.cpp.

python benchmarks/accuracy.py model-F16.gguf model-Q4_K_M.gguf ... [--transformers owner/repo]

Each engine is compared with its own F16 logits. The default text is Python's documentation.
"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from peers.llama import Llama
from scipy.special import log_softmax
from timing import create_parser, get_command_line, save_result

import quantlane as ql


def compute_kl_divergence(expected, actual):
    """Return the mean over tokens of KL(expected || actual)."""
    kl_sum = 0.0
    for expected_row, actual_row in zip(expected, actual, strict=True):
        expected_logprobs = log_softmax(expected_row.astype(np.float64))
        actual_logprobs = log_softmax(actual_row.astype(np.float64))
        kl_sum += np.exp(expected_logprobs) @ (expected_logprobs - actual_logprobs)
    return kl_sum / len(expected)


def compute_transformers_logits(model_name, token_ids):
    import torch
    from transformers import AutoModelForCausalLM

    from quantlane.files import locate

    model = AutoModelForCausalLM.from_pretrained(locate(model_name), dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def main():
    parser = create_parser(__doc__, tokens=1024, device="cpu", threads=2, save=False)
    parser.add_argument("reference", type=Path, help="the F16 GGUF file")
    parser.add_argument("quantized", type=Path, nargs="*")
    parser.add_argument("--transformers", help="safetensors model to compare the reference with")
    parser.add_argument("--caches", nargs="*", default=[], help="KV cache formats to evaluate")
    parser.add_argument("--text", type=Path, help="evaluation text file")
    parser.add_argument("--chunk", type=int, default=512, help="tokens per step; 1 is decode")
    options = parser.parse_args()
    ql.set_num_threads(options.threads)

    default_text = "".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))
    text = options.text.read_text() if options.text else default_text
    token_ids = ql.Tokenizer.from_gguf(options.reference).encode(text)[: options.tokens]

    def compute_logits(path, **cache_options):
        model = ql.load_model(
            path, options.device, len(token_ids), chunk=options.chunk, **cache_options
        )
        quantlane_result = model.logits(token_ids)
        with Llama(path, threads=options.threads, context=len(token_ids), **cache_options) as peer:
            return quantlane_result, peer.logits(token_ids, options.chunk)

    rows = []

    def report_case(case, quantlane_result, peer_result):
        rows.append(
            {
                "case": case,
                "tokens": len(token_ids),
                "quantlane": quantlane_result,
                "llama.cpp": peer_result,
            }
        )
        ratio = quantlane_result / peer_result
        print(f"{case:<44}{quantlane_result:>12.3g}{peer_result:>12.3g}{ratio:>8.2f}", flush=True)

    print(f"{f'KL over {len(token_ids)} tokens':<44}{'quantlane':>12}{'llama.cpp':>12}{'ratio':>8}")
    reference_logits = compute_logits(options.reference)
    if options.transformers:
        transformers_logits = compute_transformers_logits(options.transformers, token_ids)
        divergences = (
            compute_kl_divergence(transformers_logits, logits) for logits in reference_logits
        )
        report_case(f"{options.reference.name} from transformers", *divergences)
    for path in options.quantized:
        report_case(
            f"{path.name} from F16",
            *map(compute_kl_divergence, reference_logits, compute_logits(path)),
        )
    for cache_format in options.caches:
        logits = compute_logits(options.reference, cache_format=cache_format)
        report_case(
            f"{cache_format} KV cache from F16",
            *map(compute_kl_divergence, reference_logits, logits),
        )
    if options.save:
        name = "accuracy" if options.save is True else options.save
        save_result(name, {"command": get_command_line(), "rows": rows})


if __name__ == "__main__":
    main()
