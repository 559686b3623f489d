"""A null for an optional key that cannot be null leaves the key out."""

import itertools
import json
import random

import jsonschema
import pytest
from chat_templates import TEMPLATES, model_of
from round_trips import QUESTION

from precast.runtime.chat.conversation import AnswerFormat, Conversation, Message, Tool, ToolChoice
from precast.runtime.chat.nulls import NullFilter
from precast.runtime.chat.schema import Schema
from precast.runtime.results import ToolCall

NOTATIONS = ["hermes", "parameters", "pairs", "quoted", "python"]
TEXT, INTEGER, MAYBE = {"type": "string"}, {"type": "integer"}, {"type": ["integer", "null"]}


def an_object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


BOOK = an_object("title", title=TEXT, year=INTEGER, signed={"type": "boolean"}, shelf=MAYBE)


def read(name, schema, arguments, strict=False):
    """Return the arguments that a model which writes these is found to give, or None if it cannot write them."""
    model = model_of(name)
    text, _ = model.written(Message("assistant", calls=(ToolCall("id", "f", json.dumps(arguments)),)))
    conversation = Conversation((QUESTION,), (Tool("f", "", schema, strict),), ToolChoice("required"))
    if found := model.say(text, model.chat.prepare(conversation)):
        [(_, given)] = found[2]
        jsonschema.validate(given, schema)
        return given
    return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_null_is_dropped_wherever_it_comes(name):
    for members in itertools.permutations([("title", "Emma"), ("year", None), ("signed", None)]):
        assert read(name, BOOK, dict(members)) == {"title": "Emma"}
    assert read(name, {**BOOK, "required": []}, {"year": None, "signed": None}) == {}


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_null_that_the_schema_allows_is_kept(name):
    assert read(name, BOOK, {"year": None, "shelf": None, "title": "Emma"}) == {"shelf": None, "title": "Emma"}
    assert read(name, an_object(any={}), {"any": {"any": None}}) == {"any": {"any": None}}


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_required_key_and_a_strict_tool_take_no_null(name):
    assert read(name, an_object("year", year=INTEGER), {"year": None}) is None
    assert read(name, BOOK, {"title": "Emma", "year": None}, strict=True) is None


def test_an_answer_takes_no_null():
    model = model_of("granite")
    prepared = model.chat.prepare(Conversation((QUESTION,)), AnswerFormat("format", BOOK, strict=False))
    assert model.say('{"title": "Emma", "year": 1815}', prepared)
    assert model.say('{"title": "Emma", "year": null}', prepared) is None


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_null_is_dropped_at_any_depth(name):
    book = {"$ref": "#/$defs/book"}
    schema = an_object(
        books={"type": "array", "items": book},
        pair={"type": "array", "prefixItems": [an_object(year=MAYBE), book]},
        named={"type": "object", "additionalProperties": {"anyOf": [book, {"type": "null"}]}},
    )
    schema["$defs"] = {"book": an_object(title=TEXT, year=INTEGER, sequel=book)}
    written = {"title": None, "sequel": {"year": None, "title": "Emma", "sequel": None}, "year": 1}
    kept = {"sequel": {"title": "Emma"}, "year": 1}

    def arguments(book):
        return {"books": [book, book], "pair": [{"year": None}, book], "named": {"a": book, "b": None}}

    assert read(name, schema, arguments(written)) == arguments(kept)


@pytest.mark.parametrize("name", NOTATIONS)
def test_between_objects_a_null_means_what_the_schema_says(name):
    either = {"anyOf": [an_object("a", a=INTEGER, x=INTEGER), an_object("b", "x", b=INTEGER, x=MAYBE)]}
    for schema, place in ((either, lambda x: x), (an_object(inner=either), lambda x: {"inner": x})):
        assert read(name, schema, place({"x": None, "b": 1})) == place({"x": None, "b": 1})
        assert read(name, schema, place({"x": None, "a": 1})) is None


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("value", "example"),
    [
        ({"enum": ["C", "10"]}, "10"),
        ({**TEXT, "format": "date"}, "2020-02-02"),
        ({**TEXT, "pattern": "^[0-9]+$"}, "12"),
        ({**TEXT, "maxLength": 2}, "no"),
    ],
)
def test_a_null_is_dropped_for_a_string_that_cannot_spell_it(name, value, example):
    assert read(name, an_object(x=value, y=value), {"x": None, "y": example}) == {"y": example}


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_string_that_spells_null_is_kept(name):
    arguments = {"note": "null", "level": "None", "code": '{"note": null, "a": "\\"}'}
    assert read(name, an_object(note=TEXT, level={"enum": ["None", "Some"]}, code=TEXT), arguments) == arguments


@pytest.mark.parametrize("seed", range(30))
def test_the_filter_changes_nothing_else_however_the_text_is_cut(seed):
    draw = random.Random(seed)
    root = {"$ref": "#"}
    schema = an_object(**{'é"\\': TEXT}, n=INTEGER, maybe=MAYBE, child=root, list={"type": "array", "items": root})

    def make(depth):
        values = {'é"\\': '\\", "n": null}]', "n": 1, "maybe": 2}
        values |= {"child": make(depth - 1), "list": [make(depth - 1), make(depth - 1)]} if depth else {}
        keys = draw.sample(list(values), draw.randint(0, len(values)))
        return {key: draw.choice([None, values[key], values[key]]) for key in keys}

    def without_nulls(members):
        return {key: value for key, value in members if value is not None or key == "maybe"}

    style = {"separators": draw.choice([(",", ":"), (", ", ": ")]), "ensure_ascii": draw.random() < 0.5}
    text = json.dumps(make(3), **style)
    nulls, size = NullFilter(Schema.of_tool(Tool("f", "", schema))), draw.randint(1, 9)
    given = "".join(nulls.push(text[place : place + size], last=False) for place in range(0, len(text), size))
    assert given == json.dumps(json.loads(text, object_pairs_hook=without_nulls), **style)


@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_the_grammar_allows_fits_a_schema_full_of_optional_keys(name):
    model = model_of(name)

    def make(draw, depth, kind):
        if depth == 0:
            return draw.choice([{"type": "boolean"}, {"type": ["boolean", "null"]}, {"enum": ["x", 1]}])
        a, b = (make(draw, depth - 1, draw.choice(["object", "object", "array", "anyOf"])) for _ in range(2))
        if kind == "array":
            return {"type": "array", "prefixItems": [a], "items": b, "maxItems": 3}
        return {"anyOf": [a, b]} if kind == "anyOf" else an_object(*draw.choice(["", "a", "b"]), a=a, b=b)

    for seed in range(30):
        schema = make(random.Random(seed), 4, "object")
        choice = ToolChoice("required", parallel=False)
        prepared = model.chat.prepare(Conversation((QUESTION,), (Tool("f", "", schema),), choice))
        [(_, arguments)] = model.parse(model.babble(prepared, seed), prepared)[2]
        jsonschema.validate(arguments, schema)
