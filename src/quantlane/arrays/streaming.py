"""Streamed weights: stored in host memory, and uploaded to a GPU for large enough batches."""

import math
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantlane.arrays.array import Array, create_contiguous_view, empty
from quantlane.arrays.packed import repack_weight
from quantlane.arrays.quantized import QuantizedTensor
from quantlane.devices import Buffer, Device
from quantlane.devices.buffers import SharedBlock, compute_contiguous_strides
from quantlane.devices.launches import UPLOAD_KERNEL, Launch
from quantlane.devices.multi_device_graph import MultiDeviceGraph
from quantlane.errors import DeviceError


class StagingBuffers:
    """Two GPU buffers for streamed weights: one for the upload, and one for the current matmul."""

    def __init__(
        self, gpu: Device, host: Device, tensor_specs: Iterable[tuple[str, Sequence[int]]]
    ) -> None:
        """Size the buffers for the largest of `tensor_specs`, which are (format, shape) pairs."""
        self.gpu = gpu
        self.host = host
        storage_sizes = [
            [
                math.prod(QuantizedTensor.storage_shape(*tensor_spec, device))
                for device in (host, gpu)
            ]
            for tensor_spec in tensor_specs
        ]
        upload_word_count, compute_word_count = map(max, zip(*storage_sizes))
        self.upload_buffer = empty((upload_word_count,), np.uint32, gpu, persistent=True)
        self.compute_buffer = empty((compute_word_count,), np.uint32, gpu, persistent=True)
        # Weight ndim -> minimum output row count at which streaming is faster than the CPU.
        self.break_even_tokens: dict[int, float] = {2: 0, 3: 0}


class StreamedTensor(QuantizedTensor):
    def __init__(self, staging: StagingBuffers, format: str, shape: Sequence[int]) -> None:
        """Allocate uninitialized host storage, pinned if possible."""
        host = staging.host
        storage_shape = self.storage_shape(format, shape, staging.host)
        self.staging = staging
        self._pinned_block = _try_allocate_pinned(staging.gpu, 4 * math.prod(storage_shape))
        if self._pinned_block is None:
            words = empty(storage_shape, np.uint32, host, persistent=True)
        else:
            words = create_contiguous_view(
                Buffer(host, self._pinned_block.host_block), np.dtype(np.uint32), storage_shape
            )
        super().__init__(words, format, shape)

    def stage_on_gpu(self) -> QuantizedTensor:
        """Record an upload in the active `MultiDeviceGraph`, and return the GPU tensor.

        The result is valid until the next tensor is staged.
        """
        gpu = self.staging.gpu
        graph = MultiDeviceGraph.get_active(self.staging.gpu)
        assert graph
        uploaded_words = _view_prefix(self.staging.upload_buffer, self.words.shape)
        if self._pinned_block is None:
            graph.add_host_callback(partial(uploaded_words.fill_from, self.words.to_numpy_view()))
        else:
            source = create_contiguous_view(
                Buffer(gpu, self._pinned_block), uploaded_words.dtype, uploaded_words.shape
            )
            graph.add_launch(
                gpu, Launch(UPLOAD_KERNEL, uploaded_words.nbytes, [source, uploaded_words], [])
            )
        storage_shape = self.storage_shape(self.format_key, self.shape, gpu)
        tensor = QuantizedTensor(
            _view_prefix(self.staging.compute_buffer, storage_shape), self.format_key, self.shape
        )
        gpu.launch(
            repack_weight,
            storage_shape[:2],
            self.packed._replace(words=uploaded_words),
            tensor.packed,
        )
        return tensor


def should_stream(weight: Any, output_row_count: int) -> bool:
    """Return whether to stream `weight` to the GPU for a matmul with `output_row_count` rows."""
    return (
        isinstance(weight, StreamedTensor)
        and output_row_count >= weight.staging.break_even_tokens[weight.ndim]
        and MultiDeviceGraph.get_active(weight.staging.gpu) is not None
    )


def _view_prefix(words: Array, shape: Sequence[int]) -> Array:
    return words.restride(shape, compute_contiguous_strides(shape))


def _try_allocate_pinned(gpu: Device, nbytes: int) -> SharedBlock | None:
    try:
        return gpu.shared_block(nbytes) if gpu.supports_shared_blocks else None
    except DeviceError:
        warnings.warn(
            f"{gpu} cannot pin all host weights, so prefill will be slower: allocating {nbytes:,} "
            "bytes of pinned memory failed",
            stacklevel=1,
        )
        return None
