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

STATE_STRIP = 32  # a `Scan`'s state is cut into strips of this many columns, which never affect each other
STATE_ROW_PARTS = 4  # its key_dim is a multiple of this, the number of GPU threads that share a column


@dataclass(frozen=True)
class Operand:
    """A tensor, or a group of tensors, that is passed to a kernel."""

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
    """The format and shape of a weight, which the kernel is handed in the target's layout.

    The rotated matrices that one operation multiplies by one input have the same smoothing scales.
    """

    format: Format
    outputs: int
    inputs: int
    experts: int = 1  # equal runs of the outputs that each have their own input, and so their own smoothing scales


@dataclass(frozen=True)
class Cache(Operand):
    """One layer's pages of keys and values."""

    heads: int
    head_dim: int
    dtype: str = "float16"  # or k16v8, int8 or int4, as `layout/kv_pages.py` describes
    latent: bool = False  # each key is also the value, and is stored once

    @property
    def is_quantized(self) -> bool:
        return self.dtype != "float16"

    @property
    def has_nibbles(self) -> bool:
        return self.dtype == "int4"


@dataclass(frozen=True)
class RecurrentState(Operand):
    """One layer's recurrent state: float32 [slots, *shape], which its kernel reads and writes in place.

    Slot 0 is zeros and is never written. A segment may write the slot that it read, but only at its last token, which
    always writes one. No segment reads a slot that another writes in the same step.
    """

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Indices(Operand):
    """An int32 vector with an entry for each token, each row of logits, or each page in the page tables."""


TOKENS = Indices("tokens")
POSITIONS = Indices("positions")
TABLE_STARTS = Indices("table_starts")  # where each token's sequence starts in PAGE_TABLES
PAGE_TABLES = Indices("page_tables")  # the page tables of the step's sequences, end to end
LOGITS_INDICES = Indices("logits_indices")  # the rows of the step whose logits are asked for
STATE_READS = Indices("state_reads")  # the slot with the state before a segment's first token; -1 at its others
STATE_WRITES = Indices("state_writes")  # the slot for the state after each token, or -1
LENGTHS = Indices("lengths")  # of each token's text, in a step that holds whole texts
TOKEN_TYPES = Indices("token_types")  # which text of a pair each token is in
STEP_INPUTS = (TOKENS, POSITIONS, TABLE_STARTS, PAGE_TABLES, LOGITS_INDICES)  # those that every plan has


@dataclass(frozen=True)
class Apply:
    """An element-wise function, named as in ONNX, applied to its arguments."""

    function: str
    arguments: tuple[Epilogue, ...]


Epilogue = Apply | Rows | Array | MatrixOperand | float
"""An element-wise expression that a kernel applies before it stores a result.

An `Array` is repeated for each token, and a `MatrixOperand` stands for its product with the operation's input.
"""


@dataclass(frozen=True)
class Norm:
    """RMS normalization of each run of `len(scale)` features."""

    scale: Array
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """RoPE's parameters. It rotates each head's leading features by the angles of the token's position."""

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
    """Compute the cosine, the sine or the floor of each token's position times each frequency."""

    function: str  # Cos, Sin or Floor
    frequencies: Array
    positions: Indices = POSITIONS


@dataclass(frozen=True)
class Linear(Op):
    """Multiply one input, normalized first or not, by several matrices. Each output has its own epilogue."""

    input: Rows
    epilogues: tuple[Epilogue, ...]
    norm: Norm | None = None


@dataclass(frozen=True)
class HeadLinear(Op):
    """Multiply each head of the input by a matrix of its own."""

    input: Rows
    matrix: MatrixOperand  # [heads * outputs, inputs], where each head has whole panels
    heads: int


@dataclass(frozen=True)
class Map(Op):
    """Evaluate an element-wise expression that no matmul took as its epilogue."""

    epilogue: Epilogue


@dataclass(frozen=True)
class Normalize(Op):
    """Apply a norm that was not fused into a `Linear`. LayerNorm is RMSNorm of `centred` features, plus `bias`."""

    input: Rows
    norm: Norm
    centred: bool = False
    bias: Array | None = None


@dataclass(frozen=True)
class Rotate(Op):
    """Apply RoPE that was not fused into an `Attend`."""

    input: Rows
    rotary: Rotary


@dataclass(frozen=True)
class Attend(Op):
    """Store the step's keys and values in their pages, then attend causally over each token's sequence.

    With no `key` and `value` it stores nothing, and reads a cache that an earlier operation has filled.
    """

    query: Rows
    key: Rows | None
    value: Rows | None
    cache: Cache
    scale: float
    softcap: float | None = None
    window: int | None = None  # how many earlier keys a token sees
    query_rotary: Rotary | None = None
    key_rotary: Rotary | None = None
    sinks: Array | None = None  # for each head, a score that joins the softmax but has no value
    paging: tuple[Indices, ...] = (POSITIONS, TABLE_STARTS, PAGE_TABLES)

    @property
    def gqa_ratio(self) -> int:
        """How many query heads share a KV head."""
        return self.query.width // (self.cache.heads * self.cache.head_dim)


