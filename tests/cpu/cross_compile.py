"""Cross-compiles the CPU kernels for another platform, without running them.

Usage: python cross_compile.py MACHINE DIRECTORY FORMAT...

Writes the object files, and the assembly of each FORMAT's matmul kernels, to DIRECTORY.
The FORMAT `other` selects the remaining operations and whole models.
"""

import sys
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tiny_encoders import get_tiny_encoder
from tiny_models import FAMILIES, get_tiny_model
from weights import make_gaussian, make_random_bytes

import quantlane as ql
from quantlane.devices.cpu import device, jit, thread_pool
from quantlane.devices.cpu.host import INSTRUCTION_SETS, Processor


class Machine(NamedTuple):
    instruction_set: str
    triple: str
    model: str  # LLVM's baseline CPU model, which implies no extra features

    def to_processor(self):
        target, required_features = INSTRUCTION_SETS[self.instruction_set]
        features = ",".join(f"+{feature}" for feature in required_features)
        return Processor(self.instruction_set, target, self.model, features)


MACHINES = {
    "macos-neon": Machine("neon", "arm64-apple-darwin", "apple-m1"),
    "macos-i8mm": Machine("i8mm", "arm64-apple-darwin", "apple-m1"),
    "windows-neon": Machine("neon", "aarch64-pc-windows-msvc", "generic"),
    **{
        f"windows-{name}": Machine(name, "x86_64-pc-windows-msvc", "x86-64")
        for name in ("generic", "avx2", "avxvnni", "avx512bw", "avx512", "avx512vbmi", "amx")
    },
}


def install_cross_compiler(machine, output_directory):
    file_indices = count()

    class ObjectFileWriter(jit.Jit):
        should_write_assembly = True

        def load_function(self, name, source):
            path = output_directory / f"{next(file_indices):03}-{name}.o"
            path.write_bytes(self.compile(source))
            if path.match("*-matmul_kernel_*Q*") and ObjectFileWriter.should_write_assembly:
                path.with_suffix(".s").write_text(self.emit_assembly(source))
            return 1

    device.detect_processor = machine.to_processor
    device.Jit = lambda processor: ObjectFileWriter(processor, machine.triple)
    device.allocate_aligned = lambda nbytes: np.zeros(nbytes, np.uint8)
    thread_pool.ThreadPool.run_launches = lambda *_, **__: None
    return ObjectFileWriter


def run_matmuls(format):
    w = ql.QuantizedTensor.from_bytes(make_random_bytes(format, (64, 512)), format, (64, 512))
    for token_count in (1, 4, 64):
        ql.linear(make_gaussian(token_count, 512), w)
    ql.dequantize(w)


def run_other_operations():
    for dtype in (np.float32, np.float16):
        ql.argmax(make_gaussian(9, 999, dtype=dtype))
        ql.depthwise_conv2d(
            make_gaussian(1, 9, 40, 40), make_gaussian(9, 1, 3, 3, dtype=dtype), padding=1
        )
    ql.solve_triangular(make_gaussian(3, 70, 70), make_gaussian(3, 70, 40), lower=True)
    for family in FAMILIES:
        run_model(family)
    for name in "bert", "gemma-embedding":
        ql.load_model(get_tiny_encoder(name).to_gguf("Q8_0"), "cpu").embed([range(40), range(9)])
    run_model("qwen3", cache_format="Q8_0")
    run_model("qwen3", cache_format="Q4_0", precision="exact")


def run_model(family, **options):
    model = ql.load_model(get_tiny_model(family).to_gguf("Q8_0"), "cpu", 256, **options)
    list(model.generate_ids(range(80), 3))
    sampling_options = {"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 0}
    model.generate_batch([range(83), range(1, 9)], 3, **sampling_options)


if __name__ == "__main__":
    machine, output_directory, *formats = sys.argv[1:]
    writer_class = install_cross_compiler(MACHINES[machine], Path(output_directory))
    for format in formats:
        writer_class.should_write_assembly = format != "other"
        if format == "other":
            run_other_operations()
        else:
            run_matmuls(format)
