"""The page allocator and the prefix cache. They deal in page numbers, and never touch the KV itself."""

from __future__ import annotations

from collections import OrderedDict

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
