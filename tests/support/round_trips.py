"""Have a template render replies, and check that our grammar accepts them and our parser reads them back.

What a reply looks like comes from the template alone. The learned format only says where the turn ends.
"""

import functools
import json
import random
import re
from dataclasses import replace
from itertools import repeat

import numpy as np
import tiny

from precast.runtime.chat.conversation import Conversation, Message, Tool, ToolChoice
from precast.runtime.chat.events import CallEnd, join_events
from precast.runtime.chat.grammar import reply_grammar
from precast.runtime.chat.model import ChatModel, PreparedChat
from precast.runtime.chat.spelling import MARKER, common_start, lexemes
from precast.runtime.results import ToolCall
from precast.runtime.text.tokenizer import Tokenizer

QUESTION = Message("user", "What now?")
THOUGHT = "Let me see: 1 < 2, é.\nSo I will."
STRINGS = [
    "Paris", "naïve 東京 🦜", 'she said "hi"', "it's", "two\nlines", "a\\b\\n", "123", "1.5", "true", "null", "",
    '{"a": [1]}', "x < y && z > 0", "f(a, b=2)]", "  indented\n", "tab\there",
]  # fmt: skip


def _described(**schema):
    return {**schema, "description": "-"}


def _object(required=(), **properties):
    return _described(type="object", properties=properties, required=list(required))


TEXT, INTEGER = _described(type="string"), _described(type="integer")
FILTERS = _object(["tags"], tags=_described(type="array", items=TEXT), span=_object(low=INTEGER, high=INTEGER))
TOOLS = (
    Tool("search", "Search.", _object(["query"], limit=INTEGER, query=TEXT, exact=_described(type="boolean"))),
    Tool("search_all", "Filter.", _object(filters=FILTERS, ratio=_described(type="number"), note=TEXT)),
    Tool("set-unit", "Set.", _object(["unit"], unit=_described(type="string", enum=["C", "F", "10"]))),
    Tool("now", "The time.", {"type": "object", "properties": {}}),
)


def varied_call(draw, number):
    filters = {"span": {"high": 9, "low": -3}, "tags": draw.sample(STRINGS, draw.randrange(4))}
    ratio = draw.choice([0.25, -3, 1e-07])
    name, needed, optional = draw.choice(
        [
            ("search", {"query": STRINGS[number % len(STRINGS)]}, {"limit": 12, "exact": draw.random() < 0.5}),
            ("search_all", {"filters": filters}, {"ratio": ratio, "note": draw.choice(STRINGS)}),
            ("set-unit", {"unit": draw.choice(["C", "10"])}, {}),
            ("now", {}, {}),
        ][: 1 if number < len(STRINGS) else 4]
    )
    members = [*needed.items(), *(member for member in optional.items() if draw.random() < 0.6)]
    draw.shuffle(members)
    return ToolCall(f"call_{draw.getrandbits(64):016x}", name, json.dumps(dict(members)))


def varied_replies(count, parallel):
    """The first replies try each of `STRINGS` in turn."""
    for number in range(count):
        draw = random.Random(number)
        size = 0 if number >= len(STRINGS) and number % 5 == 0 else draw.choice([1, 2, 3]) if parallel else 1
        calls = tuple(varied_call(draw, number + 100 * i) for i in range(size))
        text = draw.choice(["", 'I\'ll look: {"name": "my-app"}, ça va.']) if calls else "It is <b>20</b> °C.\n\nBye."
        yield Message("assistant", text, draw.choice(["", THOUGHT]), calls)


def byte_tokenizer(template, markers="text", ends=()):
    """A tokenizer of bytes, in which the template's markers are `text`, `added` tokens or `control` tokens."""
    files = tiny.tokenizer_files()
    definition = json.loads(files["tokenizer.json"])
    added = definition["added_tokens"]
    found = [] if markers == "text" else [x for x in MARKER.findall(template) if re.fullmatch(r"[^'{}\\+~]+", x)]
    for text in dict.fromkeys([*ends, *found]):
        if text not in [token["content"] for token in added]:
            added.append({**added[0], "id": 256 + len(added), "content": text, "special": markers != "added"})
    stops = [257, *(token["id"] for token in added if token["content"] in ends)]
    changed = {"tokenizer.json": json.dumps(definition), "generation_config.json": json.dumps({"eos_token_id": stops})}
    changed["chat_template.jinja"] = template
    return Tokenizer(files | {name: text.encode() for name, text in changed.items()}), 256 + len(added)


def read(parser, text, sizes):
    """Return the reasoning, text and calls that a parser finds in `text`, cut into pieces of these sizes."""
    events = []
    while text:
        size = next(sizes)
        events += parser.push(text[:size])
        text = text[size:]
    events += parser.push("", last=True)
    message = join_events(events)
    assert sum(isinstance(event, CallEnd) for event in events) == len(message.calls), f"unfinished: {message}"
    return message.reasoning, message.text, [(call.name, json.loads(call.arguments)) for call in message.calls]


