"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices that are stored [inputs, outputs]."""

from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.description import Description, read_activation
from precast.compiler.graph.context import ContextLimits

ARCHITECTURES = {"gpt2": "GPT2LMHeadModel"}


@dataclass(frozen=True, kw_only=True)
class Gpt2(Description):
    """GPT-2 has blocks of its own, since its layers share no tensor's name with Llama's."""

    attention_scale: float
    scaled_by_depth: bool

    def export(self, checkpoint: Checkpoint) -> ir.Model:
        graph = GraphBuilder(checkpoint, self.context, self.scheme)
        root = "" if "wpe.weight" in checkpoint else "transformer."
        table = self.embedding(graph, f"{root}wte.weight")
        position_table = graph.matrix(f"{root}wpe.weight", (self.context.default, self.hidden_size))
        tokens = graph.op(f"{root}wte", "Gather", table, graph.tokens)
        x = graph.op(
            f"{root}embedded", "Add", tokens, graph.op(f"{root}wpe", "Gather", position_table, graph.positions)
        )
        for layer in range(self.num_layers):
            name = f"{root}h.{layer}"
            attended = self._attention(graph, f"{name}.attn", layer, self._norm(graph, f"{name}.ln_1", x))
            x = graph.op(f"{name}.attended", "Add", x, attended)
            added = self._mlp(graph, f"{name}.mlp", self._norm(graph, f"{name}.ln_2", x))
            x = graph.op(f"{name}.output", "Add", x, added)
        logits = self.head(graph, self._norm(graph, f"{root}ln_f", x), f"{root}wte.weight", table)
        return graph.finish(logits, self.vocab_size)

    def _norm(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        weight, bias = (graph.vector(f"{name}.{part}", self.hidden_size) for part in ("weight", "bias"))
        return graph.op(name, "LayerNormalization", x, weight, bias, epsilon=self.norm_eps)

    def _attention(self, graph: GraphBuilder, name: str, layer: int, x: ir.Value) -> ir.Value:
        hidden_size = self.hidden_size
        num_heads = self.num_heads
        qkv = graph.fused_linear(
            f"{name}.c_attn", x, hidden_size, dict.fromkeys("qkv", hidden_size), bias=True, by_input=True
        )
        scale = self.attention_scale / (layer + 1 if self.scaled_by_depth else 1)
        attended = graph.attention(
            name, layer, qkv, hidden_size // num_heads, q_num_heads=num_heads, kv_num_heads=num_heads, scale=scale
        )
        return graph.linear(f"{name}.c_proj", attended, hidden_size, hidden_size, bias=True, by_input=True)

    def _mlp(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        wide = graph.linear(f"{name}.c_fc", x, self.hidden_size, self.intermediate_size, bias=True, by_input=True)
        active = self.activate(graph, f"{name}.act", wide)
        return graph.linear(
            f"{name}.c_proj", active, self.intermediate_size, self.hidden_size, bias=True, by_input=True
        )


def describe(config: Config) -> Gpt2:
    config.ignore("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    config.alias(n_embd="hidden_size", n_head="num_attention_heads", n_layer="num_hidden_layers")
    config.alias(n_positions="max_position_embeddings")
    positions = config.get("n_positions", 1024)
    hidden_size = config.require("n_embd", int)
    num_heads = config.require("n_head", int)
    if hidden_size % num_heads:
        raise config.unsupported("n_head", f"it must divide the {hidden_size} features")
    return Gpt2(
        vocab_size=config.get("vocab_size", 50257),
        context=ContextLimits(positions, positions),
        num_layers=config.require("n_layer", int),
        hidden_size=hidden_size,
        intermediate_size=config.get("n_inner", 4 * hidden_size),
        num_heads=num_heads,
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation=read_activation(config, "activation_function", "gelu_new"),
        tie_word_embeddings=config.get("tie_word_embeddings", True),
        attention_scale=(hidden_size // num_heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0,
        scaled_by_depth=config.get("scale_attn_by_inverse_layer_idx", False),
    )
