"""Schemas as clients send them, in every notation for calls and as an answer's format."""

import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from chat_templates import model_of
from round_trips import QUESTION
from schemas import varied_schema

from precast.runtime.chat.conversation import AnswerFormat, Conversation, Message, Tool, ToolChoice
from precast.runtime.chat.grammar import answer_grammar
from precast.runtime.errors import OptionError
from precast.runtime.results import ToolCall

NOTATIONS = ["hermes", "parameters", "pairs", "quoted", "python"]
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
AMBIGUOUS = "([^ ]{1,20} ?){1,200}"


def an_object(**properties):
    return {"type": "object", "properties": properties}


def call_of(name, schema, strict=False):
    choice = ToolChoice("required", parallel=False)
    return model_of(name).chat.prepare(Conversation((QUESTION,), (Tool("f", "", schema, strict),), choice))


def answer_of(schema=None, **fields):
    return model_of("granite").chat.prepare(Conversation((QUESTION,)), AnswerFormat("format", schema, **fields))


def takes(name, schema, arguments):
    model = model_of(name)
    text, _ = model.written(Message("assistant", calls=(ToolCall("id", "f", json.dumps(arguments)),)))
    found = model.say(text, call_of(name, schema))
    assert found is None or found[2] == [("f", arguments)]
    return found is not None


def answers(text, schema=None, **fields):
    return model_of("granite").say(text, answer_of(schema, **fields)) == ("", text, [])


@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_the_grammar_allows_is_read_as_arguments_that_fit_the_schema(name):
    model = model_of(name)
    for seed in range(25):
        varied = varied_schema(seed)
        schema = {"$defs": varied.pop("$defs"), **an_object(a=varied, b=TEXT, c={}), "required": ["a"]}
        prepared = call_of(name, schema)
        [(_, arguments)] = model.parse(model.babble(prepared, seed), prepared)[2]
        jsonschema.validate(arguments, schema)


def test_whatever_the_grammar_allows_is_an_answer_that_fits_the_schema():
    model = model_of("granite")
    for seed in range(40):
        prepared = answer_of(varied_schema(seed))
        jsonschema.validate(json.loads(model.parse(model.babble(prepared, seed), prepared)[1]), varied_schema(seed))


@pytest.mark.parametrize("name", NOTATIONS)
def test_keys_come_in_any_order_and_only_those_that_are_listed(name):
    schema = {**an_object(limit=INTEGER, query=TEXT), "required": ["query"]}
    assert takes(name, schema, {"query": "cats", "limit": 3})
    assert takes(name, schema, {"limit": 3, "query": "cats"})
    assert not takes(name, schema, {"query": "cats", "limit ": 3})
    assert not takes(name, schema, {"limit": 3})
    assert takes(name, {**schema, "additionalProperties": INTEGER}, {"query": "cats", "page": 3})


def test_an_answer_has_its_optional_keys_in_any_order_and_once():
    schema = an_object(limit=INTEGER, query=TEXT)
    assert answers('{"query": "cats", "limit": 3}', schema)
    assert not answers('{"query": "cats", "limit ": 3}', schema)
    assert not answers('{"query": "cats", "query": "dogs"}', schema)


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("schema", [None, {}, an_object()])
def test_a_tool_without_parameters_takes_no_arguments(name, schema):
    assert takes(name, schema, {})
    assert not takes(name, schema, {"argument": "its value"})


@pytest.mark.parametrize("name", NOTATIONS)
def test_values_are_typed_by_the_schema(name):
    maybe = {"anyOf": [INTEGER, {"type": "null"}]}
    schema = an_object(zip=TEXT, count=INTEGER, flag=TEXT, maybe=maybe, note={"type": ["string", "null"]})
    assert takes(name, schema, {"zip": "10115", "count": 10115, "flag": "true", "maybe": None, "note": "7"})
    assert not takes(name, schema, {"count": "many"})


UNENFORCEABLE = [
    ({"type": "string", "pattern": "^(?!-)[A-Za-z-]+$"}, "a-b"),
    ({"type": "string", "pattern": r"\bcat\b"}, "a cat"),
    ({"type": "string", "pattern": f"^{AMBIGUOUS}$"}, "a cat"),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2]),
    ({"type": "integer", "not": {"const": 1}}, 2),
    ({"type": "integer", "required": True}, 2),
    ({"type": "integer", "minimum": 3, "maximum": 1}, 3),
]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("value", "example"), [*UNENFORCEABLE, ({"type": "float"}, 1.5), ({**an_object(), "required": None}, {})]
)
def test_what_cannot_be_enforced_in_a_tool_is_skipped(name, value, example):
    schema = an_object(x=value, count=INTEGER)
    assert takes(name, schema, {"x": example})
    assert not takes(name, schema, {"x": example, "count": "many"})


@pytest.mark.parametrize(("value", "example"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_only_when_strict(value, example):
    schema = an_object(x=value)
    assert answers(json.dumps({"x": example}), schema, strict=False)
    with pytest.raises(OptionError, match="format cannot be enforced"):
        answer_of(schema)
    for name in NOTATIONS:
        with pytest.raises(OptionError, match="tools cannot be enforced"):
            call_of(name, schema, strict=True)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Literal[9] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Record(pydantic.BaseModel):
    id: pydantic.UUID4
    path: Path
    content: bytes
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] = Cat()


@pytest.mark.parametrize("seed", range(6))
def test_a_strict_reply_is_valid_for_pydantic(seed):
    prepared = answer_of(Record.model_json_schema())
    model = model_of("granite")
    assert isinstance(Record.model_validate_json(model.parse(model.babble(prepared, seed), prepared)[1]).id, uuid.UUID)
    for name in NOTATIONS:
        prepared = call_of(name, Record.model_json_schema(), strict=True)
        [(_, arguments)] = model_of(name).parse(model_of(name).babble(prepared, seed), prepared)[2]
        Record.model_validate(arguments)


def test_a_record_with_any_keys_is_enforced():
    schema = {"type": "object", "propertyNames": TEXT, "additionalProperties": INTEGER}
    assert answers('{"a": 1, "b c": 2}', schema)
    assert not answers('{"a": "b"}', schema)


def test_thousands_of_choices_and_hundreds_of_optional_properties_work():
    choices = [f"label {number}" for number in range(2001)]
    assert answers("label 2000", choices=choices)
    assert answers('"label 2000"', {"enum": choices})
    schema = an_object(**{f"p{number}": INTEGER for number in range(500)})
    assert answers('{"p499": 1, "p0": 2, "p250": 3}', schema)
    for name in NOTATIONS:
        assert takes(name, an_object(x={"enum": choices}), {"x": "label 2000"})
        assert takes(name, schema, {"p499": 1, "p0": 2})


def test_a_regex_that_would_fail_in_mid_stream_is_refused_first():
    with pytest.raises(OptionError, match="Put a required separator"):
        answer_grammar(AnswerFormat("regex", regex=AMBIGUOUS))
    assert answers("two words ", regex="([^ ]{1,20} ){1,200}")


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "#/$defs/missing"},
        {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
        {"type": "array", "minItems": 3, "maxItems": 2},
        {"$ref": "#/$defs/0", "$defs": {str(n): an_object(x={"$ref": f"#/$defs/{n + 1}"}) for n in range(900)}},
        an_object(**{f"p{number}": INTEGER for number in range(8000)}),
    ],
)
def test_a_schema_that_leads_nowhere_or_is_too_large_is_refused(schema):
    with pytest.raises(OptionError) as error:
        answer_of(schema)
    assert error.value.field == "format"
