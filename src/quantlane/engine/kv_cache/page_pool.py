"""A pool of reference-counted pages with an LRU prefix cache. This module touches no device."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple


class PageKey(NamedTuple):
    """The prefix cache key of a page."""

    prefix_hash: bytes  # the hash of all tokens before the page
    token_bytes: bytes  # the page's own tokens


class PagePool:
    """Each page is in use, cached or free. A free page keeps its key until it is allocated.

    Below `retention_target` pages, the pool grows instead of evicting a cached page. A larger pool
    grows while fewer than `retention_target / 2` pages are cached.
    """

    def __init__(
        self,
        page_count: int,
        retention_target: int,
        reserve_pages: Callable[[int], int],
        use_eager_growth: bool = False,
    ) -> None:
        """`reserve_pages(requested_count)` returns the pool size that memory allows.

        Growth invalidates the recorded graphs, so `use_eager_growth` grows in few, large steps.
        """
        self._retention_target = retention_target
        self._reserve_pages = reserve_pages
        self._use_eager_growth = use_eager_growth
        self.clear(page_count)

    def clear(self, page_count: int) -> None:
        """Reset the pool to `page_count` free pages."""
        self.page_count = page_count
        self.ref_counts: Counter[int] = Counter()
        self.cached_pages: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.free_pages = OrderedDict.fromkeys(range(page_count))
        self.page_keys: dict[int, PageKey] = {}
        # Sorted (token bytes, page id) pairs.
        self._pages_by_prefix: dict[bytes, list[tuple[bytes, int]]] = {}

    def reset_prefix_cache(self) -> None:
        self.page_keys.clear()
        self._pages_by_prefix.clear()
        self.free_pages |= self.cached_pages
        self.cached_pages.clear()

    def ensure_capacity(self, required_count: int) -> bool:
        """Grow if necessary, and return whether `required_count` pages can be allocated."""
        target = self._retention_target
        should_retain = self.page_count < target or 2 * len(self.cached_pages) < target
        if required_count > len(self.free_pages) and should_retain:
            page_count = 2 * self.page_count
            if self._use_eager_growth:
                page_count = max(4 * self.page_count, target // 4)
            self._grow_pool(min(page_count, len(self.ref_counts) + target))
        missing_count = required_count - len(self.free_pages) - len(self.cached_pages)
        if missing_count > 0:
            self._grow_pool(max(2 * self.page_count, self.page_count + missing_count))
        return required_count <= len(self.free_pages) + len(self.cached_pages)

    def allocate_page(self) -> int | None:
        """Return a free page, or else evict a cached page. Return None if all pages are in use."""
        if not self.ensure_capacity(1):
            return None
        page_id = next(iter(self.free_pages or self.cached_pages))
        self._evict_page(page_id)
        return self.increment_ref(page_id)

    def increment_ref(self, page_id: int) -> int:
        self.free_pages.pop(page_id, None)
        self.cached_pages.pop(page_id, None)
        self.ref_counts[page_id] += 1
        return page_id

    def release_page(self, page_id: int, should_cache: bool = True) -> None:
        self.ref_counts[page_id] -= 1
        if self.ref_counts[page_id]:
            return
        del self.ref_counts[page_id]
        if should_cache and page_id in self.page_keys:
            self.cached_pages[page_id] = None
        else:
            self.free_pages[page_id] = None

    def cache_page(self, page_id: int, page_key: PageKey) -> bool:
        """Index the page under `page_key`. Return False if some page already has that key."""
        if self.page_keys.get(page_id) == page_key:
            return False
        self._evict_page(page_id)
        if self.find_page(page_key) is not None:
            return False
        self.page_keys[page_id] = page_key
        siblings = self._pages_by_prefix.setdefault(page_key.prefix_hash, [])
        insort(siblings, (page_key.token_bytes, page_id))
        return True

    def invalidate_page(self, page_id: int, page_key: PageKey) -> None:
        """Remove the page from the prefix cache, unless it has been reused under another key."""
        if self.page_keys.get(page_id) == page_key:
            self._evict_page(page_id)
            if page_id in self.cached_pages:
                self.free_pages[page_id] = self.cached_pages.pop(page_id)

    def find_page(self, page_key: PageKey) -> int | None:
        for token_bytes, page_id in self._get_adjacent_entries(page_key):
            if token_bytes == page_key.token_bytes:
                return page_id
        return None

    def find_longest_match(self, page_key: PageKey) -> tuple[int, int]:
        """Return the longest match of the key's leading `token_bytes`, in bytes, and its page."""
        if (page_id := self.find_page(page_key)) is not None:
            return len(page_key.token_bytes), page_id
        matches = (
            (get_common_prefix_length(token_bytes, page_key.token_bytes), candidate_id)
            for token_bytes, candidate_id in self._get_adjacent_entries(page_key)
        )
        return max(matches, default=(0, 0))

    def has_prefix(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self._pages_by_prefix

    def _get_adjacent_entries(self, page_key: PageKey) -> list[tuple[bytes, int]]:
        """Return the entries adjacent to `page_key` in sort order; the longest match is there."""
        siblings = self._pages_by_prefix.get(page_key.prefix_hash, [])
        insertion_index = bisect_left(siblings, (page_key.token_bytes,))
        return siblings[max(insertion_index - 1, 0) : insertion_index + 1]

    def _evict_page(self, page_id: int) -> None:
        if page_key := self.page_keys.pop(page_id, None):
            siblings = self._pages_by_prefix[page_key.prefix_hash]
            del siblings[bisect_left(siblings, (page_key.token_bytes, page_id))]
            if not siblings:
                del self._pages_by_prefix[page_key.prefix_hash]

    def _grow_pool(self, requested_count: int) -> None:
        page_count = self._reserve_pages(requested_count)
        self.free_pages |= dict.fromkeys(range(self.page_count, page_count))
        self.page_count = page_count


def get_common_prefix_length(left: Iterable[int], right: Iterable[int]) -> int:
    prefix_length = 0
    for left_token, right_token in zip(left, right):
        if left_token != right_token:
            break
        prefix_length += 1
    return prefix_length
