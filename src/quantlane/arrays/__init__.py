"""Device arrays, quantized tensors, and interoperability with other array libraries."""

from quantlane.arrays.array import Array, empty, zeros
from quantlane.arrays.interop import asarray
from quantlane.arrays.quantized import QuantizedTensor
from quantlane.arrays.strided_copy import copy_array, reshape_array, to_contiguous

__all__ = [
    "Array",
    "QuantizedTensor",
    "asarray",
    "copy_array",
    "empty",
    "reshape_array",
    "to_contiguous",
    "zeros",
]
