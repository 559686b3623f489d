"""Keep what users and tools wrote from becoming control tokens.

Before the template sees a conversation, the first character of each control token in it is swapped for a mask: a
character that occurs nowhere else, and so survives trimming, splitting, joining and `tojson`. The control tokens that
are left in the rendered text are then the template's own.

A template can also put a token together from pieces. So a conversation that has such pieces is rendered again with
those masked too, and if that changes the control tokens, the second rendering is the prompt.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

from precast.runtime.errors import OptionError
from precast.runtime.text.chat import ChatTemplate, flatten_messages
from precast.runtime.text.markers import FENCE, MARKERS

MASKS = range(0x20000, 0x2A6D0)  # rare ideographs: they have no case, and `repr` does not escape them


class Guard:
    """Renders conversations so that only the template writes the tokens in `control`."""

    def __init__(self, template: ChatTemplate, control: Collection[str]) -> None:
        self._template = template
        self._spellings = _any_of(control)
        self._initials = _any_of({token[0] for token in control})
        self._prefixes = {token[:end] for token in control for end in range(1, len(token))}
        self._longest = max(map(len, control), default=0)
        # A literal such as "<" or "<|{}|>" leaves a token open for a value to finish.
        pieces = {piece for literal in template.literals for piece in re.split("[{%]", literal)}
        self._openings = {piece[-n:] for piece in pieces for n in range(1, self._longest)} & self._prefixes
        self._own_markers = _any_of({*MARKERS, *(token for token in control if "think" in token.lower())})

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[str]:
        """Return the prompt as texts, at even places, and the control tokens between them."""
        flat = flatten_messages(messages)
        try:
            masks = _Masks(repr((flat, variables)) + "".join(self._template.literals))
            whole = self._mask(flat, variables, masks, thorough=False)
            num_masked = masks.num_uses
            pieces = self._mask(flat, variables, masks, thorough=True)
        except RecursionError:
            raise OptionError("The messages or tools nest too deeply. Flatten them.", field="messages") from None
        parts = self._spellings.split(self._template.render(whole[0], **whole[1]))
        if masks.num_uses > 2 * num_masked:
            safe = self._spellings.split(self._template.render(pieces[0], **pieces[1]))
            parts = parts if parts[1::2] == safe[1::2] else safe
        return [masks.remove(part) for part in parts]

    def spells_control(self, text: str) -> bool:
        """Return whether a text holds the spelling of a control token."""
        return self._spellings.search(text) is not None

    def _mask(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], masks: "_Masks", *, thorough: bool
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        def mask_text(text: str, kept: re.Pattern[str] | None = None) -> str:
            parts = text.split(FENCE)
            for i in range(0, len(parts), 2):
                pieces = kept.split(parts[i]) if kept and i == 0 else [parts[i]]  # after a fence come calls' arguments
                pieces[::2] = [self._mask_piece(piece, masks, thorough) for piece in pieces[::2]]
                parts[i] = "".join(pieces)
            masked = "".join(parts)
            return _Masked(masked, text) if masked != text and len(parts) == 1 else masked

        def mask_field(message: dict[str, Any], key: str) -> Any:
            value = message[key]
            if key == "role" and value.isidentifier():  # some templates spell a control token from the role
                return value
            if key == "content" and message["role"] == "assistant":  # the model's own markers go back as they came
                return mask_text(value, self._own_markers)
            return _map_strings(value, mask_text)

        masked = [{_map_strings(key, mask_text): mask_field(message, key) for key in message} for message in messages]
        return masked, {name: _map_strings(value, mask_text) for name, value in variables.items()}

    def _mask_piece(self, text: str, masks: "_Masks", thorough: bool) -> str:
        if not thorough:
            while (masked := self._spellings.sub(masks.cover, text)) != text:  # tokens can overlap
                text = masked
            return text
        text = self._initials.sub(masks.cover, text)
        start = text.strip()[: self._longest]
        joined = (opening + case for opening in self._openings for case in (start, start.lower(), start.upper()))
        if start and any(token in self._prefixes or self._spellings.match(token) for token in joined):
            return re.sub(r"\S", masks.cover, text, count=1)
        return text


class _Masks:
    """The characters that stand for others in one conversation."""

    def __init__(self, taken: str) -> None:
        self._free = _free_masks(taken)
        self._masks: dict[str, str] = {}
        self.num_uses = 0

    def cover(self, match: re.Match[str]) -> str:
        """Return the matched text with its first character masked."""
        first = match[0][0]
        if first not in self._masks:
            self._masks[first] = next(self._free)
        self.num_uses += 1
        return self._masks[first] + match[0][1:]

    def remove(self, text: str) -> str:
        """Put the masked characters back, also where `tojson` has escaped them."""
        for character, mask in self._masks.items():
            text = text.replace(mask, character).replace(_escaped(mask), _escaped(character))
        return text


def _free_masks(taken: str) -> Iterator[str]:
    used = {*taken, *re.findall(r"\\ud8[0-9a-f]{2}\\ud[0-9a-f]{3}", taken.replace("\\\\", "\\"))}
    yield from (mask for mask in map(chr, MASKS) if mask not in used and _escaped(mask) not in used)
    raise OptionError("The messages hold every character from U+20000 to U+2A6CF. Leave some out.", field="messages")


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


class _Masked(str):
    """Masked text that still equals the original, so that a template finds its keys and recognizes its values."""

    _original: str

    def __new__(cls, masked: str, original: str | None = None) -> Self:
        text = super().__new__(cls, masked)
        text._original = masked if original is None else original
        return text

    def __eq__(self, other: object) -> bool:
        return self._original == other

    def __ne__(self, other: object) -> bool:
        return self._original != other

    def __hash__(self) -> int:
        return hash(self._original)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_strings(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that captures the longest of the texts, nested by common starts so that thousands are quick."""

    def branches(rests: Collection[str]) -> str:
        by_first: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            by_first.setdefault(rest[0], []).append(rest[1:])
        options = [
            re.escape(first) + (re.escape(tails[0]) if len(tails) == 1 else branches(tails))
            for first, tails in by_first.items()
        ]
        options += [""] * ("" in rests)
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return re.compile(f"({branches(texts)})" if texts else "((?!))")
