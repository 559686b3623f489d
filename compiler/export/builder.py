"""Write a canonical ONNX graph whose weights stay in their checkpoint until they are needed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.export.checkpoint import Checkpoint
from precast.compiler.export.quantized.stored import Held, Scheme, Stored
from precast.compiler.export.rope import Rope
from precast.compiler.normalize.context import METADATA_KEY
from precast.compiler.onnx_file import lazy_tensor
from precast.compiler.outputs import PRODUCER
from precast.quantize.formats import GROUP, count_groups
from precast.quantize.graph import CODE_TYPES

OPSET, IR_VERSION = 25, 12
FLOAT = ir.DataType.FLOAT


class GraphBuilder:
    """Values and nodes are named after the checkpoint's modules, for whoever reads or edits the graph."""

    def __init__(self, checkpoint: Checkpoint, context: int, scheme: Scheme | None = None) -> None:
        self.checkpoint, self.context, self._scheme = checkpoint, context, scheme
        self.tokens = ir.val("input_ids", ir.DataType.INT64, ["batch", "tokens"])
        self.positions = ir.val("position_ids", ir.DataType.INT64, ["batch", "tokens"])
        self._graph = ir.Graph([self.tokens, self.positions], [], nodes=[], opset_imports={"": OPSET}, name="decoder")
        self._rope_tables: dict[Rope, list[ir.Value]] = {}
        self._reordered: dict[tuple[ir.Value, bytes], ir.Value] = {}

    def op(self, name: str, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node with one output."""
        self._graph.append(ir.node(op_type, inputs, attributes, outputs=[output := ir.val(name)], name=name))
        return output

    def constant(self, name: str, array: np.ndarray[Any, Any]) -> ir.Value:
        """Add a small initializer."""
        return self._initializer(ir.Tensor(array, name=name))

    def vector(self, name: str, size: int) -> ir.Value:
        """One of the checkpoint's vectors, as float32."""
        return self.constant(name, self.checkpoint.take(name, (size,)).read().astype(np.float32))

    def matrix(self, name: str, shape: tuple[int, int], *, transpose: bool = False) -> ir.Value:
        """One of the checkpoint's matrices. It keeps its stored type, and a `Cast` widens it."""
        stored = self.checkpoint.take(name, shape)
        read = (lambda: stored.read().T) if transpose else stored.read
        value = self._initializer(lazy_tensor(name, stored.dtype, shape[::-1] if transpose else shape, read))
        return value if stored.dtype == FLOAT else self.op(f"{name}.float", "Cast", value, to=FLOAT)

    def linear(self, module: str, x: ir.Value, inputs: int, outputs: int, *, bias: bool = False) -> ir.Value:
        """A `torch.nn.Linear`."""
        if self._scheme and (stored := self._scheme(self.checkpoint, module, outputs, inputs)):
            product = self._quantized_product(module, x, (inputs, outputs), stored)
        else:
            product = self.op(module, "MatMul", x, self.matrix(f"{module}.weight", (outputs, inputs), transpose=True))
        return self.op(f"{module}.biased", "Add", product, self.vector(f"{module}.bias", outputs)) if bias else product

    def rotate(self, name: str, x: ir.Value, rope: Rope, heads: int) -> ir.Value:
        """Rotary position embedding."""
        if rope not in self._rope_tables:
            prefix, shape = f"rope.{len(self._rope_tables)}", (self.context, len(rope.frequencies))
            self._rope_tables[rope] = [
                self._initializer(lazy_tensor(f"{prefix}.cos", FLOAT, shape, lambda: rope.table(np.cos, self.context))),
                self._initializer(lazy_tensor(f"{prefix}.sin", FLOAT, shape, lambda: rope.table(np.sin, self.context))),
            ]
        return self.op(name, "RotaryEmbedding", x, *self._rope_tables[rope], self.positions, num_heads=heads)

    def attention(self, name: str, layer: int, qkv: list[ir.Value], head_dim: int, **attributes: Any) -> ir.Value:
        """Causal attention, with the layer's past as inputs of the graph and its present as outputs."""

        def cache(prefix: str, length: str) -> list[ir.Value]:
            shape = ["batch", attributes["kv_num_heads"], length, head_dim]
            return [ir.val(f"{prefix}.{layer}.{kind}", FLOAT, shape) for kind in ("key", "value")]

        output, past, present = ir.val(name), cache("past_key_values", "past"), cache("present", "total")
        self._graph.inputs.extend(past)
        inputs, attributes = [*qkv, None, *past], {"is_causal": 1, **attributes}
        self._graph.append(ir.node("Attention", inputs, attributes, outputs=[output, *present], name=name))
        self._graph.outputs.extend(present)
        return output

    def finish(self, logits: ir.Value, vocabulary: int) -> ir.Model:
        """The model that ends in `logits`."""
        self.checkpoint.require_all_used()
        logits.name, logits.dtype, logits.shape = "logits", FLOAT, ir.Shape(["batch", "tokens", vocabulary])
        self._graph.outputs.insert(0, logits)
        metadata = {METADATA_KEY: str(self.context)}
        return ir.Model(self._graph, ir_version=IR_VERSION, producer_name=PRODUCER, metadata_props=metadata)

    def _quantized_product(self, module: str, x: ir.Value, shape: tuple[int, int], stored: Stored) -> ir.Value:
        """The nodes that `quantize/` would write, with a `Gather` before and a `Mul` after where they are needed."""
        held, name, group_shape = Held(module, stored), f"{module}.weight", (count_groups(shape[0]), shape[1])
        self.checkpoint.note(f"The checkpoint's {stored.format} weights are not quantized again, whatever --quant is.")
        if not held.exact:
            self.checkpoint.note("The checkpoint's group scales are rounded to float16, by up to 0.05% each.")

        def part(role: str, dtype: ir.DataType, extent: tuple[int, int], read: Callable[[], Any]) -> ir.Value:
            return self._initializer(lazy_tensor(f"{name}.{role}", dtype, extent, lambda: read().view(dtype.numpy()).T))

        codes = part("codes", CODE_TYPES[stored.format], shape, held.codes)
        scales = part("scales", ir.DataType.FLOAT16, group_shape, held.scales)
        parts = [codes, self.op(f"{name}.wide_scales", "Cast", scales, to=FLOAT)]
        parts += [part("zeros", ir.DataType.UINT4, group_shape, held.zeros)] if stored.zeros else []
        matrix = self.op(f"{name}.dequantized", "DequantizeLinear", *parts, axis=0, block_size=GROUP)
        if held.order is not None:
            if (key := (x, held.order.tobytes())) not in self._reordered:  # siblings that share it stay one kernel
                order = self.constant(f"{module}.order", held.order.astype(np.int32))
                self._reordered[key] = self.op(f"{module}.reordered", "Gather", x, order, axis=-1)
            x = self._reordered[key]
        product = self.op(module, "MatMul", x, matrix)
        if held.gains is None:
            return product
        return self.op(f"{module}.scaled", "Mul", product, self.constant(f"{module}.gains", held.gains))

    def _initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value