@dataclass(frozen=True)
class AttendWhole(Op):
    """Attend within each of the step's texts, which are whole. Nothing is kept."""

    query: Rows
    key: Rows
    value: Rows
    head_dim: int
    scale: float
    before: int | None = None  # how many earlier keys a token sees
    after: int | None = None  # and how many later ones
    spans: tuple[Indices, ...] = (POSITIONS, LENGTHS)


@dataclass(frozen=True)
class SigmoidRouting:
    """How a `Route` chooses among scores that are sigmoids, and so are already the experts' weights."""

    bias: Array | None = None  # added to the scores to choose the experts, but not to weight them
    groups: int = 1  # runs of experts, each scored by the sum of its best two
    top_groups: int = 1  # the experts are chosen from this many of those
    epsilon: float = 0.0  # added to the sum that normalizes the weights


@dataclass(frozen=True)
class Route(Op):
    """Weight each token's experts by the softmax of their scores. A weight is zero exactly outside the top k."""

    scores: Rows
    top_k: int
    normalized: bool  # whether the weights of the top k add up to one
    sigmoid: SigmoidRouting | None = None  # in place of the softmax


@dataclass(frozen=True)
class MoE(Op):
    """Run each token through its top-k experts. In `epilogue`, `down` stands for the weighted sum of their results."""

    input: Rows
    routing: Rows  # [tokens, experts], from a `Route`
    top_k: int
    hidden: Epilogue  # the gated activation; each expert has `down.inputs` of its features, which is whole groups
    down: MatrixOperand  # [experts * hidden_size, intermediate_size], each expert padded to whole panels
    epilogue: Epilogue


@dataclass(frozen=True)
class GatherRows(Op):
    """Keep the rows that `logits_indices` names."""

    input: Rows
    indices: Indices = LOGITS_INDICES


@dataclass(frozen=True)
class Pool(GatherRows):
    """Make one row of each whole text. `indices` names its last row, and `positions` has that row's position."""

    mode: str = "mean"  # or max or cls; lasttoken becomes a plain `GatherRows`
    positions: Indices = POSITIONS


@dataclass(frozen=True)
class Convolve(Op):
    """Convolve each feature over its sequence's latest tokens. In `epilogue`, `weight` stands for the result."""

    input: Rows
    weight: Array  # [taps, features]; the last tap is the token's own
    bias: Array
    state: RecurrentState  # [taps - 1, features]: the latest inputs, oldest first
    epilogue: Epilogue
    slots: tuple[Indices, ...] = (STATE_READS, STATE_WRITES)


@dataclass(frozen=True)
class Scan(Op):
    """Run the gated delta rule or Mamba-2's selective scan, and then the gated RMS norm that follows either.

    Each head has a state S of [key_dim, value_dim]. With `step = softplus(dt + dt_bias)`, each token does this:

        S *= exp(step * rate)
        S += outer(key, sigmoid(beta) * (value - key @ S))    in the delta rule, whose keys have length 1
        S += outer(key, step * value)                         in Mamba-2
        result = query @ S

    The delta rule's queries have length `key_dim ** -0.5`, and it gives `norm(result) * silu(gate)`.
    Mamba-2 gives `norm((result + skip * value) * silu(gate))`.
    """

    packed: Rows  # queries, keys and values for the delta rule; values, keys and queries for Mamba-2
    gate: Rows
    dt: Rows  # [heads], like the next four
    beta: Rows | None  # only the delta rule has it
    skip: Array | None  # only Mamba-2 has it
    dt_bias: Array
    rate: Array
    scale: Array  # the norm's: [groups, features in a group]
    epsilon: float
    state: RecurrentState  # [heads * strips, key_dim, STATE_STRIP]
    tiled: bool  # whether neighbouring heads take the key heads in turn, rather than share one
    slots: tuple[Indices, ...] = (STATE_READS, STATE_WRITES)


def operands(tree: object) -> list[Operand]:
    """Return each operand in `tree` once, in order of first appearance."""
    return list(dict.fromkeys(_leaves(tree)))


def inputs(op: Op) -> list[Operand]:
    """Return the operands that `op` reads. Its kernel takes these and then its outputs."""
    return [operand for operand in operands(op) if operand not in op.outputs]


def is_stateful(op: Op) -> bool:
    """Return whether `op` reads or writes what is kept of a sequence between steps."""
    return any(isinstance(operand, Cache | RecurrentState) for operand in operands(op))


def mixes_tokens(op: Op) -> bool:
    """Return whether `op` lets one token affect another."""
    return is_stateful(op) or isinstance(op, AttendWhole)


def writes_state(op: Op) -> bool:
    """Return whether `op` keeps something of each token for later ones, and so must see every row of a step."""
    return is_stateful(op) and not (isinstance(op, Attend) and op.key is None)


def matrices(tree: object) -> list[MatrixOperand]:
    """Return the weight matrices that an epilogue, or a whole operation, uses."""
    return [operand for operand in operands(tree) if isinstance(operand, MatrixOperand)]


def substitute(tree: Tree, replacements: Mapping[Any, Any]) -> Tree:
    """Return `tree` with some of its operands replaced."""
    replaced: Tree = _map_leaves(tree, lambda operand: replacements.get(operand, operand))
    return replaced


def anonymous(op: Op) -> Op:
    """Return `op` with its operands numbered rather than named. Operations with equal results share a kernel."""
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
