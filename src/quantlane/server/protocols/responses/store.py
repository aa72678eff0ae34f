"""An in-memory LRU store of responses, bounded in bytes and scoped by API key."""

import threading
from typing import NamedTuple

from cachetools import LRUCache
from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from quantlane.server.errors import APIError
from quantlane.server.protocols.responses.items import InputItem, InputItems, ReferenceItem
from quantlane.server.validation import MAX_BODY_BYTES
from quantlane.text.chat.messages import Json

MAX_STORE_BYTES = 256 << 20
_ENTRY_OVERHEAD_BYTES = 1024  # the key, the object headers and the cache's bookkeeping
_ITEMS_ADAPTER: TypeAdapter[list[InputItem]] = TypeAdapter(InputItems)


class _Entry(NamedTuple):
    """Serialized JSON, whose size in memory is known."""

    response: bytes
    # The whole input, so that the entry stays valid when earlier responses are evicted.
    input_items: bytes
    output_items: dict[str, bytes]  # by item id, in the form of input items

    def count_bytes(self) -> int:
        payloads = self.response, self.input_items, *self.output_items.values()
        return sum(len(payload) + _ENTRY_OVERHEAD_BYTES for payload in payloads)


def build_item_id(id_prefix: str, response_id: str, output_index: int) -> str:
    """Return an item id that contains `response_id`, so that a reference needs no other index."""
    return f"{id_prefix}{response_id.removeprefix('resp_')}_{output_index}"


class ResponseStore:
    """Thread-safe. A response is visible only with the `scope` under which it was saved."""

    def __init__(self, max_bytes: int = MAX_STORE_BYTES) -> None:
        self._entries = LRUCache[tuple[bytes, str], _Entry](max_bytes, _Entry.count_bytes)
        self._lock = threading.Lock()

    def save_response(self, scope: bytes, input_items: list[InputItem], response: Json) -> bool:
        """Store `response` and return True, unless it is larger than the whole store."""
        # A call that the token limit cut off has no result, so it is not part of the history.
        history_items = [
            item
            for item in response["output"]
            if item["status"] == "completed" or "call_id" not in item
        ]
        output_items = {
            raw_item["id"]: to_json(item)
            for raw_item, item in zip(history_items, _ITEMS_ADAPTER.validate_python(history_items))
        }
        entry = _Entry(to_json(response), to_json(input_items), output_items)
        if entry.count_bytes() > self._entries.maxsize:
            return False
        with self._lock:
            self._entries[scope, response["id"]] = entry
        return True

    def get_response(self, scope: bytes, response_id: str) -> bytes | None:
        entry = self._get_entry(scope, response_id)
        return entry.response if entry else None

    def delete_response(self, scope: bytes, response_id: str) -> bool:
        with self._lock:
            return self._entries.pop((scope, response_id), None) is not None

    def resolve_items(
        self,
        scope: bytes,
        previous_response_id: str | None,
        items: list[InputItem],
        max_bytes: int = MAX_BODY_BYTES,
    ) -> list[InputItem]:
        """Return the history of `previous_response_id`, then `items` with references replaced."""
        history_json = b"[]"
        payloads: list[bytes] = []
        if previous_response_id:
            if not (entry := self._get_entry(scope, previous_response_id)):
                raise APIError(
                    400,
                    f"response {previous_response_id[:100]!r} was not found; "
                    "send the whole conversation",
                    "previous_response_id",
                    "previous_response_not_found",
                )
            history_json = entry.input_items
            payloads += entry.output_items.values()
        elif not any(isinstance(item, ReferenceItem) for item in items):
            return items
        payloads += (self._serialize_item(scope, item) for item in items)
        if (total_bytes := len(history_json) + sum(map(len, payloads))) > max_bytes:
            raise APIError(
                413,
                f"the input and its stored history have {total_bytes:,} bytes, "
                f"expected at most {max_bytes >> 20} MiB",
            )
        return _ITEMS_ADAPTER.validate_python([*from_json(history_json), *map(from_json, payloads)])

    def _serialize_item(self, scope: bytes, item: InputItem) -> bytes:
        if not isinstance(item, ReferenceItem):
            return to_json(item)
        response_id = "resp_" + item.id.partition("_")[2].partition("_")[0]
        entry = self._get_entry(scope, response_id)
        if not entry or item.id not in entry.output_items:
            message = f"the item_reference {item.id[:100]!r} was not found; send the item itself"
            raise APIError(400, message, "input")
        return entry.output_items[item.id]

    def _get_entry(self, scope: bytes, response_id: str) -> _Entry | None:
        with self._lock:
            return self._entries.get((scope, response_id))
