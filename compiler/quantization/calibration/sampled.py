"""Calibration text that a model writes itself, so that it covers what the model is likely to see and say."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from precast.runtime import Engine, OptionError, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer

# Left alone, a chat model writes only chats. A word or two sends it into other kinds of text; None starts a chat.
OPENINGS = (
    *("The", None, "import", "In 18", "Der", "Chapter", "It was", "Abstract"),
    *("Le", None, "#include", "When", "Let $", "I", "我们", "Of the"),
    *("El", None, "function", "A", '"', "According to", "Это", "But"),
    *("How", None, "class", "On", "1.", "She", "La", "And"),
)
PLACEHOLDER = "\ue000"


def sample_text(plan: Path, count: int, length: int) -> list[list[int]]:
    """Return `count` sequences of `length` tokens, sampled with fixed seeds from the model's own distribution."""
    tokenizer = Tokenizer(Plan(plan).tokenizer_files())
    chat = _chat_opening(tokenizer)
    openings = [OPENINGS[i % len(OPENINGS)] for i in range(count)]
    prompts = [(tokenizer.encode(text) if text else chat)[: length - 1] for text in openings]
    unshaped = SamplingParams(temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, ignore_eos=True)
    params = [replace(unshaped, max_tokens=length - len(prompt), seed=seed) for seed, prompt in enumerate(prompts)]
    with Engine(plan, prefix_cache=False) as engine:
        return [prompt + done.token_ids for prompt, done in zip(prompts, engine.generate(prompts, params), strict=True)]


def _chat_opening(tokenizer: Tokenizer) -> list[int]:
    """Return the template up to the user's first word, from where the model writes both sides."""
    opening = ""
    with suppress(OptionError):  # there is no template, or it wants other messages
        opening = tokenizer.chat_template.render([{"role": "user", "content": PLACEHOLDER}]).partition(PLACEHOLDER)[0]
    return tokenizer.encode(opening, add_special_tokens=False) if opening else tokenizer.encode("Question:")
