"""The context of a forward pass, and the specs of the KV caches and recurrent states in it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from quantlane.arrays import Array
from quantlane.arrays.transfers import transfer
from quantlane.devices import Device
from quantlane.formats import get_format
from quantlane.models.rope import Rope
from quantlane.ops.attention import PAGE_SIZE, KVCache, PageLayout, RopeCache
from quantlane.ops.batch import Batch


class KVCacheSpec(NamedTuple):
    kv_head_count: int
    key_dim: int
    value_dim: int
    window_size: int  # the number of positions that a query attends to
    is_latent: bool = False
    is_raw_f32: bool = False  # f32 for every cache format, in a layout that the layer defines

    def get_page_layout(self, format: str) -> PageLayout:
        if self.is_raw_f32:
            return PageLayout(get_format("F32"), (self.key_dim, self.value_dim))
        return PageLayout.from_format(format, self.key_dim, self.value_dim, self.is_latent)


class RecurrentStateSpec(Protocol):
    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one sequence's f32 state, which is initialized to zero."""


class LayerStateSpec(NamedTuple):
    """The state that a layer reads from the `ForwardContext`, keyed by `layer_index`."""

    layer_index: int | None = None
    rope: Rope | None = None
    kv_cache: KVCacheSpec | None = None
    recurrent_state: RecurrentStateSpec | None = None


class StateStorage(NamedTuple):
    """The device arrays behind a `ForwardContext`. Layers that do not run may be absent."""

    rope_caches: dict[Device, dict[Rope, RopeCache]]
    kv_pages: Mapping[int | None, Array]  # by layer index: [page, KV head, word]
    recurrent_states: Mapping[int | None, Array]  # by layer index: [state index, ...]
    is_scratch: bool = False  # the batch holds whole sequences, and no later step reads the pages


class ForwardContext(NamedTuple):
    """The inputs of one forward pass, other than the token ids and the hidden states."""

    batch: Batch
    rope_caches_by_device: dict[Device, dict[Rope, RopeCache]]
    kv_caches: dict[int | None, KVCache]
    recurrent_states: Mapping[int | None, Array]  # [state index, ...]
    lora_indices: Array | None  # the LoRA adapter of each token, or None if no token has one
    per_layer_inputs: Array | None = None  # per-layer or n-gram embeddings of the batch's tokens
    last_token_only: bool = False  # only the output of each sequence's last token is read
    # The batch, if the first token ([CLS]) of each sequence needs exact matmul precision.
    full_precision_cls_rows: Batch | None = None

    @staticmethod
    def from_storage(
        state_spec: "ModelStateSpec",
        batch: Batch,
        page_tables: Sequence[Array],
        storage: StateStorage,
        *,
        lora_indices: Array | None,
    ) -> "ForwardContext":
        """Build the context of `batch`, with a page table for each of `state_spec.window_sizes`."""
        page_tables_by_window = dict(zip(state_spec.window_sizes, page_tables, strict=True))
        kv_caches = {}
        for layer_index, pages in storage.kv_pages.items():
            _, layout, window_size = state_spec.cache_layouts[layer_index]
            page_table = page_tables_by_window[window_size]
            kv_caches[layer_index] = KVCache(pages, page_table, layout, storage.is_scratch)
        return ForwardContext(
            batch, storage.rope_caches, kv_caches, storage.recurrent_states, lora_indices
        )

    @property
    def rope_caches(self) -> dict[Rope, RopeCache]:
        return self.rope_caches_by_device[self.batch.sequences.device]

    def to_device(self, device: Device) -> "ForwardContext":
        """Copy the step's inputs to `device`, and keep only the KV caches that are stored on it."""
        if device is self.batch.sequences.device:
            return self
        device_caches = {
            layer_index: cache
            for layer_index, cache in self.kv_caches.items()
            if cache.pages.device is device
        }
        arrays = [*self.batch[:3], *(cache.page_table for cache in device_caches.values())]
        arrays = [
            array for array in dict.fromkeys([*arrays, self.per_layer_inputs]) if array is not None
        ]
        device_arrays = dict(zip(arrays, transfer(device, *arrays)))
        batch = Batch._make([*map(device_arrays.get, self.batch[:3]), *self.batch[3:]])
        lora_indices = None if self.lora_indices is None else transfer(device, self.lora_indices)[0]
        return self._replace(
            batch=batch,
            lora_indices=lora_indices,
            kv_caches={
                layer_index: cache._replace(page_table=device_arrays[cache.page_table])
                for layer_index, cache in device_caches.items()
            },
            per_layer_inputs=device_arrays.get(self.per_layer_inputs),
            full_precision_cls_rows=self.full_precision_cls_rows and batch,
        )


class LayerCacheLayout(NamedTuple):
    kv_head_count: int
    layout: PageLayout
    window_size: int

    @property
    def page_bytes(self) -> int:
        return 4 * self.kv_head_count * self.layout.word_count


class ModelStateSpec:
    """The state shapes of all layers, for sequences of up to `context_length` tokens."""

    def __init__(
        self,
        layer_specs: Sequence[LayerStateSpec],
        context_length: int,
        cache_format: str = "F16",
        use_mtp: bool = False,
    ) -> None:
        self.use_mtp = use_mtp
        self.context_length = context_length
        self.ropes = {spec.rope for spec in layer_specs if spec.rope}
        self.recurrent_state_shapes = {
            spec.layer_index: spec.recurrent_state.state_shape
            for spec in layer_specs
            if spec.recurrent_state
        }
        self.cache_layouts: dict[int | None, LayerCacheLayout] = {}
        for layer_index, _, cache_spec, _ in layer_specs:
            if cache_spec is None:
                continue
            layout = cache_spec.get_page_layout(cache_format)
            self.cache_layouts[layer_index] = LayerCacheLayout(
                cache_spec.kv_head_count, layout, min(cache_spec.window_size, context_length)
            )
        # Layers with the same window size share a page table.
        self.window_sizes = sorted({cache.window_size for cache in self.cache_layouts.values()})

    def build_rope_caches(self, devices: Sequence[Device]) -> dict[Device, dict[Rope, RopeCache]]:
        return {
            device: {rope: rope.build_cache(self.context_length, device) for rope in self.ropes}
            for device in devices
        }

    @property
    def kv_bytes_per_token(self) -> int:
        """The KV cache bytes of a token that is still inside every sliding window."""
        return sum(cache.page_bytes for cache in self.cache_layouts.values()) // PAGE_SIZE

    @property
    def recurrent_state_bytes(self) -> int:
        """The bytes of one sequence's recurrent states, over all layers."""
        return sum(4 * math.prod(shape) for shape in self.recurrent_state_shapes.values())

    def get_layer_cache_bytes(self, layer_index: int) -> int:
        """Return the size of one layer's KV cache for a sequence of maximum length."""
        cache = self.cache_layouts.get(layer_index)
        return cache.page_bytes * cache.window_size // PAGE_SIZE if cache else 0

    def get_step_bytes(self, position: int) -> int:
        """Return the memory traffic of decoding at `position`: KV reads, state reads and writes."""
        scaled_kv_bytes = sum(
            cache.page_bytes * min(position, cache.window_size)
            for cache in self.cache_layouts.values()
        )
        return scaled_kv_bytes // PAGE_SIZE + 2 * self.recurrent_state_bytes

    @property
    def nbytes(self) -> int:
        """The approximate bytes of a maximum-length sequence, with a recurrent-state snapshot."""
        rope_bytes = sum(rope.get_cache_bytes(self.context_length) for rope in self.ropes)
        return self.get_step_bytes(self.context_length) + rope_bytes
