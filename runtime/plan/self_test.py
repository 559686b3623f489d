"""The cases by which a plan proves its kernels on a device that its build could not run them on.

A case is one operation on a prompt and then its next token or, if the plan keeps no state, on a few texts. Its numbers
are stored as bfloat16, the top half of a float32.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

FILE = "calls/self_test.msgpack"


class Phase(Struct, frozen=True):
    """One step of a case. Values are named as in a `CallList`."""

    start: int
    tokens: list[int]
    num_logits: int
    inputs: dict[str, bytes]
    expected: dict[str, bytes]


class Case(Struct, frozen=True):
    """The inputs and results of the last of `operations`. Any before it fill the cache that it reads."""

    operations: tuple[int, ...]
    outputs: tuple[str, ...]
    replaced: dict[int, bytes]  # tensors that stand in for the plan's, by their places among the weights
    phases: tuple[Phase, ...]


def to_bfloat16(values: NDArray[np.float32]) -> bytes:
    """Return numbers as a case stores them, cut short rather than rounded."""
    return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()


def from_bfloat16(content: bytes) -> NDArray[np.float32]:
    """Return a case's numbers, in one dimension."""
    return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
