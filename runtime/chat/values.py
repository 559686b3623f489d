"""The grammar for values that fit a schema, in any notation.

Objects and arrays are written out here, because llguidance holds keys to the schema's order and knows only JSON.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from precast.runtime.chat.format import Notation
from precast.runtime.chat.nulls import containers, drops_null, may_spell_null
from precast.runtime.chat.rules import ANY, INTRACTABLE, Rules, compiles, either
from precast.runtime.chat.schema import TYPES, Json, Schema, item_schemas, listed_values
from precast.runtime.errors import OptionError
from precast.runtime.text.grammar import json_rule, literal, regex_rule
from precast.runtime.text.grammar_limits import check_schema_size

_BITS = 64  # llguidance's parameter of a rule, in which we note the keys written so far
_BARE_KEY = r"[A-Za-z0-9_$@.\-]+"
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
}
_STRUCTURE = {"anyOf", "oneOf", "allOf", "$ref", "enum", "const"}
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
_FORMATS["uuid"] = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_PYTHON_ESCAPE = r"""\\([\\'"nrtbf]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"""

Member = Callable[[str | None, Any], str]
"""Returns the expression for a key and a value of a schema. The key None stands for those that are not listed."""


class Values:
    """Adds the rules for one schema. An `answer` has one spacing, and keeps its keys in order if none is optional.

    With `nulls`, an optional key may be null, which the parser takes for leaving it out.
    """

    def __init__(
        self, rules: Rules, schema: Schema, notation: Notation, *, answer: bool = False, nulls: bool = False
    ) -> None:
        self._rules, self._schema, self._notation, self._answer, self._nulls = rules, schema, notation, answer, nulls
        self._comma, self._colon = ('", "', '": "') if answer else ("/, ?/", "/: ?/")

    def value(self, node: Any) -> str:
        """Return the name of a rule for the values that `node` allows."""

        def body(_: str) -> str:
            branches = self.branches(node)
            return either(list(map(self.within(branches)._branch, branches)))

        text = json.dumps(node, default=str)
        key = (text, self._notation, self._schema.strict, self._answer, self._nulls, self if '"$ref"' in text else None)
        return self._rules.recursive(key, body)

    def within(self, branches: list[Json]) -> "Values":
        """Return the maker of rules for these alternatives. It adds no null where the parser cannot tell them apart."""
        return self._without_nulls if self._nulls and not containers(branches) else self

    @functools.cached_property
    def _without_nulls(self) -> "Values":
        return Values(self._rules, self._schema, self._notation, answer=self._answer)

    def branches(self, node: Any) -> list[Json]:
        """Return the alternatives of `node`, of which there is at least one."""
        if branches := self._schema.branches(node):
            return branches
        raise self._error("a part of it allows no value")

    def keywords(self) -> str:
        """Return an expression for the root object as Python's keyword arguments."""

        def members(node: Json) -> str:
            def member(key: str | None, value: Any) -> str:
                return f'{self._key(key, node, bare=True)} "=" {self.value(value)}'

            return self.members(node, member, self._comma)

        return f'"(" {either([members(node) for node in self.branches(self._schema.root)])} ")"'

    def members(self, node: Json, member: Member, comma: str, *, unquoted: bool = False) -> str:
        """Return an expression for an object's members in any order, each listed key at most once.

        `unquoted` says that nothing in the notation tells a string from null.
        """
        self._check(node, "object")
        extra = node.get("additionalProperties", not node.get("properties"))
        required = dict.fromkeys(node.get("required", ()))
        listed = {key: node.get("additionalProperties", True) for key in required} | node.get("properties", {})
        check_schema_size({"required": list(listed)}, self._schema.field)  # a reference may have added to them
        listed = {key: x for key, x in listed.items() if x is not False or key in required}
        for key, x in listed.items() if self._nulls else ():
            if drops_null(self._schema, node, key) and not (unquoted and may_spell_null(self._schema, x)):
                listed[key] = {"anyOf": [x, {"type": "null"}]}
        rules = {key: self._rules.rule(member(key, x)) for key, x in listed.items()}
        needed = [rules[key] for key in node.get("properties", {}) | required if key in required]
        optional = [rule for key, rule in rules.items() if key not in required]
        free = [self._rules.rule(member(None, extra))] if extra is not False else []
        if needed and (len(needed) > _BITS or (self._answer and not optional)):
            more = self._any_order([], optional, free, comma, started=True)
            return f" {comma} ".join(needed) + f" {more}"
        return self._any_order(needed, optional, free, comma, started=False)

    def string_body(self, node: Json, characters: str = ANY) -> str:
        """Return a lexeme's expression for the unescaped text of a string."""
        self._check(node, "string")
        parts = [characters]
        if node.keys() & {"minLength", "maxLength"}:
            parts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if node.get("format") in _FORMATS:
            parts.append(regex_rule(_FORMATS[node["format"]]))
        if "pattern" in self._tractable(node):
            if compiles(expression := regex_rule(_unanchored(node["pattern"]))):
                parts.append(expression)
            elif self._schema.strict:
                raise self._error(f"the pattern {node['pattern'][:80]!r} is not supported")
        return "(" + " & ".join(parts) + ")"

    def _any_order(self, needed: list[str], optional: list[str], free: list[str], comma: str, *, started: bool) -> str:
        once = (needed + optional)[:_BITS]
        free = free + (needed + optional)[_BITS:]
        if not once:
            if not free:
                return '""'
            more = f"({comma} {either(free)})*"
            return more if started else f"({either(free)} {more})?"

        def members(before: str, rest: str) -> str:
            lines = [f"{before} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(once)]
            lines += [f"{before} {self._rules.rule(either(free))} {rest}::_"] if free else []
            return "\n  | ".join([*lines, f'"" %if is_ones([0:{len(needed)}])' if needed else '""'])

        key = (tuple(once), tuple(free), len(needed), comma)
        rest = self._rules.recursive(key, lambda name: members(comma, name), "::_")
        return f"{rest if started or not comma else self._rules.rule(members('', rest), '::_')}::0x0"

    def _branch(self, node: Json) -> str:
        kind, is_json = node.get("type"), self._notation.kind == "json"
        own = isinstance(kind, str) and kind in ("object", "array")
        if own and is_json:
            own = not self._beyond(node, str(kind)) or not (self._schema.strict or node.keys() & _STRUCTURE)
            own = own and "patternProperties" not in node
        if is_json and not own and not _lists_strings(node):
            return self._json(node)
        if (values := listed_values(node)) is not None:
            scalars = [self._constant(value) for value in values if not isinstance(value, list | dict)]
            nested = [self._constant(value) for value in values if isinstance(value, list | dict)]
            return either([self._rules.terminal(either(scalars)), *nested] if scalars else nested)
        if kind == "object":

            def member(key: str | None, value: Any) -> str:
                bare = self._notation.kind == "quoted"
                return f"{self._key(key, node, bare=bare)} {self._colon} {self.value(value)}"

            return f'"{{" {self.members(node, member, self._comma)} "}}"'
        if kind == "array":
            return self._array(node)
        if kind == "string":
            return self._string(node)
        if kind in ("boolean", "null"):
            return either([self._constant(value) for value in ([True, False] if kind == "boolean" else [None])])
        if kind in ("integer", "number"):
            return self._json(node)
        self._check(node, "")
        return either([self.value({"type": each}) for each in TYPES if each != "integer"])

    def _array(self, node: Json) -> str:
        self._check(node, "array")
        least, most = node.get("minItems", 0), node.get("maxItems")
        first, others = item_schemas(node)
        if others is False:
            most = len(first) if most is None else min(most, len(first))
        if most is not None and most < least:
            raise self._error("an array allows fewer items than its minItems")
        first = (first or [others])[:most]
        rest = '""'
        if most != len(first):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            rest = f"({self._comma} {self.value(others)}){{{counts}}}"
        for index, item in reversed(list(enumerate(first))):
            rest = self._rules.rule(f"{self._comma if index else ''} {self.value(item)} {rest}")
            rest += "" if index < least else "?"
        return f'"[" {rest} "]"'

    def _string(self, node: Json) -> str:
        if quote := self._notation.quote:
            mark = literal(quote)
            return self._rules.terminal(f"{mark} ({self.string_body(node)} & ~({ANY} {mark} {ANY})) {mark}")
        forms = []
        for mark in "'\"":
            plain = rf"[^{mark}\\\x00\r]"
            escaped = self.string_body(
                node, f"/{plain}*/" if node.keys() & _KEYWORDS["string"] else f"/({plain}|{_PYTHON_ESCAPE})*/"
            )
            forms.append(f"{literal(mark)} {escaped} {literal(mark)}")
        return self._rules.terminal(either(forms))

    def _key(self, key: str | None, node: Json, *, bare: bool) -> str:
        if key is not None:
            return literal(key) if bare and re.fullmatch(_BARE_KEY, key) else self._constant(key)
        if bare:
            anything = f"/{_BARE_KEY}/"
        elif self._notation.kind == "json":
            anything = r'/"([^"\\\x00-\x1f]|\\["\\nt])*"/'
        else:
            anything = self._string({})
        taken = [self._key(key, node, bare=bare) for key in [*node.get("properties", ()), *node.get("required", ())]]
        return self._rules.terminal(f"{anything} & ~{either(taken)}" if taken else anything)

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            return '"[" ' + f" {self._comma} ".join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            return self.value(
                {
                    "type": "object",
                    "properties": {key: {"const": x} for key, x in value.items()},
                    "required": list(value),
                    "additionalProperties": False,
                }
            )
        if isinstance(value, str) and (quote := self._notation.quote):
            return literal(quote + value + quote)
        spellings = [json.dumps(value, ensure_ascii=False), *([] if self._notation.kind == "json" else [repr(value)])]
        return either([literal(spelling) for spelling in spellings])

    def _json(self, node: Json) -> str:
        """Leave `node` to llguidance. Unless the schema is strict, drop each keyword that it would refuse."""
        schema = self._schema
        node = self._tractable(node)

        def rule(part: Json) -> str:
            if '"$ref"' in (text := json.dumps(part, default=str)):  # references start from the schema's root
                moved = json.dumps({"$defs": {"root": schema.root}})[:-1] + ', "allOf": [' + text + "]}"
                part = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
            return json_rule(part, schema.field, lenient=not schema.strict, any_escape=not self._answer)

        if schema.strict or _is_plain(node) or compiles(rule(node)):
            return self._rules.rule(rule(node))
        kept: Json = {}
        for key in sorted(node, key=lambda key: key != "type"):
            if compiles(rule(kept | {key: node[key]})):
                kept[key] = node[key]
        return self._rules.rule(rule(kept))

    def _tractable(self, node: Json) -> Json:
        """Return `node`, less a pattern that would fail in mid-stream."""
        if "pattern" not in node or self._rules.is_tractable(_unanchored(node["pattern"])):
            return node
        if self._schema.strict:
            field = self._schema.field
            raise OptionError(f"{field} cannot be enforced: in {node['pattern'][:80]!r}, {INTRACTABLE}.", field=field)
        return {key: value for key, value in node.items() if key != "pattern"}

    def _beyond(self, node: Json, kind: str) -> set[str]:
        """Return the keywords of `node` that bear on a value of this type, and that the rules here do not enforce."""
        others = {key for other, keys in _KEYWORDS.items() if kind and other != kind for key in keys}
        return node.keys() - {"type"} - _KEYWORDS.get(kind, set()) - others

    def _check(self, node: Json, kind: str) -> None:
        if self._schema.strict and (beyond := self._beyond(node, kind)):
            raise self._error(f"{min(beyond)} is not supported in this model's notation for calls")

    def _error(self, cause: str) -> OptionError:
        field = self._schema.field
        return OptionError(f"{field} cannot be enforced: {cause}. Correct or simplify it.", field=field)


def _lists_strings(node: Json) -> bool:
    """Return whether `node` is a list of strings and no more, which is quicker to compile as one lexeme."""
    values = listed_values(node) if len(node.keys() - {"type"}) == 1 else None
    return values is not None and node.get("type", "string") == "string" and all(isinstance(x, str) for x in values)


def _is_plain(node: Json) -> bool:
    """Return whether llguidance is sure to take `node`, since asking it takes a millisecond."""
    low, high = ("minLength", "maxLength") if node.get("type") == "string" else ("minimum", "maximum")
    bounds = [node[key] for key in (low, high) if key in node]
    are_small = all(type(bound) is int and abs(bound) <= 10**6 for bound in bounds)
    return node.keys() <= {"type", low, high} and are_small and bounds == sorted(bounds)


def _unanchored(pattern: str) -> str:
    """Return a regex for whole strings in which a schema's `pattern` finds a match."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
    return f"{before}(?:{pattern[0 if before else 1 : None if after else -1]}){after}"
