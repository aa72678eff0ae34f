"""The NumPy reference implementation of depthwise convolution, in float64."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def depthwise_conv2d(
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
) -> np.ndarray:
    stride_y, stride_x = np.broadcast_to(stride, 2)
    padding_y, padding_x = np.broadcast_to(padding, 2)
    dilation_y, dilation_x = np.broadcast_to(dilation, 2)
    padded_input = np.pad(
        x.astype(np.float64), [(0, 0), (0, 0), (padding_y, padding_y), (padding_x, padding_x)]
    )
    kernel_extent = (w.shape[2] - 1) * dilation_y + 1, (w.shape[3] - 1) * dilation_x + 1
    windows = sliding_window_view(padded_input, kernel_extent, (2, 3))[
        :, :, ::stride_y, ::stride_x, ::dilation_y, ::dilation_x
    ]
    result: np.ndarray = np.einsum("nchwij,cij->nchw", windows, w[:, 0].astype(np.float64))
    return result if bias is None else result + bias.astype(np.float64)[:, None, None]
