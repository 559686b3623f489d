"""Send one query, to a plan in this process or to a server, and note when its tokens arrive."""

import http.client
import json
import time
import urllib.error
import urllib.request
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

from precast.runtime.bench.workload import Query
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.params import SamplingParams

TIMEOUT_SECONDS = 600  # of silence
TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Trace:
    """What happened to one query. Times are from `time.perf_counter`."""

    due: float  # when it should have been sent, so that a late start counts against the server
    arrivals: list[float] = field(default_factory=list)  # of each chunk that carries a token
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Client(Protocol):
    """Something that answers queries, from many threads at once."""

    name: str
    notes: set[str]

    def send(self, query: Query, trace: Trace) -> None:
        """Fill in `trace`, or raise a `PrecastError`."""


class PlanClient:
    """The engine itself, with no HTTP."""

    def __init__(self, core: EngineCore) -> None:
        self._core, self.name = core, core.plan.name
        self.notes: set[str] = set()

    def send(self, query: Query, trace: Trace) -> None:
        prompt = query.prompt if isinstance(query.prompt, str) else self._core.tokenizer.encode_chat(query.prompt)
        params = SamplingParams(max_tokens=query.max_tokens, temperature=0, ignore_eos=query.ignore_eos)
        generation = self._core.prepare(prompt, params)
        with closing(self._core.stream(generation)) as pieces:
            for piece in pieces:
                trace.arrivals.append(time.perf_counter())
                trace.output_tokens += len(piece.token_ids)
        trace.prompt_tokens, trace.cached_tokens = generation.num_prompt_tokens, generation.num_cached_tokens


class ServerClient:
    """Any server with OpenAI's streaming API."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = url if url.count("/") > 2 else f"{url}/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._refused: set[str] = set()
        self.notes: set[str] = set()
        self.name = model or self._first_model()

    def send(self, query: Query, trace: Trace) -> None:
        raw = isinstance(query.prompt, str)
        body = {"model": self.name, "prompt" if raw else "messages": query.prompt, "max_tokens": query.max_tokens}
        extensions: dict[str, Any] = {"stream_options": {"include_usage": True}}
        extensions |= {"ignore_eos": True} if query.ignore_eos else {}
        extensions = {name: value for name, value in extensions.items() if name not in self._refused}
        try:
            route = "/completions" if raw else "/chat/completions"
            with self._open(route, {**body, "temperature": 0, "stream": True, **extensions}) as response:
                self._read_stream(response, trace)
        except (OSError, http.client.HTTPException, ValueError, AttributeError, PrecastError) as error:
            if trace.arrivals or not (refused := {name for name in extensions if name in str(error)}):
                raise PrecastError(str(error) or repr(error)) from error
            self._refused |= refused
            self.notes |= {f"The server refuses {name}, so it was left out." for name in refused}
            self.send(query, trace)

    def _read_stream(self, response: Any, trace: Trace) -> None:
        usage, finished = None, False
        for line in response:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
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
        usage = usage or {"completion_tokens": len(trace.arrivals)}
        trace.prompt_tokens, trace.output_tokens = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def _first_model(self) -> str:
        with self._open("/models") as response:
            try:
                return str(json.load(response)["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise OptionError(f"{self._base}/models lists no model. Check the URL, or give --model.") from None

    def _open(self, route: str, body: dict[str, Any] | None = None) -> Any:
        url, content = self._base + route, None if body is None else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(url, content, self._headers), timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            with error:
                detail = " ".join(error.read(400).decode(errors="replace").split())
            raise PrecastError(f"{url} answered {error.code}: {detail}") from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise PrecastError(
                f"Cannot reach {url}: {getattr(error, 'reason', error)}. Is the server running?"
            ) from None


def _carries_a_token(choice: dict[str, Any]) -> bool:
    """A token may have no text. But nor have the chunks that only open or close a reply, and they are no tokens."""
    delta = choice.get("delta") or {}
    has_text = choice.get("text") or any(map(delta.get, TEXT_FIELDS))
    return bool(has_text or not (delta.get("role") or choice.get("finish_reason")))
