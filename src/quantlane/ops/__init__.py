"""The public operations. Each validates its arguments, then launches its device's kernels."""

from quantlane.ops.argmax import argmax
from quantlane.ops.conv import depthwise_conv2d
from quantlane.ops.dequantize import dequantize, embedding
from quantlane.ops.matmul import expert_linear, grouped_linear, linear
from quantlane.ops.quantize import quantize
from quantlane.ops.solve import solve_triangular

__all__ = [
    "argmax",
    "depthwise_conv2d",
    "dequantize",
    "embedding",
    "expert_linear",
    "grouped_linear",
    "linear",
    "quantize",
    "solve_triangular",
]
