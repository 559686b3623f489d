"""Write JSON that people also read: a plan's two JSON files, and what `--json` prints."""

from typing import Any

import msgspec


def format_json(value: Any, indent: int) -> bytes:
    """Return structs, dataclasses, NumPy scalars and plain data as indented JSON in UTF-8."""
    plain = msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())
    return msgspec.json.format(msgspec.json.encode(_as_unicode(plain)), indent=indent)


def _as_unicode(value: Any) -> Any:
    """Replace the bytes of a file name that are not UTF-8 with question marks, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {_as_unicode(key): _as_unicode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_unicode(item) for item in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
