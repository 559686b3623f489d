"""Who may use the server: API keys, and the guards against a web page that reaches it through the user's browser."""

import hmac
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from precast.runtime.api.errors import HttpError
from precast.runtime.errors import OptionError

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*\s]+")
HOST = re.compile(r"\*|[\w.-]+")


@dataclass(frozen=True, kw_only=True)
class Access:
    """The flags of `precast serve` that say whom to answer."""

    api_keys: tuple[str, ...] = ()
    allow_anonymous: bool = False
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys):
            raise OptionError("The API key is empty. Give a key, or none at all.", field="api_key")
        object.__setattr__(self, "allowed_origins", tuple(x.lower().removesuffix("/") for x in self.allowed_origins))
        object.__setattr__(self, "allowed_hosts", tuple(host.lower() for host in self.allowed_hosts))
        if bad := [origin for origin in self.allowed_origins if not ORIGIN.fullmatch(origin)]:
            raise OptionError(f"{bad[0]!r} is not an origin. Write it as in http://localhost:3000, or give '*'.")
        if bad := [host for host in self.allowed_hosts if not HOST.fullmatch(host)]:
            raise OptionError(f"{bad[0]!r} is not a host name. Write it with no scheme or port, or give '*'.")

    def check_address(self, address: str) -> None:
        """Raise if listening on this address would open the model to strangers by accident."""
        if not (self.api_keys or self.allow_anonymous or ipaddress.ip_address(address).is_loopback):
            raise OptionError(
                f"Anyone who can reach {address} could use the model. "
                "Give --api-key (or set PRECAST_API_KEY), or else --allow-anonymous.",
                field="host",
            )

    def check_browser(self, headers: Headers) -> None:
        """Raise for a request that another site's page could have sent. Such a page does not know a key."""
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if (self.allowed_hosts or not (self.api_keys or self.allow_anonymous)) and not self._knows(host):
            raise HttpError(
                403, f"This server does not answer to {host[:100]}. Add it with --allowed-host.", "bad_host"
            )
        own = origin.partition("://")[2] == host
        if origin and not (own or self.api_keys or {origin, "*"} & {*self.allowed_origins}):
            raise HttpError(
                403, f"Pages from {origin[:100]} may not use this server. Add it with --allowed-origin.", "bad_origin"
            )

    def identify(self, headers: Headers) -> str | None:
        """Return the request's API key, or None if the server has none. Raise if it is missing or wrong."""
        if not self.api_keys:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        for given in sent:
            if matches := [key for key in self.api_keys if hmac.compare_digest(given.encode("latin-1"), key.encode())]:
                return matches[0]
        raise HttpError(
            401,
            "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            "invalid_api_key",
        )

    def _knows(self, host: str) -> bool:
        """DNS rebinding needs a name that a stranger controls, so an address is always safe."""
        try:
            name = (urlsplit(f"//{host}").hostname or "localhost").removesuffix(".")
            return name.rpartition(".")[2] == "localhost" or bool(
                {name, "*"} & {*self.allowed_hosts} or ipaddress.ip_address(name)
            )
        except ValueError:
            return False
