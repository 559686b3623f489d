"""Learn how a template writes calls, by finding the probe's names and arguments in what it renders."""

import re
from collections.abc import Collection
from dataclasses import replace

from precast.runtime.chat.format import JSON, PYTHON, CallFormat, Notation, Tags
from precast.runtime.chat.learn_turn import Frame, first_end_token
from precast.runtime.chat.probe import AWKWARD, IDS, NAMES, STRINGS, TEXT, TYPED, Probe
from precast.runtime.chat.spelling import ID, MARKER, NAME, common_start, escape, pattern

_JSON = r'\{\s*"zqa":\s*"Zqone",\s*"zqb":\s*"Zqtwo"\s*\}'
_KEYWORDS = r"""\(zqa=["']Zqone["'], ?zqb=["']Zqtwo["']\)"""
_QUOTED = r"\{zqa:(\S+?)Zqone\1, ?zqb:\1Zqtwo\1\}"
_TAGGED = r"(?s)zqa(.+?)Zqone(.+?)zqb\1Zqtwo(.*)"


class NotUnderstood(Exception):
    """The template writes calls in a way that `CallFormat` cannot describe."""


def learn_calls(probe: Probe, frame: Frame, ends: Collection[str]) -> CallFormat:
    """Return the format of a template that renders calls."""
    one = frame.body(probe, probe.calling(STRINGS))
    style, arguments = _learn_arguments(one, frame.body(probe, probe.calling(TYPED)))
    if tags := style.tags:
        around_string = rf"{escape(tags.string_open)}(.+){escape(AWKWARD)}(.+?){escape(tags.padding + tags.close)}"
        if wrapped := re.search(f"zqa{around_string}", frame.body(probe, probe.calling({"zqa": AWKWARD}))):
            style = replace(style, tags=replace(tags, wrapper=(wrapped[1], wrapped[2])))

    def around(body: str) -> list[str]:
        return [_with_slots(part) for part in re.split(arguments, body)]

    if len(parts := around(one)) != 2 or NAME not in parts[0]:
        raise NotUnderstood("a call is not its name followed by its arguments")
    start = parts[0].strip()
    closing, end = _split_end(parts[1], frame.text_end, ends)
    separators = around(frame.body(probe, probe.calling(STRINGS, STRINGS)))[1:-1]

    with_text = around(frame.body(probe, probe.calling(STRINGS, content=TEXT)))[0]
    with_text = with_text if NAME in with_text else ""  # some templates drop the calls of a turn that has text
    if with_text.startswith(frame.text_open + TEXT) and not with_text.partition(TEXT)[2].strip().startswith(NAME):
        opening = with_text.partition(TEXT)[2].strip()
        opening = start if MARKER.match(start) and opening.endswith(start) and not frame.text_open else opening
    else:
        opening = "" if frame.text_open else start
    marked = opening.startswith("<") or MARKER.match(opening) or (opening and frame.text_open)
    return replace(
        style,
        starts=(start,),
        openings=(opening,) if marked else (),  # prose may hold anything that is not a marker
        separators=tuple(separator.strip() for separator in separators),
        closings=(closing,),
        end=end,
    )


def _learn_arguments(strings: str, typed: str) -> tuple[CallFormat, str]:
    """Return the style of the arguments, and a regex without groups for the probe's two strings in that style."""
    style = CallFormat((), (), (), ())
    if re.search(_JSON, strings):
        return style, _JSON
    if re.search(_KEYWORDS, strings):
        return replace(style, notation=PYTHON, keywords=True), _KEYWORDS
    if found := re.search(_QUOTED, strings):
        return replace(style, notation=Notation("quoted", found[1])), escape(found[0])
    if not (found := re.search(_TAGGED, strings)):
        raise NotUnderstood("its arguments are not JSON, Python or tagged parameters")
    string_open, between, rest = found.groups()
    closing = common_start(between, rest).rstrip()
    close, key_open = closing.lstrip(), between[len(closing) :].strip()
    values = r"""731|7\.25|[Tt]rue|\[["']Zqitem|\{["']zqi"""
    opens = [re.search(rf"(?s){key}(.+?)(?:{values})", typed) for key in TYPED]
    other_opens = tuple(dict.fromkeys(each[1] for each in opens if each and close not in each[1]))
    if not (MARKER.search(close) and key_open and other_opens) or "zq" in key_open + close:
        raise NotUnderstood("its tagged parameters have no fixed markers around them")
    tags = Tags(key_open, string_open, other_opens, closing.removesuffix(close), close)
    arguments = rf"{pattern(key_open)}zqa[\s\S]+?Zqtwo{escape(closing)}"
    return replace(style, tags=tags, notation=PYTHON if "'Zqitem'" in typed else JSON), arguments


def _with_slots(text: str) -> str:
    return re.sub("|".join([*IDS, r"(?<![\w.])\d(?![\w.])"]), ID, re.sub("|".join(NAMES), NAME, text))


def _split_end(tail: str, text_end: str, ends: Collection[str]) -> tuple[str, str]:
    """Split what follows the last arguments into the calls' closing, and an end of turn that only calls have."""
    tail, text_end = tail.strip(), text_end.strip()
    if (end := first_end_token(tail, ends)) is not None:
        return tail[:end].strip(), ""
    markers = list(MARKER.finditer(tail))
    if text_end in tail or not markers:
        return (tail.partition(text_end)[0] if text_end else tail).strip(), ""
    return tail[: markers[-1].start()].strip(), markers[-1][0]
