"""Lower a plan again without its source: for another target, or under a later toolchain."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.graph.context import limit_context
from precast.compiler.graph.onnx_file import tensor_of
from precast.compiler.graph.weights import part_tensor
from precast.compiler.lower.by_expert import rejoin
from precast.compiler.lower.program import read_program
from precast.compiler.options import KV_DTYPES
from precast.compiler.plan.outputs import foreign_to_plan, write_report
from precast.compiler.plan.staging import staged
from precast.compiler.plan.writer import PlanWriter
from precast.compiler.progress import Progress
from precast.quantize.formats import FORMATS
from precast.quantize.weight import Weight
from precast.runtime.errors import OptionError, PlanError
from precast.runtime.plan.folder import GRAPH, Plan
from precast.runtime.plan.manifest import WeightRecord
from precast.targets.ops import MatrixOperand
from precast.targets.registry import LAYOUTS, find_targets


def lower_again(
    old: Plan,
    output: Path,
    targets: Sequence[str],
    changes: dict[str, Any],
    display: Progress,
    measure: Callable[[Path], dict[str, Any]] | None = None,
) -> Path:
    """Build `targets` from the plan's own weights. Options that are None in `changes` stay."""
    options = old.manifest.options | {name: value for name, value in changes.items() if value is not None}
    if options["quant"] != old.manifest.options["quant"]:
        cause = f"{old.path} holds only its {old.manifest.options['quant']} weights"
        raise OptionError(f"{cause}. To change --quant, compile from the model.", field="quant")
    chosen = find_targets(targets)
    graph = restore_graph(old)
    context = limit_context(graph, options["max_context"])
    with staged(output, foreign_to_plan) as folder:
        plan = PlanWriter(folder, read_program(graph, context, KV_DTYPES[options["kv_dtype"]]), display)
        plan.write_tokenizer(old.tokenizer_files())
        plan.write_targets(chosen)
        plan.write_graph(graph)
        plan.write_manifest(old.manifest.source, options, context)
        report = old.report | {"made_by_run": False}
        if measure:
            report |= {"quality": measure(folder), "fully_measured": True}
        elif options["kv_dtype"] != old.manifest.options["kv_dtype"]:
            report["quality"] = None  # it was measured with the other cache
        write_report(folder, report)
    return output


def restore_graph(plan: Plan) -> ir.Model:
    """The quantized graph that the plan was built from, with lazy weights."""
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

    @functools.lru_cache(maxsize=1)
    def unpack(weight: WeightRecord) -> Weight:
        tensors = [np.ndarray(tensor.shape, tensor.dtype, content, tensor.offset) for tensor in weight.tensors]
        if not weight.packed:
            return Weight.of(FORMATS[weight.format], tensors[0])
        weights = layout.unpack(MatrixOperand("", FORMATS[weight.format], *weight.shape), tensors)
        shape = tensor_of(model.graph.initializers[weight.initializers[0]]).shape.numpy()
        shape = shape[::-1] if weight.transposed else shape
        return weights if shape == weight.shape else rejoin(weights, *shape)

    def read(weight: WeightRecord, part: str) -> NDArray[Any]:
        return unpack(weight).parts[part]()

    for weight in info.weights:
        for name, part in zip(weight.initializers, ("codes", "scales", "zeros"), strict=False):
            value = model.graph.initializers[name]
            dtype, shape = tensor_of(value).dtype, tuple(tensor_of(value).shape.numpy())
            read_part = functools.partial(read, weight, part)
            value.const_value = part_tensor(name, dtype, shape, read_part, transposed=weight.transposed)
    return model
