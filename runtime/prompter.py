"""Turn what a person types, or puts in a file, into requests."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from precast.runtime.engine_client import Batching, EngineClient
from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams
from precast.runtime.reply import Reply
from precast.runtime.text.tokenizer import is_conversation

BATCHING = Batching(default_max_tokens=1024)


@dataclass(frozen=True)
class Prompter:
    """Applies one command's options to each of its prompts."""

    core: EngineClient
    params: SamplingParams
    raw: bool = False
    system: str | None = None
    model: str | None = None  # as the command was given it

    def find_adapter(self, model: object) -> str | None:
        """Return the adapter that a prompt's `model` names, which by default is the first, or None for the base."""
        adapters = self.core.adapters
        if not adapters or model in (None, ""):
            return next(iter(adapters), None)
        if isinstance(model, str) and model in adapters:
            return model
        if model in (self.core.plan.name, self.model):
            return None
        names = ", ".join([self.core.plan.name, *adapters])
        raise OptionError(f"There is no model {str(model)[:100]!r}. Set model to one of {names}.", field="model")

    def prepare(self, prompt: Any, model: object = None, **overrides: Any) -> Reply:
        """Return the reply to a prompt, whose text is a user's message unless `raw`.

        Decoding is greedy unless the model or an option implies sampling.
        """
        params = dataclasses.replace(self.params, **overrides, lora=self.find_adapter(model))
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
