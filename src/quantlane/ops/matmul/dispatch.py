"""Dispatch of a matmul to the backend for its device and problem size."""

import numpy as np

from quantlane.arrays import QuantizedTensor, zeros
from quantlane.devices import Device
from quantlane.devices.gpu import GpuDevice
from quantlane.ops.matmul import cpu
from quantlane.ops.matmul.gpu import matrix_tiles, matvec, portable, tensor_cores
from quantlane.ops.matmul.problem import Epilogue, MatmulProblem, Prologue, WeightAndEpilogue
from quantlane.ops.matmul.self_test import run_self_test
from quantlane.ops.offload import host_matmul


def is_exact_precision(precision: str) -> bool:
    if precision not in ("fast", "exact"):
        raise ValueError(f"precision must be 'fast' or 'exact', not {precision!r}")
    return precision == "exact"


def matmul(problem: MatmulProblem) -> None:
    subproblems = [subproblem for subproblem in problem.subproblems if subproblem.epilogue.out.size]
    if not subproblems:
        return
    if 0 in subproblems[0].weight.shape:
        problem, subproblems = _substitute_zero_operands(problem, subproblems)
    if _is_offloaded(problem):
        return host_matmul.matmul(problem._replace(subproblems=subproblems), matmul)
    backend = portable if _is_verified_gpu(problem.routing.device) else cpu
    if tensor_cores.is_supported(problem):
        backend = tensor_cores
    elif matrix_tiles.is_supported(problem):
        backend = matrix_tiles
    backend.matmul(problem._replace(subproblems=subproblems))


def matmul_pair(problem: MatmulProblem, paired_problem: MatmulProblem) -> None:
    """Run two independent matmuls, in one kernel launch if possible.

    Neither matmul may read the other's output. For one token, a kernel launch takes as long as
    either matmul.
    """
    is_on_device = not (_is_offloaded(problem) or _is_offloaded(paired_problem))
    can_pair = is_on_device and _is_verified_gpu(problem.routing.device)
    if not (can_pair and matvec.try_launch_pair(problem, paired_problem)):
        matmul(paired_problem)
        matmul(problem)


def _is_offloaded(problem: MatmulProblem) -> bool:
    device = problem.routing.device
    return any(subproblem.weight.device is not device for subproblem in problem.subproblems)


def _is_verified_gpu(device: Device) -> bool:
    """Return whether `device` is a GPU, after running any pending self-test."""
    if isinstance(device, GpuDevice) and device.needs_self_test:
        run_self_test(device, matmul)
    return device.target.is_gpu


def _substitute_zero_operands(
    problem: MatmulProblem, subproblems: list[WeightAndEpilogue]
) -> tuple[MatmulProblem, list[WeightAndEpilogue]]:
    """Replace empty operands with one column of zeros, so that the epilogue still writes `out`."""
    device = problem.routing.device
    zero_subproblems = []
    for weight, epilogue in subproblems:
        shape = max(weight.words.shape[0], 1), weight.shape[-2], 1
        zero_weight = QuantizedTensor.from_bytes(np.zeros(shape, np.float32), "F32", shape, device)
        zero_epilogue = epilogue if weight.words.shape[0] else Epilogue(epilogue.out)
        zero_subproblems.append(WeightAndEpilogue(zero_weight, zero_epilogue))
    x = zeros((len(problem.prologue.x), 1), np.float32, device)
    return problem._replace(prologue=Prologue(x)), zero_subproblems
