"""Read a request's body. A field that its route does not list is refused, unless it can change nothing."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from precast.runtime.api.limits import MAX_DEPTH
from precast.runtime.errors import OptionError

Json = dict[str, Any]

IGNORED = frozenset(
    {"model", "metadata", "store", "request_id", "session_id", "trace", "inference_geo"}
    | {"cache_salt", "user", "safety_identifier", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"}
    | {"prediction", "keep_alive", "speed", "stream_options", "parallel_tool_calls"}
    | {"client_metadata", "storage_routing", "diagnostics", "user_profile_id", "workspace_id"}
    | {"max_tool_calls"}  # it counts only the calls of hosted tools
)
"""Bookkeeping and hints about speed, on a route that has no use for them."""

NEUTRAL: Json = {
    "add_generation_prompt": True,
    "background": False,
    "best_of": 1,
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "echo": False,
    "function_call": "none",
    "functions": [],
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "skip_special_tokens": True,
    "suffix": "",
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
}
"""Unsupported fields, each with the one value at which it asks for nothing."""

SWITCHES = frozenset({"web_search_options", "guided_json"})
"""The unsupported fields that ask for something even as an empty object. Any other that is empty asks for nothing."""


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """A JSON object with exactly these fields."""


Body = TypeVar("Body", bound=Struct)


def decode_object(content: bytes) -> Json:
    """Return the fields of a body."""
    try:
        return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OptionError(f"The body is not a JSON object: {error}.") from None


def read_body(fields: Json, kind: type[Body]) -> Body:
    """Check a body's fields against its route's. A null means the same as an absent field."""
    known = {}
    for name, value in fields.items():
        if value is not None and name in kind.__struct_fields__:
            if nests_too_deeply(value):
                raise OptionError(f"{name} nests more than {MAX_DEPTH} levels deep. Flatten it.", field=name)
            known[name] = value
        elif not _asks_for_nothing(name, value):
            raise OptionError(
                f"{name[:80]} is not supported, and could change the answer. Leave it out.", field=name[:80]
            )
    return convert(known, kind)


def nests_too_deeply(value: object) -> bool:
    """Return whether decoded JSON has more than `MAX_DEPTH` levels of arrays and objects."""
    level: Iterable[object] = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, (dict, list))]):
            return False
        level = itertools.chain.from_iterable(x.values() if isinstance(x, dict) else x for x in containers)
    return True


def _asks_for_nothing(name: str, value: object) -> bool:
    return name in IGNORED or value in (None, NEUTRAL.get(name)) or (value in ([], {}) and name not in SWITCHES)


def convert(fields: Json, kind: type[Body], within: str = "") -> Body:
    """Return an object as a struct, or raise an error that names the field at fault. `within` is the object's path."""
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        path = re.findall(r"\$\.([^`]+)`", place) + re.findall(r"(?:required|unknown) field `([^`]+)`", cause)
        field = ".".join([within, *path] if within else path).removesuffix("[...]")[:200]
        raise OptionError(f"Invalid {field or 'body'}: {cause[:200]}.", field=field or None) from None
