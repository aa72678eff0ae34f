"""Compare `quantlane convert` with llama-quantize: run time, and KL divergence by llama-perplexity.

python benchmarks/quantizing.py model-F16.gguf --calibration a.txt --text b.txt --mixes Q4_K_M

llama.cpp's programs must be on the PATH. Outputs are cached in the model's directory and reused.

quantlane's codebook search evaluates every entry, whereas ggml's evaluates only near neighbours.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

from timing import create_parser, get_command_line, get_processor_name, save_result


def run_command(*command):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        sys.exit(f"{command[0]} exited with status {result.returncode}: {result.stderr[-2000:]}")
    return result.stdout + result.stderr


class QuantizationBenchmark:
    def __init__(self, model_path, options):
        self.model_path = model_path
        self.options = options
        self.thread_flags = ("-t", options.threads)
        self.text_flags = (
            "-f",
            options.text,
            "--chunks",
            options.chunks,
            "-c",
            512,
            *self.thread_flags,
        )
        self.imatrix_path = model_path.with_suffix(".imatrix.gguf")
        self.logits_path = model_path.with_suffix(".kld")
        if not self.imatrix_path.exists():
            arguments = "-f", options.calibration, "-o", self.imatrix_path, "-c", 512, "--no-ppl"
            run_command("llama-imatrix", "-m", model_path, *arguments, *self.thread_flags)
        if options.chunks and not self.logits_path.exists():
            run_command(
                "llama-perplexity",
                "-m",
                model_path,
                *self.text_flags,
                "--kl-divergence-base",
                self.logits_path,
            )

    def build_command(self, method, mix, output_path):
        if method == "llama-quantize":
            return (
                method,
                "--imatrix",
                self.imatrix_path,
                self.model_path,
                output_path,
                mix,
                self.options.threads,
            )
        source_path = {"--imatrix": self.imatrix_path, "--calibration": self.options.calibration}[
            method
        ]
        program = (
            sys.executable,
            "-m",
            "quantlane",
            "convert",
            self.model_path,
            output_path,
            "--force",
        )
        return *program, "--format", mix, method, source_path, "--device", "cpu", *self.thread_flags

    def measure_mix(self, mix, method):
        output_path = self.model_path.with_suffix(f".{mix}-{method.strip('-')}.gguf")
        if not (result_path := output_path.with_suffix(".json")).exists():
            start_time = time.perf_counter()
            run_command(*self.build_command(method, mix, output_path))
            row = {
                "model": self.model_path.stem.removesuffix("-F16"),
                "mix": mix,
                "made by": method,
            }
            row |= {
                "seconds": time.perf_counter() - start_time,
                "bytes": output_path.stat().st_size,
            }
            if self.options.chunks:
                kl_flags = "--kl-divergence-base", self.logits_path, "--kl-divergence"
                perplexity_output = run_command(
                    "llama-perplexity", "-m", output_path, *self.text_flags, *kl_flags
                )
                match = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", perplexity_output)
                row |= {"KL": float(match[1]), "KL error": float(match[2])}
            result_path.write_text(json.dumps(row))
        print(result_path.read_text(), flush=True)
        return json.loads(result_path.read_text())


def main():
    parser = create_parser(__doc__, threads=2)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files in F16")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, help="evaluation text, from another domain")
    parser.add_argument("--chunks", type=int, default=12, help="chunks to evaluate; 0 skips KL")
    parser.add_argument("--mixes", nargs="+", default=["Q4_K_M", "Q3_K_M", "IQ3_XXS"])
    parser.add_argument(
        "--with",
        dest="methods",
        nargs="+",
        default=["calibration"],
        help="calibration, imatrix or both",
    )
    parser.add_argument("--save", metavar="NAME", help="write benchmarks/results/NAME.json")
    options = parser.parse_args()
    methods = ["llama-quantize", *(f"--{name}" for name in options.methods)]
    benchmarks = [QuantizationBenchmark(model, options) for model in options.models]
    rows = [
        benchmark.measure_mix(mix, method)
        for benchmark in benchmarks
        for mix in options.mixes
        for method in methods
    ]
    if options.save:
        result = {
            "command": get_command_line(),
            "device": get_processor_name(),
            "threads": options.threads,
        }
        save_result(options.save, result | {"rows": rows})


if __name__ == "__main__":
    main()
