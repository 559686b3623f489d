"""Read a plan back as a graph, to lower it again without its source: for another target, or a later toolchain."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.graph.context import limit_context
from precast.compiler.graph.onnx_file import tensor_of
from precast.compiler.graph.weights import part_tensor
from precast.compiler.lower.by_expert import rejoin
from precast.quantize.formats import FORMATS
from precast.quantize.weight import Weight
from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import GRAPH, Plan
from precast.runtime.plan.manifest import FileInfo, WeightRecord
from precast.targets.ops import MatrixOperand
from precast.targets.registry import LAYOUTS


@dataclass(frozen=True)
class RestoredModel:
    """A plan's quantized graph, which stands in for a `Model` when the plan is lowered again."""

    plan: Plan
    graph: ir.Model
    max_context: int

    def copy_graph(self) -> ir.Model:
        """Return a graph that a stage may rewrite. It shares the weights."""
        return self.graph.clone()

    def tokenizer_files(self, vocab_size: int) -> dict[str, bytes]:
        """Return the tokenizer's files, which were checked against this vocabulary when the plan was built."""
        return self.plan.tokenizer_files()

    def source_files(self) -> dict[str, FileInfo]:
        """Return the size and hash of each file that the plan was first built from."""
        return self.plan.manifest.source


def restore_model(plan: Plan, max_context: int | None) -> RestoredModel:
    """Read a plan as a model, with `max_context` positions or else its own."""
    graph = restore_graph(plan)
    return RestoredModel(plan, graph, int(limit_context(graph, max_context)))


def restore_graph(plan: Plan) -> ir.Model:
    """Return the quantized graph that the plan was built from, with lazy weights."""
    known = [
        (LAYOUTS[name, info.version], info)
        for name, info in plan.manifest.layouts.items()
        if (name, info.version) in LAYOUTS
    ]
    if not known:
        raise PlanError(f"{plan.path} has its weights in a layout that this Precast does not know. Upgrade Precast.")
    layout, info = known[0]
    if unknown := sorted({weight.format for weight in info.weights} - set(FORMATS)):
        raise PlanError(f"{plan.path} has {unknown[0]} weights, which this Precast does not know. Upgrade Precast.")
    content = plan.map(info.file)
    model = ir.from_proto(onnx.load_model_from_string(bytes(plan.map(GRAPH))))

    @functools.lru_cache(maxsize=2)  # a weight, and the sibling that its smoothing scales are read from
    def unpack(weight: WeightRecord) -> Weight:
        tensors = [np.ndarray(tensor.shape, tensor.dtype, content, tensor.offset) for tensor in weight.tensors]
        if not weight.packed:
            return Weight.of(FORMATS[weight.format], tensors[0])
        weights = layout.unpack(MatrixOperand("", FORMATS[weight.format], *weight.shape), tensors)
        shape = tensor_of(model.graph.initializers[weight.initializers[0]]).shape.numpy()
        return rejoin(weights, shape[weight.transposed])

    def read(weight: WeightRecord, part: int) -> NDArray[Any]:
        return list(unpack(weight).parts.values())[part]()

    for weight in info.weights:
        for part, name in enumerate(weight.initializers):
            value = model.graph.initializers[name]
            dtype, shape = tensor_of(value).dtype, tuple(tensor_of(value).shape.numpy())
            read_part = functools.partial(read, weight, part)
            value.const_value = part_tensor(name, dtype, shape, read_part, transposed=weight.transposed)
    return model
