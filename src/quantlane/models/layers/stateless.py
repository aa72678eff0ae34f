"""Trailing layers that write no state, so prefill runs them only on each sequence's last token."""

from collections.abc import Sequence

from quantlane.arrays import Array
from quantlane.devices import Device
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import Layer
from quantlane.ops import last_tokens


class StatelessLayers:
    """A group of layers that may read, but do not write, the KV caches of earlier layers."""

    needs = LayerStateSpec()

    def __init__(self, layers: Sequence[Layer], device: Device) -> None:
        self._layers = layers
        self.device = device

    def __call__(self, x: Array, context: ForwardContext) -> Array:
        batch = context.batch
        per_layer_inputs = context.per_layer_inputs
        if batch.is_decode or not context.last_token_only:
            return self._run_layers(x, context)
        if per_layer_inputs is not None:
            per_layer_inputs = last_tokens.gather_last_tokens(per_layer_inputs, batch)
        context = context._replace(
            batch=last_tokens.to_decode_batch(batch), per_layer_inputs=per_layer_inputs
        )
        last_outputs = self._run_layers(last_tokens.gather_last_tokens(x, batch), context)
        last_tokens.scatter_last_tokens(last_outputs, batch, x)
        return x

    def _run_layers(self, x: Array, context: ForwardContext) -> Array:
        for layer in self._layers:
            x = layer(x, context)
        return x
