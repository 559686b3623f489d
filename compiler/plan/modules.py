"""List the matmuls of a program that can take adapters, from the labels in its graph."""

from collections import Counter

import onnx_ir as ir

from precast.compiler.graph.modules import read_module
from precast.compiler.graph.weights import find_matrix
from precast.compiler.lower.program import Program
from precast.runtime.plan.modules import Matmul, ModuleRows
from precast.targets import ops


def list_matmuls(graph: ir.Model, program: Program) -> list[Matmul]:
    """Return each `Linear` that has a labelled matrix. Kernels know a call by its weights, so none may be shared."""
    linears = [op for op in program.calls if isinstance(op, ops.Linear)]
    uses = Counter(matrix for op in linears for matrix in ops.matrices(op))
    linears = [op for op in linears if all(uses[matrix] == 1 for matrix in ops.matrices(op))]
    labels = _find_labels(graph)
    arrays = {
        value.name: x.shape
        for x, origin in program.constants.items()
        if isinstance(x, ops.Array)
        for value in origin.initializers
    }
    modules: dict[ops.MatrixOperand, ModuleRows] = {}
    covered: Counter[str] = Counter()
    for matrix in (matrix for op in linears for matrix in ops.matrices(op)):
        stored = program.constants[matrix].initializers
        if not (stored and (rows := labels.get(stored[0])) and rows.count == matrix.outputs):
            continue
        if rows.output_scales is None or arrays.get(rows.output_scales) == (matrix.outputs,):
            modules[matrix] = rows
            covered[rows.name] += rows.count
    modules = {matrix: rows for matrix, rows in modules.items() if covered[rows.name] == rows.outputs}
    places = {constant: number for number, constant in enumerate(program.constants)}
    return [
        Matmul(
            matrices=tuple(places[matrix] for matrix in ops.matrices(op)),
            modules=tuple(map(modules.get, ops.matrices(op))),
            inputs=op.input.width,
            norm=places[op.norm.scale] if op.norm else None,
            epsilon=op.norm.epsilon if op.norm else 0.0,
        )
        for op in linears
        if not modules.keys().isdisjoint(ops.matrices(op))
    ]


def _find_labels(graph: ir.Model) -> dict[ir.Value, ModuleRows | None]:
    """Return the label of each matrix that only one node multiplies by, under its first initializer."""
    labels: dict[ir.Value, ModuleRows | None] = {}
    for node in graph.graph:
        if node.op_type == "MatMul" and (stored := find_matrix(node.inputs[1], transposed=True)):
            labels[stored.values[0]] = None if stored.values[0] in labels else read_module(node)
    return labels
