"""One layer of a decoder: a token mixer and a feed-forward block, and the norms around them."""

from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.description import Description


@dataclass(frozen=True)
class Scope:
    """The layer that a block is being written into, and the model whose hidden size, norm and activation it uses."""

    name: str  # such as model.layers.3
    index: int
    model: Description


class Block(Protocol):
    """A token mixer or a feed-forward block. Both map [batch, tokens, hidden_size] to the same shape."""

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block's nodes and weights to the graph, and return its result."""


@dataclass(frozen=True)
class Norms:
    """The modules that normalize a block's input and its result. None stands for no norm."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Adds its mixer's result to the residual, and then its feed-forward block's. The default norms are Llama's."""

    mixer: Block
    feed_forward: Block
    mixer_norms: Norms = Norms("input_layernorm")
    feed_forward_norms: Norms = Norms("post_attention_layernorm")
    residual_scale: float = 1.0  # on each result, before it is added

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the layer, and return the residual after it."""
        mixed = self._run(graph, scope, x, self.mixer, self.mixer_norms)
        x = graph.op(f"{scope.name}.attended", "Add", x, mixed)
        added = self._run(graph, scope, x, self.feed_forward, self.feed_forward_norms)
        return graph.op(f"{scope.name}.output", "Add", x, added)

    def _run(self, graph: GraphBuilder, scope: Scope, x: ir.Value, block: Block, norms: Norms) -> ir.Value:
        if norms.before:
            x = scope.model.norm(graph, f"{scope.name}.{norms.before}", x)
        x = block.export(graph, scope, x)
        if norms.after:
            x = scope.model.norm(graph, f"{scope.name}.{norms.after}", x)
        return graph.scale(x, self.residual_scale)
