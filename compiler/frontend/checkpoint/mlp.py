"""The gated MLP, which is the feed-forward block of a dense layer."""

from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.layer import Scope


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """Computes `down(activation(gate(x)) * up(x))`. The default names are Llama's."""

    intermediate_size: int
    bias: bool = False
    module: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: str | None = None  # the one module that holds the gate and then the up, if there is one

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.{self.module}"
        hidden_size = scope.model.hidden_size
        size = self.intermediate_size
        *widening, down = (f"{name}.{matrix}" for matrix in self.matrices)
        if self.fused:
            sizes = {"gate": size, "up": size}
            gate, up = graph.fused_linear(f"{name}.{self.fused}", x, hidden_size, sizes, bias=self.bias)
        else:
            gate, up = (graph.linear(module, x, hidden_size, size, bias=self.bias) for module in widening)
        gated = graph.op(f"{name}.gated", "Mul", scope.model.activate(graph, f"{name}.act", gate), up)
        return graph.linear(down, gated, size, hidden_size, bias=self.bias)
