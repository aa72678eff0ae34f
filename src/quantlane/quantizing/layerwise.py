"""Runs a model layer by layer over many sequences, exposing the inputs of each matmul.

Only the embeddings, the current layer and the hidden states are in memory.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, asarray, copy_array, empty, zeros
from quantlane.devices import Device
from quantlane.errors import FormatError
from quantlane.files import GGUFFile, TensorInfo
from quantlane.models.families import plan_model
from quantlane.models.forward_context import ForwardContext, ModelStateSpec, StateStorage
from quantlane.models.layers import Layer
from quantlane.models.weights.matrices import ConvertedMatrix, FusedLinear, LazyMatrix
from quantlane.ops.attention import PAGE_SIZE
from quantlane.ops.batch import Batch
from quantlane.ops.fused import Projection
from quantlane.ops.matmul.problem import Prologue
from quantlane.ops.matmul.routing import PerHeadRouting, Routing, TopKRouting
from quantlane.ops.offload.host_matmul import apply_norm

EMBEDDING_NAME = "token_embd.weight"
# Called with the GGUF names of the tensors that share an input, and with the input rows after any
# norm: one array per expert or head, or a single array for a dense matrix.
InputObserver = Callable[[tuple[str, ...], Sequence[np.ndarray]], None]
WeightOverrides = Mapping[str, QuantizedTensor]  # replacement weights by GGUF tensor name


class LayerActivations(NamedTuple):
    """The hidden states and forward context of one sequence between two layers."""

    hidden: Array
    forward_context: ForwardContext


class LayerwiseModel:
    """A model run one layer at a time, on sequences of up to `context_length` tokens.

    Call `run_layer` on every sequence for each layer that `iter_layers` yields.
    """

    def __init__(self, file: GGUFFile, device: Device, context_length: int) -> None:
        self.file = file
        self.device = device
        self.decoder, weights = plan_model(file, device)
        if not self.decoder.is_causal:
            raise FormatError(f"{file.path} is an encoder, expected a causal language model")
        self.head_name = "output.weight" if weights.has_tensor("output.weight") else EMBEDDING_NAME
        self._loaded_tensors: dict[object, QuantizedTensor] = {}
        self._observer: InputObserver | None = None
        self._weight_overrides: WeightOverrides = {}
        self._router_logits: dict[FusedLinear, Array] = {}
        self._reuse_routing = False
        self._state_spec = ModelStateSpec(self.decoder.needs, context_length)
        self._rope_caches = self._state_spec.build_rope_caches([device])
        self._has_shared_kv_layers = bool(getattr(weights.config, "num_kv_shared_layers", 0))
        for linear in weights.linears:
            linear.projection_provider = partial(self._build_projection, linear)
        embedding_tables = [
            matrix
            for matrix in weights.matrices
            if not matrix.is_matmul_weight or matrix.name == EMBEDDING_NAME
        ]
        weights.placement.load_matrices(embedding_tables, file)
        self._embedding = next(table for table in embedding_tables if table.name == EMBEDDING_NAME)

    def embed_tokens(
        self, tokens: np.ndarray, embedding: QuantizedTensor | None = None
    ) -> LayerActivations:
        """Return the first layer's input for a sequence of at least two `tokens`."""
        forward_context = self._build_forward_context(Batch.of([(len(tokens), 0, 0)], self.device))
        if ngrams := self.decoder.ngram_table:
            ngram_embeddings = ngrams.lookup_embeddings([], tokens.tolist())
            forward_context = forward_context._replace(
                per_layer_inputs=asarray(ngram_embeddings, self.device)
            )
        self._observer = None
        self._weight_overrides = {}
        original_embedding = self._embedding.tensor
        self._embedding.tensor = embedding or original_embedding
        activations = LayerActivations(
            *self.decoder.embed_tokens(asarray(tokens, self.device), forward_context)
        )
        self._embedding.tensor = original_embedding
        return activations

    def iter_layers(self) -> Iterator[Layer]:
        """Yield the attention and feed-forward layers. Weights load lazily and are freed after."""
        for layer in self.decoder.layers:
            yield layer
            self._loaded_tensors.clear()
            self._router_logits.clear()

    def run_layer(
        self,
        layer: Layer,
        activations: LayerActivations,
        observer: InputObserver | None = None,
        weight_overrides: WeightOverrides | None = None,
        reuse_routing: bool = False,
    ) -> LayerActivations:
        """Return the output of `layer`, without modifying `activations`.

        With `reuse_routing`, reuse the router logits of the last call with `reuse_routing=False`.
        """
        self._observer = observer
        self._weight_overrides = weight_overrides or {}
        self._reuse_routing = reuse_routing
        input_context = activations.forward_context
        forward_context = self._build_forward_context(input_context.batch, layer.needs.layer_index)
        forward_context = forward_context._replace(per_layer_inputs=input_context.per_layer_inputs)
        if self._has_shared_kv_layers:
            kv_caches = input_context.kv_caches | forward_context.kv_caches
            forward_context = forward_context._replace(kv_caches=kv_caches)
        hidden = empty(activations.hidden.shape, np.float32, self.device)
        copy_array(activations.hidden, hidden)
        return LayerActivations(
            layer(hidden, forward_context),
            forward_context if self._has_shared_kv_layers else activations.forward_context,
        )

    def compute_head_inputs(self, activations: LayerActivations) -> np.ndarray:
        norm = self.decoder.norm
        return np.asarray(norm(activations.hidden) if norm else activations.hidden)

    def compute_logits(
        self, activations: LayerActivations, weight_overrides: WeightOverrides | None = None
    ) -> np.ndarray:
        self._observer = None
        self._weight_overrides = weight_overrides or {}
        return np.asarray(self.decoder.compute_logits(activations.hidden, lora_indices=None))

    def _build_forward_context(
        self, batch: Batch, layer_index: int | None = None
    ) -> ForwardContext:
        """Build a context with empty state for one layer: keys `layer_index` and `~layer_index`."""
        state_keys = () if layer_index is None else (layer_index, ~layer_index)
        page_count = math.ceil(len(batch.token_to_sequence) / PAGE_SIZE)
        kv_pages = {
            key: empty((page_count, kv_head_count, layout.word_count), np.uint32, self.device)
            for key, (kv_head_count, layout, _) in self._state_spec.cache_layouts.items()
            if key in state_keys
        }
        recurrent_states = {
            key: zeros((1, *shape), np.float32, self.device)
            for key, shape in self._state_spec.recurrent_state_shapes.items()
            if key in state_keys
        }
        storage = StateStorage(self._rope_caches, kv_pages, recurrent_states)
        page_table = asarray(np.arange(page_count, dtype=np.int32)[:, None], self.device)
        page_tables = [page_table] * len(self._state_spec.window_sizes)
        return ForwardContext.from_storage(
            self._state_spec, batch, page_tables, storage, lora_indices=None
        )

    def _build_projection(self, linear: FusedLinear) -> Projection:
        if isinstance(first_matrix := linear.matrices[0], ConvertedMatrix):
            # A converted matrix has a different layout from the stored tensor: skip the observer.
            return linear.make_projection([self._load_matrix(first_matrix, first_matrix)])
        projection = linear.make_projection(
            [self._get_tensor(tensor_info) for tensor_info in linear.tensor_infos]
        )
        names = tuple(tensor_info.name for tensor_info in linear.tensor_infos)
        return projection._replace(
            input_observer=self._observer and partial(_notify_observer, self._observer, names),
            logits_hook=partial(self._resolve_router_logits, linear),
        )

    def _resolve_router_logits(self, router: FusedLinear, logits: Array) -> Array:
        if not self._reuse_routing:
            self._router_logits[router] = logits
        return self._router_logits[router]

    def _get_tensor(self, tensor_info: TensorInfo) -> QuantizedTensor:
        resident_tensors = {EMBEDDING_NAME: self._embedding.tensor, **self._weight_overrides}
        return resident_tensors.get(tensor_info.name) or self._load_matrix(
            tensor_info.name, LazyMatrix([tensor_info], self.device)
        )

    def _load_matrix(self, key: object, matrix: LazyMatrix) -> QuantizedTensor:
        if key not in self._loaded_tensors:
            self.decoder.placement.load_matrices([matrix], self.file)
            self._loaded_tensors[key] = matrix.tensor
            del matrix.tensor
        return self._loaded_tensors[key]


def _notify_observer(
    observer: InputObserver, names: tuple[str, ...], prologue: Prologue, routing: Routing
) -> None:
    x = np.asarray(apply_norm(prologue))
    if isinstance(routing, TopKRouting):
        expert_ids = np.asarray(routing.ids)
        inputs_by_matrix = [
            x[np.flatnonzero(expert_ids == expert_index) // routing.repeat_count]
            for expert_index in range(routing.matrix_count)
        ]
    elif isinstance(routing, PerHeadRouting):
        inputs_by_matrix = [
            x[head_index :: routing.head_count] for head_index in range(routing.head_count)
        ]
    else:
        inputs_by_matrix = [x]
    observer(names, inputs_by_matrix)
