"""A Lark grammar under construction.

llguidance's lexer is greedy and looks only one byte ahead. So wherever alternatives may start alike, they are either
cut into lexemes at the same places, or are each one whole lexeme.
"""

import random
from collections.abc import Callable, Hashable

import llguidance

from precast.runtime.text.grammar import regex_rule
from precast.runtime.text.grammar_limits import check_grammar_length

ANY = "/(?s:.*)/"
INTRACTABLE = (
    "its nested {m,n} repeats can match one text in too many ways. "
    "Put a required separator between the repeats, or use + for one of them"
)
MAX_NESTED_PATTERNS = 64  # in one request
_TRIAL_BYTES = 256
_TRIAL_FUEL = 30_000  # for one byte. A pattern that needs more exceeds llguidance's limit on a real vocabulary


class Rules:
    """Names each rule once, so that tools with parameters alike share them."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._lines: list[str] = []
        self._length = 0
        self._names: dict[Hashable, str] = {}
        self._tractable: dict[str, bool] = {}

    def is_tractable(self, pattern: str) -> bool:
        """Return whether a regex can be followed to its end. llguidance finds that out only in mid-stream."""
        if pattern not in self._tractable:
            if "){" not in pattern.partition("}")[2]:
                return True
            self._tractable[pattern] = len(self._tractable) < MAX_NESTED_PATTERNS and _survives_trial(pattern)
        return self._tractable[pattern]

    def rule(self, body: str, options: str = "") -> str:
        """Return the name of a rule with this body."""
        return self._define((body, options), "r", options, lambda _: body)

    def terminal(self, body: str) -> str:
        """Return the name of one lexeme with this body."""
        return self._define(body, "T", "", lambda _: body)

    def recursive(self, key: Hashable, body: Callable[[str], str], options: str = "") -> str:
        """Return the name of the rule for `key`. Its body is made from that name, and may ask for `key` again."""
        return self._define(key, "r", options, body)

    def lark(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, key: Hashable, prefix: str, options: str, body: Callable[[str], str]) -> str:
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            line = f"{name}{options}: {body(name)}"
            self._lines.append(line)
            self._length += len(line)
            check_grammar_length(self._length, self._field)
        return self._names[key]


def either(alternatives: list[str]) -> str:
    """Return an expression for any one of these."""
    return "(" + " | ".join(dict.fromkeys(alternatives)) + ")"


def _survives_trial(pattern: str) -> bool:
    """Follow a regex through a random text, with little fuel. An invalid one passes, to be refused with its reason."""
    limits = llguidance.LLParserLimits(step_lexer_fuel=_TRIAL_FUEL)
    lark = f"start: {regex_rule(pattern)}"
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), lark, log_level=0, limits=limits)
    if matcher.is_error():
        return True
    chooser = random.Random(0)
    for _ in range(_TRIAL_BYTES):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if not allowed or matcher.is_error():
            break
        matcher.consume_token(chooser.choice([byte for byte in allowed if byte < 128] or allowed))
    return not matcher.is_error()


def compiles(expression: str) -> bool:
    """Return whether llguidance takes this expression."""
    failed, _ = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
    return not failed
