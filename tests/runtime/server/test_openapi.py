"""`/openapi.json`."""

import jsonschema
import openapi_spec_validator
import pytest

from precast.runtime.api.endpoints import ENDPOINTS

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def document(server):
    return server.call("/openapi.json")[1]


def test_the_description_is_valid_and_has_every_route(document):
    openapi_spec_validator.validate(document)
    others = ["/v1/responses/{id}", "/v1/models", "/v1/models/{name}", "/health", "/metrics", "/openapi.json"]
    assert {*document["paths"]} >= {*ENDPOINTS, *others}
    assert {*document["paths"]["/v1/responses/{id}"]} == {"get", "delete"}
    assert all(operation["summary"] for path in document["paths"].values() for operation in path.values())
    kinds = [document["paths"][x]["post"]["responses"]["200"]["content"] for x in ("/v1/messages", "/tokenize")]
    assert ["text/event-stream" in kind for kind in kinds] == [True, False]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"model": "any", "messages": MESSAGES, "max_tokens": 1, "logit_bias": {"7": 1}}),
        ("/v1/chat/completions", {"messages": MESSAGES, "n": 65}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "reasoning": {"effort": "low"}}),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "some"}}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/messages", {"messages": MESSAGES}),
        ("/v1/messages/count_tokens", {"messages": MESSAGES}),
    ],
)
def test_a_body_fits_its_schema_when_the_server_takes_it(server, document, path, body):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fits = jsonschema.Draft202012Validator({**schema, "components": document["components"]}).is_valid(body)
    assert server.call(path, body)[0] == (200 if fits else 400)
