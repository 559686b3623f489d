"""Recognize the lines of a prompt file that are requests to the server, bare or in OpenAI's batch format."""

from dataclasses import dataclass

from precast.runtime.api.body import IGNORED, NEUTRAL, Json, read_body
from precast.runtime.api.endpoints import ENDPOINTS
from precast.runtime.batch.fields import OPTIONS, PROMPTS
from precast.runtime.errors import OptionError

SUBJECTS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}
"""The route that a bare request is for, by the field that holds its prompt."""

ANTHROPIC_FIELDS = frozenset({"system", "stop_sequences", "thinking", "output_config", "output_format"})
ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")

UNMISTAKABLE = frozenset(
    {"tools", "tool_choice", "response_format", "structured_outputs", "chat_template_kwargs"}
    | {"reasoning_effort", "thinking_budget", "continue_final_message", "output_config"}
)
"""Fields that are never taken for the user's own, since the reply would silently lack what they ask for."""


@dataclass(frozen=True)
class ServerRequest:
    """A body, and the route that it is for."""

    path: str
    body: Json
    is_batch_format: bool = False


def find_request(line: Json) -> ServerRequest | None:
    """Return the request that a line is, or None if it is a prompt with options and the user's own fields."""
    if isinstance(line.get("body"), dict) and {"url", "custom_id"} & line.keys():
        return ServerRequest(str(line.get("url")), line["body"], is_batch_format=True)
    body = {name: value for name, value in line.items() if name != "id" and value is not None}
    path = next((path for name, path in SUBJECTS.items() if name in body), None)
    if path is None:
        return None
    if "messages" in body and _is_anthropic(body):
        path = "/v1/messages"
    return ServerRequest(path, body) if _is_request(path, body) else None


def _is_request(path: str, body: Json) -> bool:
    """A field that the route does not know is the user's own whatever it holds, so that lines alike are read alike."""
    sets_thinking = isinstance(body.get("thinking"), dict) and "type" in body["thinking"]
    if sets_thinking or any(body.get(name) not in (None, [], {}) for name in UNMISTAKABLE):
        return True
    fields = {*ENDPOINTS[path].body.__struct_fields__}
    if body.keys() - fields - IGNORED - NEUTRAL.keys():
        return False
    only_in_requests = fields - IGNORED - {*PROMPTS, *OPTIONS}
    return "model" in body or (not only_in_requests.isdisjoint(body) and _accepts(path, body))


def _is_anthropic(body: Json) -> bool:
    """Return whether a body with `messages` has something that only the Messages API has."""
    choice = body.get("tool_choice")
    blocks = (block for message in _objects(body["messages"]) for block in _objects(message.get("content")))
    return (
        not ANTHROPIC_FIELDS.isdisjoint(body)
        or (isinstance(choice, dict) and choice.get("type") in ("auto", "any", "tool", "none"))
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in ANTHROPIC_BLOCKS for block in blocks)
    )


def _objects(given: object) -> list[Json]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def _accepts(path: str, body: Json) -> bool:
    try:
        read_body(body, ENDPOINTS[path].body)
    except OptionError:
        return False
    return True
