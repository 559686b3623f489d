"""The size that a schema or grammar may have. It is checked first, since compiling one takes quadratic time."""

from collections.abc import Mapping
from typing import Any

from precast.runtime.errors import OptionError

MAX_SCHEMA_DEPTH = 64
MAX_OBJECT_PROPERTIES = 1000
MAX_SCHEMA_PROPERTIES = 5000  # over all of a schema's objects
MAX_CHOICES = 10_000  # in a list of choices, or over all of a schema's lists
MAX_GRAMMAR_LENGTH = 1 << 20


def check_schema_size(schema: Mapping[str, Any], field: str) -> None:
    """Raise if a JSON schema is too deep, or has too many properties or alternatives."""
    level: list[Any] = [schema]
    properties = choices = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        for item in level:
            if isinstance(item, Mapping):
                own = max(_length(item.get(keyword)) for keyword in ("properties", "patternProperties", "required"))
                _check(own, MAX_OBJECT_PROPERTIES, "properties in one object", field)
                properties += own
                choices += sum(_length(item.get(key)) for key in ("enum", "anyOf", "oneOf", "allOf", "prefixItems"))
        _check(properties, MAX_SCHEMA_PROPERTIES, "properties", field)
        check_choices(choices, field)
        inner = (item.values() if isinstance(item, Mapping) else item for item in level)
        level = [child for children in inner for child in children if isinstance(child, Mapping | list | tuple)]
    if level:
        raise OptionError(
            f"{field} nests more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it with $defs.", field=field
        )


def check_choices(count: int, field: str) -> None:
    """Raise if a reply is to choose among too many alternatives."""
    _check(count, MAX_CHOICES, "choices", field)


def check_grammar_length(length: int, field: str) -> None:
    """Raise if the text of a grammar is too long."""
    _check(length, MAX_GRAMMAR_LENGTH, "characters as a grammar", field)


def _length(value: object) -> int:
    return len(value) if isinstance(value, Mapping | list | tuple) else 0


def _check(count: int, limit: int, what: str, field: str) -> None:
    if count > limit:
        raise OptionError(f"{field} has {count:,} {what}, and the limit is {limit:,}. Make it smaller.", field=field)
