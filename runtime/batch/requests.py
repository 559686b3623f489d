"""Recognize the lines of a prompt file that are requests to the server, bare or in OpenAI's batch format."""

from dataclasses import dataclass

from precast.runtime.api.body import IGNORED, Json, read_body
from precast.runtime.api.endpoints import ENDPOINTS
from precast.runtime.batch.fields import OPTIONS, PROMPTS
from precast.runtime.errors import OptionError

SUBJECTS = {
    "messages": ("/v1/chat/completions", "/v1/messages"),
    "prompt": ("/v1/completions",),
    "input": ("/v1/responses",),
}
"""The routes that a bare request may be for, by the field that holds its prompt."""

UNMISTAKABLE = frozenset(
    {"tools", "tool_choice", "response_format", "structured_outputs", "chat_template_kwargs"}
    | {"reasoning_effort", "thinking_budget", "continue_final_message"}
)
"""Fields that are never taken for the user's own, since the reply would silently lack what they ask for."""


@dataclass(frozen=True)
class ServerRequest:
    """A body, for the first of `paths` that accepts it."""

    paths: tuple[str, ...]
    body: Json
    is_batch_format: bool = False


def find_request(line: Json) -> ServerRequest | None:
    """Return the request that a line is, or None if it is a prompt with options and the user's own fields."""
    if isinstance(line.get("body"), dict) and {"url", "custom_id"} & line.keys():
        return ServerRequest((str(line.get("url")),), line["body"], is_batch_format=True)
    body = {name: value for name, value in line.items() if name != "id" and value is not None}
    paths = [path for path in next((SUBJECTS[name] for name in SUBJECTS if name in body), ()) if path in ENDPOINTS]
    extra = body.keys() - {*PROMPTS, *OPTIONS}
    if "model" not in body and extra <= IGNORED:
        return None
    if accepting := [path for path in paths if _accepts(path, body)]:
        return ServerRequest(tuple(accepting), body)
    return ServerRequest((paths[0],), body) if paths and extra & UNMISTAKABLE else None


def _accepts(path: str, body: Json) -> bool:
    try:
        read_body(body, ENDPOINTS[path].body)
    except OptionError:
        return False
    return True
