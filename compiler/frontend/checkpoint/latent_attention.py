"""Multi-head latent attention (MLA), written so that only the latent is cached.

Each head's key and value are linear in one latent vector. So the key's matrix is applied to the query instead, and the
value's to the attention's result. What remains is attention with one KV head, whose key is also its value:

    key     [the rotated features that all heads share, the latent]
    query   [the head's rotated features, its other features times its key matrix]
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.compiler.frontend.checkpoint.rope import Rope
from precast.quantize.formats import FLOAT32, format_of
from precast.quantize.weight import Reader, Weight

NORM_EPS = 1e-6  # of the two norms inside the block, whatever the config's is


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Causal attention over a cache of latents. The fields have the names of DeepSeek's config."""

    num_heads: int
    q_lora_rank: int | None  # None if the queries come from one matrix
    kv_lora_rank: int  # the latent's size
    qk_nope_head_dim: int
    v_head_dim: int
    rope: Rope
    rope_interleave: bool
    scale: float
    bias: bool

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.self_attn"
        hidden_size = scope.model.hidden_size
        heads = self.num_heads
        rank = self.kv_lora_rank
        head_dim = self.rope_dim + rank
        rows = {"latent": np.arange(rank), "rope": rank + self._rope_order()}
        latent, key_rope = graph.split_linear(f"{name}.kv_a_proj_with_mqa", x, hidden_size, rows, bias=self.bias)
        query_plain, query_rope = self._project_queries(graph, name, x, hidden_size)
        to_latent, from_latent = self._find_head_matrices(graph, name)

        absorbed = graph.head_matmul(f"{name}.k_b_proj", query_plain, to_latent, heads)
        parts = graph.reshape(query_rope, heads, self.rope_dim), graph.reshape(absorbed, heads, rank)
        query = graph.reshape(graph.op(f"{name}.query", "Concat", *parts, axis=-1), heads * head_dim)
        query = graph.rotate(f"{name}.q_rope", query, self.rope, heads, head_dim)
        key_rope = graph.rotate(f"{name}.k_rope", key_rope, self.rope, 1, self.rope_dim)
        key = graph.op(f"{name}.key", "Concat", key_rope, _norm(graph, f"{name}.kv_a_layernorm", latent, rank), axis=-1)
        attended = graph.attention(
            name, scope.index, [query, key, key], head_dim, q_num_heads=heads, kv_num_heads=1, scale=self.scale
        )
        values = graph.head_matmul(f"{name}.v_b_proj", attended, from_latent, heads)
        return graph.linear(f"{name}.o_proj", values, heads * self.v_head_dim, hidden_size, bias=self.bias)

    def _rope_order(self) -> NDArray[Any]:
        """Return the rotated features with every pair's first before any pair's second."""
        features = np.arange(self.rope_dim)
        return features.reshape(-1, 2).T.ravel() if self.rope_interleave else features

    def _project_queries(self, graph: GraphBuilder, name: str, x: ir.Value, inputs: int) -> list[ir.Value]:
        """Return all heads' features that RoPE leaves alone, and those that it rotates."""
        module = f"{name}.q_proj"
        if self.q_lora_rank:
            compressed = graph.linear(f"{name}.q_a_proj", x, inputs, self.q_lora_rank, bias=self.bias)
            x = _norm(graph, f"{name}.q_a_layernorm", compressed, self.q_lora_rank)
            module = f"{name}.q_b_proj"
            inputs = self.q_lora_rank
        plain = self.qk_nope_head_dim
        by_head = np.arange(self.num_heads * (plain + self.rope_dim)).reshape(self.num_heads, -1)
        rows = {"nope": by_head[:, :plain].ravel(), "rope": by_head[:, plain + self._rope_order()].ravel()}
        return graph.split_linear(module, x, inputs, rows, bias=False)

    def _find_head_matrices(self, graph: GraphBuilder, name: str) -> tuple[Weight, Weight]:
        """Return the matrices that take each head's query to the latent, and its result from there, as floats.

        The first is the transpose of what a checkpoint stores, so no quantized groups could be kept.
        """
        heads = self.num_heads
        rank = self.kv_lora_rank
        plain = self.qk_nope_head_dim
        read_keys: Reader  # [heads, rank, plain]
        read_values: Reader  # [heads, v_head_dim, rank]
        if f"{name}.k_b_proj.weight" in graph.checkpoint:  # GGUF has them apart
            keys = graph.checkpoint.take(f"{name}.k_b_proj.weight", (heads, rank, plain))
            values = graph.checkpoint.take(f"{name}.v_b_proj.weight", (heads, self.v_head_dim, rank))
            format = format_of(keys.dtype) if keys.dtype == values.dtype else FLOAT32
            read_keys, read_values = keys.read, values.read
        else:
            both = graph.find(f"{name}.kv_b_proj", rank, heads * (plain + self.v_head_dim))
            format = FLOAT32 if both.format.is_quantized else both.format
            read = both.dequantize if both.format.is_quantized else both.codes

            def read_keys() -> NDArray[Any]:
                return read().reshape(heads, -1, rank)[:, :plain].swapaxes(1, 2)

            def read_values() -> NDArray[Any]:
                return read().reshape(heads, -1, rank)[:, plain:]

        def to_latent() -> NDArray[Any]:
            return read_keys().reshape(-1, plain).astype(format.code_dtype)

        def from_latent() -> NDArray[Any]:
            # The attention's result starts with the rotated features, which are no part of any value.
            return np.pad(read_values().reshape(-1, rank).astype(format.code_dtype), [(0, 0), (self.rope_dim, 0)])

        return (
            Weight(format, (heads * rank, plain), to_latent),
            Weight(format, (heads * self.v_head_dim, self.rope_dim + rank), from_latent),
        )


def _norm(graph: GraphBuilder, name: str, x: ir.Value, size: int) -> ir.Value:
    return graph.op(name, "RMSNormalization", x, graph.vector(f"{name}.weight", size), epsilon=NORM_EPS)
