"""The grammar that a reply is held to: free thought, then calls, an answer in a format, or free text."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from precast.runtime.chat.arguments import value_open
from precast.runtime.chat.conversation import AnswerFormat, Tool, ToolChoice
from precast.runtime.chat.format import JSON, CallFormat, ReplyFormat, Stage, Tags
from precast.runtime.chat.rules import ANY, INTRACTABLE, Rules, either
from precast.runtime.chat.schema import Json, Schema, listed_values
from precast.runtime.chat.spelling import NAME, SPACE, escape, pattern
from precast.runtime.chat.values import Values
from precast.runtime.errors import OptionError
from precast.runtime.text.grammar import choices_rule, literal, regex_rule
from precast.runtime.text.grammar_limits import check_schema_size

MAX_CALLS = 16  # in one reply
MAX_TOOLS = 512


def reply_grammar(
    format: ReplyFormat, tools: Sequence[Tool], choice: ToolChoice, stage: Stage, wanted: AnswerFormat | None
) -> str:
    """Return Lark for a reply that starts at `stage`."""
    if len(tools) > MAX_TOOLS:
        raise OptionError(f"There are {len(tools):,} tools, and the limit is {MAX_TOOLS}. Send fewer.", field="tools")
    check_schema_size({tool.name: tool.parameters for tool in tools}, "tools")
    rules = Rules(wanted.field if wanted and not tools else "tools")
    answer = _answer(rules, wanted) if wanted else None
    with _shallow_references("tools"):
        arguments = {tool.name: _arguments(rules, format.calls, tool) for tool in choice.among(tools)}
    calls = _Calls(rules, format.calls, arguments, parallel=choice.parallel)
    text_open = "" if stage == "text" else format.text_open
    starts = format.first_heads(stage) if arguments else ()

    def body(reserved: Sequence[str] = ()) -> str:
        """Return an expression for what follows the thought. Free text starts with no regex in `reserved`."""
        if choice.mode == "required":
            return calls.from_heads(starts)
        if answer is not None:
            ending = f"{literal(format.text_close)}?" if format.text_close else ""
            written = f"{literal(text_open) if text_open else ''} {answer} {ending}"
            return either([written, calls.from_heads(starts, beside_json=True)]) if starts else written
        own_starts = [start for start in starts if text_open or start not in format.calls.openings]
        if text_open:
            text = f"/{SPACE}{escape(text_open)}/ {_free_text(rules, format, calls, [])}"
        else:  # a call of a tool that is not allowed must not pass for text
            names = "(" + "|".join(escape(tool.name) for tool in tools) + ")"
            text = _free_text(rules, format, calls, [*reserved, *(pattern(start, names) for start in own_starts)])
        return either([text, calls.from_heads(own_starts)]) if own_starts else text

    # The parser splits off a thought even if the model is not known to think, so free text has to allow for one.
    reasoning = format.reasoning
    may_think = reasoning.known or (answer is None and choice.mode != "required")
    if stage != "thinking" and not (stage == "start" and may_think):
        return rules.lark(body())
    thought = rules.rule(f"{ANY} {literal(reasoning.close)}", "[lazy]")
    after = f"{literal(reasoning.gap) if reasoning.gap and answer is not None else ''} {body()}"
    if stage == "thinking":
        return rules.lark(f"{thought} {after}")
    thoughts = [f"/{SPACE}{escape(reasoning.open)}/ {thought}"]
    thoughts += [f"/{SPACE}{escape(reasoning.close)}/"] if reasoning.known else []
    return rules.lark(f"{either(thoughts)} {after} | {body([escape(marker) for marker in reasoning.first_markers])}")


def answer_grammar(wanted: AnswerFormat) -> str:
    """Return Lark for a raw completion, which has no thought and no calls."""
    rules = Rules(wanted.field)
    return rules.lark(_answer(rules, wanted))


class _Calls:
    """Expressions for a reply's calls, given the rule for each tool's arguments."""

    def __init__(self, rules: Rules, format: CallFormat, arguments: dict[str, str], *, parallel: bool) -> None:
        self._rules = rules
        self._format = format
        self._parallel = parallel
        self.arguments = arguments

    def from_heads(self, heads: Sequence[str], *, after: str = "", beside_json: bool = False) -> str:
        """Return an expression for calls that begin with one of `heads`, of which `after` has been matched."""
        format, rules = self._format, self._rules
        parts = [self._call(heads, after, beside_json)]
        if self._parallel and format.separators:
            parts.append(f"{self._call(format.separators)}{{0,{MAX_CALLS - 1}}}")
        if any(format.closings):
            parts.append(either([f"/{SPACE}{pattern(closing)}/" for closing in format.closings]))
        # An end token is allowed wherever the grammar is complete. One that is not listed as such is text here.
        parts.append(f"/[ \\n]{{1,2}}{f'|{SPACE}{escape(format.end)}' if format.end else ''}/?")
        if any(format.closings):
            parts[-2:] = [rules.terminal(" ".join(parts[-2:]))]
        return rules.rule(" ".join(parts))

    def _call(self, heads: Sequence[str], after: str = "", beside_json: bool = False) -> str:
        alternatives = []
        for head in heads:
            for name, arguments in self.arguments.items():
                if beside_json and head.startswith(("{", "[{")):  # cut into the lexemes of the answer's JSON
                    pieces = re.findall(r'"[^"]*"|[:,] ?|\S', head.replace(NAME, name).rstrip() + " ")
                    alternatives.append(" ".join([*map(literal, pieces), arguments]))
                    continue
                space = "" if self._format.tags or self._format.notation != JSON else r"[ \n]?"
                alternatives.append(
                    f"/{'' if after else SPACE}{pattern(head, escape(name), after=after)}{space}/ {arguments}"
                )
        return self._rules.rule(either(alternatives))


def _free_text(rules: Rules, format: ReplyFormat, calls: _Calls, reserved: Sequence[str]) -> str:
    """Return an expression for text that starts with no regex in `reserved`, and for the calls that may follow it."""
    others = rf" & ~(/\s*({'|'.join(reserved)})/ {ANY})" if reserved else ""
    alternatives = [rules.terminal(ANY + others), '""']
    for trigger in dict.fromkeys(format.triggers.values() if calls.arguments else ()):
        lead = rules.rule(rules.terminal(f"({ANY} {literal(trigger)}){others}"), "[lazy]")
        heads = [opening for opening, own in format.triggers.items() if own == trigger]
        alternatives.append(f"{lead} {calls.from_heads(heads, after=trigger)}")
    return either(alternatives)


@contextlib.contextmanager
def _shallow_references(field: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise OptionError(f"{field} has too long a chain of $ref. Shorten it.", field=field) from None


def _answer(rules: Rules, wanted: AnswerFormat) -> str:
    if wanted.json_schema is not None:
        schema = Schema.read(wanted.json_schema, strict=wanted.strict, field=wanted.field)
        with _shallow_references(wanted.field):
            return Values(rules, schema, JSON, answer=True).value(schema.root)
    if wanted.regex is None:
        return rules.terminal(choices_rule(wanted.choices or (), wanted.field))
    if not rules.is_tractable(wanted.regex):
        raise OptionError(f"{wanted.field} cannot be enforced: {INTRACTABLE}.", field=wanted.field)
    return rules.rule(regex_rule(wanted.regex))


def _arguments(rules: Rules, format: CallFormat, tool: Tool) -> str:
    schema = Schema.of_tool(tool)
    values = Values(rules, schema, format.notation, nulls=not tool.strict)
    roots = values.branches(schema.root)
    values = values.within(roots)
    if format.tags:
        return rules.rule(either([_tagged(rules, format.tags, values, node) for node in roots]))
    return rules.rule(values.keywords()) if format.keywords else values.value(schema.root)


def _tagged(rules: Rules, tags: Tags, values: Values, node: Json) -> str:
    close = f"/{escape(tags.padding)}{escape(tags.close)}/"

    def string(branch: Json) -> str:
        if (listed := listed_values(branch)) is not None:
            return rules.terminal(f"{either([literal(x) for x in listed if isinstance(x, str)])} {close}")
        if (body := values.string_body(branch if "type" in branch else {})) == f"({ANY})":
            return rules.rule(f"{ANY} {literal(tags.close)}", "[lazy]")
        return rules.terminal(f"({body} & ~({ANY} {literal(tags.close)} {ANY})) {close}")

    def member(key: str | None, value: Any) -> str:
        def lead(opens: Sequence[str]) -> str:
            name = literal(key) if key is not None else r"/[A-Za-z0-9_.\-]+/"
            if key is None and (listed := [*node.get("properties", ()), *node.get("required", ())]):
                name = f"({name} & ~{either([literal(each) for each in listed])})"
            return rules.terminal(f"/{SPACE}{pattern(tags.key_open)}/ {name} /{'|'.join(map(value_open, opens))}/")

        alternatives = []
        branches = values.branches(value)
        for branch in branches:
            listed, kind = listed_values(branch), branch.get("type")
            if kind in (None, "string") if listed is None else any(isinstance(x, str) for x in listed):
                alternatives.append(f"{lead([tags.string_open])} {string(branch)}")
            if listed is not None or kind in ("boolean", "null"):
                constants = listed or ([True, False] if kind == "boolean" else [None])
                if others := [x for x in constants if not isinstance(x, str)]:
                    spelled = [literal(y) for x in others for y in (json.dumps(x, ensure_ascii=False), repr(x))]
                    alternatives.append(f"{lead(tags.other_opens)} {rules.terminal(f'{either(spelled)} {close}')}")
            elif kind != "string":
                alternatives.append(f"{lead(tags.other_opens)} {values.within(branches).value(branch)} {close}")
        return either(alternatives)

    return values.members(node, member, "", unquoted=not tags.marks_strings)
