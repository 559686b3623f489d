"""The edges of a canonical graph, which exporting and normalizing both write."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from precast.compiler.outputs import PRODUCER

OPSET, IR_VERSION = 25, 12
FLOAT = ir.DataType.FLOAT


class CanonicalGraph:
    """A decoder that is being written."""

    def __init__(self) -> None:
        self.tokens = ir.val("input_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.positions = ir.val("position_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.graph = ir.Graph([self.tokens, self.positions], [], nodes=[], opset_imports={"": OPSET}, name="decoder")
        self.model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name=PRODUCER)

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Add one, under the tensor's name."""
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def attention(
        self, name: str, layer: int, qkv: Sequence[ir.Value], head_dim: int, attributes: Mapping[str, Any]
    ) -> tuple[ir.Value, list[ir.Value]]:
        """Causal attention and its past, which the graph takes as inputs. Its present becomes outputs."""

        def cache(prefix: str, length: str) -> list[ir.Value]:
            shape = ["batch", attributes["kv_num_heads"], length, head_dim]
            return [ir.val(f"{prefix}.{layer}.{kind}", FLOAT, shape) for kind in ("key", "value")]

        output, past, present = ir.val(name), cache("past_key_values", "past"), cache("present", "total")
        given = {key: value for key, value in {"is_causal": 1, **attributes}.items() if value is not None}
        self.graph.inputs.extend(past)
        self.graph.append(ir.node("Attention", [*qkv, None, *past], given, outputs=[output, *present], name=name))
        self.graph.outputs.extend(present)
        return output, past

    def finish(self, logits: ir.Value, vocabulary: int) -> ir.Model:
        """The model that ends in `logits`."""
        logits.name, logits.dtype, logits.shape = "logits", FLOAT, ir.Shape(["batch", "tokens", vocabulary])
        self.graph.outputs.insert(0, logits)
        return self.model
