"""The page allocator and the prefix cache. They deal in page numbers, and never touch the KV itself."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Sequence

SCRATCH_PAGE = 0  # padding rows write to this page, so it is never allocated


class PagePool:
    """Tracks every page as free, held or cached. No request holds a cached page, but it is kept until it is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, SCRATCH_PAGE, -1))
        self.holders: dict[int, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def allocate(self) -> int:
        if not self.free:
            self._evict()
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self.cached.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self.key_of:
                self.cached[page] = None
            else:
                self.free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a page to other requests. Its KV must already be written."""
        if key not in self.page_of:
            self.page_of[key], self.key_of[page] = page, key

    def drop_cached(self) -> None:
        while self.cached:
            self._evict()

    def _evict(self) -> None:
        page, _ = self.cached.popitem(last=False)
        del self.page_of[self.key_of.pop(page)]
        self.free.append(page)


class WindowPages:
    """The pages of a drafter that has a sliding window. They have a pool of their own, with the target's keys.

    A request's table has an entry for each of the target's pages, but it holds only the pages that the drafter still
    needs. The entries before those are the scratch page.
    """

    def __init__(self, num_pages: int, page_size: int, context_tokens: int) -> None:
        self.pool, self.page_size, self.context_tokens = PagePool(num_pages), page_size, context_tokens

    def first_needed(self, length: int) -> int:
        """Return the index of the first page that can affect the drafts for a text of this length."""
        return max(0, length - 1 - self.context_tokens) // self.page_size

    def usable_hits(self, keys: Sequence[bytes], length: int) -> int:
        """Return how many of the target's cached pages, which have these keys, the request can start from.

        The drafter's KV is made from the target's features, so the target runs again wherever some of it is missing.
        """
        indices = range(self.first_needed(length), len(keys))
        return next((index for index in indices if keys[index] not in self.pool.page_of), len(keys))

    def share(self, table: array[int], keys: Sequence[bytes], length: int) -> None:
        """Start an empty table with the cached pages that `usable_hits` has found."""
        first = self.first_needed(length)
        table.extend([SCRATCH_PAGE] * first)
        for key in keys[first:]:
            table.append(self.pool.page_of[key])
            self.pool.share(table[-1])

    def extend(self, table: array[int], num_pages: int) -> None:
        """Extend the table to `num_pages`.

        A pool that is only as large as the target's can run out, if requests share a page of the target but not the
        drafter's page for it. The scratch page then stands in, which costs drafts and changes no output.
        """
        table.extend(
            self.pool.allocate() if self.pool.available else SCRATCH_PAGE for _ in range(len(table), num_pages)
        )

    def release(self, table: array[int], start: int, end: int) -> None:
        for index in range(start, end):
            if table[index] != SCRATCH_PAGE:
                self.pool.release(table[index])
                table[index] = SCRATCH_PAGE
