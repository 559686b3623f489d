"""What every architecture's description has: an embedding, an output head, and the graph between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme
from precast.compiler.graph.context import ContextLimits

ACTIVATIONS = ("silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh")


@dataclass(frozen=True, kw_only=True)
class Description(ABC):
    """A model's sizes and options, without its weights."""

    vocab_size: int
    context: ContextLimits
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    norm_eps: float
    norm_offset: float = 0.0  # added to the weights of every RMS norm
    activation: str
    tie_word_embeddings: bool
    scheme: Scheme | None = None  # if the checkpoint is already quantized
    is_embedder: bool = False  # its sentence-transformers files pool its hidden states, so no head of its own is used

    @abstractmethod
    def export(self, checkpoint: Checkpoint) -> ir.Model:
        """Return the canonical graph of this model with the checkpoint's weights."""

    def for_context(self, max_context: int | None, note: Callable[[str], None]) -> "Description":
        """Return the model as a plan with this `--max-context` computes it."""
        return self

    def norm(self, graph: GraphBuilder, name: str, x: ir.Value, size: int | None = None) -> ir.Value:
        """Apply the RMS norm `name` to the last axis, which has `size` features or else `hidden_size`."""
        weight = graph.vector(f"{name}.weight", size or self.hidden_size, offset=self.norm_offset)
        return graph.op(name, "RMSNormalization", x, weight, epsilon=self.norm_eps)

    def activate(self, graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
        """Apply the MLP's activation function."""
        if self.activation in ("silu", "swish"):
            return graph.op(name, "Mul", x, graph.op(f"{name}.sigmoid", "Sigmoid", x))
        if self.activation == "relu":
            return graph.op(name, "Relu", x)
        return graph.op(name, "Gelu", x, approximate="none" if self.activation == "gelu" else "tanh")

    def embedding(self, graph: GraphBuilder, name: str) -> ir.Value:
        """Add the table of token embeddings, from the tensor `name`."""
        if self.tie_word_embeddings:
            graph.checkpoint.tie_head(name)
        return graph.matrix(name, (self.vocab_size, self.hidden_size))

    def head(self, graph: GraphBuilder, x: ir.Value, embedding: str, table: ir.Value) -> ir.Value:
        """Return each token's logits. `table` is the graph's value for the tensor named `embedding`."""
        if self.tie_word_embeddings and not self._has_its_own_head(graph.checkpoint, embedding):
            logits = graph.op("lm_head", "MatMul", x, graph.op("lm_head.weight", "Transpose", table, perm=[1, 0]))
            graph.label(logits, x, "lm_head", self.vocab_size)
            return logits
        return graph.linear("lm_head", x, self.hidden_size, self.vocab_size)

    def _has_its_own_head(self, checkpoint: Checkpoint, embedding: str) -> bool:
        """Whether a head is stored that differs from the embedding. As in transformers, it wins over the config."""
        if self.scheme and self.scheme(checkpoint, "lm_head", self.vocab_size, self.hidden_size):
            return True
        if "lm_head.weight" not in checkpoint:
            return False
        shape = (self.vocab_size, self.hidden_size)
        head, table = (checkpoint.take(name, shape).read() for name in ("lm_head.weight", embedding))
        return not np.array_equal(head.view(np.uint8), table.view(np.uint8))


def read_activation(config: Config, field: str, default: str) -> str:
    """Return the activation that a field names, which must be one of `ACTIVATIONS`."""
    if (activation := config.get(field, default)) not in ACTIVATIONS:
        raise config.unsupported(field, f"the activations implemented are {', '.join(ACTIVATIONS)}")
    return activation
