"""GPTQ-style error feedback: a row's later weights compensate for earlier quantization errors.

With H the mean of `x xᵀ` over a matrix's inputs, a row's error e has the cost `e H eᵀ`. After
factoring H = U Uᵀ, the cost is a sum over columns in which each term depends only on the errors of
that column and of earlier columns.
"""

from typing import NamedTuple

import numpy as np

from quantlane.formats.encoding import BlockEncoder
from quantlane.ops.quantize.search import FEEDBACK_BLOCK_COLUMNS


class ErrorFeedback(NamedTuple):
    """Error-feedback parameters, with columns in quantization order."""

    permutation: np.ndarray
    importance: np.ndarray  # weight of the error that later columns cannot compensate
    factors: np.ndarray  # see `SearchProblem.feedback_factors`

    @staticmethod
    def from_hessian(hessian: np.ndarray, encoder: BlockEncoder) -> "ErrorFeedback":
        """Compute the parameters from `hessian`, which is H and must be positive definite."""
        permutation = _compute_column_order(hessian.diagonal(), encoder)
        group_size = encoder.levels.group_size
        column_count = len(hessian)
        # Normalize to a correlation matrix, so that the factorization is accurate in float32.
        standard_deviations = np.sqrt(hessian.diagonal()[permutation])
        reversed_permutation = permutation[::-1]
        correlations = hessian[reversed_permutation][:, reversed_permutation] / np.outer(
            standard_deviations[::-1], standard_deviations[::-1]
        )
        upper_factor = np.linalg.cholesky(correlations)[::-1, ::-1]
        upper_factor = np.ascontiguousarray(upper_factor) * standard_deviations[:, None]
        group_columns = np.arange(column_count).reshape(-1, group_size)
        # One diagonal block for each group of jointly quantized columns.
        diagonal_blocks = upper_factor[group_columns[:, :, None], group_columns[:, None, :]]
        inverse_factor = _invert_upper_triangular(upper_factor)
        factors = diagonal_blocks @ inverse_factor.reshape(-1, group_size, column_count)
        tiled_factors = factors.reshape(column_count, -1, FEEDBACK_BLOCK_COLUMNS).swapaxes(0, 1)
        return ErrorFeedback(
            permutation,
            (diagonal_blocks**2).sum(axis=2).ravel(),
            np.ascontiguousarray(tiled_factors, np.float32),
        )


def _compute_column_order(importance: np.ndarray, encoder: BlockEncoder) -> np.ndarray:
    """Sort columns by descending importance, keeping blocks, sub-blocks and groups contiguous.

    Important columns are quantized first, when the most columns remain to compensate.
    """
    group_sizes = encoder.format.block_size, encoder.sub_block_size, encoder.levels.group_size
    sort_keys = []
    for group_size in group_sizes:
        grouped_importance = importance.reshape(-1, group_size)
        sort_keys += [
            np.repeat(-grouped_importance.sum(axis=1), group_size),
            np.arange(importance.size) // group_size,
        ]
    return np.lexsort(sort_keys[::-1]).astype(np.int32)


def _invert_upper_triangular(matrix: np.ndarray) -> np.ndarray:
    """Invert `matrix` blockwise. `np.linalg.inv` ignores triangularity, and does 8x the work."""
    if (half_size := len(matrix) // 2) < 48:
        return np.linalg.inv(matrix)
    top_left = _invert_upper_triangular(matrix[:half_size, :half_size])
    bottom_right = _invert_upper_triangular(matrix[half_size:, half_size:])
    top_right = -top_left @ matrix[:half_size, half_size:] @ bottom_right
    return np.block([[top_left, top_right], [np.zeros_like(top_right.T), bottom_right]])
