"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.compiler.frontend.checkpoint.moe import FUSED, MoE, read_moe
from precast.compiler.frontend.checkpoint.quantized.microscaling import take_experts
from precast.quantize.formats import format_of
from precast.quantize.weight import Weight

ARCHITECTURES = {"gpt_oss": "GptOssForCausalLM"}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
GATE_ROWS, UP_ROWS = slice(0, None, 2), slice(1, None, 2)


def describe(config: Config) -> Decoder:
    config.assume(head_dim=64, num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5)
    config.assume(rope_theta=150000.0, sliding_window=128, num_experts_per_tok=4, attention_bias=True)
    if config.optional("rope_scaling", dict) is None:
        config.assume(rope_parameters=YARN)
    config.ignore("experts_per_token", "initial_context_length")  # repeat other fields, for other engines
    decoder = read_decoder(config)
    shared = read_moe(config, decoder.intermediate_size)
    moe = ClampedMoE(
        num_experts=shared.num_experts,
        top_k=shared.top_k,
        intermediate_size=shared.intermediate_size,
        alpha=config.get("swiglu_alpha", 1.702),
        limit=config.get("swiglu_limit", 7.0),
        module="mlp",
        router="router",
    )
    window = read_window(config, lambda layer: layer % 2 == 0)
    return decoder.with_attention_bias(config).with_attention(sinks=True).with_window(window).with_moe(moe)


@dataclass(frozen=True, kw_only=True)
class ClampedMoE(MoE):
    """Every matrix has a bias. An expert's features are `gate * sigmoid(alpha * gate) * (up + 1)`, of clamped terms."""

    alpha: float
    limit: float  # the gate is at most this, and the up at most this in magnitude

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value, router_input: ir.Value | None = None) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.{self.module}"
        hidden_size = scope.model.hidden_size

        def apply(part: str, op_type: str, operand: ir.Value, constant: Any) -> ir.Value:
            value = graph.constant(f"{name}.{part}.operand", np.array(constant, np.float32))
            return graph.op(f"{name}.{part}", op_type, operand, value)

        logits = graph.linear(f"{name}.{self.router}", x, hidden_size, self.num_experts, bias=True)
        routing = self.route(graph, name, logits)
        gates, ups, downs = self.find_experts(graph, name, hidden_size)
        gate_biases, up_biases, down_biases = self._find_biases(graph, name, hidden_size)
        gate = apply("gates.biased", "Add", self.widen(graph, name, "gates", x, gates), self._joined(gate_biases))
        up = apply("ups.biased", "Add", self.widen(graph, name, "ups", x, ups), self._joined(up_biases))
        gate = apply("gates.clamped", "Min", gate, self.limit)
        up = apply("ups.clamped", "Max", apply("ups.capped", "Min", up, self.limit), -self.limit)
        sigmoid = graph.op(f"{name}.act.sigmoid", "Sigmoid", graph.scale(gate, self.alpha))
        activated = graph.op(f"{name}.act", "Mul", gate, sigmoid)
        gated = graph.op(f"{name}.gated", "Mul", activated, apply("ups.shifted", "Add", up, 1))
        bias = apply("downs.bias", "MatMul", routing, down_biases)
        routed = self.combine(graph, name, gated, graph.reshape(routing, self.num_experts, 1), downs)
        return graph.op(f"{name}.downs.biased", "Add", bias, routed)

    def find_experts(self, graph: GraphBuilder, name: str, hidden_size: int) -> list[list[Weight]]:
        """Return the gates, the ups and the downs. In a checkpoint, the outputs of the first two alternate."""
        if not self._is_fused(graph, name):
            return super().find_experts(graph, name, hidden_size)
        both = self._take_stack(graph, f"{name}.{FUSED[0]}", 2 * self.intermediate_size, hidden_size)
        downs = self._take_stack(graph, f"{name}.{FUSED[1]}", hidden_size, self.intermediate_size)
        return [*([weight.take_outputs(rows) for weight in both] for rows in (GATE_ROWS, UP_ROWS)), downs]

    def _is_fused(self, graph: GraphBuilder, name: str) -> bool:
        return f"{name}.experts.0.{self.matrices[0]}.weight" not in graph.checkpoint

    def _take_stack(self, graph: GraphBuilder, name: str, outputs: int, inputs: int) -> list[Weight]:
        if f"{name}_blocks" in graph.checkpoint:
            return take_experts(graph.checkpoint, name, self.num_experts, outputs, inputs)
        stack = graph.checkpoint.take(name, (self.num_experts, inputs, outputs))
        by_input = [Weight(format_of(stack.dtype), (inputs, outputs), tensor.read) for tensor in stack.unstack()]
        return [weight.map(np.transpose, (outputs, inputs)) for weight in by_input]

    def _find_biases(self, graph: GraphBuilder, name: str, hidden_size: int) -> list[NDArray[Any]]:
        """Return the biases of the gates, the ups and the downs, each as [experts, outputs]."""
        size = self.intermediate_size

        def take(tensor: str, outputs: int) -> NDArray[Any]:
            return graph.checkpoint.take(f"{name}.{tensor}", (self.num_experts, outputs)).read()

        if not self._is_fused(graph, name):
            sizes = zip(self.matrices, (size, size, hidden_size), strict=True)
            return [take(f"experts.{part}.bias", outputs) for part, outputs in sizes]
        both = take(f"{FUSED[0]}_bias", 2 * size)
        return [both[:, GATE_ROWS], both[:, UP_ROWS], take(f"{FUSED[1]}_bias", hidden_size)]

    def _joined(self, biases: NDArray[Any]) -> NDArray[Any]:
        return np.pad(biases, [(0, 0), (0, self.padded_size - self.intermediate_size)]).ravel()
