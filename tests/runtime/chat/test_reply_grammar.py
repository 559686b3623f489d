"""What a reply may be: the choice of tools, an answer's format, the thought and a prefill."""

from dataclasses import replace

import pytest
from chat_templates import TEMPLATES, model_of
from round_trips import QUESTION, TOOLS

from precast.runtime.chat.conversation import AnswerFormat, Conversation, Message, ToolChoice
from precast.runtime.errors import OptionError
from precast.runtime.results import ToolCall

SEARCH = ToolCall("searching", "search", '{"query": "cats"}')
NOW = ToolCall("thetimeis", "now", "{}")
NAMED = AnswerFormat("response_format", {"properties": {"name": {"type": "string"}}, "required": ["name"]})
THINKERS = ["hermes", "opened thought", "new mistral", "quoted", "channels"]


def reply(name, message, choice=None, answer=None):
    """Return the text and the names of the calls that a message is read as, or None if the grammar refuses it."""
    model = model_of(name)
    text, stage = model.written(message)
    prepared = model.chat.prepare(Conversation((QUESTION,), TOOLS, choice or ToolChoice()), answer)
    assert stage == prepared.stage
    found = model.say(text, prepared)
    return found and (found[1], [name for name, _ in found[2]])


def calling(*calls):
    return Message("assistant", "", "Hm.", calls)


def saying(text):
    return Message("assistant", text, "Hm.")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_choice_of_tools_is_enforced(name):
    required, allowed = ToolChoice("required"), ToolChoice("auto", ("now",))
    named = ToolChoice("required", ("search",), parallel=False)
    assert reply(name, calling(NOW), required) == ("", ["now"])
    assert reply(name, saying("No."), required) is None
    assert reply(name, calling(SEARCH), named) == ("", ["search"])
    assert reply(name, calling(NOW), named) is None
    assert reply(name, calling(NOW), allowed) == ("", ["now"])
    assert reply(name, saying("No."), allowed) == ("No.", [])
    assert reply(name, calling(SEARCH), allowed) is None


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ("llama", "channels")])
def test_parallel_calls_can_be_turned_off(name):
    assert reply(name, calling(SEARCH, NOW)) == ("", ["search", "now"])
    assert reply(name, calling(SEARCH, NOW), ToolChoice(parallel=False)) is None


@pytest.mark.parametrize("name", TEMPLATES)
def test_with_tools_and_a_format_the_reply_is_a_call_or_an_answer_in_that_format(name):
    assert reply(name, calling(SEARCH), answer=NAMED) == ("", ["search"])
    assert reply(name, saying("No."), answer=NAMED) is None
    for text in ('{"name": "my-app"}', '{"name": "search"}', '{"name": "<tool_call>"}'):
        assert reply(name, saying(text), answer=NAMED) == (text, [])


@pytest.mark.parametrize("markers", ["text", "control"])
def test_the_format_starts_after_a_thought_that_the_prompt_opened(markers):
    model = model_of("opened thought", markers)
    prepared = model.chat.prepare(Conversation((QUESTION,)), NAMED)
    assert model.say('Is it {?\n</think>\n\n{"name": "a"}', prepared) == ("Is it {?", '{"name": "a"}', [])
    assert model.say('{"name": "a"}', prepared) is None


def test_a_model_that_does_not_think_starts_its_format_at_once():
    model = model_of("granite")
    assert model.say('<think></think>{"name": "a"}', model.chat.prepare(Conversation((QUESTION,)), NAMED)) is None


@pytest.mark.parametrize("markers", ["text", "control"])
@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (4, "abcd"), (5, "abcdé")])
def test_a_thought_is_closed_after_its_budget_at_the_end_of_a_character(name, markers, budget, thought):
    model = model_of(name, markers)
    answer = AnswerFormat("choices", choices=["yes", "no"])
    prepared = model.chat.prepare(Conversation((QUESTION,), thinking_budget=budget), answer)
    opening = "" if prepared.stage == "thinking" else model.format.reasoning.open
    reasoning, text, _ = model.parse(model.babble(prepared, 0, f"{opening}abcdéfgh"), prepared)
    assert reasoning == thought
    assert text in ("yes", "no")


@pytest.mark.parametrize("markers", ["text", "control"])
def test_a_budget_leaves_alone_a_short_thought_and_the_answer(markers):
    model = model_of("hermes", markers)
    prepared = model.chat.prepare(Conversation((QUESTION,), thinking_budget=4))
    assert model.say("<think>ab</think>A long answer.", prepared) == ("ab", "A long answer.", [])
    assert model.say("A long answer.", prepared) == ("", "A long answer.", [])
    assert model.say("<think>abcde</think>A long answer.", prepared) is None


def continuing(text="", reasoning="", **fields):
    return Conversation((QUESTION, Message("assistant", text, reasoning)), continue_final_message=True, **fields)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_final_message_is_continued_and_not_repeated(name):
    model = model_of(name)
    conversation = continuing("It is ", tools=TOOLS)
    assert model.prompt(conversation).endswith("It is ")
    assert model.say("late.", model.chat.prepare(conversation)) == ("", "late.", [])
    assert model.say('"a"}', model.chat.prepare(continuing('{"name": '), NAMED)) == ("", '"a"}', [])
    assert model.prompt(continuing()) == model.prompt(Conversation((QUESTION,)))


@pytest.mark.parametrize("conversation", [continuing(reasoning="I wonder"), continuing("<think>\nI wonder")])
def test_a_thought_is_continued(conversation):
    model = model_of("hermes")
    assert model.prompt(conversation).endswith("<think>\nI wonder")
    prepared = model.chat.prepare(replace(conversation, thinking_budget=5))
    assert model.say(" why.</think>Yes.", prepared) == (" why.", "Yes.", [])
    assert model.say(" why not.</think>Yes.", prepared) is None


def test_a_call_follows_a_final_message_or_is_finished_from_it():
    model = model_of("hermes")
    call = '<tool_call>\n{"name": "search", "arguments": {"query": "cats"}}\n</tool_call>'
    found = ("", "", [("search", {"query": "cats"})])
    conversation = continuing("Let me see.", tools=TOOLS)
    assert model.say(call, model.chat.prepare(conversation)) == found
    assert model.say(call, model.chat.prepare(replace(conversation, choice=ToolChoice("required")))) == found
    assert model.say(call[56:], model.chat.prepare(continuing(call[:56], tools=TOOLS))) == found


def test_a_final_message_that_cannot_be_continued_is_refused():
    with pytest.raises(OptionError, match="not the start of a reply that fits response_format"):
        model_of("hermes").chat.prepare(continuing("Sure"), NAMED)
    with pytest.raises(OptionError, match="needs a final message from the assistant"):
        Conversation((QUESTION,), continue_final_message=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS, "choice": ToolChoice("auto", ("other",))}, "not in tools"),
        ({"choice": ToolChoice("required")}, "not in tools"),
        ({"variables": {"tools": []}}, "cannot set tools"),
    ],
)
def test_a_conversation_that_contradicts_itself_is_refused(fields, cause):
    with pytest.raises(OptionError, match=cause):
        Conversation((QUESTION,), **fields)
