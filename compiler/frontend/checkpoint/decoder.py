"""A decoder as a stack of layers, and the readers of the fields that most configs share."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.attention import Attention
from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import LIMITS, Config
from precast.compiler.frontend.checkpoint.description import Description, read_activation
from precast.compiler.frontend.checkpoint.layer import Block, Layer, Scope
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE
from precast.compiler.frontend.checkpoint.rope import Rope, read_rope

Kind = TypeVar("Kind")
RopeReader = Callable[[Config, int, int], Rope]  # from a config, the size of a head and the stated context

EMBEDDING = "model.embed_tokens.weight"
LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"
TEXT_PART = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "lm_head.": "lm_head.",
}
"""Where transformers 4 and 5 keep the decoder of a model that also takes images or audio."""


@dataclass(frozen=True)
class SlidingWindow:
    """Attention that sees only the latest tokens."""

    size: int  # the token itself counts
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Decoder(Description):
    """An embedding, layers that are each described on their own, a norm and a head.

    A family starts from `read_decoder`, and changes it with the `with_` methods. Each of those returns a new decoder,
    and changes every layer unless `where` holds the indices of some.
    """

    layers: tuple[Layer, ...]
    final_norm: str = "model.norm"
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    text_part: Mapping[str, str] | None = None  # of a model that takes more than text: see `Checkpoint.keep_only`

    def with_layers(self, where: Container[int] | None = None, **changes: Any) -> Self:
        """Change fields of `Layer`, such as its `mixer`."""
        layers = (replace(x, **changes) if where is None or i in where else x for i, x in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def with_blocks(self, kind: type, where: Container[int] | None = None, **changes: Any) -> Self:
        """Change fields of the mixers or feed-forward blocks of one class."""

        def changed(block: Any) -> Any:
            matches = isinstance(block, kind)
            return replace(block, **changes) if matches else block

        layers = (
            replace(x, mixer=changed(x.mixer), feed_forward=changed(x.feed_forward))
            if where is None or i in where
            else x
            for i, x in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def with_attention(self, where: Container[int] | None = None, **changes: Any) -> Self:
        """Change fields of `Attention`, in the layers that have it."""
        return self.with_blocks(Attention, where, **changes)

    def with_attention_bias(self, config: Config) -> Self:
        """Put a bias on all four projections, if the config's `attention_bias` says so."""
        bias = config.get("attention_bias", False)
        return self.with_attention(qkv_bias=bias, output_bias=bias)

    def with_window(self, window: SlidingWindow | None) -> Self:
        """Give a window to its layers."""
        return self.with_attention(window.layers, window=window.size) if window else self

    def with_window_rope(self, window: SlidingWindow | None, config: Config, read_rope: RopeReader) -> Self:
        """Give a window and a RoPE of their own to the window's layers. The context is one that both RoPEs serve."""
        rope = read_rope(config, self.blocks(Attention)[0].head_dim, config.get("max_position_embeddings", 2048))
        decoder = self.with_window(window).with_attention(window.layers if window else (), rope=rope)
        return replace(decoder, context=min(self.context, rope.context, key=lambda limits: limits.longest))

    def with_moe(self, moe: MoE) -> Self:
        """Put a mixture of experts in the MLP's place, except in its `dense_layers`."""
        return self.with_layers(set(range(self.num_layers)) - moe.dense_layers, feed_forward=moe)

    def blocks(self, kind: type[Kind]) -> list[Kind]:
        """Return the mixers or feed-forward blocks of one class, in the layers' order."""
        both: list[Block] = [block for layer in self.layers for block in (layer.mixer, layer.feed_forward)]
        return [block for block in both if isinstance(block, kind)]

    def for_context(self, max_context: int | None, note: Callable[[str], None]) -> Description:
        """Take longrope's long factors only if asked to: cached keys have RoPE applied, so a plan has one set."""
        original = self.context.longest
        rotated = {
            i: x.mixer.rope for i, x in enumerate(self.layers) if isinstance(x.mixer, Attention) and x.mixer.rope
        }
        ropes = set(rotated.values())
        long = ropes.pop().long if len(ropes) == 1 else None
        if long is None or max_context is None or max_context <= original:
            return self
        note(
            f"With --max-context above {original:,}, longrope has its long factors at every position. Sequences of up "
            f"to {original:,} tokens then differ from transformers', and the measured loss does not include that."
        )
        return replace(self.with_attention(rotated, rope=long), context=long.context)

    def export(self, checkpoint: Checkpoint) -> ir.Model:
        if self.text_part:
            checkpoint.keep_only(self.text_part)
            checkpoint.note("Only the model's text part is compiled. The plan takes no images or audio.")
        graph = GraphBuilder(checkpoint, self.context, self.scheme)
        table = self.embedding(graph, EMBEDDING)
        x = graph.scale(graph.op("model.embed_tokens", "Gather", table, graph.tokens), self.embedding_scale)
        x = self.norm(graph, self.final_norm, self._export_layers(graph, x))
        logits = graph.scale(self.head(graph, x, EMBEDDING, table), self.logit_scale)
        if cap := self.logit_softcap:
            logits = graph.scale(graph.op("lm_head.capped", "Tanh", graph.scale(logits, 1 / cap)), cap)
        return graph.finish(logits, self.vocab_size)

    def _export_layers(self, graph: GraphBuilder, x: ir.Value) -> ir.Value:
        for index, layer in enumerate(self.layers):
            x = layer.export(graph, Scope(f"model.layers.{index}", index, self), x)
        return x


def read_decoder(config: Config, read_rope: RopeReader = read_rope) -> Decoder:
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
    num_layers = config.require("num_hidden_layers", int)
    intermediate_size = config.require("intermediate_size", int)
    attention = Attention(num_heads=heads, num_kv_heads=num_kv_heads, head_dim=head_dim, rope=rope)
    return Decoder(
        vocab_size=config.require("vocab_size", int),
        context=rope.context,
        num_layers=num_layers,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_heads=heads,
        layers=(Layer(mixer=attention, feed_forward=Mlp(intermediate_size=intermediate_size)),) * num_layers,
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


def rope_settings_of(kind: str, config: Config, theta: float | None) -> Config:
    """Return the settings for one of `LAYER_TYPES`. In transformers 4, `rope_scaling` is for those with no window."""
    by_kind = Config(config.get("rope_parameters", {}), "config.json's rope_parameters")
    by_kind.ignore(*LAYER_TYPES, "rope_type", "rope_theta")  # transformers may save the last two, and reads neither
    if unread := by_kind.unread():
        raise by_kind.unsupported(unread[0], f"this model has its settings under {FULL} and {SLIDING}")
    legacy = config.get("rope_scaling", {}) if kind == FULL else {}
    return Config({"rope_theta": theta, **by_kind.get(kind, {}), **legacy}, f"config.json's rope for {kind}")
