"""Multi-token prediction (MTP): an extra layer that proposes drafts for speculative decoding."""

import numpy as np

from quantlane.arrays import Array, copy_array, empty
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext
from quantlane.models.layers import Layer, Normalization
from quantlane.models.weights.loader import WeightLoader


class MTPHead:
    """Predicts token i + 1 from the embedding of token i and the hidden state at position i - 1."""

    def __init__(self, config: ModelConfig, weights: WeightLoader, layers: list[Layer]) -> None:
        self.layers = layers
        hidden_size = config.hidden_size
        vocab_size = weights.vocabulary_size
        root_weights = weights.with_prefix("")
        mtp_prefix = f"blk.{config.layer}.nextn."

        def find_tensor_name(*names: str) -> str:
            return next(
                (name for name in names if root_weights.has_tensor(f"{name}.weight")), names[-1]
            )

        table_name = find_tensor_name(mtp_prefix + "embed_tokens", "token_embd")
        head_name = find_tensor_name(mtp_prefix + "shared_head_head", "output", "token_embd")
        [self._embedding_table] = root_weights.register_matrices(
            {table_name: vocab_size}, hidden_size
        )
        self._embedding_norm = Normalization(config, root_weights, mtp_prefix + "enorm")
        self._hidden_norm = Normalization(config, root_weights, mtp_prefix + "hnorm")
        self._input_proj = root_weights.build_linear(
            {mtp_prefix + "eh_proj": hidden_size}, 2 * hidden_size
        )
        self._norm = Normalization(
            config,
            root_weights,
            find_tensor_name(mtp_prefix + "shared_head_norm", str(config.output_norm)),
        )
        self.lm_head = root_weights.build_linear({head_name: vocab_size}, hidden_size)
        head_bytes = sum(matrix.nbytes for matrix in self.lm_head.matrices)
        # During conversion the tensors are placeholders, so `step_bytes` is zero.
        head_fraction = head_bytes / max(weights.step_bytes, 1)
        # The estimated time of one draft token, as a fraction of a decode step.
        self.step_time_fraction = head_fraction + (1 - head_fraction) / len(config.layer_indices)

    def __call__(
        self, token_ids: Array, previous_hidden_states: Array, context: ForwardContext
    ) -> Array:
        """Return normalized hidden states: the input of `lm_head` and of the next draft step."""
        hidden_size = previous_hidden_states.shape[1]
        concatenated_inputs = empty((len(token_ids), 2 * hidden_size), np.float32, token_ids.device)
        copy_array(
            self._embedding_norm(self._embedding_table.lookup_rows(token_ids)),
            concatenated_inputs[:, :hidden_size],
        )
        copy_array(self._hidden_norm(previous_hidden_states), concatenated_inputs[:, hidden_size:])
        x = self._input_proj(concatenated_inputs, context.lora_indices)
        for layer in self.layers:
            x = layer(x, context)
        return self._norm(x)
