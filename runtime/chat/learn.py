"""Learn a model's reply format from its chat template."""

import json
from collections.abc import Collection
from dataclasses import replace

from precast.runtime.chat import fallback, table
from precast.runtime.chat.events import join_events
from precast.runtime.chat.format import JSON, History, Reasoning, ReplyFormat
from precast.runtime.chat.learn_calls import NotUnderstood, learn_calls
from precast.runtime.chat.learn_turn import Frame, first_end_token, learn_frame
from precast.runtime.chat.parser import ReplyParser
from precast.runtime.chat.probe import (
    AWKWARD,
    FOLLOW_UP,
    NAMES,
    RESULT,
    STRINGS,
    SYSTEM,
    TEXT,
    THOUGHT,
    TOOLS,
    TYPED,
    USER,
    Probe,
    answering,
    result,
)
from precast.runtime.text.chat import ChatTemplate

FOREIGN_ID = "call_0123456789abcdef"


def learn_format(template: ChatTemplate, *, ends: Collection[str] = (), added: Collection[str] = ()) -> ReplyFormat:
    """Return the format of a model whose end tokens are spelled `ends`, and its added tokens `added`.

    This never fails: a template that is not understood gets the fallback, and the format's `problem` says why.
    """
    probe = Probe(template, tools=True)
    listing = probe.render([USER], prompt=True)
    problem = None
    if NAMES[0] not in listing:
        if reason := probe.refusal([USER]):
            problem = f"it fails when given tools ({reason})"
        probe = Probe(template)
    probe = next((each for each in (probe, replace(probe, arguments_as_text=True)) if each.shows_calls()), probe)

    hinted = (each for hint, each in table.UNSHOWN_REASONING.items() if hint in template.source or hint in added)
    frame = learn_frame(probe, next(hinted, Reasoning()), ends)
    system = {"role": "system", "content": SYSTEM}
    later = probe.render([USER, answering(), system, {"role": "user", "content": FOLLOW_UP}])
    history = History(SYSTEM in probe.render([system, USER], prompt=True), SYSTEM in later, frame.reasoning_key)
    texts = (frame.text_open, frame.text_close, frame.text_end)
    plain = fallback.without_tools(ReplyFormat(fallback.CALLS, "fallback", frame.reasoning, history, *texts, problem))
    if problem or not (probe.tools or probe.shows_calls()):
        return plain
    try:
        return _with_tools(plain, probe, frame, listing, ends)
    except NotUnderstood as error:
        return replace(plain, problem=str(error))


def _with_tools(plain: ReplyFormat, probe: Probe, frame: Frame, listing: str, ends: Collection[str]) -> ReplyFormat:
    call = probe.calling(STRINGS)
    if reason := probe.refusal([USER, call]):
        raise NotUnderstood(f"it fails when given a call ({reason})")
    answered = probe.render([{"role": "system", "content": SYSTEM}, USER, call, result()], prompt=True)
    with_result = probe.render([USER, call, result()], prompt=True)
    # A model that is shown a result just as it is shown a user's words takes it for a request, and calls again.
    as_user = probe.render([USER, call, {"role": "user", "content": RESULT}], prompt=True)
    results = RESULT in with_result and with_result != as_user
    history = replace(plain.history, tools=probe.tools, results=results, system_with_results=SYSTEM in answered)
    if not probe.shows_calls():
        for hint, calls in table.UNSHOWN_CALLS.items():
            if hint in listing:
                return replace(plain, calls=replace(calls, end=frame.text_close), origin="table", history=history)
        raise NotUnderstood("it lists tools but never shows a call")

    calls = table.with_variants(learn_calls(probe, frame, ends))
    if not probe.tools and (calls.tags or calls.notation != JSON):
        raise NotUnderstood("it shows calls but never lists tools")
    thought = {frame.reasoning_key: THOUGHT} if frame.reasoning_key else {}
    with_text = probe.after_question(probe.calling(STRINGS, ids=("zqcallid1",), content=TEXT, **thought))
    history = replace(
        history,
        calls=True,
        text_with_calls=NAMES[0] in with_text and TEXT in with_text.partition(NAMES[0])[0],
        arguments_as_text=probe.arguments_as_text,
        escapes_strings=not calls.keywords or "Zq\\\\" in probe.after_question(probe.calling({"zqa": "Zq\\"})),
        short_ids=bool(probe.refusal([USER, probe.calling(STRINGS, ids=(FOREIGN_ID,)), result(FOREIGN_ID)])),
    )
    learned = replace(plain, calls=calls, origin="template", history=history)
    if first_end_token(calls.starts[0], ends) is not None:
        raise NotUnderstood("an end token comes before its calls")
    _read_back(learned, probe, frame)
    return learned


def _read_back(learned: ReplyFormat, probe: Probe, frame: Frame) -> None:
    """Parse calls that the format was not learned from, so that a wrong guess is never used."""
    arguments = [STRINGS | TYPED | ({"zqb": AWKWARD} if learned.history.escapes_strings else {}), {}]
    arguments = arguments if learned.calls.separators else arguments[:1]
    parser = ReplyParser(learned, TOOLS, "answer")
    message = join_events(parser.push(frame.body(probe, probe.calling(*arguments)), last=True))
    try:
        read = [(call.name, json.loads(call.arguments)) for call in message.calls]
    except ValueError:
        read = []
    if read != list(zip(NAMES, arguments, strict=False)) or message.text:
        raise NotUnderstood("its calls do not read back as they were written")
