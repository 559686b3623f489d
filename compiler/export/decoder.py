"""The blocks of a Llama-like decoder, and the description that a family fills in."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.export.builder import GraphBuilder
from precast.compiler.export.checkpoint import Checkpoint
from precast.compiler.export.config import Config
from precast.compiler.export.quantized.stored import Scheme
from precast.compiler.export.rope import Rope, read_rope

ACTIVATIONS = ("silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh")


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A stack of pre-norm attention and gated MLP layers, with transformers' names for its tensors."""

    vocabulary: int
    context: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    epsilon: float
    activation: str
    tied_head: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    scheme: Scheme | None = None  # if the checkpoint is already quantized

    def export(self, checkpoint: Checkpoint) -> ir.Model:
        """The canonical graph."""
        graph = GraphBuilder(checkpoint, self.context, self.scheme)
        table = graph.matrix("model.embed_tokens.weight", (self.vocabulary, self.width))
        x = graph.op("model.embed_tokens", "Gather", table, graph.tokens)
        for layer in range(self.layers):
            name = f"model.layers.{layer}"
            normed = self._norm(graph, f"{name}.input_layernorm", x)
            x = graph.op(f"{name}.attended", "Add", x, self._attention(graph, f"{name}.self_attn", layer, normed))
            normed = self._norm(graph, f"{name}.post_attention_layernorm", x)
            x = graph.op(f"{name}.output", "Add", x, self._mlp(graph, f"{name}.mlp", normed))
        return graph.finish(self._head(graph, self._norm(graph, "model.norm", x), table), self.vocabulary)

    def _norm(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        return graph.op(name, "RMSNormalization", x, graph.vector(f"{name}.weight", self.width), epsilon=self.epsilon)

    def _attention(self, graph: GraphBuilder, name: str, layer: int, x: ir.Value) -> ir.Value:
        qkv = []
        for part, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            y = graph.linear(f"{name}.{part}_proj", x, self.width, heads * self.head_dim, bias=self.attention_bias)
            qkv.append(y if part == "v" else graph.rotate(f"{name}.{part}_rope", y, self.rope, heads))
        mixed = graph.attention(name, layer, qkv, self.head_dim, q_num_heads=self.heads, kv_num_heads=self.kv_heads)
        return graph.linear(f"{name}.o_proj", mixed, self.heads * self.head_dim, self.width, bias=self.attention_bias)

    def _mlp(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        gate = graph.linear(f"{name}.gate_proj", x, self.width, self.mlp_width, bias=self.mlp_bias)
        up = graph.linear(f"{name}.up_proj", x, self.width, self.mlp_width, bias=self.mlp_bias)
        gated = graph.op(f"{name}.gated", "Mul", activate(graph, f"{name}.act", self.activation, gate), up)
        return graph.linear(f"{name}.down_proj", gated, self.mlp_width, self.width, bias=self.mlp_bias)

    def _head(self, graph: GraphBuilder, x: ir.Value, table: ir.Value) -> ir.Value:
        if self.tied_head and not self._has_its_own_head(graph.checkpoint):
            return graph.op("lm_head", "MatMul", x, graph.op("lm_head.weight", "Transpose", table, perm=[1, 0]))
        return graph.linear("lm_head", x, self.width, self.vocabulary)

    def _has_its_own_head(self, checkpoint: Checkpoint) -> bool:
        """As in transformers, a stored head that differs from the embedding wins over the config."""
        if self.scheme and self.scheme(checkpoint, "lm_head", self.vocabulary, self.width):
            return True
        if "lm_head.weight" not in checkpoint:
            return False
        shape = (self.vocabulary, self.width)
        head, table = (checkpoint.take(name, shape).read() for name in ("lm_head.weight", "model.embed_tokens.weight"))
        return not np.array_equal(head.view(np.uint8), table.view(np.uint8))


def activate(graph: GraphBuilder, name: str, activation: str, x: ir.Value) -> ir.Value:
    """One of `ACTIVATIONS`."""
    if activation in ("silu", "swish"):
        return graph.op(name, "Mul", x, graph.op(f"{name}.sigmoid", "Sigmoid", x))
    if activation == "relu":
        return graph.op(name, "Relu", x)
    return graph.op(name, "Gelu", x, approximate="none" if activation == "gelu" else "tanh")


def read_decoder(config: Config) -> Decoder:
    """The fields that every Llama-like config shares, with Llama's defaults."""
    width, heads = config.require("hidden_size", int), config.require("num_attention_heads", int)
    head_dim, kv_heads = config.get("head_dim", width // heads), config.get("num_key_value_heads", heads)
    context = config.get("max_position_embeddings", 2048)
    if heads % kv_heads:
        raise config.unsupported("num_key_value_heads", f"it must divide the {heads} attention heads")
    if (activation := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise config.unsupported("hidden_act", f"the activations implemented are {', '.join(ACTIVATIONS)}")
    return Decoder(
        vocabulary=config.require("vocab_size", int),
        context=context,
        layers=config.require("num_hidden_layers", int),
        width=width,
        mlp_width=config.require("intermediate_size", int),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=read_rope(config, head_dim, context),
        epsilon=config.get("rms_norm_eps", 1e-6),
        activation=activation,
        tied_head=config.get("tie_word_embeddings", False),
    )
