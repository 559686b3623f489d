"""Each call format's grammar and parser, on replies that a model might write."""

import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from precast.runtime.server import tools
from precast.runtime.server.formats import Rule
from precast.runtime.server.protocol import ChatBody, parse_body
from precast.runtime.server.reply import ReplyParser, merge_deltas
from precast.runtime.text.grammar import GrammarCompiler
from precast.runtime.text.tokenizer import Tokenizer

ARGUMENTS = r'{"q": "a } \" </tool_call> \\", "n": {"m": 1}}'
CALL = f'{{"name": "find", "arguments": {ARGUMENTS}}}'
REPLIES = {
    "<tool_call>": (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", 2),
    "<tool_call>[": (f"<tool_call>[{CALL}]", 1),
    "<|tool_call|>": (f"<|tool_call|>[{CALL}, {CALL}]", 2),
    "[TOOL_CALLS]": (f"[TOOL_CALLS][{CALL}]", 1),
    '"parameters": ': (CALL.replace("arguments", "parameters"), 1),
}
THINK, UNTHINK, END = 259, 260, 257


def thinking_tokenizer():
    files = tiny.tokenizer_files()
    definition = json.loads(files["tokenizer.json"])
    added = definition["added_tokens"]
    added += [{**added[0], "id": THINK, "content": "<think>"}, {**added[0], "id": UNTHINK, "content": "</think>"}]
    return Tokenizer({**files, "tokenizer.json": json.dumps(definition).encode()})


GRAMMARS = GrammarCompiler(thinking_tokenizer(), 270)


def constraint_for(format, choice, answer=None):
    tool = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
    body = parse_body(json.dumps({"messages": [{}], "tools": [tool], "tool_choice": choice}).encode(), ChatBody)
    return GRAMMARS.compile(tools.tool_grammar(body, tools.offered_tools(body), format, answer), "tools")


def admits(constraint, tokens):
    for token in tokens:
        if not constraint.allowed()[token]:
            return False
        if constraint.accept(token):
            return True
    return bool(constraint.allowed()[END])


def parsed(text, size, **options):
    parser = ReplyParser(**{"thinking": False, "calls": None, "free_text": True, **options})
    starts = range(0, len(text), size)
    return merge_deltas([d for i in starts for d in parser.push(text[i : i + size], last=i == starts[-1])])


@pytest.mark.parametrize("sign", REPLIES)
def test_the_grammar_admits_good_calls_and_no_others(sign):
    format, (reply, _) = tools.native_format(f"tools {sign}"), REPLIES[sign]
    for choice, text, expected in [
        ("required", reply, True),
        ("required", "Sure. " + reply, False),
        ("auto", "Sure. " + reply, True),
        ("auto", "No call <tool here.", True),
        ("auto", "Sure. " + reply.replace("find", "lose"), False),
        ("auto", reply[:30], False),
    ]:
        assert admits(constraint_for(format, choice), text.encode()) == expected, (choice, text)
    for text, expected in ((reply, True), ("yes", True), ("no", False)):
        assert admits(constraint_for(format, "auto", Rule('"yes"', "answer")), text.encode()) == expected


@given(st.sampled_from(list(REPLIES)), st.integers(1, 200))
def test_a_reply_parses_the_same_in_pieces_of_any_size(sign, size):
    reply, count = REPLIES[sign]
    message = parsed(f"<think>\nuse <tool_call>?</think>\n\nOn it <{reply}", size, calls=tools.NATIVE_FORMATS[sign])
    assert (message["reasoning_content"], message["content"]) == ("use <tool_call>?", "On it <")
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "find", "arguments": ARGUMENTS}] * count


@pytest.mark.parametrize("size", [1, 100])
def test_text_that_only_looks_like_a_marker_is_kept(size):
    for text in (" <thin", "\n\nsay <think> and <tool_c", "  "):
        assert parsed(text, size, calls=tools.TAGGED) == {"role": "assistant", "content": text}
    assert parsed('"<tool_call>"', size, calls=tools.TAGGED, free_text=False)["content"] == '"<tool_call>"'
    assert parsed("cut off </thi", size, thinking=True)["reasoning"] == "cut off </thi"


def test_a_grammar_waits_for_the_thinking_to_end():
    def admitted(tokens, already=False):
        constraint = GRAMMARS.compile('start: "yes"', "choices")
        constraint.allow_thinking(already=already)
        return admits(constraint, tokens)

    assert admitted([THINK, *b"anything", UNTHINK, *b"yes"]) and admitted(b"yes")
    assert admitted([*b"anything", UNTHINK, *b"yes"], already=True)
    assert not admitted([THINK, *b"yes"]) and not admitted([THINK, UNTHINK, *b"no"]) and not admitted([*b"y", THINK])
