"""Run compiled plans. The names listed here are public; nothing here loads the compiler."""

from precast.runtime.engine import Engine
from precast.runtime.errors import EngineError, ModelError, OptionError, PlanError, PrecastError
from precast.runtime.params import SamplingParams
from precast.runtime.results import Completion, Piece, TokenLogprob

__all__ = [
    "Completion",
    "Engine",
    "EngineError",
    "ModelError",
    "OptionError",
    "Piece",
    "PlanError",
    "PrecastError",
    "SamplingParams",
    "TokenLogprob",
]
