"""Learn how a template frames the assistant's turn: where it begins and ends, and what surrounds thought and text."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from precast.runtime.chat.format import Reasoning
from precast.runtime.chat.probe import FOLLOW_UP, NAMES, STRINGS, TEXT, THOUGHT, Probe, Turn, answering
from precast.runtime.chat.spelling import MARKER, common_start, pattern

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Frame:
    """The text around a reply. `header` lies between the user's question and the first thing that a model writes."""

    header: str
    reasoning: Reasoning
    reasoning_key: str | None
    text_open: str
    text_close: str
    text_end: str

    def body(self, probe: Probe, message: Turn) -> str:
        """Return a message that has no reasoning as the template writes it, from where the thought would end."""
        return _past_thought(probe.after_question(message), self.header, self.reasoning)


def learn_frame(probe: Probe, unshown: Reasoning, ends: Collection[str]) -> Frame:
    """Learn the frame. `unshown` is the reasoning to assume if the template renders none."""
    prompt = probe.after_question()
    shared = common_start(prompt, probe.after_question(thinking=False))  # none if that switch changes the question
    earlier = probe.after_question(answering(), {"role": "user", "content": FOLLOW_UP}, thinking=not shared)
    past, found, _ = earlier.partition(TEXT)
    if not found:
        return Frame(prompt, unshown, None, "", "", "")
    header = common_start(shared or prompt, past)
    key, thoughtful = _render_thought(probe)
    reasoning = unshown
    if key:
        before, _, after = thoughtful.partition(THOUGHT)
        header = common_start(header, before)
        if not before[len(header) :].strip() and after.lstrip().startswith(prompt[len(header) :].strip()):
            # Every turn opens a thought, if only an empty one.
            header = header[: _last_marker(header)]
        opening = before[len(header) :].strip() or prompt[len(header) :].strip()
        if closing := _closing(after, past[len(header) :]):
            gap = after.partition(closing)[2]
            reasoning = Reasoning(opening, closing, gap[: len(gap) - len(gap.lstrip())], known=True)
        if not (reasoning.open and closing):
            key, reasoning = None, unshown
    if not key and header.rstrip().endswith((reasoning.open, reasoning.open + reasoning.close)):
        header = header[: header.rindex(reasoning.open)]
    tail = probe.after_question(answering()).partition(TEXT)[2]
    end = _end_of_turn(tail, probe.after_question(), ends)
    text_open = _past_thought(past, header, reasoning) if past.startswith(prompt.rstrip()) or key else ""
    return Frame(header, reasoning, key, text_open, tail[:end].strip(), tail[end:])


def first_end_token(text: str, ends: Collection[str]) -> int | None:
    """Return where the first end token in `text` is, if there is one."""
    return min((text.index(end) for end in ends if end in text), default=None)


def _render_thought(probe: Probe) -> tuple[str | None, str]:
    for key in REASONING_KEYS:
        messages = [answering(**{key: THOUGHT})]
        if probe.tools:  # some templates keep only the thought that led to a call
            messages.append(probe.calling(STRINGS, ids=("zqcallid1",), **{key: THOUGHT}))
        for message in messages:
            if THOUGHT in (rendered := probe.after_question(message)):
                return key, rendered
    return None, ""


def _closing(after: str, plain: str) -> str:
    """Return what closes a thought, given the text `after` one and what comes before text in a `plain` turn."""
    between = re.split(f"{TEXT}|{NAMES[0]}", after)[0].strip()
    first = MARKER.search(between)
    if first and (TEXT not in after or first[0] in plain):
        return between[: first.end()]
    return between.removesuffix(plain.strip()).strip()


def _past_thought(turn: str, header: str, reasoning: Reasoning) -> str:
    empty = rf"\s*(?:{pattern(reasoning.open)})?\s*(?:{pattern(reasoning.close)})?\s*"
    return re.sub(empty, "", turn[len(common_start(turn, header)) :], count=1)


def _end_of_turn(tail: str, prompt: str, ends: Collection[str]) -> int:
    if (end := first_end_token(tail, ends)) is not None:
        return end
    if prompt.strip() and tail.endswith(prompt):  # the template adds its generation prompt unasked
        return len(tail) - len(prompt)
    return _last_marker(tail)


def _last_marker(text: str) -> int:
    return max((marker.start() for marker in MARKER.finditer(text)), default=0)
