"""Per-layer embeddings: a small vector per token and layer, which the layer gates and adds."""

from quantlane.arrays import Array
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import elementwise
from quantlane.ops.fused import RmsNormParams


class PerLayerEmbedding:
    """Combines a per-layer embedding table with a projection of the main token embedding."""

    def __init__(self, config: ModelConfig, weights: WeightLoader, embedding_dim: int) -> None:
        self._embedding_dim = embedding_dim
        total_dim = embedding_dim * len(config.layer_indices)
        table_name = "per_layer_token_embd"
        [self._table] = weights.register_matrices({table_name: weights.vocabulary_size}, total_dim)
        self._table_scale = embedding_dim**0.5 * weights.read_scale(table_name)
        self._projection = weights.build_linear(
            {"per_layer_model_proj": total_dim}, config.hidden_size
        )
        self._norm = RmsNormParams(
            weights.load_vector("per_layer_proj_norm.weight", embedding_dim), config.rms_norm_eps
        )

    def __call__(self, token_ids: Array, x: Array, lora_indices: Array | None) -> Array:
        """Return the inputs of all layers: [token_count, layer_count * embedding_dim]."""
        embeddings = self._table.lookup_rows(token_ids, self._table_scale)
        projected_input = self._projection(x, lora_indices, scale=x.shape[1] ** -0.5)
        operands = (
            embeddings.reshape(-1, self._embedding_dim),
            projected_input.reshape(-1, self._embedding_dim),
        )
        per_layer_inputs = elementwise.add_rms_norm(*operands, *self._norm, (0.5**0.5, 0.5**0.5))
        return per_layer_inputs.reshape(len(x), -1)


class PerLayerInput:
    """A sublayer that computes `proj(activation(inp_gate(x)) * per_layer_input)`."""

    needs = LayerStateSpec()

    def __init__(self, config: ModelConfig, weights: WeightLoader, embedding_dim: int) -> None:
        column_start = (config.layer or 0) * embedding_dim
        self._column_slice = slice(column_start, column_start + embedding_dim)
        self._gate_proj = weights.build_linear(
            {"inp_gate": embedding_dim}, config.hidden_size, activation=config.activation
        )
        self._output_proj = weights.build_linear({"proj": config.hidden_size}, embedding_dim)

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        assert context.per_layer_inputs is not None
        gates = self._gate_proj(x, context.lora_indices, norm=fusion.norm)
        gated_input = elementwise.multiply(gates, context.per_layer_inputs[:, self._column_slice])
        return self._output_proj.add_to_residual(
            fusion.residual, gated_input, fusion.scale, context.lora_indices
        )
