"""The inputs, outputs, attention and RoPE of a canonical graph, which every front end writes alike."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.graph.export_folder import PRODUCER
from precast.quantize import recurrent
from precast.quantize.session import IR_VERSION

OPSET = 25
FLOAT = ir.DataType.FLOAT


def is_canonical(graph: ir.Graph) -> bool:
    """Whether a graph attends as Precast's own export does. Lowering then names anything else that is wrong."""
    attentions = [node for node in graph if (node.domain, node.op_type) == ("", "Attention")]
    plain = ("q_num_heads" in x.attributes and len(x.inputs) > 5 and x.inputs[3] is None for x in attentions)
    mixes_tokens = bool(attentions) or any(map(recurrent.is_recurrent, graph))
    return mixes_tokens and all(plain) and all(value.name != "attention_mask" for value in graph.inputs)


class CanonicalGraph:
    """A graph that is being written."""

    def __init__(self) -> None:
        self.tokens = ir.val("input_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.positions = ir.val("position_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.graph = ir.Graph([self.tokens, self.positions], [], nodes=[], opset_imports={"": OPSET}, name="decoder")
        self.model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name=PRODUCER)
        self._sinusoids: dict[tuple[tuple[float, ...], float], list[ir.Value]] = {}
        self._keys_and_values: dict[
            int, list[ir.Value | None]
        ] = {}  # each layer's inputs of Attention, after the query

    @cached_property
    def token_types(self) -> ir.Value:
        """The input that tells the two texts of a pair apart, which a graph has only if it uses it."""
        self.graph.inputs.append(types := ir.val("token_type_ids", ir.DataType.INT64, ["batch", "tokens"]))
        return types

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Add an initializer, under the tensor's name."""
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def sinusoids(self, frequencies: tuple[float, ...], attention_factor: float) -> list[ir.Value]:
        """Return RoPE's cosines and sines, each [batch, tokens, pairs]. Layers with the same RoPE share them."""
        name = f"rope.{len(self._sinusoids)}"

        def op(part: str, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            output = ir.val(f"{name}.{part}")
            self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
            return output

        def constant(part: str, value: object, dtype: type = np.float32) -> ir.Value:
            return self.initializer(ir.Tensor(np.array(value, dtype), name=f"{name}.{part}"))

        if (frequencies, attention_factor) not in self._sinusoids:
            column = op("column", "Unsqueeze", self.positions, constant("axis", [-1], np.int64))
            angles = op("angles", "Mul", op("positions", "Cast", column, to=FLOAT), constant("inv_freq", frequencies))
            both = {"cos": op("cos", "Cos", angles), "sin": op("sin", "Sin", angles)}
            if attention_factor != 1:
                factor = constant("attention_factor", attention_factor)
                both = {part: op(f"{part}.scaled", "Mul", value, factor) for part, value in both.items()}
            self._sinusoids[frequencies, attention_factor] = list(both.values())
        return self._sinusoids[frequencies, attention_factor]

    def attention(
        self, name: str, layer: int, qkv: Sequence[ir.Value], head_dim: int, attributes: Mapping[str, Any]
    ) -> tuple[ir.Value, list[ir.Value]]:
        """Add causal attention, whose past and present join the graph's inputs and outputs. Return it and its past."""

        def cache(prefix: str, length: str) -> list[ir.Value]:
            shape = ["batch", attributes["kv_num_heads"], length, head_dim]
            return [ir.val(f"{prefix}.{layer}.{kind}", FLOAT, shape) for kind in ("key", "value")]

        output = ir.val(name)
        past = cache("past_key_values", "past")
        present = cache("present", "total")
        self.graph.inputs.extend(past)
        self._attend([*qkv, None, *past], attributes, [output, *present])
        self._keys_and_values[layer] = [*qkv[1:], None, *past]
        self.graph.outputs.extend(present)
        return output, past

    def shared_attention(self, name: str, owner: int, query: ir.Value, attributes: Mapping[str, Any]) -> ir.Value:
        """Add causal attention that takes the very keys, values and past of layer `owner`, and so shares its cache."""
        outputs = [ir.val(name), ir.val(f"{name}.present_key"), ir.val(f"{name}.present_value")]
        self._attend([query, *self._keys_and_values[owner]], attributes, outputs)
        return outputs[0]

    def _attend(self, inputs: list[ir.Value | None], attributes: Mapping[str, Any], outputs: list[ir.Value]) -> None:
        given = {key: value for key, value in {"is_causal": 1, **attributes}.items() if value is not None}
        self.graph.append(ir.node("Attention", inputs, given, outputs=outputs, name=outputs[0].name))

    def recurrent(
        self,
        name: str,
        function: str,
        inputs: Sequence[ir.Value],
        state: str,
        shape: tuple[int, ...],
        attributes: Mapping[str, Any],
    ) -> ir.Value:
        """Call one of the recurrent functions, whose past and present state join the graph's inputs and outputs."""
        if (recurrent.DOMAIN, function, "") not in self.model.functions:
            defined = ir.serde.deserialize_function(recurrent.definition(function))
            self.model.functions[defined.identifier()] = defined
            self.graph.opset_imports[recurrent.DOMAIN] = recurrent.VERSION
        output = ir.val(name)
        past, present = (ir.val(f"{prefix}.{state}", FLOAT, ["batch", *shape]) for prefix in ("past", "present"))
        self.graph.inputs.append(past)
        self.graph.append(
            ir.node(
                function, [*inputs, past], attributes, domain=recurrent.DOMAIN, outputs=[output, present], name=name
            )
        )
        self.graph.outputs.append(present)
        return output

    def finish(self, result: ir.Value, size: int, *, name: str = "logits", pooled: bool = False) -> ir.Model:
        """Return the model that ends in `result`, which has a row for each token or, if `pooled`, for each text."""
        result.name = name
        result.dtype = FLOAT
        result.shape = ir.Shape(["batch", 1 if pooled else "tokens", size])
        self.graph.outputs.insert(0, result)
        return self.model
