"""Write the canonical graph that another exporter's is turned into."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.interface import needed_nodes
from precast.compiler.frontend.onnx.matrices import are_equal, take_outputs
from precast.compiler.frontend.onnx.view import Features, Indices, View
from precast.compiler.graph.canonical import CanonicalGraph
from precast.compiler.graph.foreign_weights import Conversion
from precast.compiler.graph.weights import write_weight
from precast.quantize.pooling import SPELLINGS


class Writer:
    """Writes canonical nodes, and names them after `origin`, the node of the original that is being rewritten."""

    def __init__(self) -> None:
        self.origin = ""
        self._canonical = CanonicalGraph()
        self.tokens = Features(self._canonical.tokens, 1)
        self.positions = self._canonical.positions
        self.pasts: dict[ir.Value, ir.Value] = {}  # by the original's
        self.is_pooled = False
        self._names: set[str] = set()
        self._weights: dict[Conversion, tuple[ir.Value, bool]] = {}  # and whether it is stored [inputs, outputs]
        self._embeddings: list[Conversion] = []
        self._tables: dict[tuple[tuple[int, ...], bytes], ir.Value] = {}
        self._selections: dict[tuple[Features, bytes], Features] = {}

    @property
    def matrices(self) -> list[Conversion]:
        """The matrices that the graph uses."""
        return [matrix for matrix, (value, _) in self._weights.items() if value.uses()]

    def token_types(self) -> Features:
        """Return the input that tells two texts apart, which this adds to the graph."""
        return Features(self._canonical.token_types, 1)

    def is_ids(self, x: Features) -> bool:
        """Return whether a value is the tokens or their types, which can only be embedded."""
        return x.value.is_graph_input()

    def pool(self, x: Features, mode: str) -> Features:
        """Make one row of each text's tokens."""
        op_type, constants = SPELLINGS[mode]
        self.is_pooled = True
        return Features(self.op(op_type, x.value, *map(np.array, constants)), x.width)

    def op(self, op_type: str, *inputs: ir.Value | NDArray[Any] | None, **attributes: Any) -> ir.Value:
        """Add a node with one output. Arrays become initializers."""
        values = [self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        output = ir.val(self._name(self.origin))
        self._canonical.graph.append(ir.node(op_type, values, attributes, outputs=[output], name=output.name))
        return output

    def table(self, array: NDArray[Any]) -> ir.Value:
        """Return an initializer that every layer with the same numbers shares."""
        if (key := (array.shape, array.tobytes())) not in self._tables:
            self._tables[key] = self._constant(array)
        return self._tables[key]

    def sinusoids(self, frequencies: tuple[float, ...], attention_factor: float) -> list[ir.Value]:
        """Return RoPE's cosines and sines for each token."""
        return self._canonical.sinusoids(frequencies, attention_factor)

    def select(self, source: Features, features: Indices) -> Features:
        """Return these features of a value, in this order."""
        if np.array_equal(features, np.arange(source.width)):
            return source
        if (key := (source, features.tobytes())) not in self._selections:
            self._selections[key] = (
                source.take(features)
                if source.take
                else Features(self.op("Gather", source.value, features, axis=-1), len(features))
            )
        return self._selections[key]

    def join(self, views: list[View], axis: int) -> View:
        """Concatenate views along an axis."""
        sources = list(dict.fromkeys(view.source for view in views))
        *starts, width = np.cumsum([0, *(source.width for source in sources)]).tolist()
        whole = Features(self.op("Concat", *(x.value for x in sources), axis=-1), width) if sources[1:] else sources[0]
        parts = [(*np.divmod(view.labels, view.source.width), starts[sources.index(view.source)]) for view in views]
        return View(whole, np.concatenate([token * width + start + own for token, own, start in parts], axis))

    def embed(self, table: Conversion, ids: Features) -> Features:
        self._embeddings.append(table)
        rows = self.op("Gather", self._weight(table, transposed=False), ids.value)
        hidden_size = table.weight.shape[1]
        return Features(self._scaled(rows, table.tensor_scale, hidden_size), hidden_size)

    def project(self, x: Features, matrix: Conversion) -> Features:
        """Multiply by a matrix. A head that copies the embedding shares it, and a fused projection splits on use."""
        matrix = next((table for table in self._embeddings if are_equal(table, matrix)), matrix)
        product = self.op("MatMul", x.value, self._weight(matrix, transposed=True))
        width = matrix.weight.shape[0]
        scaled = self._scaled(product, matrix.tensor_scale, width)
        return Features(scaled, width, lambda rows: self.project(x, take_outputs(matrix, rows)))

    def attend(self, qkv: list[Features], pasts: list[ir.Value], head_dim: int, **attributes: Any) -> Features:
        """Write causal attention in place of the one that reads the original's `pasts`, or with none an encoder's."""
        layer = len(self.pasts) // 2
        heads, kv_heads, _ = (x.width // head_dim for x in qkv)
        attributes |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
        if not pasts:
            return Features(self.op("Attention", *(x.value for x in qkv), **attributes), qkv[0].width)
        output, past = self._canonical.attention(
            self._name(self.origin), layer, [x.value for x in qkv], head_dim, attributes
        )
        self.pasts |= zip(pasts, past, strict=True)
        return Features(output, qkv[0].width)

    def finish(self, logits: Features, name: str = "logits") -> ir.Model:
        """Return the model that ends in `logits`, without the nodes that a larger pattern has replaced."""
        model = self._canonical.finish(logits.value, logits.width, name=name, pooled=self.is_pooled)
        graph = self._canonical.graph
        graph.remove(set(graph).difference(needed_nodes(graph, logits.value)), safe=True)
        for unused in [key for key, initializer in graph.initializers.items() if not initializer.uses()]:
            del graph.initializers[unused]
        return model

    def _scaled(self, x: ir.Value, factor: float, width: int) -> ir.Value:
        """Multiply by `factor` as a vector. A number would be part of the kernel, which layers could then not share."""
        return x if factor == 1 else self.op("Mul", x, np.full(width, factor))

    def _weight(self, matrix: Conversion, *, transposed: bool) -> ir.Value:
        """Return a matrix as [inputs, outputs] if `transposed`. It is written once, however often it is used."""
        if matrix not in self._weights:
            value = write_weight(self._canonical.graph, self._name(matrix.name), matrix.weight, transposed=transposed)
            self._weights[matrix] = value, transposed
        value, stored_transposed = self._weights[matrix]
        return value if stored_transposed == transposed else self.op("Transpose", value, perm=[1, 0])

    def _constant(self, array: NDArray[Any]) -> ir.Value:
        array = np.array(array, np.int64 if array.dtype.kind in "iu" else np.float32, order="C")
        return self._canonical.initializer(ir.Tensor(array, name=self._name(f"{self.origin}.constant")))

    def _name(self, wanted: str) -> str:
        numbered = (f"{wanted}.{number}" for number in itertools.count())
        self._names.add(name := next(name for name in numbered if name not in self._names))
        return name
