"""Learning a format from a template, and reading replies in it."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
from chat_templates import TEMPLATES, model_of
from round_trips import QUESTION, TOOLS, varied_replies

from precast.runtime.chat.conversation import AnswerFormat, Conversation, Message
from precast.runtime.chat.events import ArgumentsDelta, CallEnd, CallStart, TextDelta, join_events
from precast.runtime.core.generation import Generation
from precast.runtime.params import SamplingParams
from precast.runtime.results import ToolCall

ASKED = Conversation((QUESTION,), TOOLS)
CATS = ("", "", [("search", {"query": "cats"})])


@pytest.mark.parametrize("markers", ["text", "control"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_accepted_and_read_back_however_it_is_cut(name, markers):
    model_of(name, markers).check(26)


@pytest.mark.parametrize(
    ("name", "origin", "arguments", "reasoning", "parallel"),
    [
        ("hermes", "template", "json", "<think>THOUGHT</think>", True),
        ("opened thought", "template", "json", "<think>THOUGHT</think>", True),
        ("granite", "table", "json", None, True),
        ("llama", "template", "json", None, False),
        ("old mistral", "template", "json", None, True),
        ("new mistral", "template", "json", "[THINK]THOUGHT[/THINK]", True),
        ("parameters", "template", "tagged", "<think>THOUGHT</think>", True),
        ("pairs", "template", "tagged", "<think>THOUGHT</think>", True),
        ("quoted", "template", "quoted", "<|channel>thoughtTHOUGHT<channel|>", True),
        ("python", "template", "python", None, True),
        ("channels", "template", "json", "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant", False),
        ("unlisted", "template", "json", None, True),
        ("no tools", "fallback", "json", None, True),
    ],
)
def test_the_summary_says_what_was_learned(name, origin, arguments, reasoning, parallel):
    summary = json.loads(json.dumps(model_of(name).format.summary()))
    found = [summary[key] for key in ("origin", "arguments", "reasoning", "parallel_calls", "problem")]
    assert found == [origin, arguments, reasoning, parallel, None]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("{{ c.function.arguments.values() | join(' ') }}", "not JSON, Python or tagged"),
        ("{{ c.function.arguments | tojson | replace('731', '137') }}", "do not read back"),
        ("{{ raise_exception('No calls') }}", "No calls"),
    ],
)
def test_a_template_that_is_not_understood_is_reported_and_gets_the_fallback(arguments, problem):
    model = model_of(TEMPLATES["hermes"].replace("{{ c.function.arguments | tojson }}", arguments))
    assert problem in model.format.summary()["problem"]
    assert model.format.origin == "fallback"
    model.check(3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", '<tool_call>[{"name": "search", "arguments": {"query": "cats"}}]'),
        ("granite", '<function_call>[{"name": "search", "arguments": {"query": "cats"}}]'),
        ("granite", '[{"name": "search", "arguments": {"query": "cats"}}]'),
        ("no tools", '<tool_call>[{"name": "search", "arguments": {"query": "cats"}}]</tool_call>'),
        ("no tools", '<tool_call>{"name": "search", "arguments": {"query": "cats"}}</tool_call>'),
        ("no tools", '{"name": "search", "arguments": {"query": "cats"}}</tool_call>'),
        ("granite", '<|tool_call|>[{"name": "search", "arguments": {"query": "cats"}}]'),
        ("llama", '<|python_tag|>{"name": "search", "parameters": {"query": "cats"}}'),
        ("old mistral", '[TOOL_CALLS] [{"name": "search", "arguments": {"query": "cats"}}]'),
        ("hermes", '\n<tool_call>{"name":"search","arguments":{"query":"cats"}}</tool_call>\n'),
        ("channels", '<|channel|>commentary to=functions.search <|constrain|>json<|message|>{"query":"cats"}<|call|>'),
    ],
)
def test_a_spelling_that_the_model_prefers_to_its_templates_is_a_call(name, text):
    model = model_of(name)
    assert model.say(text, model.chat.prepare(ASKED)) == CATS


@pytest.mark.parametrize("text", ['Write {"name": "search", "parameters": {}} there.', '{"name": "my-app"}', "{"])
def test_prose_that_looks_like_an_unmarked_call_stays_prose(text):
    model = model_of("llama")
    assert model.say(text, model.chat.prepare(ASKED)) == ("", text, [])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_that_strays_anywhere_holds_valid_calls_and_none_as_text(name):
    model = model_of(name)
    prepared = model.chat.prepare(ASKED)
    schemas = {tool.name: tool.parameters for tool in TOOLS}
    for seed, reply in enumerate(varied_replies(10, model.format.calls.separators)):
        script, _ = model.written(replace(reply, reasoning="Hm."))
        earliest = script.index("assistant") if name == "channels" else 0  # chance would never close its thought
        tokens = model.babble(prepared, seed, script[: random.Random(seed).randrange(earliest, len(script)) + 9])
        _, text, calls = model.parse(tokens, prepared, seed)
        assert not any(trigger in text for trigger in model.format.triggers.values())
        for tool, arguments in calls:
            jsonschema.validate(arguments, schemas[tool])


@pytest.mark.parametrize(("name", "close"), [("parameters", "</parameter>"), ("pairs", "</arg_value>")])
def test_a_string_inside_a_tagged_value_may_spell_the_closing_tag(name, close):
    model = model_of(name)
    arguments = {"filters": {"tags": [f"it's {close}"]}}
    text, _ = model.written(Message("assistant", calls=(ToolCall("id", "search_all", json.dumps(arguments)),)))
    assert model.say(text, model.chat.prepare(ASKED))[2] == [("search_all", arguments)]


def test_a_thought_may_be_skipped_by_closing_it():
    model = model_of("hermes")
    assert model.say("</think>\n\nHello.", model.chat.prepare(ASKED)) == ("", "Hello.", [])


def test_a_call_written_in_a_thought_is_part_of_the_thought():
    model = model_of("hermes")
    found = model.say("<think>Use <tool_call> or not?</think>No.", model.chat.prepare(ASKED))
    assert found == ("Use <tool_call> or not?", "No.", [])


def test_a_reply_without_tools_has_no_constraint_and_still_loses_its_markup():
    model = model_of("channels")
    prepared = model.chat.prepare(Conversation((QUESTION,)))
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello.<|stop|>"
    assert prepared.constraint is None
    assert model.say(text, prepared) == ("Hm.", "Hello.", [])


def test_text_and_a_tagged_string_are_given_out_as_they_arrive():
    parser = model_of("parameters").chat.prepare(ASKED).new_parser()
    assert parser.push("One moment <tool") == [TextDelta("One moment")]
    start, opened = parser.push("_call>\n<function=search>\n<parameter=query>\n")
    assert (type(start), start.name, opened) == (CallStart, "search", ArgumentsDelta(0, '{"query": "'))
    assert parser.push('a "b"\n</para') == [ArgumentsDelta(0, 'a \\"b\\"')]
    assert not parser.called
    assert parser.push("meter>\n</function>") == [ArgumentsDelta(0, '"}'), CallEnd(0)]
    assert parser.called


def test_a_call_that_is_cut_short_keeps_its_start_and_has_no_end():
    parser = model_of("hermes").chat.prepare(ASKED).new_parser()
    events = parser.push('<tool_call>\n{"name": "search", "arguments": {"query": "ca', last=True)
    assert [call.arguments for call in join_events(events).calls] == ['{"query": "ca']
    assert CallEnd(0) not in events
    assert not parser.called


def test_a_generation_keeps_only_the_control_tokens_that_the_parser_needs():
    model = model_of("new mistral")
    generation = Generation(
        [1], SamplingParams(), model.tokenizer, max_tokens=99, tier="default", shown_tokens=model.chat.shown_tokens
    )
    tokens = model.tokenizer.encode("<|turn|>[TOOL_CALLS]now[ARGS]{}<|stop|>", add_special_tokens=False)
    assert "".join(generation.advance(*step).text for step in enumerate(tokens)) == "[TOOL_CALLS]now[ARGS]{}"


@pytest.mark.parametrize("size", [1, 100])
def test_text_that_only_looks_like_a_marker_is_kept(size):
    def parsed(text, name="hermes", answer=None):
        parser, starts = model_of(name).chat.prepare(ASKED, answer).new_parser(), range(0, len(text), size)
        return join_events(event for i in starts for event in parser.push(text[i : i + size], last=i == starts[-1]))

    for text in ("<thin", "say <think> and <tool_c", "On it <"):
        assert parsed(text) == Message("assistant", text)
    assert parsed('"<tool_call>"', answer=AnswerFormat("format", {"type": "string"})).text == '"<tool_call>"'
    assert parsed("cut off </thi", "opened thought").reasoning == "cut off </thi"


def test_a_block_that_the_template_only_describes_may_lack_its_first_marker():
    model = model_of(TEMPLATES["granite"].replace("<|start_of_role|>tools {# <|tool_call|> #}", "Use <tool_call>."))
    text = '{"name": "search", "arguments": {"query": "cats"}}</tool_call>'
    assert model.chat.format.origin == "table" and model.say(text, model.chat.prepare(ASKED)) == CATS
