"""What no template reveals: calls that it never shows, and spellings that the real model prefers to its own."""

from dataclasses import replace

from precast.runtime.chat import fallback
from precast.runtime.chat.format import PYTHON, CallFormat, Reasoning
from precast.runtime.chat.spelling import ID, NAME


def _granite(*markers: str) -> CallFormat:
    call = f'{{"name": "{NAME}", "arguments": '
    heads = tuple(f"{marker}[{call}" for marker in (*markers, "<function_call>"))
    return CallFormat((*heads, f"[{call}"), heads, (f"}}, {call}",), ("}]",))


_LIQUID = (f"<|tool_call_start|>[{NAME}",)
UNSHOWN_CALLS = {
    "<|start_of_role|>tools": _granite("<tool_call>", "<|tool_call|>"),  # Granite 3.1 and 3.2
    "<|tool_call|>": _granite("<|tool_call|>", "<tool_call>"),
    "List of tools: ": CallFormat(_LIQUID, _LIQUID, (f", {NAME}",), ("]<|tool_call_end|>",), PYTHON, keywords=True),
    "<tool_call>": fallback.BLOCKS,  # SmolLM3
}
"""For templates that list tools and drop calls, by a text in the prompt that lists them."""

UNSHOWN_REASONING = {
    "[THINK]": Reasoning("[THINK]", "[/THINK]", known=True),
    "</think>": Reasoning(known=True),
}
"""For templates that drop reasoning, by a text in their source or a token of the vocabulary."""

_LLAMA = f'{{"name": "{NAME}", "parameters":'
_LLAMA_TYPED = f'{{"type": "function", {_LLAMA[1:]}'
_HARMONY = (
    f"to=functions.{NAME}<|channel|>commentary json<|message|>",
    f"to=functions.{NAME}<|channel|>commentary <|constrain|> json<|message|>",
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    f"<|channel|>commentary to=functions.{NAME} json<|message|>",
)
_UNWRITTEN_IDS = (f', "id": "{ID}"', f"[CALL_ID]{ID}")  # Mistral's models may leave these to the server


def with_variants(calls: CallFormat) -> CallFormat:
    """Return a learned format with the other spellings that its models write."""
    if calls.starts == (_LLAMA,):
        tagged = (f"<|python_tag|>{_LLAMA}", f"<|python_tag|>{_LLAMA_TYPED}")
        return replace(calls, starts=(_LLAMA, _LLAMA_TYPED, *tagged), openings=tagged)
    if calls.starts[0] in _HARMONY:
        return replace(calls, starts=tuple(dict.fromkeys((*calls.starts, *_HARMONY))))

    def either(texts: tuple[str, ...]) -> tuple[str, ...]:
        return (*texts, *(text.replace(part, "") for text in texts for part in _UNWRITTEN_IDS if part in text))

    return replace(
        calls,
        starts=either(calls.starts),
        openings=either(calls.openings),
        separators=either(calls.separators),
        closings=either(calls.closings),
    )
