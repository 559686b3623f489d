"""What a rule needs to turn a pattern of the original graph into canonical nodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.interface import Interface
from precast.compiler.frontend.onnx.patterns import Match, Pattern, find, uncast
from precast.compiler.frontend.onnx.probe import Probe, unsupported
from precast.compiler.frontend.onnx.view import Arrangement, Features, MixedTokensError, View
from precast.compiler.frontend.onnx.writer import Writer
from precast.runtime.errors import ModelError, OptionError, PrecastError

Rule = Callable[["Rewriter", Match], View | None]
"""Rewrites a match, or returns None if the match turns out not to be what the rule is for."""

COUNT = 3  # tokens in the probe
LONG_TEXT = 2048  # tokens over which an encoder's masks are read; they grow with its square
MOVES = ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze")
"""Operators that only move the numbers of their first input."""


class Rewriter:
    """Works back from a value that is asked for, by the first rule whose pattern ends there."""

    def __init__(self, interface: Interface, rules: Sequence[tuple[Pattern, Rule]], context: int | None) -> None:
        self.interface = interface
        self.writer = Writer()
        self._context = context
        self.probe = Probe(interface, 0, interface.length or COUNT)
        self._views = {interface.tokens: View(self.writer.tokens, np.arange(COUNT)[None])}
        if interface.token_types:
            self._views[interface.token_types] = View(self.writer.token_types(), np.arange(COUNT)[None])
        self._tables: dict[bytes, NDArray[np.float32]] = {}
        self._rules: dict[Pattern, list[tuple[Pattern, Rule]]] = defaultdict(list)
        for pattern, rule in rules:
            assert isinstance(pattern, tuple)
            self._rules[pattern[0]].append((pattern, rule))

    @property
    def context(self) -> int:
        """The number of positions over which masks and tables have to be right."""
        if self._context is None:
            raise OptionError(
                "The graph does not say how long its context is. Put its config.json beside it, or give --max-context.",
                field="max_context",
            )
        return max(self._context, COUNT + 1)

    @cached_property
    def last_probe(self) -> Probe:
        """A call with the context's last token. Some graphs take only one token at a time once they have a past.

        An encoder's call is with a long text.
        """
        if not self.interface.pasts:
            return Probe(self.interface, 0, min(self.context, LONG_TEXT))
        return Probe(self.interface, self.context - 1, 1)

    @cached_property
    def whole_probe(self) -> Probe:
        """A call with the whole context at once."""
        return Probe(self.interface, 0, self.context)

    def is_activation(self, value: ir.Value | None) -> bool:
        return value in self.interface.activations

    def view(self, value: ir.Value) -> View:
        """Return what an activation has become, rewriting it first if need be."""
        if (value := uncast(value)) not in self._views:
            if (node := value.producer()) is None or not self.is_activation(value):
                raise ModelError(f"The graph uses {value.name} as no decoder would. docs/onnx.md lists what it may do.")
            outer = self.writer.origin
            self.writer.origin = str(node.name or value.name)
            try:
                self._views[value] = self._rewrite(node, value)
            except MixedTokensError:
                raise unsupported(node, "it works across tokens, which only attention may do") from None
            except PrecastError:
                raise
            except (ValueError, IndexError) as error:  # NumPy's, when a rule's shapes are not the node's
                raise unsupported(node, f"its shapes are not as expected ({error})") from error
            self.writer.origin = outer
        return self._views[value]

    def features(self, arrangement: Arrangement, view: View) -> Features:
        """Return a view as a canonical value, with its features in the arrangement's order."""
        if self.writer.is_ids(view.source):
            raise ModelError(f"The graph computes with input_ids at '{self.writer.origin}'. It may only embed them.")
        return self.writer.select(view.source, arrangement.features(view))

    def scalar(self, value: ir.Value) -> float | None:
        """Return a value as a number, or None unless it is one number that does not depend on the tokens."""
        if self.is_activation(value) or (array := self.probe.value(value)).size != 1:
            return None
        return float(array.item())

    def by_position(self, match: Match, value: ir.Value) -> NDArray[np.float32]:
        """Return the table, [context, numbers], of a value that is computed from the positions."""
        near = self.probe.value(value)
        if (key := near.tobytes()) not in self._tables:
            axis = self._position_axis(match, value)
            whole = np.moveaxis(self.whole_probe.value(value), axis, 0)
            self._tables[key] = whole.reshape(self.context, -1).astype(np.float32)
            self.require_steady(match, np.moveaxis(near, axis, 0).reshape(COUNT, -1), self._tables[key][:COUNT])
        return self._tables[key]

    def looked_up(self, match: Match, value: ir.Value) -> View:
        """Return a value that is computed from the positions, as an activation that is read from its table."""
        table = self.by_position(match, value)
        axis = self._position_axis(match, value)
        writer = self.writer
        shape = np.moveaxis(self.probe.value(value), axis, 0).shape
        labels = np.moveaxis(np.arange(COUNT * table.shape[1]).reshape(shape), 0, axis)
        return View(Features(writer.op("Gather", writer.table(table), writer.positions), table.shape[1]), labels)

    def require_steady(self, match: Match, short: NDArray[Any], long: NDArray[Any]) -> None:
        """Refuse angles that change with the sequence's length, since cached keys already have RoPE applied."""
        match.require(
            np.allclose(short, long, atol=1e-6),
            f"its angles change with the length of the sequence before {self.context:,} tokens, as longrope's do. "
            "Lower --max-context to the model's original length, or put its config.json beside it",
        )

    def _position_axis(self, match: Match, value: ir.Value) -> int:
        short, long = (probe.value(value).shape for probe in (self.probe, self.whole_probe))
        axes = [axis for axis, sizes in enumerate(zip(short, long, strict=True)) if sizes[0] != sizes[1]]
        match.require([long[axis] for axis in axes] == [self.context], f"{value.name} should go by position")
        return axes[0]

    def _rewrite(self, node: ir.Node, value: ir.Value) -> View:
        for pattern, rule in self._rules[node.op_type] if node.domain in ("", "com.microsoft") else ():
            for match in find(pattern, value):
                if view := rule(self, match):
                    return view
        raise unsupported(node, "there is no rule for that " + ("use" if self._rules[node.op_type] else "operator"))
