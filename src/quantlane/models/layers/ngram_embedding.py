"""Hashed n-gram embeddings. The table is too large to load, so it stays on disk.

The host looks up the rows for each step, and passes them as `ForwardContext.per_layer_inputs`.
"""

from collections.abc import Sequence

import numpy as np

from quantlane.arrays import Array
from quantlane.models.config.fields import count, int_list_field, kernel_size_field, optional_count
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.hyper_connection import HyperConnectionConfig, StreamNorm
from quantlane.models.layers.short_conv import ConvStateSpec, load_conv_filter
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import elementwise, hyper_connections
from quantlane.ops.short_conv import short_conv


class NgramConfig(HyperConnectionConfig):
    ngram_size = kernel_size_field("ple.ngram_size")
    heads_per_ngram = count("ple.heads_per_ngram")
    ple_conv_kernel_size = kernel_size_field("ple.conv_kernel")
    ngram_head_dim = count("embedding_length_per_layer_input")
    ngram_eos_token_id = optional_count("ple.eos_token_id")  # n-grams do not cross this token
    layer_multipliers = int_list_field("ple.layer_multipliers", is_uint64=True)
    head_offsets = int_list_field("ple.head_offsets", is_uint64=True)
    head_vocab_sizes = int_list_field("ple.head_vocab_sizes", is_uint64=True)
    ngram_row_count = 0  # the embedding table's row count, including any padding

    @property
    def ngram_head_count(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram


class NgramTable:
    def __init__(self, config: NgramConfig, weights: WeightLoader) -> None:
        if len(config.layer_multipliers) != config.ngram_size:
            raise config.make_error(
                "ple.layer_multipliers", f"must have ngram_size = {config.ngram_size} values"
            )
        offsets = config.head_offsets
        vocab_sizes = config.head_vocab_sizes
        if {len(offsets), len(vocab_sizes)} != {config.ngram_head_count} or not all(vocab_sizes):
            raise config.make_error(
                "ple.head_vocab_sizes",
                f"must list {config.ngram_head_count} positive sizes, "
                "one for each entry of ple.head_offsets",
            )
        row_count = max(
            config.ngram_row_count,
            *(int(offset) + int(vocab_size) for offset, vocab_size in zip(offsets, vocab_sizes)),
        )
        self._table = weights.register_disk_table(
            "per_layer_token_embd", row_count, config.ngram_head_dim
        )
        self._scale = weights.read_scale("per_layer_token_embd")
        self._multipliers = np.array(config.layer_multipliers)
        self._offsets = np.array(offsets)
        self._vocab_sizes = np.array(vocab_sizes)
        self._eos_token_id = config.ngram_eos_token_id
        self._heads_per_ngram = config.heads_per_ngram
        self.history_length = config.ngram_size - 1
        self.embedding_dim = config.ngram_head_count * config.ngram_head_dim

    def lookup_embeddings(
        self, previous_token_ids: Sequence[int], token_ids: Sequence[int]
    ) -> np.ndarray:
        """Return the embeddings of `token_ids`, with shape [token_count, embedding_dim].

        Only the last `history_length` entries of `previous_token_ids` affect the result.
        """
        padded_token_ids = np.array(
            [*[self._eos_token_id] * self.history_length, *previous_token_ids, *token_ids],
            np.uint64,
        )
        positions = np.arange(len(padded_token_ids) - len(token_ids), len(padded_token_ids))
        hashes = [padded_token_ids[positions] * self._multipliers[0]]
        crosses_eos = np.zeros(len(token_ids), bool)
        for lag, multiplier in enumerate(self._multipliers[1:], 1):
            crosses_eos |= padded_token_ids[positions - lag] == self._eos_token_id
            lagged_token_ids = np.where(
                crosses_eos, np.uint64(self._eos_token_id), padded_token_ids[positions - lag]
            )
            hashes.append(hashes[-1] ^ lagged_token_ids * multiplier)
        row_ids = np.repeat(np.stack(hashes[1:], 1), self._heads_per_ngram, 1) % self._vocab_sizes
        embeddings = self._table.read_rows(row_ids + self._offsets)
        embeddings *= self._scale
        return embeddings.reshape(len(token_ids), self.embedding_dim)


class NgramEmbedding:
    """Adds gated n-gram embeddings to the residual streams. Its state key is `~config.layer`."""

    def __init__(self, config: NgramConfig, weights: WeightLoader, embedding_dim: int) -> None:
        self.device = weights.device
        channel_count = config.hc_count * config.hidden_size
        kernel_size = config.ple_conv_kernel_size
        self._key_proj = weights.build_linear({"ple_key": channel_count}, embedding_dim)
        self._value_proj = weights.build_linear({"ple_value": config.hidden_size}, embedding_dim)
        self._key_norm = StreamNorm(config, weights, "ple_norm_key")
        self._query_norm = StreamNorm(config, weights, "ple_norm_query")
        self._conv_norm = StreamNorm(config, weights, "ple_norm_conv")
        self._conv_filter = load_conv_filter(
            weights, "ple_conv1d", channel_count, kernel_size, "silu"
        )
        # The convolution has a dilation of `ngram_size`.
        conv_state_spec = ConvStateSpec(((kernel_size - 1) * config.ngram_size, channel_count))
        self.needs = LayerStateSpec(~(config.layer or 0), recurrent_state=conv_state_spec)

    def __call__(self, x: Array, context: ForwardContext) -> Array:
        assert context.per_layer_inputs is not None
        keys = self._key_proj(context.per_layer_inputs, context.lora_indices)
        value = self._value_proj(context.per_layer_inputs, context.lora_indices)
        gated_values = hyper_connections.apply_similarity_gate(
            self._query_norm(x), self._key_norm(keys), value
        )
        conv_input = self._conv_norm(gated_values).reshape(len(x), -1)
        gated_values = gated_values.reshape(len(x), -1)
        residual = x.reshape(len(x), -1)
        conv_state = context.recurrent_states[self.needs.layer_index]
        residual_update = elementwise.add(
            gated_values, short_conv(conv_input, self._conv_filter, context.batch, conv_state)
        )
        return elementwise.add(residual, residual_update).reshape(*x.shape)
