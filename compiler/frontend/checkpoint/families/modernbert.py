"""ModernBERT: norms before each block, RoPE, a gated MLP, and layers that mostly see only nearby tokens."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, LAYER_TYPES, SLIDING, rope_settings_of
from precast.compiler.frontend.checkpoint.description import read_activation
from precast.compiler.frontend.checkpoint.encoder import Encoder, read_heads, read_num_labels
from precast.compiler.frontend.checkpoint.rope import Rope, rope_from
from precast.compiler.graph.context import ContextLimits

ARCHITECTURES = {"modernbert": "ModernBertModel"}


@dataclass(frozen=True, kw_only=True)
class ModernBert(Encoder):
    """Each of `layers` is a layer's RoPE, and how far it sees to either side if that is not the whole text."""

    layers: tuple[tuple[Rope, int | None], ...]
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    classifier_bias: bool
    classifier_pooling: str
    classifier_activation: str

    def encode(self, graph: GraphBuilder, root: str) -> ir.Value:
        table = graph.matrix(f"{root}embeddings.tok_embeddings.weight", (self.vocab_size, self.hidden_size))
        x = self._norm(graph, f"{root}embeddings.norm", graph.op(f"{root}embeddings", "Gather", table, graph.tokens))
        for number, (rope, reach) in enumerate(self.layers):
            name = f"{root}layers.{number}"
            normalized = self._norm(graph, f"{name}.attn_norm", x) if number else x
            x = graph.op(f"{name}.attended", "Add", x, self._attention(graph, f"{name}.attn", normalized, rope, reach))
            added = self._mlp(graph, f"{name}.mlp", self._norm(graph, f"{name}.mlp_norm", x))
            x = graph.op(f"{name}.output", "Add", x, added)
        return self._norm(graph, f"{root}final_norm", x)

    def classify(self, graph: GraphBuilder, root: str, x: ir.Value, num_labels: int) -> ir.Value:
        size = self.hidden_size
        x = graph.linear("head.dense", graph.pool(x, self.classifier_pooling), size, size, bias=self.classifier_bias)
        x = replace(self, activation=self.classifier_activation).activate(graph, "head.act", x)
        return graph.linear("classifier", self._norm(graph, "head.norm", x), size, num_labels, bias=True)

    def _norm(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        return self.layer_norm(graph, name, x, bias=self.norm_bias)

    def _attention(self, graph: GraphBuilder, name: str, x: ir.Value, rope: Rope, reach: int | None) -> ir.Value:
        size = self.hidden_size
        *rotated, value = graph.fused_linear(
            f"{name}.Wqkv", x, size, dict.fromkeys("qkv", size), bias=self.attention_bias
        )
        rotated = [graph.rotate(f"{x.name}.rope", x, rope, self.num_heads, size // self.num_heads) for x in rotated]
        attended = self.attend(graph, name, [*rotated, value], reach)
        return graph.linear(f"{name}.Wo", attended, size, size, bias=self.attention_bias)

    def _mlp(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        sizes = dict.fromkeys(("gate", "up"), self.intermediate_size)
        gate, up = graph.fused_linear(f"{name}.Wi", x, self.hidden_size, sizes, bias=self.mlp_bias)
        gated = graph.op(f"{name}.gated", "Mul", self.activate(graph, f"{name}.act", gate), up)
        return graph.linear(f"{name}.Wo", gated, self.intermediate_size, self.hidden_size, bias=self.mlp_bias)


def describe(config: Config) -> ModernBert:
    config.ignore("decoder_bias", "deterministic_flash_attn", "initializer_cutoff_factor", "layer_norm_eps")
    config.ignore("position_embedding_type", "reference_compile", "repad_logits_with_grad")
    config.ignore("sparse_pred_ignore_index", "sparse_prediction")
    positions = config.get("max_position_embeddings", 8192)
    hidden_size = config.require("hidden_size", int)
    num_heads = read_heads(config, "num_attention_heads", hidden_size)
    if hidden_size // num_heads % 2:
        raise config.unsupported("num_attention_heads", "RoPE needs an even number of features in a head")
    if (pooling := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise config.unsupported("classifier_pooling", "it should be cls or mean")
    layers = _read_layers(config, hidden_size // num_heads, positions)
    return ModernBert(
        root="model",
        vocab_size=config.require("vocab_size", int),
        context=ContextLimits(positions, positions),
        num_layers=len(layers),
        hidden_size=hidden_size,
        intermediate_size=config.require("intermediate_size", int),
        num_heads=num_heads,
        norm_eps=config.get("norm_eps", 1e-5),
        activation=read_activation(config, "hidden_activation", "gelu"),
        num_labels=read_num_labels(config),
        layers=layers,
        norm_bias=config.get("norm_bias", False),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        classifier_bias=config.get("classifier_bias", False),
        classifier_pooling=pooling,
        classifier_activation=read_activation(config, "classifier_activation", "gelu"),
    )


def _read_layers(config: Config, head_dim: int, positions: int) -> tuple[tuple[Rope, int | None], ...]:
    if config.optional("rope_scaling", dict):
        raise config.unsupported("rope_scaling", "give each kind of layer its settings under rope_parameters")
    config.assume(local_rope_theta=10000.0)
    thetas = {FULL: config.get("global_rope_theta", 160000.0)}
    thetas[SLIDING] = config.get("local_rope_theta", thetas[FULL])
    ropes = {kind: rope_from(rope_settings_of(kind, config, thetas[kind]), head_dim, positions) for kind in LAYER_TYPES}
    reaches = {FULL: None, SLIDING: config.get("local_attention", 128) // 2}
    count = config.require("num_hidden_layers", int)
    period = config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types", [SLIDING if number % period else FULL for number in range(count)])
    if len(kinds) != count or any(kind not in LAYER_TYPES for kind in kinds):
        raise config.unsupported("layer_types", f"each of the {count} layers should be {FULL} or {SLIDING}")
    return tuple((ropes[kind], reaches[kind]) for kind in kinds)
