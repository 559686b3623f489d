"""Hold a reply to a grammar, by telling the sampler which tokens may come next."""

import copy
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import OptionError
from precast.runtime.text.grammar_limits import check_choices, check_grammar_length, check_schema_size
from precast.runtime.text.thinking_budget import ThinkingBudget
from precast.runtime.text.tokenizer import Tokenizer

JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One spacing only: left free, a model that likes whitespace would never finish."""


def literal(text: str) -> str:
    """Return Lark for exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Mapping[str, Any], field: str, *, lenient: bool = False, any_escape: bool = False) -> str:
    """Return Lark for JSON that fits `schema`. Unless `lenient`, an unenforceable keyword is an error.

    With `any_escape`, a string may escape any character by its code, and not only control characters.
    """
    check_schema_size(schema, field)
    options = {**JSON_STYLE, "lenient": lenient, "json_allow_general_unicode_escapes": any_escape}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{field} is not JSON: {error}.", field=field) from None


def regex_rule(pattern: str) -> str:
    """Return Lark for text that matches all of `pattern`. Digits and word characters are ASCII."""
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def choices_rule(choices: Sequence[str], field: str) -> str:
    """Return Lark for one of these texts."""
    check_choices(len(choices), field)
    return " | ".join(map(literal, choices))


class ConstraintRecipe(NamedTuple):
    """How to make a constraint again in another process, as it was at the start of its reply."""

    shown: frozenset[int]  # its compiler's
    lark: str
    field: str
    accepted_text: str = ""
    budget: ThinkingBudget | None = None


class GrammarCompiler:
    """Indexes the vocabulary once, for all grammars. Control tokens in `shown` count as the text that they spell."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, shown: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.shown = frozenset(shown)
        self.end_tokens = sorted(token for token in tokenizer.end_tokens if token < vocab_size)
        if not self.end_tokens:
            raise OptionError("Structured output needs an end token. Add eos_token_id to generation_config.json.")
        spellings = [tokenizer.token_bytes(i) for i in range(vocab_size)]
        self.silent = [i for i, text in enumerate(spellings) if not text or (tokenizer.is_silent(i) and i not in shown)]
        for token in self.silent:
            spellings[token] = b"\xff<%d>" % token  # llguidance's mark for a token that is not text
        self.spellings = spellings
        self.split = vocabulary = _Vocabulary(tokenizer, spellings, self.end_tokens[0])
        self._index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=self.end_tokens)

    def compile(self, lark: str, field: str) -> "Constraint":
        """Return a constraint at the start of a reply. Errors in the grammar are blamed on `field`."""
        check_grammar_length(len(lark), field)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        try:
            matcher = llguidance.LLMatcher(self._index, lark, log_level=0, limits=limits)
        except ValueError as error:
            raise OptionError(f"{field} cannot be enforced: {error}.", field=field) from None
        constraint = Constraint(self, matcher, ConstraintRecipe(self.shown, lark, field))
        constraint.allowed()
        return constraint

    def follow(self, recipe: ConstraintRecipe) -> "Constraint":
        """Return the constraint that a compiler with the same vocabulary made elsewhere."""
        constraint = self.compile(recipe.lark, recipe.field)
        if recipe.accepted_text:
            constraint.accept_text(recipe.accepted_text)
        constraint._budget = recipe.budget
        return constraint


class _Vocabulary:
    """What `TokenizerWrapper` expects: attributes, and a call that tokenizes.

    It must not refer to the compiler: Python cannot collect a cycle that passes through llguidance.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, spellings: list[bytes], end_token: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = spellings
        self.eos_token_id = end_token
        self._by_spelling = {spelling: token for token, spelling in enumerate(spellings)}
        self._longest = max(map(len, spellings))

    def __call__(self, content: bytes) -> list[int]:
        """Return tokens for text that the grammar forces: the tokenizer's own, if they spell it exactly."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(content.decode(errors="ignore"), add_special_tokens=False)
        if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == content:
            return tokens
        tokens = []
        while content:
            prefixes = (content[:length] for length in range(min(len(content), self._longest), 0, -1))
            if (prefix := next((p for p in prefixes if p in self._by_spelling), None)) is None:
                break
            tokens.append(self._by_spelling[prefix])
            content = content[len(prefix) :]
        return tokens


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, compiler: GrammarCompiler, matcher: llguidance.LLMatcher, recipe: ConstraintRecipe) -> None:
        self.recipe = recipe
        self._compiler = compiler
        self._matcher = matcher
        self._field = recipe.field
        self._budget: ThinkingBudget | None = None

    def copy(self) -> "Constraint":
        """Return a constraint for another reply under the same grammar."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def limit_thinking(self, num_tokens: int, opening: str, close: str) -> None:
        """Force `close` once a thought has this many tokens. `opening` is empty if the thought has begun."""
        close_tokens = tuple(self._compiler.split(close.encode()))
        self._budget = ThinkingBudget(num_tokens, opening.encode(), close.encode(), close_tokens)
        self.recipe = self.recipe._replace(budget=self._budget)

    def accept_text(self, text: str) -> bool:
        """Move past the part of the reply that the prompt holds, and say whether the grammar allows it."""
        self.recipe = self.recipe._replace(accepted_text=text)
        tokens = self._compiler.split(text.encode())
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def allowed(self) -> NDArray[np.bool_]:
        """Return which tokens may come next."""
        compiler = self._compiler
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=compiler.vocab_size, bitorder="little").view(np.bool_)
        forced = self._budget.forced_token if self._budget else None
        if forced is not None and mask[forced]:  # it is not allowed in the middle of a character
            mask = np.zeros_like(mask)
            mask[forced] = True
        return mask

    def accept(self, token: int) -> bool:
        """Move past a token, and say whether the reply is now complete."""
        if self._budget:
            self._budget = self._budget.after(token, self._compiler.spellings[token])
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): |\n *\d+ \|.*", "", self._matcher.get_error(), flags=re.DOTALL)
            cause = " ".join(cause.split())[:300]
            raise OptionError(f"{self._field} cannot be enforced: {cause}. Correct or simplify it.", field=self._field)
