"""Which pages or slots are in use, which are free, and which free ones still hold a prefix worth finding again."""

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

    def __init__(self, num_pages: int, first: int = 0) -> None:
        self.num_pages = num_pages
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank = list(reversed(range(first, first + num_pages)))  # a stack, so that unused memory stays untouched
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._references)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_blank(self) -> int:
        return len(self._blank)

    def __getitem__(self, key: bytes) -> int:
        return self._page_by_key[key]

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
        """Offer a page that is full, and so will never be written again, to later requests.

        It replaces an idle copy, which would be evicted before the pages that follow this one and so hide them.
        """
        if (copy := self._page_by_key.get(key)) is not None:
            self.forget(copy)
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def touch(self, key: bytes) -> None:
        """Count the idle page with this key, if there is one, as just used."""
        if (page := self._page_by_key.get(key)) is not None and page in self._idle:
            self._idle.move_to_end(page)

    def forget(self, page: int) -> None:
        """Make a page blank, and the next to be used, if it is idle."""
        if page in self._idle:
            del self._idle[page]
            del self._page_by_key[self._key_by_page.pop(page)]
            self._blank.append(page)

    def trim(self, max_idle: int) -> None:
        """Evict all but the most recently used of the idle pages."""
        while len(self._idle) > max_idle:
            self._blank.append(self._evict())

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
