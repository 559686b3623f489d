"""What Typer lacks: flags with several values, flags that exclude each other, and groups that commands share."""

import functools
import inspect
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand, TyperOption

Function = Callable[..., Any]

_NUMBER = re.compile(r"[-+]?[\d.][\d._]*(e[-+]?\d+)?", re.IGNORECASE)


class Command(TyperCommand):
    """Reads `--rate 1 2` as `--rate 1 --rate 2` for any list of numbers, and `-o=DIR` as `-o DIR`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, TyperOption) and not option.is_flag]
        by_flag = {flag: option for option in options for flag in option.opts}
        words = deque(args)
        spelled = []
        while words and words[0] != "--":
            word = words.popleft()
            flag, equals, value = word.partition("=")
            if flag not in by_flag or not (equals or words):
                spelled.append(word)
                continue
            spelled += [flag, value if equals else words.popleft()]
            takes_numbers = by_flag[flag].multiple and by_flag[flag].type.name.startswith(("int", "float"))
            while takes_numbers and words and _NUMBER.fullmatch(words[0]):
                spelled += [flag, words.popleft()]
        return super().parse_args(ctx, [*spelled, *words])


def at_most_one(given: dict[str, object]) -> None:
    """Raise if more than one of these arguments, by name, was given."""
    names = [name for name, value in given.items() if value is not None and value is not False]
    if len(names) > 1:
        from precast.runtime.errors import OptionError

        raise OptionError(f"{names[0]} and {names[1]} exclude each other. Leave one out.")


def option_group(name: str, build: Function) -> Callable[[Function], Function]:
    """Give a command the parameters of `build` as flags, and pass it what `build` returns as `name`."""

    def decorate(command: Function) -> Function:
        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
        group = inspect.signature(build).parameters

        @functools.wraps(command)
        def with_group(**given: Any) -> Any:
            built = build(**{key: given.pop(key) for key in group})
            return command(**given, **{name: built})

        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *group.values())]
        with_group.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_group.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_group

    return decorate
