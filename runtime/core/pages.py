"""Which KV pages are in use, which are free, and which free ones still hold a prefix worth finding again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def owner_key(*names: object) -> bytes:
    """Return the key that a sequence's first page follows. Each combination of names has its own."""
    return hashlib.blake2b(ascii(names).encode(), digest_size=20, person=b"owner").digest()


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. The hash is cryptographic: prompts are untrusted."""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    """Counts references to pages. A page is in exactly one state: in use, cached and idle, or blank."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank = list(reversed(range(num_pages)))  # a stack, so that untouched memory stays untouched
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._references)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        """The cached page with this key."""
        return self._page_by_key.get(key)

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        """Whether `allocate` would succeed."""
        return count + sum(page in self._idle for page in shared) <= self.num_free

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Take the `shared` cached pages and `count` pages to write to, evicting idle ones if need be."""
        for page in shared:
            self._idle.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1
        fresh = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self._references.update(dict.fromkeys(fresh, 1))
        return [*shared, *fresh]

    def publish(self, page: int, key: bytes) -> None:
        """Offer a page that is full, and so will never be written again, to later requests."""
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        """Let go of a sequence's pages. Its last are evicted first, since they are of no use without the rest."""
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] == 0:
                del self._references[page]
                if page in self._key_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
