"""Pooling models: decoders with a pooler, and the BERT encoder, which has no LM head."""

from collections.abc import Sequence
from typing import ClassVar

from quantlane.arrays import Array, asarray
from quantlane.models.decoder import Decoder
from quantlane.models.family import Family
from quantlane.models.forward_context import ForwardContext
from quantlane.models.layers import Layer, Normalization
from quantlane.models.layers.pooler import Pooler, PoolingConfig
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops.pooling import add_position_embeddings


class PoolingFamily(Family, PoolingConfig):
    """A family whose files may be embedding models or rerankers."""

    # The tensors of the dense layers after pooling that llama.cpp can load.
    portable_dense_tensors: ClassVar[tuple[str, ...]] = ()
    # Ollama writes `normalize_embeddings`.
    ignored_keys: ClassVar[set[str]] = Family.ignored_keys | {"normalize_embeddings"}

    def build_model(self, weights: WeightLoader) -> Decoder:
        decoder = super().build_model(weights)
        decoder.pooler = Pooler(self, weights, Normalization(self, weights, "output_norm"))
        return decoder


class Encoder(Decoder):
    """A BERT encoder, with token type embeddings, and position embeddings unless it uses RoPE."""

    def __init__(
        self,
        config: PoolingConfig,
        weights: WeightLoader,
        layers: Sequence[Layer],
        token_type_count: int,
    ) -> None:
        def load_table(name: str, row_count: int) -> Array:
            table = weights.read_tensor(f"{name}.weight", row_count, self.hidden_size)
            return asarray(table, self.device)

        self._init_backbone(config, weights, layers)
        self._token_type_embeddings = load_table("token_types", token_type_count)
        self._position_embeddings = None
        if not config.uses_rope:
            self.max_context_length = config.max_position_embeddings
            self._position_embeddings = load_table("position_embd", self.max_context_length)
        self._norm = Normalization(config, weights, "token_embd_norm")
        self.pooler = Pooler(config, weights, None)

    def embed_tokens(
        self, token_ids: Array, context: ForwardContext
    ) -> tuple[Array, ForwardContext]:
        x = self._embedding_table.lookup_rows(token_ids)
        add_position_embeddings(
            x, context.batch, self._position_embeddings, self._token_type_embeddings
        )
        # [CLS] has an outlier hundreds of times larger than its other values, so int8 quantization
        # would round the rest of that block to zero.
        return self._norm(x), context._replace(full_precision_cls_rows=context.batch)
