"""The operations that a target writes kernels for, and their operands.

An operation is a frozen tree whose leaves are operands. Everything a kernel needs to know is in that tree,
so operations that differ only in their operands' names share one kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from precast.quantize.formats import Format

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Operand:
    """Something that a kernel is handed."""

    name: str


@dataclass(frozen=True)
class Rows(Operand):
    """An activation: float32 [tokens, width]."""

    width: int


@dataclass(frozen=True)
class Array(Operand):
    """A small float32 constant, stored as it is."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class MatrixOperand(Operand):
    """The format and shape of a weight, which the kernel is handed in the target's layout."""

    format: Format
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Cache(Operand):
    """One layer's pages of keys and values."""

    heads: int
    head_dim: int
    dtype: str = "float16"  # or int8, with a scale for each token's key and value in each head


@dataclass(frozen=True)
class Indices(Operand):
    """One int32 for each token, or the page tables."""


TOKENS = Indices("tokens")
POSITIONS = Indices("positions")
TABLE_STARTS = Indices("table_starts")  # where each token's sequence starts in PAGE_TABLES
PAGE_TABLES = Indices("page_tables")  # the page tables of the step's sequences, end to end
WANTED = Indices("logits_indices")  # the tokens whose logits are asked for
BEST = Indices("best")
STEP_INPUTS = (TOKENS, POSITIONS, TABLE_STARTS, PAGE_TABLES, WANTED)


@dataclass(frozen=True)
class Apply:
    """An element-wise function, by its ONNX name."""

    function: str
    arguments: tuple[Formula, ...]


Formula = Apply | Rows | Array | MatrixOperand | float
"""An element-wise expression. An `Array` is repeated for each token; a `MatrixOperand` stands for its product."""


@dataclass(frozen=True)
class Norm:
    """RMS normalization of each run of `len(scale)` features."""

    scale: Array
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Rotation of each head's leading features by the angles of the token's position."""

    cos: Rows | Array  # each token's own, or a table of [positions, pairs]
    sin: Rows | Array
    head_dim: int
    interleaved: bool
    positions: Indices = POSITIONS

    @property
    def pairs(self) -> int:
        return self.cos.width if isinstance(self.cos, Rows) else self.cos.shape[1]


@dataclass(frozen=True)
class Op:
    """One kernel call."""

    outputs: tuple[Rows, ...]


@dataclass(frozen=True)
class Embed(Op):
    """Look up each token's row of a matrix, by its id or by its position."""

    table: MatrixOperand
    tokens: Indices = TOKENS


@dataclass(frozen=True)
class Sinusoid(Op):
    """The cosine or the sine of each token's position times each frequency."""

    function: str  # Cos or Sin
    frequencies: Array
    positions: Indices = POSITIONS


@dataclass(frozen=True)
class Linear(Op):
    """Multiply one input, normalized first or not, by several matrices. Each output is a formula of products."""

    input: Rows
    formulas: tuple[Formula, ...]
    norm: Norm | None = None


@dataclass(frozen=True)
class Map(Op):
    """A formula with no product in it."""

    formula: Formula


@dataclass(frozen=True)
class Normalize(Op):
    """A norm that no `Linear` took in. LayerNorm is the same norm of `centred` features, plus a `bias`."""

    input: Rows
    norm: Norm
    centred: bool = False
    bias: Array | None = None


@dataclass(frozen=True)
class Rotate(Op):
    """A rotation that no `Attend` took in."""

    input: Rows
    rotary: Rotary


@dataclass(frozen=True)
class Attend(Op):
    """Store the step's keys and values in their pages, then attend causally over each token's sequence."""

    query: Rows
    key: Rows
    value: Rows
    cache: Cache
    scale: float
    softcap: float | None = None
    window: int | None = None  # how many earlier keys a token sees
    query_rotary: Rotary | None = None
    key_rotary: Rotary | None = None
    paging: tuple[Indices, ...] = (POSITIONS, TABLE_STARTS, PAGE_TABLES)


@dataclass(frozen=True)
class Route(Op):
    """Each expert's weight: the softmax of its score if it is among the best, and zero if and only if it is not."""

    scores: Rows
    chosen: int
    normalized: bool  # the softmax is over the chosen alone


@dataclass(frozen=True)
class Experts(Op):
    """Put each token through its chosen experts. In `formula`, `down` stands for the weighted sum of their results."""

    input: Rows
    routing: Rows  # from a `Route`
    chosen: int
    hidden: Formula  # of products of the input. Each expert has `down.inputs` of its features, which is whole groups
    down: MatrixOperand  # each expert's outputs in turn, padded to whole panels
    formula: Formula


@dataclass(frozen=True)
class TakeWanted(Op):
    """Keep the rows whose logits are asked for."""

    input: Rows
    wanted: Indices = WANTED


@dataclass(frozen=True)
class SelectBest(Op):
    """Write each row's likeliest token to `best`, or the vocabulary's size if the row has a NaN or an infinity."""

    logits: Rows
    best: Indices = BEST


def operands(tree: object) -> list[Operand]:
    """Each operand in `tree`, once, in order of first appearance."""
    return list(dict.fromkeys(_leaves(tree)))


def inputs(op: Op) -> list[Operand]:
    """What `op` reads. Its kernel takes these and then its outputs."""
    return [operand for operand in operands(op) if operand not in op.outputs]


def substitute(tree: Tree, replacements: Mapping[Any, Any]) -> Tree:
    """`tree` with some of its operands replaced."""
    replaced: Tree = _map_leaves(tree, lambda operand: replacements.get(operand, operand))
    return replaced


def anonymous(op: Op) -> Op:
    """`op` with its operands numbered rather than named: equal results can share a kernel."""
    named = [operand for operand in operands(op) if not isinstance(operand, Indices)]
    return substitute(op, {operand: dataclasses.replace(operand, name=f"x{i}") for i, operand in enumerate(named)})


def _leaves(tree: object) -> Iterator[Operand]:
    if isinstance(tree, Operand):
        yield tree
    elif isinstance(tree, tuple):
        for item in tree:
            yield from _leaves(item)
    elif dataclasses.is_dataclass(tree):
        yield from _leaves(tuple(vars(tree).values()))


def _map_leaves(tree: Any, change: Callable[[Operand], Any]) -> Any:
    if isinstance(tree, Operand):
        return change(tree)
    if isinstance(tree, tuple):
        return tuple(_map_leaves(item, change) for item in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **{name: _map_leaves(item, change) for name, item in vars(tree).items()})
    return tree
