"""Hold what the server sends to the official clients' own types, which the clients themselves do not check."""

import functools
import json

import pydantic

_adapter = functools.cache(pydantic.TypeAdapter)


def strictly(kind, value, *, extra=()):
    """Return `value` as `kind`, with nothing coerced and no field that the type lacks, apart from `extra`."""
    parsed = _adapter(kind).validate_json(json.dumps(value), strict=True)
    assert set(_unknown_fields(parsed)) <= set(extra)
    return parsed


def events(server, path, body):
    """Return the data of each event of a stream. Each event must be named for its type."""
    response = server.send(path, {**body, "stream": True}).getresponse()
    text = response.read().decode()
    assert response.status == 200 and text.endswith("\n\n"), text
    found = []
    for event in text.split("\n\n")[:-1]:
        name, data = event.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def _unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    for each in value if isinstance(value, list) else ():
        yield from _unknown_fields(each)
