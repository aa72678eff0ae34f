"""The decoder that all families share: a token embedding, a stack of layers and the LM head."""

from collections.abc import Sequence
from itertools import groupby

from quantlane.arrays import Array
from quantlane.arrays.transfers import transfer
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec, ModelStateSpec
from quantlane.models.layers import Layer, Normalization
from quantlane.models.layers.mtp import MTPHead
from quantlane.models.layers.ngram_embedding import NgramTable
from quantlane.models.layers.per_layer_embedding import PerLayerEmbedding
from quantlane.models.layers.pooler import Pooler
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.lora import LoraManager
from quantlane.ops.elementwise import apply_softcap


class Decoder:
    per_layer_embedding: PerLayerEmbedding | None = None
    ngram_table: NgramTable | None = None  # the caller passes its rows as `per_layer_inputs`
    extra_state_specs: Sequence[LayerStateSpec] = ()  # for layers with more than one state
    pooler: Pooler | None = None
    max_context_length = 2**31  # lower if the model has learned position embeddings
    mtp_head: MTPHead | None = None  # built only for `draft="mtp"`

    def __init__(self, config: ModelConfig, weights: WeightLoader, layers: Sequence[Layer]) -> None:
        self._init_backbone(config, weights, layers)
        self._embedding_scale = config.embedding_multiplier * weights.read_scale("token_embd")
        self.norm = None
        if config.output_norm:
            self.norm = Normalization(config, weights, config.output_norm)
        is_tied = not weights.has_tensor("output.weight")
        head_name = "token_embd" if is_tied else "output"
        self._lm_head = weights.build_linear({head_name: self.vocab_size}, config.hidden_size)
        tied_head_scale = weights.read_scale("output") if is_tied else 1
        self._logit_scale = 1 / config.logits_scaling * tied_head_scale
        self._logit_softcap = config.final_logit_softcapping

    def _init_backbone(
        self, config: ModelConfig, weights: WeightLoader, layers: Sequence[Layer]
    ) -> None:
        """Initialize the attributes that encoders, which have no LM head, also use."""
        self.device = weights.device
        self.trained_context_length = config.trained_context_length
        self.vocab_size = weights.vocabulary_size
        self.is_causal = config.is_causal
        self.lora_manager = LoraManager(weights, {})
        self.placement = weights.placement
        self.layers = layers
        self.hidden_size = config.hidden_size
        [self._embedding_table] = weights.register_matrices(
            {"token_embd": self.vocab_size}, config.hidden_size
        )

    def forward(self, token_ids: Array, context: ForwardContext) -> Array:
        """Run `token_ids` through all layers and return the hidden states before the final norm."""
        return run_layers(self.layers, *self.embed_tokens(token_ids, context))

    def embed_tokens(
        self, token_ids: Array, context: ForwardContext
    ) -> tuple[Array, ForwardContext]:
        """Return the hidden states and the context that the first layer receives."""
        x = self._embedding_table.lookup_rows(token_ids, self._embedding_scale)
        if self.per_layer_embedding:
            per_layer_inputs = self.per_layer_embedding(token_ids, x, context.lora_indices)
            context = context._replace(per_layer_inputs=per_layer_inputs)
        return x, context

    def compute_logits(self, hidden_states: Array, lora_indices: Array | None) -> Array:
        """Apply the final norm and the LM head. `lora_indices` has an entry for each token."""
        x = hidden_states
        norm = None
        if self.norm:
            x, norm = self.norm.prepare_matmul_input(hidden_states)
        logits = self._lm_head(x, lora_indices, norm=norm, scale=self._logit_scale)
        return apply_softcap(logits, self._logit_softcap) if self._logit_softcap else logits

    @property
    def needs(self) -> list[LayerStateSpec]:
        return [*(layer.needs for layer in self.layers), *self.extra_state_specs]

    def get_state_spec(self, context_length: int, cache_format: str = "F16") -> ModelStateSpec:
        """Return the shapes of the state that persists between steps. An encoder has none."""
        layer_specs = self.needs if self.is_causal else []
        layer_specs += [layer.needs for layer in self.mtp_head.layers] if self.mtp_head else []
        return ModelStateSpec(layer_specs, context_length, cache_format, bool(self.mtp_head))


def run_layers(layers: Sequence[Layer], x: Array, context: ForwardContext) -> Array:
    """Run each layer on its `device`, if it has one. Return the output on the device of `x`."""
    input_device = x.device
    stages = groupby(layers, lambda layer: getattr(layer, "device", input_device))
    for device, stage_layers in stages:
        [x] = transfer(device, x)
        device_context = context.to_device(device)
        for layer in stage_layers:
            x = layer(x, device_context)
    return transfer(input_device, x)[0]
