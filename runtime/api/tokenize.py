"""`/tokenize` and `/detokenize`."""

from dataclasses import replace

from precast.runtime.api.body import Json, Strict
from precast.runtime.api.chat_completions import ChatBody
from precast.runtime.api.job import Context
from precast.runtime.errors import OptionError


class TokenizeBody(ChatBody, kw_only=True):
    """A raw prompt, or any request that `/v1/chat/completions` takes."""

    prompt: str | None = None
    messages: list[Json] = []
    add_special_tokens: bool = True


class DetokenizeBody(Strict):
    """Token ids, to be spelled out."""

    tokens: list[int]


def tokenize(context: Context, body: TokenizeBody) -> Json:
    """Return the ids that the model would be given."""
    core = context.core
    if (body.prompt is None) == (not body.messages):
        raise OptionError("Give either prompt or messages.", field="prompt")
    if body.prompt is not None:
        tokens = core.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    else:
        conversation = body.conversation()
        if body.add_generation_prompt is False:
            conversation = replace(conversation, variables={**conversation.variables, "add_generation_prompt": False})
        tokens = core.chat.encode(conversation)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": core.max_context}


def detokenize(context: Context, body: DetokenizeBody) -> Json:
    """Return the text of some ids, control tokens included."""
    return {"prompt": context.core.tokenizer.decode(context.core.check_tokens(body.tokens, "tokens"))}
