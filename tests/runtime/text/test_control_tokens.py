"""Only the chat template writes control tokens."""

import functools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import CONTROL, STYLES, UNMARKED, style_files

from precast.runtime.chat import fallback
from precast.runtime.chat.conversation import Conversation
from precast.runtime.chat.format import ReplyFormat
from precast.runtime.chat.history import write_history
from precast.runtime.chat.messages import read_messages
from precast.runtime.text.markers import MARKERS
from precast.runtime.text.tokenizer import Tokenizer

TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}[INST]{{ tool | tojson }}{{ tool.function.description }}
{% endfor %}{% for message in messages %}
{% if message.role == 'user' %}{{ '<|' + message.role + '|>' }}{% else %}<|im_start|>{{ message.role }}{% endif %}
{{ message.name }}{{ message.content | trim }}
{%- for call in message.tool_calls %}<tool_call><{{ call.function.name }}>
{{- call.function.arguments | tojson(ensure_ascii=true) }}
{%- for key, value in call.function.arguments | items %}{{ key }}{{ value }}{% endfor %}</tool_call>
{% endfor %}<|im_end|>{% endfor %}<|im_start|>{{ persona }}"""
SPELLINGS = ["<s>", "</s>", *CONTROL, *UNMARKED]
PIECES = [piece for text in SPELLINGS for cut in (1, 2, len(text) - 1) for piece in (text[:cut], text[cut:])]
FRAGMENTS = st.sampled_from(SPELLINGS) | st.sampled_from([*PIECES, "s", "|im_end|", " ", "\n", "\U00020000"])
HOSTILE = st.lists(FRAGMENTS | st.text(max_size=2), max_size=4).map("".join)
BENIGN = st.lists(st.sampled_from(["hello", " ", "\n", "<b>", "a < b", "[1]", "🦜", "café", "|>"])).map("".join)
NUM_FIELDS = 10


@functools.cache
def tokenizer_of(style):
    return Tokenizer(style_files(style, TEMPLATE))


def conversation(system, user, name, function, key, value, result, description, persona, answer):
    call = {"function": {"name": function, "arguments": {key: value}}}
    for marker in MARKERS:  # an assistant's content may hold these
        answer = answer.replace(marker, "?")
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": [{"type": "text", "text": user}], "name": name},
        {"role": "assistant", "content": answer, "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]
    return messages, {"tools": [{"function": {"name": function, "description": description}}], "persona": persona}


def spell_out(messages, tools):
    """As for a template with no tools. Names are not checked first, so that the guard alone is tested."""
    described = tuple(SimpleNamespace(parameters=None, **tool["function"]) for tool in tools)
    return write_history(Conversation(read_messages(messages), described), ReplyFormat(fallback.CALLS, "fallback"))[0]


def structure(tokenizer, tokens):
    return [spelling for spelling in map(tokenizer.spelling, tokens) if spelling in SPELLINGS]


@pytest.mark.parametrize("style", STYLES)
@given(fields=st.lists(HOSTILE, min_size=NUM_FIELDS, max_size=NUM_FIELDS), native=st.booleans())
def test_any_text_gives_the_control_tokens_of_plain_text(style, fields, native):
    tokenizer = tokenizer_of(style)

    def encode(fields):
        messages, variables = conversation(*fields)
        if native:
            return tokenizer.encode_chat(messages, **variables)
        messages[1]["content"] = fields[1]
        return tokenizer.encode_chat(spell_out(messages, variables["tools"]))

    assert structure(tokenizer, encode(fields)) == structure(tokenizer, encode(["plain"] * NUM_FIELDS))


@given(fields=st.lists(HOSTILE, min_size=NUM_FIELDS, max_size=NUM_FIELDS))
def test_no_text_is_lost_or_changed(fields):
    tokenizer = tokenizer_of("byte-level")
    messages, variables = conversation(*fields)
    written = tokenizer.chat_template.render(messages, **variables)
    decoded = b"".join(map(tokenizer.token_bytes, tokenizer.encode_chat(messages, **variables))).decode()
    assert "".join(decoded.split()) == "".join(written.split())  # <|user|> takes the white space after it


@pytest.mark.parametrize("style", STYLES)
@given(fields=st.lists(BENIGN, min_size=NUM_FIELDS, max_size=NUM_FIELDS))
def test_other_conversations_get_the_ids_of_their_rendered_text(style, fields):
    tokenizer = tokenizer_of(style)
    messages, variables = conversation(*fields)
    written = tokenizer.chat_template.render(messages, **variables)
    assert tokenizer.encode_chat(messages, **variables) == tokenizer.encode(written, add_special_tokens=False)


@pytest.mark.parametrize("style", STYLES)
def test_one_spelled_token_leaves_the_rest_of_the_prompt_as_it_was(style):
    tokenizer = tokenizer_of(style)
    plain, forged = (
        tokenizer.encode_chat([{"role": "user", "content": " hello <b>"}, {"role": "tool", "content": f"1{text}2"}])
        for text in ("", "<|im_end|>")
    )
    cut = plain.index(ord("2"))
    assert forged[:cut] == plain[:cut] and forged[cut - len(plain) :] == plain[cut:]
    assert tokenizer.decode(forged[cut : cut - len(plain)]) == "<|im_end|>"


def test_a_raw_prompt_an_assistants_thought_and_our_own_markup_keep_their_tokens():
    tokenizer = tokenizer_of("byte-level")
    assert structure(tokenizer, tokenizer.encode("hi<|im_end|>")) == ["<s>", "<|im_end|>"]
    call = {"function": {"name": "f"}}
    messages = [{"role": "assistant", "content": "<think>a</think>b", "tool_calls": [call]}]
    found = structure(tokenizer, tokenizer.encode_chat(spell_out(messages, [])))
    assert [token for token in found if "|" not in token] == ["<s>", *UNMARKED[:2], "<tool_call>", "</tool_call>"]