class Model:
    """A tokenizer and its template, which can be made to say any text."""

    def __init__(self, tokenizer, vocab_size):
        self.tokenizer = tokenizer
        self.chat = ChatModel(tokenizer, vocab_size)
        self.format = self.chat.format

    def prompt(self, conversation):
        return self.tokenizer.decode(self.chat.encode(conversation))

    def say(self, text, prepared, seed=0):
        """Return what `text` is read as, however it is cut, or None if the grammar does not let a model write it."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        if constraint := prepared.constraint and prepared.constraint.copy():
            ended = False
            for token in tokens:
                if ended or not constraint.allowed()[token]:
                    return None
                ended = constraint.accept(token)
            if not ended and not constraint.allowed()[self.chat.grammars.end_tokens].all():
                return None
        return self.parse(tokens, prepared, seed)

    def parse(self, tokens, prepared, seed=0):
        shown = [token for token in tokens if token in self.chat.shown_tokens or not self.tokenizer.is_silent(token)]
        text = b"".join(map(self.tokenizer.token_bytes, shown)).decode()
        draw = random.Random(seed)
        cuts = (repeat(len(text)), repeat(1), iter(lambda: draw.randint(1, 9), 0))
        whole, *others = (read(prepared.new_parser(), text, sizes) for sizes in cuts)
        assert others == [whole, whole], f"read differently when cut: {text!r}"
        return whole

    def babble(self, prepared, seed, script="", limit=3000):
        """Return the tokens of a random reply. It follows `script` for as long as the grammar lets it."""
        constraint, draw, tokens = prepared.constraint.copy(), np.random.default_rng(seed), []
        wanted = self.tokenizer.encode(script, add_special_tokens=False)
        weights = np.ones(self.chat.grammars.vocab_size)
        weights[list(b"\"'}]),<")] = weights[256:] = 25  # what closes a value, so that the reply ends
        weights[128:256] = 0.05
        while len(tokens) < limit:
            allowed = constraint.allowed()
            if wanted and allowed[wanted[0]]:
                tokens.append(wanted.pop(0))
            else:
                wanted = []
                tokens.append(int(draw.choice(len(weights), p=weights * allowed / (weights * allowed).sum())))
            if constraint.accept(tokens[-1]):
                return tokens
        return None

    def written(self, reply):
        """Return the text of `reply` as the template has a model write it, and the stage that it starts at."""
        variables = {"enable_thinking": bool(reply.reasoning), "thinking": bool(reply.reasoning)}
        prompt = self.prompt(Conversation((QUESTION,), TOOLS, variables=variables))
        variables["add_generation_prompt"] = False
        whole = self.prompt(Conversation((QUESTION, reply), TOOLS, variables=variables))
        prompt, whole = prompt.rpartition(QUESTION.text)[2], whole.rpartition(QUESTION.text)[2]
        shared = prompt if whole.startswith(prompt) else common_start(prompt, whole)
        text, stage = whole[len(shared) :], self.format.stage(shared)
        reasoning = self.format.reasoning
        if ending := self.format.text_end.strip():
            ending = re.escape(lexemes(ending)[0] if MARKER.match(ending) else ending)
            text = re.sub(rf"\s*{ending}(\s|{MARKER.pattern})*$", "", text)
            if reply.calls and reply.text and re.search(rf"{re.escape(reply.text)}\s*{ending}", text):
                return self.written(replace(reply, text=""))  # the template gives the text a turn of its own
        if self.format.stage(prompt) != "start" and reasoning.close in text and reasoning.open not in text:
            stage = "thinking"  # history leaves out what the prompt opened
        if stage == "thinking" and reasoning.close not in text:  # the template drops what the model thought
            text = reply.reasoning + reasoning.close + text
        return text, stage

    def check(self, count):
        """Raise an AssertionError for the first of `count` varied replies that does not make the round trip."""

        @functools.cache
        def prepare(stage):
            lark = reply_grammar(self.format, TOOLS, ToolChoice(), stage, None)
            return PreparedChat(
                [], self.format, TOOLS, stage, "", False, False, self.chat.grammars.compile(lark, "tools")
            )

        assert self.chat.prepare(Conversation((QUESTION,), TOOLS)).format is self.format, "it refuses the tools"
        for seed, reply in enumerate(varied_replies(count, self.format.calls.separators)):
            text, stage = self.written(reply)
            found = self.say(text, prepare(stage), seed)
            assert found, f"the grammar refuses {text!r}"
            kept = [part if part[:8] in text else "" for part in (reply.reasoning, reply.text)]
            wanted = [*kept, [(call.name, json.loads(call.arguments)) for call in reply.calls]]
            got = [found[0].strip(), found[1].strip(), found[2]]
            assert json.dumps(got, sort_keys=True) == json.dumps(wanted, sort_keys=True), f"{text!r} is read as {got}"

    def shared_prefix(self):
        """Return the share of an agent's first prompt that its second begins with, which must show call and result."""
        first = (Message("system", "Be brief."), QUESTION)
        call = ToolCall("call_0123456789abcdef", "search", '{"query": "Lisbon"}')
        turns = (Message("assistant", "", THOUGHT, (call,)), Message("tool", "Sunny", call_id=call.id))
        before, after = (self.prompt(Conversation(messages, TOOLS)) for messages in (first, first + turns))
        assert all(text in after for text in ("Be brief.", "Lisbon", "Sunny")), f"history is missing from {after!r}"
        return len(common_start(before, after)) / len(before)
