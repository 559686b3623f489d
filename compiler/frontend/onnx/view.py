"""Follow where each number goes, so that no rule has to know how an exporter spells a reshape.

Canonical values are all [batch, tokens, features]. A value of the original graph is a `View` of one: an array of the
shape that it has in the probe, which says for each element whose feature it is. Nodes that only move numbers are run
on that array, and leave nothing in the canonical graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class MixedTokensError(Exception):
    """A node does not treat each token alike and by itself."""


@dataclass(frozen=True, eq=False)
class Features:
    """A canonical value. If it has `take`, that computes some of its features for only their share of the cost."""

    value: ir.Value
    width: int
    take: Callable[[Indices], "Features"] | None = None


@dataclass(frozen=True, eq=False)
class View:
    """A value of the original graph, whose elements are labelled `token * source.width + feature`."""

    source: Features
    labels: Indices
    past: ir.Value | None = None  # the input of the graph that it was appended to, which is empty in the probe

    def moved(self, labels: Indices) -> "View":
        return replace(self, labels=labels)

    def split_heads(self, heads: int) -> "View":
        """Turn [1, tokens, features] into [1, heads, tokens, head_dim]."""
        return self.moved(self.labels.reshape(*self.labels.shape[:2], heads, -1).swapaxes(1, 2))

    def merge_heads(self) -> "View":
        """Turn [1, heads, tokens, head_dim] into [1, tokens, features]."""
        return self.moved(self.labels.swapaxes(1, 2).reshape(1, self.labels.shape[2], -1))


class Arrangement:
    """An order for a view's elements: token by token, as near as can be to its source's, with runs of `unit` intact."""

    def __init__(self, view: View, unit: int = 1) -> None:
        self._shape = view.labels.shape
        self._unit = unit
        firsts = view.labels.reshape(-1, unit)[:, 0]
        self._order = np.argsort(firsts, kind="stable")
        self.tokens, counts = np.unique(firsts // view.source.width, return_counts=True)
        if (counts != counts[0]).any():
            raise MixedTokensError
        self.runs = int(counts[0])  # for each token

    def by_token(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an array that broadcasts against the view, as [tokens, elements]."""
        return np.broadcast_to(array, self._shape).reshape(-1, self._unit)[self._order].reshape(len(self.tokens), -1)

    def features(self, view: View) -> Indices:
        """Return which features of its source a view has, in this order."""
        found: Indices = self.by_token(view.labels) - self.tokens[:, None] * view.source.width
        if (found != found[0]).any() or found.min() < 0 or found.max() >= view.source.width:
            raise MixedTokensError
        return found[:1].ravel()

    def view(self, result: Features) -> View:
        """Return the view of a result that has one run, of any length, for each run of this arrangement."""
        labels = np.empty((len(self._order), result.width // self.runs), np.int64)
        labels[self._order] = (self.tokens[:, None] * result.width + np.arange(result.width)).reshape(labels.shape)
        return View(result, labels.reshape(*self._shape[:-1], -1))
