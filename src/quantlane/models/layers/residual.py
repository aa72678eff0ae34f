"""The norms and the residual connection around attention and feed-forward sublayers."""

from typing import NamedTuple, Protocol

import numpy as np

from quantlane.arrays import Array
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import elementwise
from quantlane.ops.fused import RmsNormParams


class Layer(Protocol):
    """An element of `Decoder.layers`. A layer with weights also has a `device` attribute."""

    needs: LayerStateSpec

    def __call__(self, x: Array, context: ForwardContext) -> Array: ...


class FusedNormResidual(NamedTuple):
    """Operands of `residual += scale * sublayer(norm(x))`, fused into the sublayer's matmuls."""

    norm: RmsNormParams | None = None
    residual: Array | None = None
    scale: float = 1.0


class Sublayer(Protocol):
    needs: LayerStateSpec

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array: ...


class Norms(NamedTuple):
    """The tensor names of the norms on a sublayer's input, its output and the residual sum.

    Pre-norm sets `input`, sandwich norm sets `input` and `output`, and post-norm sets `sum`.
    """

    input: str | None = None
    output: str | None = None
    sum: str | None = None


class Normalization:
    """An RMS norm or a layer norm, according to `config.norm_kind`."""

    def __init__(self, config: ModelConfig, weights: WeightLoader, name: str) -> None:
        hidden_size = config.hidden_size
        self._is_layer_norm = config.norm_kind == "layer"
        self._norm = RmsNormParams(
            weights.load_vector(f"{name}.weight", hidden_size), config.rms_norm_eps
        )
        has_bias = self._is_layer_norm and weights.has_tensor(f"{name}.bias")
        self._bias = weights.load_vector(f"{name}.bias", hidden_size) if has_bias else None

    def __call__(self, x: Array) -> Array:
        return elementwise.norm(x, *self._norm, bias=self._bias, subtract_mean=self._is_layer_norm)

    def add_to_residual(
        self, x: Array, y: Array, scales: tuple[float, float] = (1.0, 1.0)
    ) -> Array:
        """Return `scales[0] * x + scales[1] * self(y)`."""
        if self._is_layer_norm:
            assert scales[0] == 1
            return elementwise.add(x, self(y), scales[1])
        return elementwise.add_rms_norm(x, y, *self._norm, scales)

    def prepare_matmul_input(self, x: Array) -> tuple[Array, RmsNormParams | None]:
        """Return `x` and an RMS norm to fuse into a matmul, or the layer norm of `x` and None."""
        return (self(x), None) if self._is_layer_norm else (x, self._norm)


class Residual:
    """Computes `x + residual_multiplier * sublayer(x)` with `norms`, and may overwrite `x`.

    `sum_scale` multiplies the sum, and requires an RMS norm on the output.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightLoader,
        sublayer: Sublayer,
        norms: Norms,
        sum_scale: float = 1.0,
    ) -> None:
        self.device = weights.device
        self._scales = sum_scale, sum_scale * config.residual_multiplier
        self.needs = sublayer.needs
        self._sublayer = sublayer
        self._scale = config.residual_multiplier
        self._input_norm = Normalization(config, weights, norms.input) if norms.input else None
        self._output_norm = Normalization(config, weights, norms.output) if norms.output else None
        self._sum_norm = Normalization(config, weights, norms.sum) if norms.sum else None

    def __call__(self, x: Array, context: ForwardContext) -> Array:
        inputs, norm = self._input_norm.prepare_matmul_input(x) if self._input_norm else (x, None)
        if self._output_norm:
            x = self._output_norm.add_to_residual(
                x, self._sublayer(inputs, context, FusedNormResidual(norm)), self._scales
            )
        else:
            x = self._sublayer(inputs, context, FusedNormResidual(norm, x, self._scale))
        return self._sum_norm(x) if self._sum_norm else x


def split_columns(x: Array, sizes: list[int]) -> list[Array]:
    end_offsets = np.cumsum(sizes).tolist()
    return [x[:, end - size : end] for size, end in zip(sizes, end_offsets)]
