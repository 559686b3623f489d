"""The blocks that only Gemma 4 has: experts beside the MLP, and an embedding for each layer."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE


@dataclass(frozen=True, kw_only=True)
class MlpBesideExperts:
    """Adds the results of an MLP and an MoE. Each has its own norms, as does the router, so it takes the residual."""

    mlp: Mlp
    moe: MoE

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = scope.name
        model = scope.model
        dense = self.mlp.export(graph, scope, model.norm(graph, f"{name}.pre_feedforward_layernorm", x))
        dense = model.norm(graph, f"{name}.post_feedforward_layernorm_1", dense)
        scale = graph.vector(f"{name}.router.scale", model.hidden_size)
        ranked = graph.op(f"{name}.router.norm", "RMSNormalization", x, scale, epsilon=model.norm_eps)
        ranked = graph.scale(ranked, model.hidden_size**-0.5)
        routed = self.moe.export(graph, scope, model.norm(graph, f"{name}.pre_feedforward_layernorm_2", x), ranked)
        routed = model.norm(graph, f"{name}.post_feedforward_layernorm_2", routed)
        return graph.op(f"{name}.feed_forward", "Add", dense, routed)


@dataclass(frozen=True, kw_only=True)
class Gemma4Decoder(Decoder):
    """After each layer, adds a gated embedding that is the layer's own, and scales the residual."""

    per_layer_size: int  # the features of a layer's embedding, or 0 if the model has none

    def _export_layers(self, graph: GraphBuilder, x: ir.Value) -> ir.Value:
        embeddings = _PerLayerEmbeddings(graph, self, x) if self.per_layer_size else None
        for index, layer in enumerate(self.layers):
            scope = Scope(f"model.layers.{index}", index, self)
            x = layer.export(graph, scope, x)
            if embeddings:
                x = graph.op(f"{scope.name}.with_embedding", "Add", x, embeddings.export(scope, x))
            # As a vector it is an argument of a kernel that all layers share, where a number would be compiled in.
            scalar = graph.checkpoint.take(f"{scope.name}.layer_scalar", (1,)).read().astype(np.float32)
            factors = graph.constant(f"{scope.name}.layer_scalar", scalar.repeat(self.hidden_size))
            x = graph.op(f"{scope.name}.scaled_output", "Mul", x, factors)
        return x


class _PerLayerEmbeddings:
    """The checkpoint has one table for all layers, which is half the model. The graph has one for each layer."""

    def __init__(self, graph: GraphBuilder, model: Gemma4Decoder, embedded: ir.Value) -> None:
        self._graph = graph
        self._model = model
        self._embedded = embedded
        features = model.num_layers * model.per_layer_size
        self._table = graph.checkpoint.take("model.embed_tokens_per_layer.weight", (model.vocab_size, features))
        self._projection = graph.find("model.per_layer_model_projection", model.hidden_size, features)
        self._norm = graph.vector("model.per_layer_projection_norm.weight", model.per_layer_size)

    def export(self, scope: Scope, x: ir.Value) -> ir.Value:
        """Return what a layer's embedding adds to the residual `x`."""
        graph = self._graph
        model = self._model
        name = scope.name
        embedding = self._embed(scope)
        gate = graph.linear(f"{name}.per_layer_input_gate", x, model.hidden_size, model.per_layer_size)
        gated = graph.op(f"{name}.per_layer_gated", "Mul", model.activate(graph, f"{gate.name}.act", gate), embedding)
        added = graph.linear(f"{name}.per_layer_projection", gated, model.per_layer_size, model.hidden_size)
        return model.norm(graph, f"{name}.post_per_layer_input_norm", added)

    def _embed(self, scope: Scope) -> ir.Value:
        """Mix the token's row of the layer's table with a projection of its ordinary embedding."""
        graph = self._graph
        model = self._model
        name = scope.name
        size = model.per_layer_size
        rows = slice(scope.index * size, (scope.index + 1) * size)
        projected = graph.matmul(
            f"{name}.per_layer_model_projection", self._embedded, self._projection.take_outputs(rows)
        )
        graph.label(projected, self._embedded, "model.per_layer_model_projection", self._projection.shape[0], rows)
        projected = graph.scale(projected, model.hidden_size**-0.5)
        norm = f"{name}.per_layer_projection_norm"
        projected = graph.op(norm, "RMSNormalization", projected, self._norm, epsilon=model.norm_eps)
        module = f"{name}.embed_tokens_per_layer"
        table = graph.table(f"{module}.weight", self._table.column_part(scope.index, model.num_layers))
        row = graph.scale(graph.op(module, "Gather", table, graph.tokens), size**0.5)
        return graph.scale(graph.op(f"{name}.per_layer_input", "Add", projected, row), 0.5**0.5)
