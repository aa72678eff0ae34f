"""Device placement: the device that runs each layer, and the storage location of each matrix."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quantlane.arrays import QuantizedTensor
from quantlane.arrays.streaming import StagingBuffers, StreamedTensor
from quantlane.devices import Device, get_device
from quantlane.files import GGUFFile, TensorInfo
from quantlane.models.weights.matrices import DiskEmbeddingTable, LazyMatrix
from quantlane.ops.offload.disk_experts import DiskExperts, ExpertCache

DISK = "disk"
_LAYER_PATTERN = re.compile(r"blk\.(\d{1,9})\.")


def parse_layer_index(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER_PATTERN.match(name)) else None


@dataclass(frozen=True)
class Placement:
    """An assignment of layers to devices, with the names of the offloaded matrices.

    Weights outside the layers, such as the embedding and the LM head, are on the first device.
    """

    devices: tuple[Device, ...]
    host_device: Device
    layer_boundaries: tuple[int, ...] = ()  # each device's end layer index, with several devices
    cpu_offloaded: frozenset[str] = frozenset()  # stored in host memory, for a layer on a GPU
    streamed: frozenset[str] = frozenset()  # CPU-offloaded, and copied to the GPU for prefill
    disk_offloaded: frozenset[str] = frozenset()  # read from the file on demand
    # The fraction of the disk-offloaded experts that is cached, in addition to one layer's experts.
    expert_cache_fraction: float = 0.0

    @staticmethod
    def from_devices(*devices: str | Device) -> "Placement":
        """Return the initial placement, in which all weights are on the first device."""
        return Placement(tuple(map(get_device, devices)), get_device("cpu"))

    @property
    def active_devices(self) -> list[Device]:
        needs_host = len(self.devices) > 1 or bool(self.cpu_offloaded)
        return list(dict.fromkeys([*self.devices, *[self.host_device] * needs_host]))

    def get_layer_device(self, layer_index: int | None) -> Device:
        """Return the device of a layer. A second state's key `~i` maps to the device of layer i.

        MTP layers, whose indices follow the last layer's, run on the first device.
        """
        if layer_index is None:
            return self.devices[0]
        stage_index = bisect_right(self.layer_boundaries, max(layer_index, ~layer_index))
        return self.devices[stage_index % len(self.devices)]

    def get_storage_device(self, matrix: LazyMatrix) -> Device:
        return self.host_device if matrix.name in self.cpu_offloaded else matrix.device

    def is_disk_offloaded(self, matrix: LazyMatrix) -> bool:
        return matrix.name in self.disk_offloaded or isinstance(matrix, DiskEmbeddingTable)

    def count_bytes_by_location(
        self, tensors: Iterable[TensorInfo], matrices: Sequence[LazyMatrix]
    ) -> Counter[str]:
        """Return the weight bytes by device name, and under "disk" those that stay in the file."""
        locations: dict[str, str] = {}
        for matrix in matrices:
            is_on_disk = self.is_disk_offloaded(matrix)
            location = DISK if is_on_disk else self.get_storage_device(matrix).name
            locations |= {info.name: location for info in matrix.tensor_infos}
        device_names = [device.name for device in self.active_devices]
        byte_counts = Counter(dict.fromkeys([*device_names, DISK], 0))
        for info in tensors:
            layer_device = self.get_layer_device(parse_layer_index(info.name))
            byte_counts[locations.get(info.name, layer_device.name)] += info.nbytes
        return +byte_counts

    def load_matrices(
        self,
        matrices: Sequence[LazyMatrix],
        file: GGUFFile,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """Load `matrices`, largest first, since repacking temporarily doubles a matrix's memory."""
        staging_buffers = self._create_staging_buffers(
            [matrix for matrix in matrices if matrix.name in self.streamed]
        )
        resident_matrices = [matrix for matrix in matrices if not self.is_disk_offloaded(matrix)]
        loaded_bytes = 0
        total_bytes = sum(matrix.nbytes for matrix in resident_matrices)
        for matrix in sorted(resident_matrices, key=lambda matrix: -matrix.nbytes):
            device = self.get_storage_device(matrix)
            if matrix.name in self.streamed:
                matrix.tensor = StreamedTensor(
                    staging_buffers[matrix.device], matrix.format, matrix.shape
                )
            else:
                matrix.tensor = QuantizedTensor.allocate_empty(matrix.format, matrix.shape, device)
            if not device.is_meta:
                matrix.load_data(file)
                for info in matrix.tensor_infos:
                    file.release(info.name)
                device.pool.trim(1.25 * matrix.nbytes)  # free the temporary upload buffers
            loaded_bytes += matrix.nbytes
            if on_progress:
                on_progress(loaded_bytes, total_bytes)
        self._map_from_disk([matrix for matrix in matrices if self.is_disk_offloaded(matrix)], file)

    def _create_staging_buffers(
        self, streamed_matrices: list[LazyMatrix]
    ) -> dict[Device, StagingBuffers]:
        return {
            gpu: StagingBuffers(
                gpu,
                self.host_device,
                [
                    (matrix.format, matrix.shape)
                    for matrix in streamed_matrices
                    if matrix.device is gpu
                ],
            )
            for gpu in {matrix.device for matrix in streamed_matrices}
        }

    def _map_from_disk(self, matrices: list[LazyMatrix], file: GGUFFile) -> None:
        layer_counts = Counter(
            (matrix.format, matrix.shape) for matrix in matrices if matrix.is_expert_weight
        )
        caches = {
            cache_key: ExpertCache(
                *cache_key, layer_count, self.expert_cache_fraction, self.host_device
            )
            for cache_key, layer_count in layer_counts.items()
        }
        for matrix in matrices:
            if matrix.is_expert_weight:
                cache = caches[matrix.format, matrix.shape]
                matrix.tensor = DiskExperts(cache, matrix.get_file_rows(file, self.host_device))
            else:
                matrix.map_from_disk(file, self.host_device)
