"""The blocks of a Llama-like decoder, and the description that a family fills in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import LIMITS, Config
from precast.compiler.frontend.checkpoint.description import Description, read_activation
from precast.compiler.frontend.checkpoint.moe import MoE
from precast.compiler.frontend.checkpoint.rope import Rope, read_rope

EMBEDDING = "model.embed_tokens.weight"
LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class SlidingWindow:
    """Attention that sees only the latest tokens."""

    size: int  # the token itself counts
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Decoder(Description):
    """A stack of pre-norm attention and gated MLP layers, with transformers' names for its tensors."""

    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: SlidingWindow | None = None
    window_rope: Rope | None = None  # if the window's layers have their own
    moe: MoE | None = None
    attention_bias: bool = False  # on all four projections
    qkv_bias: bool = False
    mlp_bias: bool = False
    fused: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    qk_norm: bool = False  # each head's query and key are normalized
    post_norms: bool = False  # what attention and the MLP add to the residual is normalized
    norm_offset: float = 0.0  # added to the weights of every norm
    attention_scale: float | None = None  # in place of head_dim ** -0.5
    attention_softcap: float | None = None  # a soft cap is cap * tanh(x / cap)
    logit_softcap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    text_part: Mapping[str, str] | None = None  # of a model that also takes images: see `Checkpoint.keep_only`

    def for_context(self, max_context: int | None, note: Callable[[str], None]) -> Description:
        """Take longrope's long factors only if asked to: cached keys have RoPE applied, so a plan has one set."""
        original = self.context.longest
        long = self.rope.long
        if long is None or self.window_rope or max_context is None or max_context <= original:
            return self
        note(
            f"With --max-context above {original:,}, longrope has its long factors at every position. Sequences of up "
            f"to {original:,} tokens then differ from transformers', and the measured loss does not include that."
        )
        return replace(self, rope=long, context=long.context)

    def export(self, checkpoint: Checkpoint) -> ir.Model:
        if self.text_part:
            checkpoint.keep_only(self.text_part)
            checkpoint.note("Only the model's text part is compiled. The plan takes no images.")
        graph = GraphBuilder(checkpoint, self.context, self.scheme)
        table = self.embedding(graph, EMBEDDING)
        x = graph.scale(graph.op("model.embed_tokens", "Gather", table, graph.tokens), self.embedding_scale)
        for layer in range(self.num_layers):
            x = self._layer(graph, f"model.layers.{layer}", layer, x)
        logits = graph.scale(self.head(graph, self._norm(graph, "model.norm", x), EMBEDDING, table), self.logit_scale)
        if cap := self.logit_softcap:
            logits = graph.scale(graph.op("lm_head.capped", "Tanh", graph.scale(logits, 1 / cap)), cap)
        return graph.finish(logits, self.vocab_size)

    def _layer(self, graph: GraphBuilder, name: str, layer: int, x: ir.Value) -> ir.Value:
        attended = self._attention(graph, name, layer, self._norm(graph, f"{name}.input_layernorm", x))
        if self.post_norms:
            attended = self._norm(graph, f"{name}.post_attention_layernorm", attended)
        x = graph.op(f"{name}.attended", "Add", x, graph.scale(attended, self.residual_scale))
        before_mlp = "pre_feedforward" if self.post_norms else "post_attention"
        added = self._mlp(graph, name, layer, self._norm(graph, f"{name}.{before_mlp}_layernorm", x))
        if self.post_norms:
            added = self._norm(graph, f"{name}.post_feedforward_layernorm", added)
        return graph.op(f"{name}.output", "Add", x, graph.scale(added, self.residual_scale))

    def _norm(self, graph: GraphBuilder, name: str, x: ir.Value, size: int | None = None) -> ir.Value:
        weight = graph.vector(f"{name}.weight", size or self.hidden_size, offset=self.norm_offset)
        return graph.op(name, "RMSNormalization", x, weight, epsilon=self.norm_eps)

    def _project(
        self, graph: GraphBuilder, name: str, x: ir.Value, fused: str, sizes: dict[str, int], *, bias: bool
    ) -> list[ir.Value]:
        if self.fused:
            return graph.fused_linear(f"{name}.{fused}_proj", x, self.hidden_size, sizes, bias=bias)
        return [
            graph.linear(f"{name}.{part}_proj", x, self.hidden_size, size, bias=bias) for part, size in sizes.items()
        ]

    def _attention(self, graph: GraphBuilder, layer_name: str, layer: int, x: ir.Value) -> ir.Value:
        name = f"{layer_name}.self_attn"
        heads = {"q": self.num_heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        sizes = {part: count * self.head_dim for part, count in heads.items()}
        qkv = self._project(graph, name, x, "qkv", sizes, bias=self.attention_bias or self.qkv_bias)
        window = self.window if self.window and layer in self.window.layers else None
        rope = self.window_rope if window and self.window_rope else self.rope
        for i, part in enumerate("qk"):
            if self.qk_norm:
                by_head = graph.reshape(qkv[i], heads[part], self.head_dim)
                qkv[i] = graph.reshape(self._norm(graph, f"{name}.{part}_norm", by_head, self.head_dim), sizes[part])
            qkv[i] = graph.rotate(f"{name}.{part}_rope", qkv[i], rope, heads[part], self.head_dim)
        attended = graph.attention(
            name,
            layer,
            qkv,
            self.head_dim,
            q_num_heads=self.num_heads,
            kv_num_heads=self.num_kv_heads,
            scale=self.attention_scale,
            softcap=self.attention_softcap,
            left_window_size=window.size - 1 if window and window.size < self.context.longest else None,
        )
        return graph.linear(f"{name}.o_proj", attended, sizes["q"], self.hidden_size, bias=self.attention_bias)

    def _mlp(self, graph: GraphBuilder, layer_name: str, layer: int, x: ir.Value) -> ir.Value:
        if self.moe and layer not in self.moe.dense_layers:
            return self.moe.export(graph, layer_name, x, self.hidden_size, partial(self.activate, graph))
        name = f"{layer_name}.mlp"
        sizes = {"gate": self.intermediate_size, "up": self.intermediate_size}
        gate, up = self._project(graph, name, x, "gate_up", sizes, bias=self.mlp_bias)
        gated = graph.op(f"{name}.gated", "Mul", self.activate(graph, f"{name}.act", gate), up)
        return graph.linear(f"{name}.down_proj", gated, self.intermediate_size, self.hidden_size, bias=self.mlp_bias)


def read_decoder(config: Config, read_rope: Callable[[Config, int, int], Rope] = read_rope) -> Decoder:
    """Read the fields that every Llama-like config shares, with Llama's defaults where the family has none."""
    hidden_size = config.require("hidden_size", int)
    heads = config.require("num_attention_heads", int)
    head_dim = config.get("head_dim", hidden_size // heads)
    num_kv_heads = config.get("num_key_value_heads", heads)
    context = config.get("max_position_embeddings", 2048)
    if heads % num_kv_heads:
        raise config.unsupported("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2 or not 0 < head_dim <= LIMITS["head_dim"]:
        advice = f"a head would have {head_dim} features, and needs an even number up to {LIMITS['head_dim']:,}"
        raise config.unsupported("head_dim" if config.optional("head_dim", int) else "hidden_size", advice)
    rope = read_rope(config, head_dim, context)
    return Decoder(
        vocab_size=config.require("vocab_size", int),
        context=rope.context,
        num_layers=config.require("num_hidden_layers", int),
        hidden_size=hidden_size,
        intermediate_size=config.require("intermediate_size", int),
        num_heads=heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rope=rope,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=read_activation(config, "hidden_act", "silu"),
        tie_word_embeddings=config.get("tie_word_embeddings", False),
    )


def ignore_window(config: Config) -> None:
    """Accept the window's fields where transformers attends to the whole sequence whatever they say."""
    config.ignore("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


def read_window(config: Config, slides: Callable[[int], bool] | None = None) -> SlidingWindow | None:
    """Return `sliding_window` for every layer or, given `slides`, for those that `layer_types` or else it picks."""
    config.ignore("use_sliding_window", "max_window_layers", "layer_types")  # unless the family or `slides` uses them
    layers = range(config.require("num_hidden_layers", int))
    if slides and config.optional("layer_types", list) == [FULL] * len(layers):
        ignore_window(config)
        return None
    size = config.optional("sliding_window", int)
    if slides and (kinds := config.optional("layer_types", list)) is not None:
        if len(kinds) != len(layers) or any(kind not in LAYER_TYPES for kind in kinds):
            raise config.unsupported("layer_types", f"each of the {len(layers)} layers should be {FULL} or {SLIDING}")
        if SLIDING in kinds and not size:
            raise config.unsupported("layer_types", "sliding layers need a sliding_window")
        slides = [kind == SLIDING for kind in kinds].__getitem__
    return SlidingWindow(size, frozenset(filter(slides, layers) if slides else layers)) if size else None
