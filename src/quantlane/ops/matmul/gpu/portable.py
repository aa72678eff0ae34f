"""The matmul backend for every GPU: a mat-vec for a few tokens, and a tiled GEMM for many.

On Vulkan, the pipeline barrier between launches limits the mat-vec: unlike on CUDA, a kernel cannot
load weights before the previous kernel ends. On an H100, a compute-only queue, barriers without
access masks, and other workgroup or tile shapes each gain a few percent at most.
"""

from itertools import chain
from typing import Any

from quantlane.arrays import Array
from quantlane.ops.matmul.gpu.bindings import iter_bindable_problems, iter_bindable_weights
from quantlane.ops.matmul.gpu.gemm import launch_gemm
from quantlane.ops.matmul.gpu.matvec import try_launch_matvec
from quantlane.ops.matmul.gpu.microkernels import Microkernel, select_microkernel
from quantlane.ops.matmul.gpu.staging import prepare_activations
from quantlane.ops.matmul.problem import MatmulProblem


def matmul(problem: MatmulProblem) -> None:
    for bindable_problem in iter_bindable_problems(problem):
        prologue, routing, subproblems, is_exact = bindable_problem
        target: Any = routing.device.target
        # A target with raw pointers has no limit on bindings, so one launch can take all weights.
        if len(subproblems) > 1 and target.has_addresses:
            unsliced_weights = [(subproblem, None) for subproblem in subproblems]
            if try_launch_matvec(bindable_problem, unsliced_weights):
                continue
        # Weights with the same microkernel share the converted activations.
        prepared_inputs: dict[Microkernel, Array] = {}
        weight_slices = chain.from_iterable(map(iter_bindable_weights, subproblems))
        for weight_slice, matrix_offset in weight_slices:
            if try_launch_matvec(bindable_problem, [(weight_slice, matrix_offset)]):
                continue
            microkernel = select_microkernel(weight_slice.weight.layout, target, is_exact)
            if microkernel not in prepared_inputs:
                prepared_inputs[microkernel] = prepare_activations(prologue, microkernel)
            x = prepared_inputs[microkernel]
            launch_gemm(x, routing, weight_slice, matrix_offset, microkernel)
