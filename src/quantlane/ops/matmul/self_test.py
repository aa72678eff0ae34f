"""A run-time check of kernels that were compiled for a GPU but never tested on that hardware."""

import warnings

import numpy as np

from quantlane.arrays import QuantizedTensor, asarray, empty
from quantlane.devices.gpu import GpuDevice
from quantlane.errors import DeviceError
from quantlane.ops.matmul.problem import (
    Epilogue,
    MatmulFunction,
    MatmulProblem,
    Prologue,
    WeightAndEpilogue,
)
from quantlane.ops.matmul.routing import Routing

_ROW_COUNT = 80
_COLUMN_COUNT = 256
_MAX_NMSE = 4e-4  # between two results that are each within the documented NMSE of 1e-4


def run_self_test(device: GpuDevice, matmul: MatmulFunction) -> None:
    """Compare native and portable kernels, and switch `device` to the portable ones on failure.

    The test runs on clones of `device`, so that its launches do not enter a graph being recorded.
    """
    with device.compile_lock:
        if not device.needs_self_test:
            return
        native_device = device.clone()
        portable_device = device.clone(portable=True)
        if failure_reason := _detect_failure(native_device, portable_device, matmul):
            device.set_target(portable_device.target)
            warnings.warn(
                f"{device} ({device.description}) falls back to slower, portable kernels: its "
                f"native kernels {failure_reason}. A newer driver may help.",
                RuntimeWarning,
                stacklevel=2,
            )
        device.needs_self_test = False


def _detect_failure(
    native_device: GpuDevice, portable_device: GpuDevice, matmul: MatmulFunction
) -> str:
    for token_count in 40, 1:  # the GEMM and the mat-vec
        expected = _run_test_matmul(portable_device, token_count, matmul)
        try:
            actual = _run_test_matmul(native_device, token_count, matmul)
        except DeviceError as error:
            return f"failed to compile or launch ({error})"
        if not np.square(actual - expected).sum() <= _MAX_NMSE * np.square(expected).sum():
            return f"returned incorrect results in a self-test (NMSE above {_MAX_NMSE})"
    return ""


def _run_test_matmul(device: GpuDevice, token_count: int, matmul: MatmulFunction) -> np.ndarray:
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (_ROW_COUNT * _COLUMN_COUNT // 32, 18), np.uint8)
    blocks[:, 1] = 0x20  # the high byte of each block's f16 scale
    weight = QuantizedTensor.from_bytes(blocks, "Q4_0", (_ROW_COUNT, _COLUMN_COUNT), device)
    x = asarray(rng.standard_normal((token_count, _COLUMN_COUNT), np.float32), device)
    out = empty((token_count, _ROW_COUNT), np.float32, device)
    subproblem = WeightAndEpilogue(weight, Epilogue(out))
    matmul(MatmulProblem(Prologue(x), Routing(device, token_count), [subproblem], is_exact=False))
    return np.asarray(out).astype(np.float64)
