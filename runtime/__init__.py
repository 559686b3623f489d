"""Run compiled plans. The names listed here are public; nothing here loads the compiler."""

from typing import TYPE_CHECKING

from precast.runtime.engine import Engine
from precast.runtime.errors import EngineError, ModelError, OptionError, PlanError, PrecastError
from precast.runtime.params import SamplingParams
from precast.runtime.results import Classification, Completion, Piece, RankedDocument, TokenLogprob, ToolCall

if TYPE_CHECKING:
    from precast.runtime.async_engine import AsyncEngine

__all__ = [
    "AsyncEngine",
    "Classification",
    "Completion",
    "Engine",
    "EngineError",
    "ModelError",
    "OptionError",
    "Piece",
    "PlanError",
    "PrecastError",
    "RankedDocument",
    "SamplingParams",
    "TokenLogprob",
    "ToolCall",
]


def __getattr__(name: str) -> object:
    """Import `AsyncEngine` on first use, since asyncio would slow every start."""
    if name != "AsyncEngine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from precast.runtime.async_engine import AsyncEngine

    return AsyncEngine
