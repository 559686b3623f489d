"""The edges of a canonical graph, which exporting and normalizing both write."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.graph.export_folder import PRODUCER

OPSET, IR_VERSION = 25, 12
FLOAT = ir.DataType.FLOAT


class CanonicalGraph:
    """A decoder that is being written."""

    def __init__(self) -> None:
        self.tokens = ir.val("input_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.positions = ir.val("position_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.graph = ir.Graph([self.tokens, self.positions], [], nodes=[], opset_imports={"": OPSET}, name="decoder")
        self.model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name=PRODUCER)
        self._sinusoids: dict[tuple[tuple[float, ...], float], list[ir.Value]] = {}

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Add one, under the tensor's name."""
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def sinusoids(self, frequencies: tuple[float, ...], gain: float) -> list[ir.Value]:
        """Return RoPE's cosines and sines, each [batch, tokens, pairs]. Layers with the same RoPE share them."""
        name = f"rope.{len(self._sinusoids)}"

        def op(part: str, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            output = ir.val(f"{name}.{part}")
            self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
            return output

        def constant(part: str, value: object, dtype: type = np.float32) -> ir.Value:
            return self.initializer(ir.Tensor(np.array(value, dtype), name=f"{name}.{part}"))

        if (frequencies, gain) not in self._sinusoids:
            column = op("column", "Unsqueeze", self.positions, constant("axis", [-1], np.int64))
            angles = op("angles", "Mul", op("positions", "Cast", column, to=FLOAT), constant("inv_freq", frequencies))
            both = {"cos": op("cos", "Cos", angles), "sin": op("sin", "Sin", angles)}
            if gain != 1:
                factor = constant("gain", gain)
                both = {part: op(f"{part}.scaled", "Mul", value, factor) for part, value in both.items()}
            self._sinusoids[frequencies, gain] = list(both.values())
        return self._sinusoids[frequencies, gain]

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
