"""Hyper-connections: gated mixing of several residual streams, [token, stream, hidden_size]."""

from quantlane.arrays import Array, asarray, to_contiguous
from quantlane.models.config.fields import count
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, Sublayer
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import elementwise, hyper_connections


class HyperConnectionConfig(ModelConfig):
    hc_count = count("hyper_connection.count")
    hc_lowrank = count("hyper_connection.low_rank")


class StreamNorm:
    """An RMS norm with separate weights for each stream."""

    def __init__(self, config: HyperConnectionConfig, weights: WeightLoader, name: str) -> None:
        values = weights.read_tensor(f"{name}.weight", config.hc_count * config.hidden_size)
        self._weight = asarray(values.reshape(config.hc_count, -1), weights.device)
        self._eps = config.rms_norm_eps

    def __call__(self, x: Array) -> Array:
        flat_input = x.reshape(-1, self._weight.shape[1])
        flat_output = elementwise.norm(flat_input, self._weight, self._eps)
        return flat_output.reshape(-1, *self._weight.shape)


class StreamExpansion:
    needs = LayerStateSpec()

    def __init__(self, config: HyperConnectionConfig) -> None:
        self._shape = config.hc_count, config.hidden_size

    def __call__(self, x: Array, context: ForwardContext) -> Array:
        return to_contiguous(x[:, None].broadcast_to((len(x), *self._shape)))


class HyperConnection:
    """Runs `sublayer` on a mixture of the streams, and adds its output to every stream.

    Without a sublayer, it returns the mixture.
    """

    def __init__(
        self,
        config: HyperConnectionConfig,
        weights: WeightLoader,
        name: str,
        sublayer: Sublayer | None = None,
    ) -> None:
        self.needs = sublayer.needs if sublayer else LayerStateSpec()
        self._sublayer = sublayer
        self.device = weights.device
        self._rank = config.hc_lowrank
        total_hidden_size = config.hc_count * config.hidden_size
        row_counts = {f"{name}_down": self._rank}
        if sublayer:
            row_counts[f"{name}_inject"] = config.hc_count
        self._norm = StreamNorm(config, weights, f"{name}_norm")
        self._down_proj = weights.build_linear(
            weights.resolve_merged_rows(f"{name}_down_inject", row_counts), total_hidden_size
        )
        self._up_proj = weights.build_linear({f"{name}_up": total_hidden_size}, self._rank)

    def __call__(self, x: Array, context: ForwardContext) -> Array:
        normalized_streams = self._norm(x)
        low_rank_states = self._down_proj(
            normalized_streams.reshape(len(x), -1), context.lora_indices, scale=1 / x.shape[1]
        )
        gates = self._up_proj(
            elementwise.activate(low_rank_states[:, : self._rank], "silu"), context.lora_indices
        )
        sublayer_input = hyper_connections.mix_streams(normalized_streams, gates.reshape(*x.shape))
        if self._sublayer is None:
            return sublayer_input
        hyper_connections.add_to_streams(
            x,
            self._sublayer(sublayer_input, context, FusedNormResidual()),
            low_rank_states[:, self._rank :],
        )
        return x
