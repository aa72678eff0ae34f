"""Compile kernels for Intel GPUs offline: python intel_compiler.py OCLOC [FORMAT...]

Exit with an error if a GEMM lacks `dpas`, a mat-vec lacks `dp4a`, or either spills registers.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gpu.emulated_intel import create_intel_gpu
from layers.random_layers import AttentionCase, RandomAttentionLayer

import quantlane as ql
from quantlane.arrays import empty
from quantlane.devices.buffers import Block
from quantlane.devices.device import Device
from quantlane.devices.gpu import GpuLimits
from quantlane.devices.opencl import BUILD_OPTIONS, detect_target
from quantlane.formats import get_format
from quantlane.ops.fused import Projection, RmsNormParams, apply_projection
from quantlane.ops.matmul.gpu.matrix_tiles.kernel import tile_gemm_kernel
from quantlane.ops.matmul.gpu.matvec.kernel import matvec_kernel

VECTOR_ENGINE_COUNTS = {"acm-g10": 512, "bmg-g21": 160, "lnl-m": 64}
REQUIRED_INSTRUCTIONS = {tile_gemm_kernel.__name__: "dpas", matvec_kernel.__name__: "dp4a"}


class OfflineIntelGpu(Device):
    """A device that compiles the kernels of each operation with `ocloc`, and does not run them."""

    def __init__(self, gpu_name, ocloc):
        query = [ocloc, "query", "CL_DEVICE_EXTENSIONS", "-device", gpu_name]
        with tempfile.TemporaryDirectory() as directory:
            extensions = subprocess.check_output(query, cwd=directory, text=True)
        opencl_device = create_intel_gpu(extensions, VECTOR_ENGINE_COUNTS[gpu_name])
        super().__init__(gpu_name, gpu_name, detect_target(opencl_device, GpuLimits()))
        self.ocloc = ocloc
        self.failed_kernels = []

    def new_block(self, nbytes):
        return Block(None, nbytes)

    def write(self, buffer, offset, data):
        pass

    def read(self, buffer, offset, nbytes):
        raise NotImplementedError

    def prepare(self, launches):
        return lambda: None

    def compile(self, program, source):
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            (directory / "kernel.cl").write_text(source)
            options = "-options", " ".join(BUILD_OPTIONS), "-output", "kernel", "-output_no_suffix"
            self.run_ocloc(directory, "compile", "-file", "kernel.cl", *options)
            self.run_ocloc(directory, "disasm", "-file", "kernel.bin", "-dump", "dump")
            (assembly,) = [path.read_text() for path in directory.glob("dump/.text.*_kernel.asm")]
            kernel_info = (directory / "dump/.ze_info").read_text()
        spill_bytes = max(
            map(int, re.findall(r"(?:spill|private)_size:\s+(\d+)", kernel_info)), default=0
        )
        instruction = REQUIRED_INSTRUCTIONS.get(re.sub("_[A-Z].*", "", program.name))
        if instruction == "dp4a" and re.search("_B?F(16|32)", program.name):
            instruction = None
        instruction_summary = (
            f", {assembly.count(instruction)} {instruction}" if instruction else ""
        )
        print(
            f"{self} {program.name}: {spill_bytes} bytes spilled{instruction_summary}", flush=True
        )
        if instruction and (spill_bytes or instruction not in assembly):
            self.failed_kernels.append(program.name)

    def run_ocloc(self, directory, *arguments):
        command = [self.ocloc, *arguments, "-device", self.name]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr


def compile_matmuls(device, format):
    def make_zero_weight(*shape):
        weight_format = get_format(format)
        data = np.zeros(
            np.prod(shape) // weight_format.block_size * weight_format.block_bytes, np.uint8
        )
        return ql.QuantizedTensor.from_bytes(data, format, shape, device)

    def allocate_floats(*shape):
        return empty(shape, np.float32, device)

    dense_weight = make_zero_weight(4096, 4096)
    expert_weight = make_zero_weight(16, 512, 2048)
    norm = RmsNormParams(allocate_floats(4096), 1e-5)
    for token_count in 1, 5, 512:
        ql.linear(allocate_floats(token_count, 4096), dense_weight)
    apply_projection(allocate_floats(512, 4096), Projection([dense_weight], gated=True), norm=norm)
    ql.expert_linear(allocate_floats(64, 2048), expert_weight, empty((64, 4), np.int32, device))


if __name__ == "__main__":
    ocloc, *formats = sys.argv[1:]
    devices = [OfflineIntelGpu(gpu_name, ocloc) for gpu_name in VECTOR_ENGINE_COUNTS]
    for device in devices:
        for format in formats or ["Q4_0", "Q4_K", "Q6_K", "Q8_0"]:
            compile_matmuls(device, format)
        # The attention kernels also use subgroup operations.
        layer = RandomAttentionLayer(AttentionCase(4, 2, 64, 64), device)
        for token_count in () if formats else (1, 40):
            layer.launch(*layer.make_inputs((0, 0, token_count)))
    failures = [f"FAILED: {device} {name}" for device in devices for name in device.failed_kernels]
    sys.exit("\n".join(failures) or None)
