"""Jinja's sandbox, with limits on the time and the memory that a template can take.

Python cannot interrupt one operation. So the operands of each are measured before it runs, which keeps it short, and
the clock is read between operations.
"""

import functools
import re
import sys
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, Sized, ValuesView
from contextvars import ContextVar
from types import GeneratorType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from precast.runtime.errors import OptionError

MAX_TEMPLATE_SOURCE = 2**18  # characters
MAX_TEMPLATE_SECONDS = 5  # of processor time, for one rendering
MAX_TEMPLATE_SIZE = 2**24  # characters in the prompt, or in any value on the way to it
MAX_TEMPLATE_MEMORY = 2**28  # bytes in all the values that a template holds at once

_ITEM_SIZE = 8  # what an item of a list counts for, beside its content
_BIT_SIZE = 256  # what a bit of a whole number counts for, since arithmetic takes more than linear time
_SMALL_BYTES = 128  # the time limit alone bounds the memory in values this small
_SHALLOW_FILTERS = {"length", "count", "default", "d", "first", "last", "items", "selectattr", "rejectattr", "map"}
_COMPARING_TESTS = re.compile(r"in|[=!<>]=?|eq|equalto|ne|[gl][te]|greaterthan|lessthan|lower|upper|divisibleby")


class TemplateLimitError(OptionError):
    """A chat template took too much time or memory."""

    def __init__(self, limit: str) -> None:
        remedy = "Shorten the conversation, or if it is short, fix the template."
        super().__init__(f"The chat template went over its limit of {limit}. {remedy}", field="messages")
        self.limit = limit


class _Budget:
    """What one rendering has spent."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_TEMPLATE_SECONDS
        self._next_check = 0.0
        self._values: dict[int, Any] = {}
        self._bytes = 0

    def check_time(self) -> None:
        if time.monotonic() > self._next_check:  # the thread's own clock takes a system call
            left = self._deadline - time.thread_time()
            if left < 0:
                raise TemplateLimitError(f"{MAX_TEMPLATE_SECONDS} seconds")
            self._next_check = time.monotonic() + left

    def hold(self, value: Any) -> None:
        size = sys.getsizeof(value)
        if size < _SMALL_BYTES or id(value) in self._values:
            return
        self._values[id(value)] = value
        self._bytes += size + (_SMALL_BYTES * len(value) if isinstance(value, list) else 0)
        if self._bytes > MAX_TEMPLATE_MEMORY:
            # A value that the template has dropped is referred to only by the table and by the call that counts.
            self._values = {key: self._values[key] for key in self._values if sys.getrefcount(self._values[key]) > 2}
            self._bytes = sum(map(_footprint, self._values.values()))
            if self._bytes > MAX_TEMPLATE_MEMORY:
                raise TemplateLimitError(f"{MAX_TEMPLATE_MEMORY >> 20} MiB")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _footprint(value: Any) -> int:
    return sys.getsizeof(value) + (sum(map(sys.getsizeof, value)) if isinstance(value, list) else 0)


def _require(size: float) -> None:
    if size > MAX_TEMPLATE_SIZE:
        raise TemplateLimitError(f"{MAX_TEMPLATE_SIZE:,} characters")


def _measure(*values: Any) -> int:
    """Return about how long the values are when written out, which counts a shared item each time it occurs."""
    budget = _budget.get()
    size = 0
    pending = list(values)
    budget.check_time()
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, int):
            size += value.bit_length() * (_BIT_SIZE if value.bit_length() > 64 else 1)
        elif isinstance(value, list | tuple | dict | set | range | ItemsView | KeysView | ValuesView):
            size += _ITEM_SIZE * len(value)
            _require(size)
            budget.check_time()
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, Namespace):
            pending.append(object.__getattribute__(value, "_Namespace__attrs"))
        elif isinstance(owner := getattr(value, "__self__", None), str):
            size += len(owner)
    _require(size)
    return size


def _made(value: Any) -> Any:
    """Charge for a value that an operation has returned."""
    budget = _budget.get()
    budget.check_time()
    budget.hold(value)
    if isinstance(value, GeneratorType):
        return map(_made, value)
    if isinstance(value, str | int | tuple):  # a tuple can be hashed, which visits all that is in it
        _measure(value)
    return value


def _used(value: Any) -> Any:
    _measure(value)
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(_used(value), str) else str(_made(str(value)))


def _num_indents(value: Any) -> int:
    """Count the levels of indentation over all the lines of a value's JSON."""
    count = depth = 1
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list | tuple)]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        count += depth * len(level)
        depth += 1
        _require(count)
    return count


