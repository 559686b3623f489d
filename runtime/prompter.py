"""Turn what a person types, or puts in a file, into requests."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from precast.runtime.engine_core import Batching, EngineCore
from precast.runtime.params import SamplingParams
from precast.runtime.reply import Reply
from precast.runtime.text.tokenizer import is_conversation

BATCHING = Batching(default_max_tokens=1024)


@dataclass(frozen=True)
class Prompter:
    """Applies one command's options to each of its prompts."""

    core: EngineCore
    params: SamplingParams
    raw: bool = False
    system: str | None = None

    def prepare(self, prompt: Any, **overrides: Any) -> Reply:
        """Return the reply to a prompt, whose text is a user's message unless `raw`.

        Decoding is greedy unless the model or an option implies sampling.
        """
        params = dataclasses.replace(self.params, **overrides)
        hints = (params.temperature, params.top_k, params.top_p, params.min_p, params.seed)
        if all(hint is None for hint in hints) and "temperature" not in self.core.tokenizer.defaults:
            params = dataclasses.replace(params, temperature=0)
        if isinstance(prompt, str) and not self.raw:
            prompt = [{"role": "user", "content": prompt}]
        if not is_conversation(prompt):
            return Reply(self.core.prepare(prompt, params, BATCHING))
        from precast.runtime.chat.messages import read_conversation

        conversation = read_conversation(prompt).with_default_system(self.system)
        return next(self.core.prepare_chat(conversation, params, None, BATCHING))
