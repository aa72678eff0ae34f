"""Assigns KV pages to requests, and finds their cached prefixes. This module touches no device.

There is one pool of KV pages for each attention window size. The last pool holds *states*: a
sequence's last hidden state and its recurrent states. A state cannot be rewound, so a cached state,
a *snapshot*, serves only the exact sequence length at which it was saved.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quantlane.engine.interface import PageCopy
from quantlane.engine.kv_cache.page_pool import PageKey, PagePool
from quantlane.engine.request import Request
from quantlane.ops.attention import PAGE_SIZE
from quantlane.ops.sequence_state import ZERO_FILL_INDEX

STATE_POOL_INDEX = -1
_TOKEN_BYTES = array("i").itemsize
_MIN_SNAPSHOT_DISTANCE = 32  # tokens


class _PageMatch(NamedTuple):
    """The cached page that matches the most leading tokens of one page of a request."""

    token_count: int
    page_id: int


@dataclass
class RequestCacheState:
    """The pages and the state entry of a running request."""

    request: Request
    computed_token_count: int = 0
    state_index: int = 0
    backup_state_index: int | None = None  # holds the recurrent states from before a draft
    # For each KV pool: the page ids by `position // PAGE_SIZE`, and the index of the first page
    # within the window. Earlier pages have been released.
    page_tables: list["array[int]"] = field(default_factory=list)
    first_visible_pages: list[int] = field(default_factory=list)
    # The prefix cache entries that this request added, by pool and page id.
    added_keys: dict[tuple[PagePool, int], PageKey] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Keys and values depend on the LoRA adapter, so it seeds the hash chain.
        self._prefix_hashes = [b"%d" % self.request.lora_id]

    def get_page_key(self, page_index: int, sequence_length: int) -> PageKey:
        """Return the key of a page, at the time when the sequence has `sequence_length` tokens."""
        hashes = self._prefix_hashes
        while len(hashes) <= page_index:
            previous_key = self.get_page_key(len(hashes) - 1, page_index * PAGE_SIZE)
            hashes.append(hashlib.blake2b(b"".join(previous_key), digest_size=20).digest())
        page_start = page_index * PAGE_SIZE
        tokens = self.request.tokens[page_start : min(page_start + PAGE_SIZE, sequence_length)]
        return PageKey(hashes[page_index], tokens.tobytes())

    def get_snapshot_key(self, sequence_length: int) -> PageKey:
        return self.get_page_key(sequence_length // PAGE_SIZE, sequence_length)


class KVCacheManager:
    def __init__(
        self, pools: Sequence[PagePool], window_sizes: Sequence[int], is_recurrent: bool
    ) -> None:
        """`pools` has a KV pool for each of `window_sizes`, followed by the state pool."""
        self.pools = pools
        self.kv_pools = pools[:STATE_POOL_INDEX]
        self.is_recurrent = is_recurrent
        self._state_pool = pools[STATE_POOL_INDEX]
        self._window_sizes = window_sizes
        self._page_copies: list[PageCopy] = []

    @property
    def pool_sizes(self) -> list[int]:
        return [pool.page_count for pool in self.pools]

    def pop_page_copies(self) -> list[PageCopy]:
        """Return the copies that must precede the next step, in order."""
        page_copies = self._page_copies
        self._page_copies = []
        return page_copies

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.reset_prefix_cache()

    def clear(self, pool_sizes: Sequence[int]) -> None:
        """Reset the pools to `pool_sizes` pages, all of which are free."""
        self._page_copies = []
        for pool, page_count in zip(self.pools, pool_sizes):
            pool.clear(page_count)

    def allocate_request(
        self, request: Request, token_budget: int, headroom_page_count: int
    ) -> RequestCacheState | None:
        """Reuse the request's longest cached prefix, and allocate pages for its first chunk.

        Return None unless that leaves `headroom_page_count` pages in each KV pool.
        """
        cache_state = RequestCacheState(request)
        matches = [self._match_pages(pool, cache_state) for pool in self.kv_pools]
        cached_length, snapshot_index = self._find_longest_prefix(cache_state, matches)
        if self.is_recurrent and matches and request.reusable_token_count:
            _add_branch_snapshot(request, matches[-1], cached_length)
        full_page_count = cached_length // PAGE_SIZE
        end_positions = []
        for pool, window_size, pool_matches in zip(self.kv_pools, self._window_sizes, matches):
            first_page = _get_first_visible_page(cached_length, window_size)
            shared_matches = pool_matches[first_page:full_page_count]
            shared_pages = [pool.increment_ref(match.page_id) for match in shared_matches]
            cache_state.page_tables.append(array("i", [0] * first_page + shared_pages))
            cache_state.first_visible_pages.append(first_page)
            chunk_end = max(cached_length + token_budget, window_size)
            end_positions.append(min(len(request.tokens), chunk_end))

        page_counts = [
            _count_pages(end_position) - full_page_count + headroom_page_count
            for end_position in end_positions
        ]
        if not all(map(PagePool.ensure_capacity, self.pools, [*page_counts, 1])):
            self._release_pages(cache_state)
            return None

        if cached_length % PAGE_SIZE:
            self._reuse_partial_pages(cache_state, matches, cached_length)
        if snapshot_index is None:
            cache_state.state_index = self._allocate_reserved_page(STATE_POOL_INDEX)
            self._copy_page(STATE_POOL_INDEX, ZERO_FILL_INDEX, cache_state.state_index)
        else:
            cache_state.state_index = self._get_writable_page(STATE_POOL_INDEX, snapshot_index)
        cache_state.computed_token_count = cached_length
        for pool_index, end_position in enumerate(end_positions):
            self._extend_page_table(cache_state, pool_index, end_position)
        return cache_state

    def allocate_slots(self, cache_state: RequestCacheState, token_count: int) -> bool:
        """Reserve KV slots for `token_count` more tokens. Return False if no page is free."""
        sequence_length = cache_state.computed_token_count + token_count
        return all(
            self._extend_page_table(cache_state, pool_index, sequence_length)
            for pool_index in range(len(self.kv_pools))
        )

    def allocate_draft_slots(self, cache_state: RequestCacheState, token_count: int) -> bool:
        """Like `allocate_slots`, and also back up a recurrent state, in case of a rejection."""
        if not self.allocate_slots(cache_state, token_count):
            return False
        if self.is_recurrent:
            backup_index = cache_state.backup_state_index = self._state_pool.allocate_page()
            if backup_index is None:
                return False
            self._copy_page(STATE_POOL_INDEX, cache_state.state_index, backup_index)
        return True

    def commit_tokens(self, cache_state: RequestCacheState, token_count: int) -> None:
        """Count `token_count` more tokens as computed, and cache the pages that they fill."""
        previous_length = cache_state.computed_token_count
        sequence_length = cache_state.computed_token_count = previous_length + token_count
        needs_snapshot = token_count and sequence_length in cache_state.request.snapshot_positions
        # A page's last token may still be in flight, so decode caches the page one step later.
        if token_count > 1 or needs_snapshot or sequence_length % PAGE_SIZE == 1:
            self._cache_pages(cache_state, max(previous_length - 1, 0) // PAGE_SIZE)
        if needs_snapshot:
            self._save_snapshot(cache_state)
        for pool_index in range(len(self.kv_pools)):
            self._release_pages_outside_window(cache_state, pool_index)

    def commit_draft(
        self, cache_state: RequestCacheState, token_count: int, accepted_count: int
    ) -> None:
        """Commit `accepted_count` of a step's `token_count` tokens.

        After a rejection, a recurrent state is restored from its backup, and no token is committed.
        """
        if (unused_index := cache_state.backup_state_index) is not None:
            if accepted_count < token_count:
                cache_state.state_index, unused_index = unused_index, cache_state.state_index
                accepted_count = 0
            self._state_pool.release_page(unused_index)
            cache_state.backup_state_index = None
        self.commit_tokens(cache_state, accepted_count)

    def free_request(self, cache_state: RequestCacheState, should_cache: bool = True) -> None:
        if should_cache:
            self._cache_pages(cache_state, 0)
            sequence_length = cache_state.computed_token_count
            if self.is_recurrent and 0 < sequence_length <= len(cache_state.request.tokens):
                snapshot_key = cache_state.get_snapshot_key(sequence_length)
                self._state_pool.cache_page(cache_state.state_index, snapshot_key)
        self._state_pool.release_page(cache_state.state_index)
        self._release_pages(cache_state)

    def invalidate_request(self, cache_state: RequestCacheState) -> None:
        """Remove the prefix cache entries that this request added (`cache_state.added_keys`)."""
        for (pool, page_id), page_key in cache_state.added_keys.items():
            pool.invalidate_page(page_id, page_key)

    def _match_pages(self, pool: PagePool, cache_state: RequestCacheState) -> list[_PageMatch]:
        reusable_length = cache_state.request.reusable_token_count
        matches = []
        for page_index in range(_count_pages(reusable_length)):
            page_key = cache_state.get_page_key(page_index, reusable_length)
            matched_bytes, page_id = pool.find_longest_match(page_key)
            matches.append(_PageMatch(matched_bytes // _TOKEN_BYTES, page_id))
        return matches

    def _find_longest_prefix(
        self, cache_state: RequestCacheState, matches: list[list[_PageMatch]]
    ) -> tuple[int, int | None]:
        """Return the length of the longest usable prefix, and its snapshot index or None."""
        request = cache_state.request
        reusable_length = request.reusable_token_count
        if not reusable_length:
            return 0, None
        incomplete_pages_by_pool = [
            [i for i, match in enumerate(pool_matches) if match.token_count < PAGE_SIZE]
            for pool_matches in matches
        ]

        def has_visible_pages(length: int) -> bool:
            return not any(
                _get_first_visible_page(length, window_size) <= page_index < length // PAGE_SIZE
                for window_size, page_indices in zip(self._window_sizes, incomplete_pages_by_pool)
                for page_index in page_indices
            )

        for page_index in reversed(range(reusable_length // PAGE_SIZE + 1)):
            page_start = page_index * PAGE_SIZE
            match_lengths = [
                pool_matches[page_index].token_count if page_start < reusable_length else 0
                for pool_matches in matches
            ]
            max_length = page_start + min(
                *match_lengths, reusable_length - page_start, PAGE_SIZE - 1
            )
            prefix_hash = cache_state.get_page_key(page_index, reusable_length).prefix_hash
            if self.is_recurrent and not self._state_pool.has_prefix(prefix_hash):
                continue
            for length in filter(has_visible_pages, range(max_length, page_start - 1, -1)):
                # A whole prompt needs its last hidden state. Without partial page reuse, only a
                # snapshot proves that an earlier prompt ended within the page.
                needs_snapshot = (
                    self.is_recurrent
                    or length == len(request.tokens)
                    or (length > page_start and not request.params.partial_page_reuse)
                )
                if not needs_snapshot:
                    return length, None
                snapshot_index = self._state_pool.find_page(cache_state.get_snapshot_key(length))
                if snapshot_index is not None:
                    return length, snapshot_index
        return 0, None

    def _reuse_partial_pages(
        self, cache_state: RequestCacheState, matches: list[list[_PageMatch]], cached_length: int
    ) -> None:
        """Append a writable version of the page in which the cached prefix ends."""
        page_index = cached_length // PAGE_SIZE
        page_key = cache_state.get_page_key(page_index, cached_length)
        for pool_index, (pool, pool_matches) in enumerate(zip(self.kv_pools, matches)):
            page_id = pool_matches[page_index].page_id
            may_truncate = cache_state.request.is_draft and page_id not in pool.ref_counts
            if may_truncate and pool.find_page(page_key) is None:
                pool.cache_page(page_id, page_key)
            writable_page = self._get_writable_page(pool_index, page_id, page_key)
            cache_state.page_tables[pool_index].append(writable_page)

    def _get_writable_page(
        self, pool_index: int, source_page: int, page_key: PageKey | None = None
    ) -> int:
        """Copy on write: return `source_page` if writing overwrites no cached token, or a copy."""
        pool = self.pools[pool_index]
        if source_page not in pool.ref_counts and pool.page_keys[source_page] == page_key:
            return pool.increment_ref(source_page)
        # Mark `source_page` most recently used. If allocation still evicts it, no copy is needed.
        pool.release_page(pool.increment_ref(source_page))
        target_page = self._allocate_reserved_page(pool_index)
        if target_page != source_page:
            self._copy_page(pool_index, source_page, target_page)
        return target_page

    def _allocate_reserved_page(self, pool_index: int) -> int:
        page_id = self.pools[pool_index].allocate_page()
        assert page_id is not None, f"pool {pool_index} has no free page after ensure_capacity"
        return page_id

    def _copy_page(self, pool_index: int, source_page: int, target_page: int) -> None:
        self._page_copies.append(PageCopy(pool_index, source_page, target_page))

    def _extend_page_table(
        self, cache_state: RequestCacheState, pool_index: int, sequence_length: int
    ) -> bool:
        page_table = cache_state.page_tables[pool_index]
        while len(page_table) * PAGE_SIZE < sequence_length:
            if (page_id := self.pools[pool_index].allocate_page()) is None:
                return False
            page_table.append(page_id)
        return True

    def _cache_pages(
        self, cache_state: RequestCacheState, start_page: int, end_page: int | None = None
    ) -> None:
        """Add a range of the request's pages to the prefix cache of each KV pool."""
        sequence_length = min(cache_state.computed_token_count, len(cache_state.request.tokens))
        end_page = end_page or _count_pages(sequence_length)
        for pool, page_table, first_page in zip(
            self.kv_pools, cache_state.page_tables, cache_state.first_visible_pages
        ):
            for page_index in range(max(start_page, first_page), end_page):
                page_key = cache_state.get_page_key(page_index, sequence_length)
                if pool.cache_page(page_table[page_index], page_key):
                    cache_state.added_keys[pool, page_table[page_index]] = page_key

    def _save_snapshot(self, cache_state: RequestCacheState) -> None:
        snapshot_key = cache_state.get_snapshot_key(cache_state.computed_token_count)
        if self._state_pool.find_page(snapshot_key) is not None:
            return
        if (snapshot_index := self._state_pool.allocate_page()) is not None:
            self._copy_page(STATE_POOL_INDEX, cache_state.state_index, snapshot_index)
            self._state_pool.cache_page(snapshot_index, snapshot_key)
            cache_state.added_keys[self._state_pool, snapshot_index] = snapshot_key
            self._state_pool.release_page(snapshot_index)

    def _release_pages_outside_window(
        self, cache_state: RequestCacheState, pool_index: int
    ) -> None:
        window_size = self._window_sizes[pool_index]
        first_page = _get_first_visible_page(cache_state.computed_token_count, window_size)
        for page_index in range(cache_state.first_visible_pages[pool_index], first_page):
            self._cache_pages(cache_state, page_index, page_index + 1)
            is_needed_by_snapshot = any(
                _get_first_visible_page(position, window_size)
                <= page_index
                < _count_pages(position)
                for position in cache_state.request.snapshot_positions
            )
            page_id = cache_state.page_tables[pool_index][page_index]
            self.pools[pool_index].release_page(page_id, should_cache=is_needed_by_snapshot)
            cache_state.first_visible_pages[pool_index] = page_index + 1

    def _release_pages(self, cache_state: RequestCacheState) -> None:
        for pool, page_table, first_page in zip(
            self.kv_pools, cache_state.page_tables, cache_state.first_visible_pages
        ):
            # In reverse, so that eviction shortens a cached sequence from its end.
            for page_id in reversed(page_table[first_page:]):
                pool.release_page(page_id)


def _add_branch_snapshot(request: Request, matches: list[_PageMatch], cached_length: int) -> None:
    """Add a snapshot position where the prompt diverges from a cached prompt, for later reuse."""
    branch_position = 0
    for match in matches:
        branch_position += match.token_count
        if match.token_count < PAGE_SIZE:
            break
    branch_position = request.limit_shared_length(branch_position)
    if branch_position >= cached_length + _MIN_SNAPSHOT_DISTANCE:
        request.snapshot_positions.add(branch_position)


def _count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


def _get_first_visible_page(position: int, window_size: int) -> int:
    """Return the index of the first page that the token at `position` attends to."""
    return max(position + 1 - window_size, 0) // PAGE_SIZE