def _numbers(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from _numbers(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, int):
            yield abs(value)


def _format_cost(pattern: str, arguments: Sequence[Any], *, braces: bool) -> int:
    """Each field of a format can repeat an argument, and be padded to a width that it states or is given."""
    fields = re.findall(r"\{[^{}]*(?:\{[^{}]*\}[^{}]*)*" if braces else r"[%)][-#+ .*\d]*", pattern)
    widths = [int(digits.lstrip("0")[:20] or 0) for field in fields for digits in re.findall(r"\d+", field)]
    computed = [field for field in fields if "*" in field or "{" in field[1:]]
    if braces and any(re.search(r"\}[^.]*\{|\d\{|\}\d|\{[^}]*[.\[]", field[1:]) for field in computed):
        return sys.maxsize  # a width that is spelled from several pieces could be anything
    given = _given_width(arguments) if computed else 0
    return len(fields) * _measure(*arguments) + sum(widths) + given * len(computed)


def _given_width(arguments: Sequence[Any]) -> int:
    return max((int(digits[:20]) for digits in re.findall(r"[1-9]\d*", str(arguments))), default=0)


def _check_operation(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuse a filter or a method whose operands, result or work would be too large."""
    size = _measure(subject)
    rest = _measure(*arguments)
    text = subject.decode("latin-1") if isinstance(subject, bytes) else subject
    if name in ("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"):
        _require(max(_numbers(arguments), default=0) * (_ITEM_SIZE if name in ("batch", "slice") else 1))
    elif name == "round":
        _require(max(_numbers(arguments), default=0) * _BIT_SIZE)
    elif name in ("indent", "expandtabs"):
        places = len(str(text).splitlines()) if name == "indent" else str(text).count("\t")
        _require(max(places, 1) * max(rest, *_numbers(arguments), 0))
    elif name == "tojson" and arguments:
        _require(_num_indents(subject) * max(rest, *_numbers(arguments), 0))
    elif name == "replace" and len(arguments) > 1:
        old = arguments[0].decode("latin-1") if isinstance(arguments[0], bytes) else str(arguments[0])
        _require(str(text).count(old) * _measure(*arguments[1:]))
    elif name == "join":
        _require(size * len(arguments[0]) if arguments and isinstance(arguments[0], Sized) else 0)
    elif name == "|join":
        _require(len(subject) * rest if isinstance(subject, Sized) else 0)
    elif name in ("%", "format", "format_map"):
        _require(_format_cost(str(text), arguments, braces=name != "%"))
    elif name in ("strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"):
        _require(size * rest // 256)  # these can compare each character with each
    elif name == "translate":
        _require(size * rest)
    elif name == "sum":
        _require(size * size // 2**12)
    elif name in ("wordwrap", "urlize", "pprint", "striptags", "encode", "decode"):
        _require(size * max(rest, 256) if name not in ("encode", "decode") or arguments else size)


def _listed(value: Any) -> Any:
    """Return a generator's items as a list, which can be measured."""
    return _made(list(value)) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter or a test so that it keeps to the budget."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its context before their subject
    operation = {"format": "%", "join": "|join"}.get(name, name)  # these differ from the methods of the same names

    @functools.wraps(function)
    def limited(*given: Any, **options: Any) -> Any:
        if name not in _SHALLOW_FILTERS:
            given = tuple(map(_listed, given))
            keywords = [options[key] for key in sorted(options, key=lambda key: key != "old")]
            _check_operation(operation, given[first], [*given[first + 1 :], *keywords])
        return _made(function(*given, **options))

    return limited


class _Metering(NodeTransformer):
    """Sends through the budget what Jinja compiles to plain Python: loops, comparisons, slices and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("made", nodes.Const(None))))
            node.test = node.test and _through("made", node.test)
        elif isinstance(node, nodes.Output):
            node.nodes = [x if isinstance(x, nodes.TemplateData) else _through("text", x) for x in node.nodes]
        elif isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = _through("used", node.expr)
        elif isinstance(node, nodes.Concat):
            return _through("concat", nodes.List(node.nodes))
        elif isinstance(node, nodes.Getitem | nodes.Tuple) and node.ctx == "load":
            if isinstance(node, nodes.Tuple) or isinstance(node.arg, nodes.Slice):
                return _through("made", node)
        elif isinstance(node, nodes.List | nodes.Dict):
            return _through("made", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, f"budget.{name}", [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    """An environment whose templates come from `load`, and are run by `render`."""

    intercepted_binops = frozenset(("+", "-", "*", "**", "%", "//"))

    def __init__(self, filters: Mapping[str, Any], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would compute constants outside any budget
        del self.globals["lipsum"]
        self.filters = {name: _limited(name, function) for name, function in {**self.filters, **filters}.items()}
        tests: dict[str, Any] = self.tests
        tests |= {name: _limited("", test) for name, test in tests.items() if _COMPARING_TESTS.fullmatch(name)}
        tests |= {name: _limited("%", tests[name]) for name in ("odd", "even", "divisibleby")}  # they use %
        self.filters |= {"budget.made": _made, "budget.used": _used, "budget.text": _as_text}
        self.filters["budget.concat"] = lambda parts: self.concat(map(_as_text, parts))

    def parse_limited(self, source: str) -> nodes.Template:
        """Parse a template, unless it is so long that compiling it would take too much time."""
        if len(source) > MAX_TEMPLATE_SOURCE:
            raise jinja2.TemplateError(f"it is longer than {MAX_TEMPLATE_SOURCE:,} characters")
        return self.parse(source)

    def load(self, tree: nodes.Template) -> jinja2.Template:
        """Compile a parsed template, which this rewrites."""
        return self.from_string(_Metering().visit(tree).set_environment(self).set_lineno(1))

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        """Run a template on a budget of its own."""
        previous = _budget.set(_Budget())
        try:
            return template.render(variables)
        finally:
            _budget.reset(previous)

    def concat(self, parts: Iterable[str]) -> str:
        """Join the output of a template, a macro or a block."""
        size = 0
        kept = []
        for part in parts:
            size += len(part)
            _require(size)
            kept.append(part)
        return str(_made("".join(kept)))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(repeated, Sequence):
                    _require(_measure(repeated) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _require((left.bit_length() - 1) * right * _BIT_SIZE)
        elif operator == "%" and isinstance(left, str | bytes):
            _check_operation("%", left, [right])
        elif operator == "+" and isinstance(left, list) and isinstance(right, list):
            _require((len(left) + len(right)) * _ITEM_SIZE)
        return _made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *given: Any, **options: Any) -> Any:
        if not isinstance(function, Macro) and function is not Namespace:
            method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
            name = getattr(method, "__name__", "")
            owner = None if name in ("get", "items", "keys", "values") else getattr(method, "__self__", None)
            given = tuple(map(_listed, given))
            keywords = [value for key, value in options.items() if key not in ("_loop_vars", "_block_vars")]
            _check_operation(name, owner, [*given, *keywords])
        return _made(super().call(context, function, *given, **options))
