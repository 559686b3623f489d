"""The responses that a later request may fetch or continue. They live in memory, and end with the process."""

import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from precast.runtime.api import limits


@dataclass(frozen=True)
class StoredResponse:
    """Both parts are JSON, so that their size is known.

    `messages` are only those that this response added, so a chain of responses holds each message once.
    """

    previous_id: str | None
    messages: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.messages) + len(self.response)


@dataclass
class _Share:
    """One API key's responses, least recently used first."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    size: int = 0


class ResponseStore:
    """An LRU cache for each API key. Room is made in the largest, so a busy key cannot empty a quiet one's."""

    def __init__(self, max_bytes: int = limits.MAX_STORED_BYTES, max_count: int = limits.MAX_STORED_RESPONSES) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._shares: defaultdict[str | None, _Share] = defaultdict(_Share)
        self._lock = threading.RLock()

    def get(self, api_key: str | None, id: str) -> StoredResponse | None:
        """Return a response that this key stored, and count it as just used."""
        with self._lock:
            responses = self._shares[api_key].responses
            if id in responses:
                responses.move_to_end(id)
            return responses.get(id)

    def put(self, api_key: str | None, id: str, stored: StoredResponse) -> None:
        """Keep a response with a new id, unless it alone is larger than the store."""
        if stored.size > self._max_bytes:
            return
        with self._lock:
            shares = self._shares
            shares[api_key].responses[id] = stored
            shares[api_key].size += stored.size
            while sum(share.size for share in shares.values()) > self._max_bytes:
                self._evict(max(shares, key=lambda key: shares[key].size))
            if sum(len(share.responses) for share in shares.values()) > self._max_count:
                self._evict(max(shares, key=lambda key: len(shares[key].responses)))

    def delete(self, api_key: str | None, id: str) -> bool:
        """Forget a response, and return whether this key had it."""
        with self._lock:
            share = self._shares[api_key]
            if stored := share.responses.pop(id, None):
                share.size -= stored.size
            return stored is not None

    def _evict(self, api_key: str | None) -> None:
        self.delete(api_key, next(iter(self._shares[api_key].responses)))
