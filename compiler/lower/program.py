"""Read a canonical graph, node by node, into a list of fused operations."""

from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.frontend.onnx.fold import is_constant
from precast.compiler.lower import angles, fuse
from precast.compiler.lower.by_expert import split_origin
from precast.compiler.lower.constants import Origin
from precast.compiler.lower.context import Context, Node
from precast.compiler.lower.generic import Generic
from precast.compiler.lower.rules import RULES
from precast.runtime.errors import ModelError
from precast.targets import ops

OLDEST_OPSET = 23


@dataclass(frozen=True)
class Program:
    """A model as kernel calls, the same for every target. The last is to a kernel, and gives the logits."""

    calls: list[ops.Op]
    constants: dict[ops.Array | ops.Matrix, Origin]  # in the order that `step` takes them
    vocabulary: int

    @property
    def attentions(self) -> list[ops.Attend]:
        return [op for op in self.calls if isinstance(op, ops.Attend)]


def read_program(model: ir.Model, max_context: int, kv_dtype: str = "float16") -> Program:
    """Lower and fuse, or say which node stands in the way."""
    graph, context = model.graph, Context(max_context, kv_dtype)
    for onnx_node in graph:
        if not is_constant(onnx_node.outputs[0]):
            node = Node(onnx_node, context)
            rule = (angles.find_rule(node) or RULES.get(onnx_node.op_type)) if onnx_node.domain == "" else None
            if rule is None:
                raise node.refuse("there is no rule for that operator")
            rule(node)
            node.require_attributes_read()
    logits = next((context.activations.get(value) for value in graph.outputs if value.name == "logits"), None)
    if logits is None or len(logits.shape) != 1:
        raise ModelError("The graph has no output `logits` of shape [batch, tokens, vocabulary]. Is it a decoder?")
    program = _needed_for(logits.rows, context.ops)
    if graph.opset_imports.get("", 0) < OLDEST_OPSET or not any(isinstance(op, ops.Attend) for op in program):
        raise ModelError(f"The graph has no Attention node of opset {OLDEST_OPSET} or later. Use `precast export`.")
    embeddings = [op for op in program if isinstance(op, ops.Embed) and op.tokens == ops.TOKENS]
    if short := [op for op in embeddings if op.table.outputs < logits.rows.width]:
        raise ModelError(
            f"The graph predicts {logits.rows.width} tokens but embeds only {short[0].table.outputs}. Make them equal."
        )
    if isinstance(program[-1], Generic):
        program.append(ops.Map((context.new_rows(logits.rows.width),), logits.rows))
    for fusion in fuse.PASSES:
        program = fusion(program)
    constants = [x for x in ops.operands(tuple(program)) if isinstance(x, ops.Array | ops.Matrix)]
    origins, by_name = context.constants.origins, {x.name: x for x in context.constants.origins}
    mixtures = [op for op in program if isinstance(op, ops.Experts)]
    origins |= {op.down: split_origin(origins[by_name[op.down.name]], op.routing.width) for op in mixtures}
    return Program(program, {x: origins[x] for x in constants}, logits.rows.width)


def _needed_for(result: ops.Rows, program: list[ops.Op]) -> list[ops.Op]:
    needed: set[ops.Operand] = {result}
    kept = []
    for op in reversed(program):
        if needed.intersection(op.outputs):
            needed.update(ops.inputs(op))
            kept.append(op)
    return kept[::-1]
