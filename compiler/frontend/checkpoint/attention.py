"""Grouped-query attention, which is the token mixer of most layers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.compiler.frontend.checkpoint.rope import QueryScaling, Rope


@dataclass(frozen=True, kw_only=True)
class AttentionNames:
    """What a checkpoint calls the block and its modules. The defaults are Llama's."""

    module: str = "self_attn"
    q: str = "q_proj"
    k: str = "k_proj"
    v: str = "v_proj"
    output: str = "o_proj"
    q_norm: str = "q_norm"
    k_norm: str = "k_norm"
    fused: str | None = None  # the one module that holds q, k and v, if there is one


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal attention over the layer's KV cache."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # how many tokens each one sees, itself included
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each_head", "all_heads"] | None = None  # what a query's or key's norm is taken over
    scale: float | None = None  # in place of head_dim ** -0.5
    softcap: float | None = None  # a soft cap is cap * tanh(x / cap)
    output_gate: bool = False  # each head's query is followed by a gate, whose sigmoid weights the head's result
    query_scaling: QueryScaling | None = None  # with a RoPE that rotates whole heads
    value_norm: bool = False  # each head's value is normalized, with no weights
    keys_as_values: bool = False  # the keys' projection also gives the values
    kv_from: int | None = None  # the earlier layer whose cache this one reads, with no keys or values of its own
    sinks: bool = False  # each head has a learned score that joins the softmax but has no value
    names: AttentionNames = AttentionNames()

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.{self.names.module}"
        parts = self._project(graph, name, x, scope.model.hidden_size)
        query = self._prepare(graph, scope, "q", parts["q"])
        attributes = {
            "q_num_heads": self.num_heads,
            "kv_num_heads": self.num_kv_heads,
            "scale": self.scale,
            "softcap": self.softcap,
            "left_window_size": self.window - 1 if self.window and self.window < scope.model.context.longest else None,
        }
        if self.kv_from is None:
            key = self._prepare(graph, scope, "k", parts["k"])
            value = self._prepare_values(graph, scope, parts["k" if self.keys_as_values else "v"])
            attended = graph.attention(name, scope.index, [query, key, value], self.head_dim, **attributes)
        else:
            attended = graph.shared_attention(name, self.kv_from, query, **attributes)
            for module in (self.names.k, self.names.v, self.names.k_norm):
                graph.checkpoint.skip(f"{name}.{module}")
        if self.sinks:
            attended = self._apply_sinks(graph, name, attended)
        if self.output_gate:
            gate = graph.op(f"{name}.gate", "Sigmoid", parts["gate"])
            attended = graph.op(f"{name}.gated", "Mul", attended, gate)
        output = f"{name}.{self.names.output}"
        return graph.linear(output, attended, self._size("q"), scope.model.hidden_size, bias=self.output_bias)

    def _apply_sinks(self, graph: GraphBuilder, name: str, attended: ir.Value) -> ir.Value:
        """Scale each head's result by the share of the softmax that its sink leaves to the keys."""
        attention = attended.producer()
        assert attention is not None
        attention.resize_outputs(4)
        attention.attributes.add(ir.AttrInt64("qk_matmul_output_mode", 2))  # the scores, once they are masked
        scores = attention.outputs[3]  # [batch, heads, tokens, keys]
        scores.name = f"{name}.scores"
        sinks = graph.checkpoint.take(f"{name}.sinks", (self.num_heads,)).read().astype(np.float32)
        total = graph.op(f"{name}.total", "ReduceLogSumExp", scores, graph.constant(f"{name}.axes", np.array([-1])))
        by_token = graph.op(f"{name}.total_by_token", "Transpose", total, perm=[0, 2, 1, 3])
        odds = graph.op(f"{name}.log_odds", "Sub", by_token, graph.constant(f"{name}.sinks", sinks[:, None]))
        by_head = graph.reshape(attended, self.num_heads, self.head_dim)
        weighted = graph.op(f"{name}.with_sinks", "Mul", by_head, graph.op(f"{name}.share", "Sigmoid", odds))
        return graph.reshape(weighted, self._size("q"))

    def _heads(self, part: str) -> int:
        return self.num_heads if part == "q" else self.num_kv_heads

    def _size(self, part: str) -> int:
        return self._heads(part) * self.head_dim

    def _project(self, graph: GraphBuilder, name: str, x: ir.Value, hidden_size: int) -> dict[str, ir.Value]:
        """Return those of `q`, `k`, `v` and `gate` that the block has."""
        projected = "q" if self.kv_from is not None else "qk" if self.keys_as_values else "qkv"
        sizes = {part: self._size(part) for part in projected}
        if self.names.fused:
            fused = graph.fused_linear(f"{name}.{self.names.fused}", x, hidden_size, sizes, bias=self.qkv_bias)
            return dict(zip(sizes, fused, strict=True))
        parts = {}
        if self.output_gate:
            rows = np.arange(2 * sizes.pop("q")).reshape(self.num_heads, 2, self.head_dim)
            halves = {"q": rows[:, 0].ravel(), "gate": rows[:, 1].ravel()}
            both = graph.split_linear(f"{name}.{self.names.q}", x, hidden_size, halves, bias=self.qkv_bias)
            parts = dict(zip(halves, both, strict=True))
        for part, size in sizes.items():
            parts[part] = graph.linear(f"{name}.{getattr(self.names, part)}", x, hidden_size, size, bias=self.qkv_bias)
        return parts

    def _prepare(self, graph: GraphBuilder, scope: Scope, part: str, x: ir.Value) -> ir.Value:
        """Normalize and rotate the queries or the keys."""
        name = f"{scope.name}.{self.names.module}"
        norm = f"{name}.{self.names.q_norm if part == 'q' else self.names.k_norm}"
        if self.qk_norm == "each_head":
            by_head = graph.reshape(x, self._heads(part), self.head_dim)
            x = graph.reshape(scope.model.norm(graph, norm, by_head, self.head_dim), self._size(part))
        elif self.qk_norm == "all_heads":
            x = scope.model.norm(graph, norm, x, self._size(part))
        if not self.rope:
            return x
        scaling = self.query_scaling if part == "q" else None
        return graph.rotate(f"{name}.{part}_rope", x, self.rope, self._heads(part), self.head_dim, scaling)

    def _prepare_values(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        if not self.value_norm:
            return x
        name = f"{scope.name}.{self.names.module}.v_norm"
        shape = graph.constant(f"{name}.head_shape", np.array([0, 0, self.num_kv_heads, self.head_dim], np.int64))
        by_head = graph.op(f"{name}.by_head", "Reshape", x, shape)
        ones = graph.constant(f"{name}.ones", np.ones(self.head_dim, np.float32))
        normalized = graph.op(name, "RMSNormalization", by_head, ones, epsilon=scope.model.norm_eps)
        return graph.reshape(normalized, self._size("v"))
