"""Write the canonical graph that another exporter's is turned into."""

import functools
import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.interface import needed_nodes
from precast.compiler.frontend.onnx.matrices import Matrix, Read
from precast.compiler.frontend.onnx.view import Features, Indices, View
from precast.compiler.graph.canonical import FLOAT, CanonicalGraph
from precast.compiler.graph.onnx_file import lazy_tensor


class Writer:
    """Nodes are named after `origin`, the node of the original that is being rewritten."""

    def __init__(self) -> None:
        self.origin = ""
        self._canonical = CanonicalGraph()
        self.tokens, self.positions = Features(self._canonical.tokens, 1), self._canonical.positions
        self.pasts: dict[ir.Value, ir.Value] = {}  # by the original's
        self._names: set[str] = set()
        self._weights: dict[Matrix, tuple[ir.Value, bool]] = {}  # and whether it is stored [inputs, outputs]
        self._embeddings: list[Matrix] = []
        self._tables: dict[tuple[tuple[int, ...], bytes], ir.Value] = {}
        self._selections: dict[tuple[Features, bytes], Features] = {}

    @property
    def matrices(self) -> list[Matrix]:
        """Those in the graph."""
        return [matrix for matrix, (value, _) in self._weights.items() if value.uses()]

    def op(self, op_type: str, *inputs: ir.Value | NDArray[Any] | None, **attributes: Any) -> ir.Value:
        """Add a node with one output. Arrays become initializers."""
        values = [self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        output = ir.val(self._name(self.origin))
        self._canonical.graph.append(ir.node(op_type, values, attributes, outputs=[output], name=output.name))
        return output

    def table(self, array: NDArray[Any]) -> ir.Value:
        """An initializer that every layer with the same numbers shares."""
        if (key := (array.shape, array.tobytes())) not in self._tables:
            self._tables[key] = self._constant(array)
        return self._tables[key]

    def sinusoids(self, frequencies: tuple[float, ...], gain: float) -> list[ir.Value]:
        """Return RoPE's cosines and sines for each token."""
        return self._canonical.sinusoids(frequencies, gain)

    def select(self, source: Features, features: Indices) -> Features:
        """Some features of a value, in that order."""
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
        """Concatenate."""
        sources = list(dict.fromkeys(view.source for view in views))
        *starts, width = np.cumsum([0, *(source.width for source in sources)]).tolist()
        whole = Features(self.op("Concat", *(x.value for x in sources), axis=-1), width) if sources[1:] else sources[0]
        parts = [(*np.divmod(view.labels, view.source.width), starts[sources.index(view.source)]) for view in views]
        return View(whole, np.concatenate([token * width + start + own for token, own, start in parts], axis))

    def embed(self, table: Matrix) -> Features:
        self._embeddings.append(table)
        rows = self.op("Gather", self._weight(table, transposed=False), self.tokens.value)
        return Features(self._amplified(rows, table.gain, table.shape[1]), table.shape[1])

    def project(self, x: Features, matrix: Matrix) -> Features:
        """A head that is a copy of the embedding shares it. Fused projections come apart as their users take them."""
        matrix = next((table for table in self._embeddings if table.equals(matrix)), matrix)
        product = self.op("MatMul", x.value, self._weight(matrix, transposed=True))
        width = matrix.shape[0]
        return Features(self._amplified(product, matrix.gain, width), width, lambda i: self.project(x, matrix.rows(i)))

    def attend(self, qkv: list[Features], pasts: list[ir.Value], head_dim: int, **attributes: Any) -> Features:
        """Causal attention, in place of the one that reads the original's `pasts`."""
        layer, (heads, kv_heads, _) = len(self.pasts) // 2, (x.width // head_dim for x in qkv)
        attributes |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
        output, past = self._canonical.attention(
            self._name(self.origin), layer, [x.value for x in qkv], head_dim, attributes
        )
        self.pasts |= zip(pasts, past, strict=True)
        return Features(output, qkv[0].width)

    def finish(self, logits: Features) -> ir.Model:
        """The model that ends in `logits`, without what a larger pattern has made needless."""
        model, graph = self._canonical.finish(logits.value, logits.width), self._canonical.graph
        graph.remove(set(graph).difference(needed_nodes(graph, logits.value)), safe=True)
        for name in [name for name, initializer in graph.initializers.items() if not initializer.uses()]:
            del graph.initializers[name]
        return model

    def _amplified(self, x: ir.Value, gain: float, width: int) -> ir.Value:
        """A number would be part of the kernel. As a vector, it lets layers with different gains share one."""
        return x if gain == 1 else self.op("Mul", x, np.full(width, gain))

    def _weight(self, matrix: Matrix, *, transposed: bool) -> ir.Value:
        """The nodes that `export/` or `quantize/` would write."""
        if matrix not in self._weights:
            (outputs, inputs), parts = matrix.shape, []
            for role, (dtype, read) in matrix.parts.items():
                shape = (outputs, inputs if role == "codes" else -(-inputs // matrix.block))
                name = self._name(f"{matrix.name}.{role}" if len(matrix.parts) > 1 else matrix.name)
                stored = functools.partial(_as_stored, read, dtype, transposed)
                part = self._canonical.initializer(
                    lazy_tensor(name, dtype, shape[::-1] if transposed else shape, stored)
                )
                parts.append(self.op("Cast", part, to=FLOAT) if dtype.is_floating_point() and dtype != FLOAT else part)
            if len(parts) > 1:
                parts = [self.op("DequantizeLinear", *parts, axis=0 if transposed else 1, block_size=matrix.block)]
            self._weights[matrix] = parts[0], transposed
        value, stored_transposed = self._weights[matrix]
        return value if stored_transposed == transposed else self.op("Transpose", value, perm=[1, 0])

    def _constant(self, array: NDArray[Any]) -> ir.Value:
        array = np.array(array, np.int64 if array.dtype.kind in "iu" else np.float32, order="C")
        return self._canonical.initializer(ir.Tensor(array, name=self._name(f"{self.origin}.constant")))

    def _name(self, wanted: str) -> str:
        numbered = (f"{wanted}.{number}" for number in itertools.count())
        self._names.add(name := next(name for name in numbered if name not in self._names))
        return name


def _as_stored(read: Read, dtype: ir.DataType, transposed: bool) -> NDArray[Any]:
    array = read().view(dtype.numpy())
    return array.T if transposed else array
