"""The memory that a model may allocate at run time, in addition to what loading allocated."""

from collections.abc import Mapping
from typing import NamedTuple

from quantlane.devices import Device


class MemoryBudget(NamedTuple):
    """Byte limits by device. A device without an entry is limited only by its free memory."""

    workspace_bytes: Mapping[Device, float]  # scratch of the generation graphs
    pooling_workspace_bytes: Mapping[Device, float]  # scratch of the embedding graphs
    cache_growth_bytes: Mapping[Device, float]  # growth of the KV cache

    @property
    def is_limited(self) -> bool:
        return bool(self.cache_growth_bytes)


UNLIMITED_BUDGET = MemoryBudget({}, {}, {})
