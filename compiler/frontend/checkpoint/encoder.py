"""What every encoder's description has, and the layers that BERT and its descendants share."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import LIMITS, Config
from precast.compiler.frontend.checkpoint.description import Description
from precast.compiler.graph.pooling import HIDDEN_STATES

CLASSIFIER = "ForSequenceClassification"
HEADS = ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER)
"""How the names of the classes end whose checkpoints are read. All but the last give embeddings."""

OTHER_HEADS = ("cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector", "head", "decoder")
CLASSIFIER_MODULES = ("classifier", "pre_classifier")


@dataclass(frozen=True, kw_only=True)
class Encoder(Description):
    """A model whose tokens all see each other. Its graph ends in hidden states, or in a classifier's logits."""

    root: str  # the module that holds the encoder, in a checkpoint that also has a head
    num_labels: int | None  # if it has a classifier
    tie_word_embeddings: bool = False

    @abstractmethod
    def encode(self, graph: GraphBuilder, root: str) -> ir.Value:
        """Add the embeddings and the layers, whose modules' names start with `root`, and return the hidden states."""

    @abstractmethod
    def classify(self, graph: GraphBuilder, root: str, x: ir.Value, num_labels: int) -> ir.Value:
        """Pool the hidden states, and return each text's logits."""

    def export(self, checkpoint: Checkpoint) -> ir.Model:
        graph = GraphBuilder(checkpoint, self.context, self.scheme)
        root = f"{self.root}." if checkpoint.has_module(self.root) else ""
        x = self.encode(graph, root)
        for module in (*OTHER_HEADS, f"{root}pooler"):
            checkpoint.skip(module)
        if self.num_labels and not self.is_embedder:
            return graph.finish(self.classify(graph, root, x, self.num_labels), self.num_labels, pooled=True)
        for module in CLASSIFIER_MODULES:
            checkpoint.skip(module)
        return graph.finish(x, self.hidden_size, name=HIDDEN_STATES)

    def layer_norm(self, graph: GraphBuilder, name: str, x: ir.Value, *, bias: bool = True) -> ir.Value:
        """Apply the LayerNorm `name`. The oldest checkpoints call its weight gamma and its bias beta."""
        parts = ("gamma", "beta") if f"{name}.gamma" in graph.checkpoint else ("weight", "bias")
        constants = [graph.vector(f"{name}.{part}", self.hidden_size) for part in parts[: 1 + bias]]
        return graph.op(name, "LayerNormalization", x, *constants, epsilon=self.norm_eps)

    def attend(self, graph: GraphBuilder, name: str, qkv: list[ir.Value], reach: int | None = None) -> ir.Value:
        """Add attention over the whole text, or over the tokens that are within `reach` on either side."""
        window = {"left_window_size": reach, "right_window_size": reach} if reach is not None else {}
        return graph.op(name, "Attention", *qkv, q_num_heads=self.num_heads, kv_num_heads=self.num_heads, **window)


@dataclass(frozen=True, kw_only=True)
class BertNames:
    """What a checkpoint calls a layer and its modules. The defaults are BERT's."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


@dataclass(frozen=True, kw_only=True)
class Bert(Encoder):
    """Learned positions, a LayerNorm after each residual, and a classifier of two layers on the first token."""

    num_token_types: int
    first_position: int = 0  # the row of the table of positions that a text's first token has
    names: BertNames = BertNames()
    classifier: tuple[str, str, str]  # its first module, where {root} is the encoder's; its operator; and its last

    def encode(self, graph: GraphBuilder, root: str) -> ir.Value:
        names = self.names
        size = self.hidden_size
        x = self._embed(graph, f"{root}embeddings")
        for layer in (f"{root}{names.layers}.{number}" for number in range(self.num_layers)):
            qkv = [graph.linear(f"{layer}.{module}", x, size, size, bias=True) for module in names.qkv]
            attended = self.attend(graph, f"{layer}.attention", qkv)
            added = graph.linear(f"{layer}.{names.attention_output}", attended, size, size, bias=True)
            x = self.layer_norm(
                graph, f"{layer}.{names.attention_norm}", graph.op(f"{layer}.attended", "Add", x, added)
            )
            wide = graph.linear(f"{layer}.{names.up}", x, size, self.intermediate_size, bias=True)
            active = self.activate(graph, f"{layer}.act", wide)
            added = graph.linear(f"{layer}.{names.down}", active, self.intermediate_size, size, bias=True)
            x = self.layer_norm(graph, f"{layer}.{names.output_norm}", graph.op(f"{layer}.sum", "Add", x, added))
        return x

    def classify(self, graph: GraphBuilder, root: str, x: ir.Value, num_labels: int) -> ir.Value:
        first, operator, last = self.classifier
        x = graph.linear(first.format(root=root), graph.pool(x, "cls"), self.hidden_size, self.hidden_size, bias=True)
        return graph.linear(last, graph.op("classifier.act", operator, x), self.hidden_size, num_labels, bias=True)

    def _embed(self, graph: GraphBuilder, name: str) -> ir.Value:
        def table(module: str, rows: int, first: int = 0) -> ir.Value:
            stored = graph.checkpoint.take(weight := f"{name}.{module}.weight", (first + rows, self.hidden_size))
            return graph.constant(weight, stored.read()[first:].astype(np.float32))

        words = graph.matrix(f"{name}.word_embeddings.weight", (self.vocab_size, self.hidden_size))
        x = graph.op(f"{name}.word_embeddings", "Gather", words, graph.tokens)
        if self.num_token_types:
            types = table("token_type_embeddings", self.num_token_types)
            if self.num_token_types > 1:  # a lone row is added to every token
                types = graph.op(f"{name}.token_type_embeddings", "Gather", types, graph.token_types)
            x = graph.op(f"{name}.typed", "Add", x, types)
        positions = table("position_embeddings", self.context.longest, self.first_position)
        placed = graph.op(f"{name}.position_embeddings", "Gather", positions, graph.positions)
        return self.layer_norm(graph, f"{name}.LayerNorm", graph.op(f"{name}.placed", "Add", x, placed))


def read_heads(config: Config, field: str, hidden_size: int) -> int:
    """Return the number of attention heads, which must divide the features."""
    heads = config.require(field, int)
    if hidden_size % heads or hidden_size // heads > LIMITS["head_dim"]:
        raise config.unsupported(field, f"it must divide the {hidden_size} features")
    return heads


def read_num_labels(config: Config) -> int | None:
    """Return how many labels the model's classifier has, or None if it has none."""
    config.ignore("finetuning_task", "gradient_checkpointing", "tie_word_embeddings", "tokenizer_class", "num_labels")
    config.ignore("sentence_transformers", "sbert_ce_default_activation_function")
    if config.get("is_decoder", False):
        raise config.unsupported("is_decoder", "this family is implemented as an encoder")
    if not any(str(name).endswith(CLASSIFIER) for name in config.get("architectures", [])):
        return None
    return len(config.get("id2label", {})) or config.get("num_labels", 2)
