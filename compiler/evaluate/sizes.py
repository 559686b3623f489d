"""Work out the size of a weights file for any mix of formats, without reading a weight."""

from dataclasses import replace

import onnx_ir as ir

from precast.compiler.lower.emit import constant_tensors
from precast.compiler.lower.program import Program
from precast.quantize.formats import FLOAT32
from precast.quantize.graph import WeightSite, find_weights
from precast.quantize.mixed_precision import CHOICES, Choice, WeightSizes
from precast.runtime.plan.manifest import ALIGNMENT
from precast.targets import ops
from precast.targets.interface import Layout
from precast.targets.layout.tiling import round_up


def weight_sizes(graph: ir.Graph, program: Program, layout: Layout) -> WeightSizes:
    """Return the sizes for `program`, which was lowered from a graph that is not yet quantized."""

    def size(constant: ops.Array | ops.MatrixOperand) -> int:
        return sum(round_up(tensor.nbytes, ALIGNMENT) for tensor in constant_tensors(constant, layout))

    sites = {site.initializer: site for site in find_weights(graph)}
    by_weight = {site.name: dict.fromkeys(CHOICES, 0) for site in sites.values()}
    fixed = 0
    for constant, origin in program.constants.items():
        site = sites.get(origin.initializers[0]) if origin.initializers else None
        if site and isinstance(constant, ops.MatrixOperand):
            for choice in CHOICES:
                by_weight[site.name][choice] += size(_in_format(constant, site, choice))
        else:
            fixed += size(constant)
    return WeightSizes(by_weight, fixed)


def _in_format(matrix: ops.MatrixOperand, site: WeightSite, choice: Choice) -> ops.MatrixOperand:
    """Return the operand that lowering would make. It widens experts' down projections that no `MoE` took."""
    if choice is None:
        return matrix
    if matrix.inputs * site.segments != site.shape[1]:
        return replace(matrix, format=FLOAT32)
    return replace(matrix, format=choice, experts=site.segments)
