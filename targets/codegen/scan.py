"""The shapes and the gates of a `Scan`, which every target computes alike."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Expr, lanes_of, let, splat

LENGTH_EPSILON = 1e-6  # added to the squared length of the delta rule's queries and keys
LOG_TERMS = 8  # the first term left out is below 1e-8 of the sum


@dataclass(frozen=True)
class ScanShape:
    """A `Scan`'s sizes, and where each head's features lie in its `packed` input."""

    op: ops.Scan

    @property
    def heads(self) -> int:
        return self.op.dt.width

    @property
    def strips(self) -> int:
        """The number of strips in one head's state."""
        return self.op.state.shape[0] // self.heads

    @property
    def key_dim(self) -> int:
        return self.op.state.shape[1]

    @property
    def value_dim(self) -> int:
        return self.op.gate.width // self.heads

    @property
    def key_heads(self) -> int:
        return (self.op.packed.width - self.op.gate.width) // (2 * self.key_dim)

    def key_head(self, head: Expr) -> Expr:
        """Return the key head whose query and key a head uses."""
        return head % self.key_heads if self.op.tiled else head // (self.heads // self.key_heads)

    def query_start(self, key_head: Expr) -> Expr:
        """Return the first feature of a key head's query."""
        first = 0 if self.op.beta else self.op.gate.width + self.key_heads * self.key_dim
        return first + key_head * self.key_dim

    def key_start(self, key_head: Expr) -> Expr:
        """Return the first feature of a key head's key."""
        first = self.key_heads * self.key_dim if self.op.beta else self.op.gate.width
        return first + key_head * self.key_dim

    def value_start(self, head: Expr) -> Expr:
        """Return the first feature of a head's value."""
        first = 2 * self.key_heads * self.key_dim if self.op.beta else 0
        return first + head * self.value_dim


def inverse_length(squares: Expr) -> Expr:
    """Return the factor that gives a vector length 1, from the sum of its squares."""
    return let(splat(1.0, 1) / tirx.sqrt(squares + splat(LENGTH_EPSILON, 1)))


def softplus(x: Expr, exp: Callable[[Expr], Expr]) -> Expr:
    """Return log(1 + e**x), to a few units in the last place even where it is tiny.

    It is max(x, 0) + log(1 + u) for u = e**-|x|, and log(1 + u) = 2 atanh(u / (2 + u)), whose series is short.
    """
    lanes = lanes_of(x)
    x = let(x)
    zero = splat(0.0, lanes)
    small = let(exp(tirx.min(x, zero - x)))
    ratio = let(small / (small + splat(2.0, lanes)))
    square = let(ratio * ratio)
    series = splat(2 / (2 * LOG_TERMS - 1), lanes)
    for term in reversed(range(LOG_TERMS - 1)):
        series = series * square + splat(2 / (2 * term + 1), lanes)
    return let(tirx.max(zero, x) + series * ratio)
