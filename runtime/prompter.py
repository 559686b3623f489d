"""Turn what a person types, or puts in a file, into requests."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from precast.runtime.core.generation import Generation
from precast.runtime.engine_core import EngineCore
from precast.runtime.params import SamplingParams
from precast.runtime.text.tokenizer import is_conversation

DEFAULT_MAX_TOKENS = 1024


@dataclass(frozen=True)
class Prompter:
    """Applies one command's options to each of its prompts."""

    core: EngineCore
    params: SamplingParams
    raw: bool = False
    system: str | None = None

    def prepare(self, prompt: Any, **overrides: Any) -> Generation:
        """Text is a user's message unless `raw`. Decoding is greedy unless the model or an option implies sampling."""
        params, tokenizer = dataclasses.replace(self.params, **overrides), self.core.tokenizer
        hints = (params.temperature, params.top_k, params.top_p, params.min_p, params.seed)
        if all(hint is None for hint in hints) and "temperature" not in tokenizer.defaults:
            params = dataclasses.replace(params, temperature=0)
        if isinstance(prompt, str) and not self.raw:
            prompt = [{"role": "user", "content": prompt}]
        if is_conversation(prompt):
            has_system = self.system is None or prompt[0].get("role") == "system"
            prompt = tokenizer.encode_chat(
                prompt if has_system else [{"role": "system", "content": self.system}, *prompt]
            )
        return self.core.prepare(prompt, params, default_max_tokens=DEFAULT_MAX_TOKENS)
