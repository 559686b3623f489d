"""Tell an entry's prompt and options from the user's own fields, and read options out of a table's cells."""

import contextlib
import dataclasses
import difflib
import functools
import json
import re
from typing import Any, get_args, get_type_hints

from precast.runtime.api.body import nests_too_deeply
from precast.runtime.batch.entries import fold_name
from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams

PROMPTS = ("prompt", "messages")
OPTIONS = tuple(option.name for option in dataclasses.fields(SamplingParams) if option.name != "lora")  # see `model`

_KNOWN = {fold_name(name): name for name in ("id", *PROMPTS, *OPTIONS)}
_ELSEWHERE = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_length", "n_predict", "num_predict"),
    "temperature": ("temp", "do_sample"),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences", "stop_strings"),
    "logprobs": ("top_logprobs",),
    "json_schema": ("response_format", "guided_json"),
    "regex": ("guided_regex",),
    "choices": ("guided_choice",),
    "messages": ("system", "system_prompt"),
}
"""What other engines call our fields. To carry one of these to the record would be to ignore it silently."""
_SYNONYMS = {fold_name(other): name for name, others in _ELSEWHERE.items() for other in others}
_SPELLED_LISTS = {"messages": re.compile(r"\s*(\[\s*)?\{\s*['\"]"), "stop": re.compile(r"\s*\[\s*['\"].+['\"].*\]")}
"""The fields that take a text or a list, and what a list looks like that was not read as one."""
_BOOLEANS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_TYPES = {name: get_args(hint) or (hint,) for name, hint in get_type_hints(SamplingParams).items()}


@functools.lru_cache(1024)
def known_name(name: str) -> str | None:
    """Return our name for a field, or None for one of the user's own. A near miss of an option is an error."""
    key = fold_name(name)
    if key in _KNOWN:
        return _KNOWN[key]
    swaps = (key[:i] + key[i + 1] + key[i] + key[i + 2 :] for i in range(len(key) - 1))
    near = difflib.get_close_matches(key, map(fold_name, OPTIONS), n=1, cutoff=0.82) or list(swaps)
    meant = _SYNONYMS.get(key) or next((_KNOWN[other] for other in near if _KNOWN.get(other) in OPTIONS), None)
    if meant:
        raise OptionError(f"Unknown field '{name}'. Use '{meant}', or rename a field of your own.", field=name)
    return None


def is_unread_list(name: str, value: object) -> bool:
    """Return whether a field's text is meant as a list, such as one that pandas wrote in Python's notation."""
    return name in _SPELLED_LISTS and isinstance(value, str) and bool(_SPELLED_LISTS[name].match(value))


def read_cell(name: str, cell: str) -> Any:
    """Return the value that a table's cell gives a known field. One that has none stays text, to be refused later."""
    word, types = cell.strip(), _TYPES.get(name, ())
    if not (cell if name == "stop" else word):
        return None
    if name in ("id", "prompt", "regex"):
        return cell
    if bool in types:
        return _BOOLEANS.get(word.lower(), cell)
    if int in types:  # 1,000 and 1.000 are a thousand in one country and one in another
        whole = re.fullmatch(r"([-+]?[0-9]{1,30})([.,]00?)?", word)
        return int(whole[1]) if whole else cell
    with contextlib.suppress(ValueError, RecursionError):
        if float in types:  # none goes up to a thousand, so a comma is a decimal comma
            return float(word.replace(",", "."))
        if word.startswith("[" if name == "stop" else ("[", "{")) and not nests_too_deeply(value := json.loads(word)):
            return value
    return cell
