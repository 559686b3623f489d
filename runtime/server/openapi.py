"""Describe the server's routes in OpenAPI 3.1, from the structs that check their bodies."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version

import msgspec
from starlette.routing import Route

from precast.runtime.api.body import IGNORED, Json
from precast.runtime.api.endpoints import ENDPOINTS
from precast.runtime.server.gate import OPEN_PATHS

_OBJECT = {"schema": {"type": "object"}}
_TEXT = {"schema": {"type": "string"}}
_ERROR_SCHEMA = {
    "description": "In Anthropic's shape on its routes, and otherwise in OpenAI's. Both have these fields.",
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}
_ERROR = {
    "description": "A refusal or a failure.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe_routes(routes: Sequence[Route], *, needs_key: bool) -> Json:
    """Return the document. A route with a body is described by its struct, and any other by its handler's docstring."""
    bodies = [endpoint.body for endpoint in ENDPOINTS.values()]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    for reference in references:
        schema = schemas[reference["$ref"].rpartition("/")[2]]
        schema.pop("additionalProperties", None)  # `read_body` lets through what asks for nothing
        schema["properties"] |= {
            name: {"description": "Ignored."} for name in sorted(IGNORED - {*schema["properties"]})
        }
    body_schemas = dict(zip(ENDPOINTS, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        operation = _with_body(route, body_schemas[route.path]) if route.path in ENDPOINTS else _without_body(route)
        if needs_key and route.path not in OPEN_PATHS:
            operation["security"] = [{name: []} for name in _KEYS]
        for method in (route.methods or set()) - {"HEAD"}:
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Precast", "version": version("precast")},
        "paths": paths,
        "components": {"schemas": {**schemas, "Error": _ERROR_SCHEMA}, "securitySchemes": _KEYS},
    }


def _with_body(route: Route, schema: Json) -> Json:
    endpoint = ENDPOINTS[route.path]
    streams = (
        "stream" in endpoint.body.__struct_fields__ and inspect.signature(endpoint.handler).return_annotation != Json
    )
    return {
        "summary": inspect.getdoc(endpoint.body),
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": _responses({"application/json": _OBJECT, **({"text/event-stream": _TEXT} if streams else {})}),
    }


def _without_body(route: Route) -> Json:
    return {
        "summary": inspect.getdoc(route.endpoint),
        "parameters": [{"name": name, "in": "path", "required": True, **_TEXT} for name in route.param_convertors],
        "responses": _responses({"text/plain": _TEXT} if route.path == "/metrics" else {"application/json": _OBJECT}),
    }


def _responses(content: Json) -> Json:
    return {"200": {"description": "The answer.", "content": content}, "default": _ERROR}
