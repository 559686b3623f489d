"""What a plan is for, and what the runtime must know of one that gives a single row for each text."""

from typing import Literal

from msgspec import Struct

from precast.runtime.errors import OptionError

Task = Literal["generate", "embed", "rerank", "classify"]
Activation = Literal["identity", "sigmoid", "softmax"]

_DESCRIPTIONS: dict[Task, tuple[str, str, str]] = {
    "generate": ("a language model", "generate text", "/v1/chat/completions, Engine.chat or `precast run`"),
    "embed": ("an embedding model", "embed texts", "/v1/embeddings, Engine.embed or `precast embed`"),
    "rerank": ("a reranker", "rerank documents", "/v1/rerank or Engine.rerank"),
    "classify": ("a classifier", "classify texts", "/classify or Engine.classify"),
}
"""What a model of each task is, what it does, and how it is asked to."""


class Pooling(Struct, frozen=True):
    """How a text is prepared for a plan that does not generate, and how its row of output is read."""

    mode: str  # how the graph makes one row of a text's tokens
    labels: tuple[str, ...] = ()  # of a classifier's outputs
    activation: Activation = "identity"  # which turns those outputs into scores
    prompts: dict[str, str] = {}  # by name; one may be put before each text
    default_prompt: str | None = None  # the name of the one that is, unless another is asked for
    lowercase: bool = False
    truncation_side: Literal["right", "left"] = "right"


def describe_task(task: Task) -> str:
    """Return what a model of this task is called, with its article."""
    return _DESCRIPTIONS[task][0]


def require_task(name: str, own: Task, wanted: Task) -> None:
    """Raise unless the model `name` can do what is wanted. A reranker is also a classifier with one label."""
    if own != wanted and (own, wanted) != ("rerank", "classify"):
        kind, _, usage = _DESCRIPTIONS[own]
        other_kind, action, _ = _DESCRIPTIONS[wanted]
        raise OptionError(
            f"{name} is {kind}, so it cannot {action}. Use it through {usage}, or choose {other_kind}.", field="model"
        )
