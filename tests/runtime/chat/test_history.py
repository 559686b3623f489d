"""Writing a conversation for a template."""

from dataclasses import replace

import pytest
from chat_templates import TEMPLATES, model_of
from round_trips import QUESTION, TOOLS

from precast.runtime.chat import fallback
from precast.runtime.chat.conversation import Conversation, Message, Tool, ToolChoice
from precast.runtime.errors import OptionError
from precast.runtime.results import ToolCall

SYSTEM = Message("system", "Be brief.")


def round_trip(*arguments, result="Sunny"):
    calls = tuple(ToolCall(f"call_0123456789abcde{n}", "search", each) for n, each in enumerate(arguments))
    results = (Message("tool", f"{result} {n}", call_id=call.id) for n, call in enumerate(calls))
    return (Message("assistant", calls=calls), *results)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_prompt_of_an_agent_begins_with_the_last_and_shows_every_call_and_result(name):
    model = model_of(name)
    messages = (SYSTEM, QUESTION)
    for cities in (["Lisbon"], ["Oslo", "Quito"]):
        before = model.prompt(Conversation(messages, TOOLS))
        messages += round_trip(*(f'{{"query": "{city}"}}' for city in cities))
        after = model.prompt(Conversation(messages, TOOLS))
        assert after.startswith(before)
        assert all(city in after[len(before) :] and f"Sunny {n}" in after for n, city in enumerate(cities))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_choice_among_the_tools_leaves_the_prompt_as_it_is(name):
    model = model_of(name)
    named = Conversation((QUESTION,), TOOLS, ToolChoice("required", ("now",)))
    assert model.prompt(named) == model.prompt(Conversation((QUESTION,), TOOLS))
    assert "search_all" in model.prompt(named)
    assert "search_all" not in model.prompt(Conversation((QUESTION,), TOOLS, ToolChoice("none")))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", ['{"query": "Lis', "", "[1]", '{"query": "\\ud800"}'])
def test_a_call_with_broken_arguments_does_not_end_the_conversation(name, arguments):
    assert "Sunny" in model_of(name).prompt(Conversation((QUESTION, *round_trip(arguments)), TOOLS))


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_results_and_descriptions_write_no_control_token(name):
    model = model_of(name)

    def control_tokens(text):
        turns = round_trip(f'{{"query": "{text}"}}', result=text)
        tokens = model.chat.encode(Conversation((QUESTION, *turns), (Tool("search", text),)))
        return [token for token in tokens if token >= 256]

    markers = "".join(text for text in model.tokenizer.added_tokens if '"' not in text)
    assert control_tokens(markers) == control_tokens("plain")


def test_a_call_that_the_template_drops_is_written_with_the_models_own_token():
    model = model_of(TEMPLATES["granite"].replace("{# <|tool_call|> #}", "<|tool_call|><tool_call>"))
    tokens = model.chat.encode(Conversation((QUESTION, *round_trip("{}")), TOOLS))
    assert tokens.count(model.tokenizer.token_id("<tool_call>")) == 2


def test_the_fallback_reports_a_result_in_plain_words_and_needs_no_system_role():
    prompt = model_of("no tools").prompt(Conversation((SYSTEM, QUESTION, *round_trip("{}"), QUESTION), TOOLS))
    assert prompt.startswith("<|turn|>user\nBe brief.\n\nYou have access to the following tools:")
    assert "<|turn|>user\nThe tool search returned: Sunny 0" in prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_plain_answer_is_shown_only_with_tools_and_where_the_template_shows_no_call_or_thought(name):
    model = model_of(name)
    example = fallback.PLAIN_EXCHANGE[1].text
    before_question = model.prompt(Conversation((SYSTEM, QUESTION), TOOLS)).partition(QUESTION.text)[0]
    assert SYSTEM.text in before_question
    assert (example in before_question) == (not model.format.history.calls and not model.format.reasoning.known)
    assert example not in model.prompt(Conversation((QUESTION,)))
    assert example not in model.prompt(Conversation((QUESTION,), TOOLS, ToolChoice("none")))


@pytest.mark.parametrize("name", ["granite", "no tools"])
def test_the_example_is_said_to_be_one_before_the_user_speaks(name):
    prompt = model_of(name).prompt(Conversation((QUESTION,), TOOLS))
    between = prompt.partition(fallback.PLAIN_EXCHANGE[1].text)[2].partition(QUESTION.text)[0]
    assert "That was an example." in between
    for reminder in ("starting with <tool_call>", "(search, search_all, set-unit, now)"):
        assert (reminder in between) == (name == "no tools")


def test_the_example_does_not_put_two_turns_of_the_assistant_together():
    prompt = model_of("granite").prompt(Conversation((Message("assistant", "Hello."), QUESTION), TOOLS))
    assert fallback.PLAIN_EXCHANGE[1].text not in prompt


def test_a_system_message_is_followed_by_how_to_call_where_the_template_shows_no_call():
    model = model_of("granite")
    assert "Be brief.\n\nTo call a tool, start with <" in model.prompt(Conversation((SYSTEM, QUESTION), TOOLS))
    assert "To call a tool" not in model.prompt(Conversation((QUESTION,), TOOLS))
    assert "To call a tool" not in model_of("hermes").prompt(Conversation((SYSTEM, QUESTION), TOOLS))


def test_a_system_message_that_the_template_would_drop_after_a_result_is_kept():
    dropping = "m in messages if m.role != 'system' or messages[-1].role != 'tool' %}"
    assert model_of(TEMPLATES["hermes"].replace("m in messages %}", dropping)).shared_prefix() == 1


def test_a_call_is_kept_where_the_template_shows_either_text_or_calls():
    model = model_of(TEMPLATES["hermes"].replace("if m.tool_calls", "if m.tool_calls and not m.content"))
    model.check(4)
    turn, result = round_trip('{"query": "Lisbon"}')
    assert "Lisbon" in model.prompt(Conversation((QUESTION, replace(turn, text="Let me see."), result), TOOLS))


def test_a_tool_that_the_template_fails_on_gets_the_fallback():
    describing = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    model = model_of(describing + "{{ p.description + '.' }}{% endfor %}{% endfor %}" + TEMPLATES["pairs"])
    prepared = model.chat.prepare(Conversation((QUESTION,), (Tool("f", "", {"properties": {"x": {}}}),)))
    assert (model.format.origin, prepared.format.origin) == ("template", "fallback")
    assert model.say('<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>', prepared)[2] == [
        ("f", {"x": 1})
    ]


def test_a_conversation_that_the_template_refuses_is_an_error():
    with pytest.raises(OptionError, match="Roles must alternate"):
        model_of("no tools").prompt(Conversation((Message("assistant", "Hello."),)))


def test_a_result_that_the_template_would_show_as_the_users_words_is_said_to_be_a_result():
    as_user = TEMPLATES["hermes"].replace("{{ m.role }}", "{{ 'user' if m.role == 'tool' else m.role }}")
    conversation = Conversation((QUESTION, *round_trip('{"query": "a"}')), TOOLS)
    assert "The tool search returned: Sunny 0" in model_of(as_user).prompt(conversation)
    assert "returned" not in model_of("hermes").prompt(conversation)
