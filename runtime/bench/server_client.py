"""Send queries to any server with OpenAI's streaming API."""

import ipaddress
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import msgspec

from precast.runtime.bench.clients import Trace
from precast.runtime.bench.workload import Query
from precast.runtime.errors import OptionError, PrecastError

TIMEOUT_SECONDS = 600  # of silence
ERROR_BYTES = 400  # of a refusal's body, which are shown
TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class ServerClient:
    """Opens a connection for each query, as separate users would, so that none waits for another's."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = url if url.count("/") > 2 else f"{url}/v1"
        self._http = _http_client(self._base, api_key)
        self._refused: set[str] = set()
        self.notes: set[str] = set()
        self.name = model or self._first_model()

    def send(self, query: Query, trace: Trace) -> None:
        """Fill in `trace`, or raise a `PrecastError`. A field that the server refuses is left out from then on."""
        raw = isinstance(query.prompt, str)
        body = {"model": self.name, "prompt" if raw else "messages": query.prompt, "max_tokens": query.max_tokens}
        extensions: dict[str, Any] = {"stream_options": {"include_usage": True}}
        if query.ignore_eos:
            extensions["ignore_eos"] = True
        extensions = {name: value for name, value in extensions.items() if name not in self._refused}
        route = "/completions" if raw else "/chat/completions"
        try:
            with self._open(route, {**body, "temperature": 0, "stream": True, **extensions}) as response:
                self._read_stream(response, trace)
        except (ValueError, AttributeError, msgspec.MsgspecError) as error:
            raise PrecastError(f"{self._base}{route} does not stream as OpenAI's API does: {error}") from error
        except PrecastError as error:
            refused = {name for name in extensions if name in str(error)}
            if trace.arrivals or not refused:
                raise
            self._refused |= refused
            self.notes |= {f"The server refuses {name}, so it was left out." for name in refused}
            self.send(query, trace)

    def _read_stream(self, response: httpx.Response, trace: Trace) -> None:
        usage = None
        finished = False
        for line in _lines(response):
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = msgspec.json.decode(line[5:])
            if event.get("error"):
                raise PrecastError(f"The server failed mid-stream: {event['error']}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                finished = finished or bool(choice.get("finish_reason"))
                if _carries_a_token(choice):
                    trace.arrivals.append(time.perf_counter())
        if not finished:
            raise PrecastError("The stream ended with no finish_reason.")
        if usage is None:
            self.notes.add("The server reports no usage, so each chunk is counted as one token.")
            usage = {"completion_tokens": len(trace.arrivals)}
        trace.prompt_tokens = usage.get("prompt_tokens") or 0
        trace.output_tokens = usage.get("completion_tokens") or 0
        trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def _first_model(self) -> str:
        with self._open("/models") as response:
            try:
                return str(msgspec.json.decode(response.read())["data"][0]["id"])
            except (msgspec.DecodeError, ValueError, LookupError, TypeError):
                raise OptionError(f"{self._base}/models lists no model. Check the URL, or give --model.") from None

    @contextmanager
    def _open(self, route: str, body: dict[str, Any] | None = None) -> Iterator[httpx.Response]:
        """Yield a successful response, whose body is still to be read. Any other outcome is a `PrecastError`."""
        url = self._base + route
        content = None if body is None else msgspec.json.encode(body)
        try:
            with self._http.stream("GET" if body is None else "POST", url, content=content) as response:
                if not response.is_success:
                    start = next(response.iter_bytes(ERROR_BYTES), b"").decode(errors="replace")
                    raise PrecastError(f"{url} answered {response.status_code}: {' '.join(start.split())}")
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise PrecastError(f"Cannot reach {url}: {error}. Is the server running?") from None
        except httpx.HTTPError as error:
            raise PrecastError(f"The request to {url} failed: {str(error) or type(error).__name__}") from None


def _http_client(url: str, api_key: str | None) -> httpx.Client:
    # A server that compresses holds its chunks back, so none is asked to.
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise OptionError("An API key is printable ASCII, with no space at its ends. Check --api-key.")
        headers["Authorization"] = f"Bearer {api_key}"
    try:
        return httpx.Client(
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),  # the system's certificates
            trust_env=not _is_this_machine(httpx.URL(url).host),  # a proxy would be timed, or reach another machine
        )
    except (httpx.InvalidURL, ValueError, ImportError) as error:  # httpx needs another package for a SOCKS proxy
        raise OptionError(f"Cannot use {url}: {error}. Check the URL, and any proxy in the environment.") from None


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield each line as soon as it ends. httpx's own `iter_lines` also splits at U+2028, which a reply may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
    yield rest


def _carries_a_token(choice: dict[str, Any]) -> bool:
    """Return whether a chunk is a token, which may have no text, and not one that only opens or closes a reply."""
    delta = choice.get("delta") or {}
    has_text = choice.get("text") or any(map(delta.get, TEXT_FIELDS))
    return bool(has_text or not (delta.get("role") or choice.get("finish_reason")))
