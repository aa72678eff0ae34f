"""The dimensions of a Gated DeltaNet layer, and its weights other than the projections."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantlane.arrays import asarray
from quantlane.devices import Device


@dataclass(frozen=True)
class DeltaNetSizes:
    key_head_count: int  # ssm.group_count
    value_head_count: int  # ssm.time_step_rank
    key_size: int  # ssm.state_size
    value_size: int  # ssm.inner_size / value_head_count
    conv_kernel_size: int = 4  # ssm.conv_kernel
    # True if the value heads of a key head are consecutive, False if they are interleaved.
    has_grouped_heads: bool = False
    use_sigmoid_gate: bool = False  # use sigmoid instead of SiLU as the output gate

    def __post_init__(self) -> None:
        if (
            min(self.key_head_count, self.value_head_count) < 1
            or self.value_head_count % self.key_head_count
        ):
            raise ValueError(
                f"value_head_count is {self.value_head_count}, "
                f"expected a positive multiple of key_head_count = {self.key_head_count}"
            )
        if any(size % 8 or not 0 < size <= 256 for size in (self.key_size, self.value_size)):
            raise ValueError(
                f"key_size is {self.key_size} and value_size is {self.value_size}, "
                "expected multiples of 8 up to 256"
            )
        if self.conv_kernel_size < 2:
            raise ValueError(f"conv_kernel_size is {self.conv_kernel_size}, expected at least 2")

    @property
    def group_size(self) -> int:
        return self.value_head_count // self.key_head_count

    def get_key_head(self, head: Any) -> Any:
        return head // self.group_size if self.has_grouped_heads else head % self.key_head_count

    def get_value_head(self, key_head: Any, i: Any) -> Any:
        if self.has_grouped_heads:
            return key_head * self.group_size + i
        return i * self.key_head_count + key_head

    @property
    def channel_count(self) -> int:
        """The number of convolution channels: all query heads, then keys, then values."""
        return 2 * self.key_head_count * self.key_size + self.value_head_count * self.value_size

    @property
    def channels_per_head(self) -> int:
        """The number of convolution channels that one value head reads."""
        return 2 * self.key_size + self.value_size

    @property
    def state_shape(self) -> tuple[int, int]:
        """The shape of one sequence's f32 recurrent state, which must be zero-initialized.

        Each value head has a state matrix [key_size, value_size], followed by the partial sums of
        its next convolution outputs. Value heads that share a key head each store a copy of the key
        head's conv state, so the value heads need no synchronization.
        """
        conv_state_size = (self.conv_kernel_size - 1) * self.channels_per_head
        return self.value_head_count, self.key_size * self.value_size + conv_state_size


class DeltaNetWeights:
    """The non-projection weights, uploaded from host arrays in their GGUF layout.

    `conv_weight` is ssm_conv1d [channels, conv_kernel_size], `decay` is ssm_a [value_heads] (equal
    to -exp(A_log)), `bias` is ssm_dt.bias [value_heads], and `norm_weight` is ssm_norm
    [value_size].
    """

    def __init__(
        self,
        sizes: DeltaNetSizes,
        conv_weight: np.ndarray,
        decay: np.ndarray,
        bias: np.ndarray,
        norm_weight: np.ndarray,
        eps: float,
        device: str | Device,
    ) -> None:
        per_head_shape = (sizes.value_head_count,)
        shapes = (
            (sizes.channel_count, sizes.conv_kernel_size),
            (sizes.value_size,),
            per_head_shape,
            per_head_shape,
        )
        tensors = {
            "conv_weight": conv_weight,
            "norm_weight": norm_weight,
            "decay": decay,
            "bias": bias,
        }
        for (name, tensor), shape in zip(tensors.items(), shapes):
            if tensor.shape != shape:
                raise ValueError(f"{name} must have the shape {shape}, not {tensor.shape}")
        self.sizes = sizes
        self.eps = float(eps)
        # Packed into one array, because some GPUs limit the number of buffers per kernel.
        packed_weights = np.concatenate(
            [tensor.T.ravel() for tensor in tensors.values()], dtype=np.float32
        )
        self.weights = asarray(packed_weights, device=device)
