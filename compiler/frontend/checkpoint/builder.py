"""Write a canonical ONNX graph whose weights stay in their checkpoint until they are needed."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme
from precast.compiler.frontend.checkpoint.rope import QueryScaling, Rope
from precast.compiler.graph.canonical import CanonicalGraph
from precast.compiler.graph.context import ContextLimits
from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.graph.foreign_weights import convert
from precast.compiler.graph.modules import Rows, label_module
from precast.compiler.graph.pooling import append_pooling
from precast.compiler.graph.weights import write_weight
from precast.quantize.formats import format_of
from precast.quantize.weight import Weight


class GraphBuilder:
    """Values and nodes are named after the checkpoint's modules, for whoever reads or edits the graph."""

    def __init__(self, checkpoint: Checkpoint, context: ContextLimits, scheme: Scheme | None = None) -> None:
        self.checkpoint = checkpoint
        self._scheme = scheme
        self._canonical = CanonicalGraph()
        self.tokens = self._canonical.tokens
        self.positions = self._canonical.positions
        context.record(self._canonical.model)
        self._reordered: dict[tuple[ir.Value, bytes], ir.Value] = {}
        self._scaled_sinusoids: dict[tuple[ir.Value, QueryScaling], list[ir.Value]] = {}

    def op(self, name: str, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node with one output."""
        self._canonical.graph.append(ir.node(op_type, inputs, attributes, outputs=[output := ir.val(name)], name=name))
        return output

    def top_k(self, name: str, x: ir.Value, k: int, **attributes: Any) -> tuple[ir.Value, ir.Value]:
        """Return each token's `k` largest features, and their indices."""
        inputs = [x, self.constant(f"{name}.k", np.array([k], np.int64))]
        node = ir.node("TopK", inputs, attributes, outputs=[ir.val(name), ir.val(f"{name}.indices")], name=name)
        self._canonical.graph.append(node)
        return node.outputs[0], node.outputs[1]

    def constant(self, name: str, array: np.ndarray[Any, Any]) -> ir.Value:
        """Add a small initializer."""
        return self._canonical.initializer(ir.Tensor(array, name=name))

    def scale(self, x: ir.Value, factor: float) -> ir.Value:
        """Multiply by a number, unless that is 1."""
        if factor == 1:
            return x
        return self.op(f"{x.name}.times", "Mul", x, self.constant(f"{x.name}.factor", np.array(factor, np.float32)))

    def reshape(self, x: ir.Value, *features: int) -> ir.Value:
        """Give each token's features another shape."""
        shape = self.constant(f"{x.name}.shape", np.array([0, 0, *features], np.int64))
        return self.op(f"{x.name}.reshaped", "Reshape", x, shape)

    def vector(self, name: str, size: int, *, offset: float = 0.0) -> ir.Value:
        """Add one of the checkpoint's vectors, as float32."""
        values = self.checkpoint.take(name, (size,)).read().astype(np.float32)
        return self.constant(name, values + np.float32(offset) if offset else values)

    def matrix(self, name: str, shape: tuple[int, int]) -> ir.Value:
        """Add one of the checkpoint's tables."""
        return self.table(name, self.checkpoint.take(name, shape))

    def table(self, name: str, tensor: FileTensor) -> ir.Value:
        """Add a table of embeddings that was taken from the checkpoint."""
        return write_weight(self._canonical.graph, name, self.checkpoint.as_table(tensor), transposed=False)

    def find(self, module: str, inputs: int, outputs: int, *, by_input: bool = False) -> Weight:
        """Return a module's weight. One that is stored `by_input` is [inputs, outputs], unless it is quantized."""
        if self._scheme and (quantized := self._scheme(self.checkpoint, module, outputs, inputs)):
            return quantized
        tensor = self.checkpoint.take_matrix(module, outputs, inputs, by_input=by_input)
        read = (lambda: tensor.read().T) if by_input else tensor.read
        return Weight(format_of(tensor.dtype), (outputs, inputs), read)

    def matmul(self, name: str, x: ir.Value, weight: Weight) -> ir.Value:
        """Multiply by a weight."""
        if weight.format.is_quantized:
            return self._quantized_matmul(name, x, weight)
        matrix = write_weight(self._canonical.graph, f"{name}.weight", weight, transposed=True)
        return self.op(name, "MatMul", x, matrix)

    def head_matmul(self, name: str, x: ir.Value, weight: Weight, heads: int) -> ir.Value:
        """Multiply each head by its own rows of a float weight, which is [heads * outputs, inputs]."""
        sizes = np.array([weight.shape[0] // heads, weight.shape[1]], np.int64)
        by_head = self.reshape(x, heads, weight.shape[1])
        count = self.op(f"{name}.heads", "Shape", by_head, start=2, end=3)  # so that the weight is never folded
        shape = self.op(f"{name}.weight_shape", "Concat", count, self.constant(f"{name}.sizes", sizes), axis=0)
        matrix = write_weight(self._canonical.graph, f"{name}.weight", weight, transposed=False)
        stacked = self.op(f"{name}.by_head", "Reshape", matrix, shape)
        return self.reshape(self.op(name, "Einsum", by_head, stacked, equation="bthi,hoi->btho"), weight.shape[0])

    def linear(
        self, module: str, x: ir.Value, inputs: int, outputs: int, *, bias: bool = False, by_input: bool = False
    ) -> ir.Value:
        """Apply one of the checkpoint's `torch.nn.Linear` modules."""
        product = self.matmul(module, x, self.find(module, inputs, outputs, by_input=by_input))
        self.label(product, x, module, outputs)
        return self.op(f"{module}.biased", "Add", product, self.vector(f"{module}.bias", outputs)) if bias else product

    def fused_linear(
        self, module: str, x: ir.Value, inputs: int, sizes: Mapping[str, int], *, bias: bool, by_input: bool = False
    ) -> list[ir.Value]:
        """Apply a `Linear` whose outputs are several results end to end. Each gets a matrix of its own."""
        ends = accumulate(sizes.values())
        rows = {part: slice(end - size, end) for (part, size), end in zip(sizes.items(), ends, strict=True)}
        return self.split_linear(module, x, inputs, rows, bias=bias, by_input=by_input)

    def split_linear(
        self, module: str, x: ir.Value, inputs: int, rows: Mapping[str, Rows], *, bias: bool, by_input: bool = False
    ) -> list[ir.Value]:
        """Apply a `Linear` whose outputs are shared out among several results. Each gets a matrix of its own."""
        outputs = sum(kept.stop - kept.start if isinstance(kept, slice) else len(kept) for kept in rows.values())
        results = []
        whole = self.find(module, inputs, outputs, by_input=by_input)
        for part, kept in rows.items():
            name = f"{module}.{part}"
            result = self.matmul(name, x, whole.take_outputs(kept))
            self.label(result, x, module, outputs, kept)
            if bias:
                own = self.checkpoint.take(f"{module}.bias", (outputs,)).read()[kept].astype(np.float32)
                result = self.op(f"{name}.biased", "Add", result, self.constant(f"{name}.bias", own))
            results.append(result)
        return results

    def label(self, product: ir.Value, x: ir.Value, module: str, outputs: int, rows: Rows = slice(None)) -> None:
        """Let adapters of a module join its product with `x`, unless the inputs were reordered."""
        node = product.producer()
        output_scales = None
        if node and node.op_type == "Mul":
            unscaled, scales = filter(None, node.inputs)
            node = unscaled.producer()
            output_scales = scales.name
        if node and node.op_type == "MatMul" and node.inputs[0] is x and self.checkpoint.keeps_order(module):
            label_module(node, module, outputs, rows, output_scales)

    def rotate(
        self, name: str, x: ir.Value, rope: Rope, heads: int, head_dim: int, scaling: QueryScaling | None = None
    ) -> ir.Value:
        """Apply RoPE to queries or keys. Any `scaling` is folded into its cosines and sines, once for all layers."""
        cos, sin = self._canonical.sinusoids(rope.frequencies, rope.attention_factor)
        if scaling:
            cos, sin = self._scale_sinusoids(cos, sin, scaling)
        partly = {"rotary_embedding_dim": rotary_dim} if (rotary_dim := 2 * len(rope.frequencies)) < head_dim else {}
        return self.op(name, "RotaryEmbedding", x, cos, sin, num_heads=heads, **partly)

    def attention(self, name: str, layer: int, qkv: list[ir.Value], head_dim: int, **attributes: Any) -> ir.Value:
        """Add causal attention, with the layer's past as inputs of the graph and its present as outputs."""
        return self._canonical.attention(name, layer, qkv, head_dim, attributes)[0]

    def shared_attention(self, name: str, owner: int, query: ir.Value, **attributes: Any) -> ir.Value:
        """Add causal attention over the keys and values of the earlier layer `owner`."""
        return self._canonical.shared_attention(name, owner, query, attributes)

    def recurrent(
        self, name: str, function: str, inputs: list[ir.Value], state: str, shape: tuple[int, ...], **attributes: Any
    ) -> ir.Value:
        """Call a recurrent function. Its `state`, of `shape` for each sequence, enters and leaves the graph."""
        return self._canonical.recurrent(name, function, inputs, state, shape, attributes)

    @property
    def token_types(self) -> ir.Value:
        return self._canonical.token_types

    def pool(self, x: ir.Value, mode: str) -> ir.Value:
        """Make one row of each text's tokens."""
        return append_pooling(self._canonical.graph, x, mode)

    def finish(self, result: ir.Value, size: int, *, name: str = "logits", pooled: bool = False) -> ir.Model:
        """Return the model that ends in `result`, which has a row for each token or, if `pooled`, for each text."""
        self.checkpoint.require_all_used()
        return self._canonical.finish(result, size, name=name, pooled=pooled)

    def _scale_sinusoids(self, cos: ir.Value, sin: ir.Value, scaling: QueryScaling) -> list[ir.Value]:
        if (cos, scaling) not in self._scaled_sinusoids:
            name = f"query_scaling.{len(self._scaled_sinusoids)}"
            # Rounded up, so that a position that is a whole number of periods is not floored to one fewer.
            rate = np.nextafter(np.array([1 / scaling.period], np.float32), np.float32(np.inf))
            one = self.constant(f"{name}.one", np.array(1, np.float32))
            column = self.op(
                f"{name}.column", "Unsqueeze", self.positions, self.constant(f"{name}.axis", np.array([-1]))
            )
            positions = self.op(f"{name}.positions", "Cast", column, to=ir.DataType.FLOAT)
            periods = self.op(f"{name}.periods", "Mul", positions, self.constant(f"{name}.rate", rate))
            started = self.op(f"{name}.started", "Add", self.op(f"{name}.whole", "Floor", periods), one)
            factor = self.op(name, "Add", self.scale(self.op(f"{name}.log", "Log", started), scaling.beta), one)
            scaled = [self.op(f"{name}.{part}", "Mul", x, factor) for part, x in (("cos", cos), ("sin", sin))]
            self._scaled_sinusoids[cos, scaling] = scaled
        return self._scaled_sinusoids[cos, scaling]

    def _quantized_matmul(self, module: str, x: ir.Value, foreign: Weight) -> ir.Value:
        """Multiply by a weight of the checkpoint's own, with a `Gather` before and a `Mul` after if it needs them."""
        converted = convert(module, foreign, scale_each_output=True)
        note = self.checkpoint.note
        note("The checkpoint's quantized weights are not quantized again, whatever --quant is.")
        if converted.scale_error:
            note("The checkpoint's group scales are rounded to float16, by up to 0.05% each.")
        matrix = write_weight(self._canonical.graph, f"{module}.weight", converted.weight, transposed=True)
        if converted.input_order is not None:
            key = (x, converted.input_order.tobytes())
            if key not in self._reordered:  # siblings that share an order stay in one kernel
                order = self.constant(f"{module}.order", converted.input_order.astype(np.int32))
                self._reordered[key] = self.op(f"{module}.reordered", "Gather", x, order, axis=-1)
            x = self._reordered[key]
        product = self.op(module, "MatMul", x, matrix)
        if converted.output_scales is None:
            return product
        scales = self.constant(f"{module}.output_scales", converted.output_scales)
        return self.op(f"{module}.scaled", "Mul", product, scales)
