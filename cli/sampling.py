"""The flags that make up `SamplingParams`."""

import functools
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from precast.cli.parsing import at_most_one

if TYPE_CHECKING:
    from precast.runtime import SamplingParams

_sampling = functools.partial(Option, rich_help_panel="Sampling")
_count = functools.partial(_sampling, metavar="N")
_real = functools.partial(_sampling, metavar="X")
_shape = functools.partial(Option, rich_help_panel="Structured output")


def sampling_params(
    max_tokens: Annotated[int | None, _count(help="The longest reply; by default 1024, if the context allows.")] = None,
    min_tokens: Annotated[int | None, _count(help="The shortest reply.")] = None,
    temperature: Annotated[float | None, _real(help="0 is greedy. By default the model's, or else 0.")] = None,
    top_k: Annotated[int | None, _count(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, _real(help="Sample among the likeliest tokens that hold this probability.")] = None,
    min_p: Annotated[float | None, _real(help="Drop tokens below this share of the top probability.")] = None,
    repetition_penalty: Annotated[float | None, _real(help="Above 1, discourage tokens already seen.")] = None,
    presence_penalty: Annotated[float | None, _real(help="Taken from the logit of each token in the reply.")] = None,
    frequency_penalty: Annotated[float | None, _real(help="The same, for each time that it is there.")] = None,
    seed: Annotated[int | None, _count(help="Make sampling repeatable.")] = None,
    logprobs: Annotated[int | None, _count(help="In JSON, report log-probabilities, with N alternatives.")] = None,
    stop: Annotated[list[str] | None, _sampling(metavar="TEXT", help="End before this; may be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Go on past the model's end token.")] = False,
    json_schema: Annotated[str | None, _shape(metavar="FILE|JSON", help="Reply with JSON that fits this.")] = None,
    regex: Annotated[str | None, _shape(metavar="PATTERN", help="Reply with text that matches this.")] = None,
    choice: Annotated[list[str] | None, _shape(metavar="TEXT", help="Reply with one of these; repeat it.")] = None,
) -> "SamplingParams":
    """Gather the flags that shape a reply."""
    from precast.runtime import SamplingParams

    at_most_one({"--json-schema": json_schema, "--regex": regex, "--choice": choice})
    given: dict[str, Any] = {
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "logprobs": logprobs,
        "stop": stop,
        "ignore_eos": ignore_eos,
        "json_schema": None if json_schema is None else _read_schema(json_schema),
        "regex": regex,
        "choices": choice,
    }
    return SamplingParams(**{name: value for name, value in given.items() if value is not None})


def _read_schema(given: str) -> Any:
    import msgspec

    from precast.runtime import OptionError
    from precast.runtime.text.encoding import read_text_file

    field = "json_schema"
    text = given if given.lstrip().startswith("{") else read_text_file(given, field)
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise OptionError(f"The schema is not valid JSON: {error}. Correct it.", field=field) from None
