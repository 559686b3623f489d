"""Lower a canonical graph, node by node, to a list of fused operations."""

from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from precast.compiler.lower import angles, fuse, head_matmul, pooling, sigmoid_routing, sinks
from precast.compiler.lower.by_expert import split_origin, widen_unsplit
from precast.compiler.lower.constants import Origin
from precast.compiler.lower.context import Context, Node
from precast.compiler.lower.listing import format_ops
from precast.compiler.lower.recurrent import FUNCTION_RULES
from precast.compiler.lower.rules import RULES
from precast.quantize.constants import is_constant
from precast.quantize.pooling import find_result
from precast.quantize.recurrent import is_recurrent
from precast.runtime.errors import ModelError
from precast.runtime.plan.step_limits import StepLimits
from precast.targets import ops
from precast.targets.interface import Dump

OLDEST_OPSET = 23

PASSES = (
    fuse.remove_dead_ops,
    fuse.end_with_kernel,
    fuse.gather_logits_rows,
    fuse.inline_elementwise,
    fuse.fuse_convolution_epilogues,
    fuse.fuse_epilogues,
    fuse.fuse_moe,
    fuse.merge_matmuls,
    fuse.fuse_norms,
    fuse.fuse_rope,
)
"""Every pass over the operations, in order. The Relax passes that follow are listed in `targets/codegen/passes.py`."""


@dataclass(frozen=True)
class Program:
    """A model as kernel calls, the same for every target. The last call is not `Generic`, and gives the logits."""

    calls: list[ops.Op]
    constants: dict[ops.Array | ops.MatrixOperand, Origin]  # in the order that `step` takes them
    vocab_size: int
    longest_text: int = 0  # that one step must hold, if the program keeps no state and so takes whole texts

    @property
    def output_size(self) -> int:
        return self.calls[-1].outputs[0].width

    def limits(self, usual: StepLimits) -> StepLimits:
        """Return a target's limits on a step, with room for the longest text."""
        return StepLimits(max(usual.max_tokens, self.longest_text), usual.max_sequences, usual.max_logits)

    @property
    def attentions(self) -> list[ops.Attend]:
        return [op for op in self.calls if isinstance(op, ops.Attend)]

    @property
    def caches(self) -> dict[ops.Cache, int | None]:
        """Each cache, in the order that `step` takes them, with the widest window of the operations that read it."""
        windows: dict[ops.Cache, list[int | None]] = {}
        for op in self.calls:
            for cache in (x for x in ops.operands(op) if isinstance(x, ops.Cache)):
                windows.setdefault(cache, []).append(op.window if isinstance(op, ops.Attend) else None)
        return {cache: None if None in own else max(x or 0 for x in own) for cache, own in windows.items()}

    @property
    def recurrent_states(self) -> list[ops.RecurrentState]:
        """Each recurrent state, in the order that `step` takes them after the caches."""
        return [x for x in ops.operands(tuple(self.calls)) if isinstance(x, ops.RecurrentState)]

    @property
    def num_layers(self) -> int:
        """The number of token mixers. One may be several stateful operations, but has no matmul between them."""
        kinds = (ops.mixes_tokens(op) for op in self.calls if ops.mixes_tokens(op) or isinstance(op, ops.Linear))
        return sum(mixes for mixes, _ in groupby(kinds))


def read_program(model: ir.Model, max_context: int, kv_dtype: str = "float16", dump: Dump | None = None) -> Program:
    """Lower a graph and run `PASSES`, or raise a `ModelError` that names the node that stands in the way.

    `dump` is given the operations as text, first as lowered and then after each pass.
    """
    context = _lower_nodes(model.graph, max_context, kv_dtype)
    logits = _find_logits(model.graph, context)
    last = next(i for i, op in enumerate(context.ops) if logits in op.outputs)
    calls = context.ops[: last + 1]
    if pools := any(isinstance(op, ops.Pool) for op in fuse.remove_dead_ops(calls)):
        pooling.check_pooled(fuse.remove_dead_ops(calls))
    if dump:
        dump("lowered", format_ops(calls))
    for rewrite in PASSES:
        calls = rewrite(calls)
        if dump:
            dump(rewrite.__name__, format_ops(calls))
    calls = widen_unsplit(calls, context.constants.origins)
    if pools:
        rows = [op.table.outputs for op in calls if isinstance(op, ops.Embed) and op.tokens == ops.TOKENS]
        longest_text = 0 if any(map(ops.is_stateful, calls)) else max_context
        return Program(calls, _find_origins(calls, context), min(rows), longest_text)
    _check_decoder(model.graph, calls, logits.width)
    return Program(calls, _find_origins(calls, context), logits.width)


def _lower_nodes(graph: ir.Graph, max_context: int, kv_dtype: str) -> Context:
    context = Context(max_context, kv_dtype)
    matched = sigmoid_routing.find_rules(graph) | sinks.find_rules(graph) | head_matmul.find_rules(graph)
    matched |= pooling.find_rules(graph)
    for onnx_node in graph:
        if not is_constant(onnx_node.outputs[0]):
            node = Node(onnx_node, context)
            rule = (angles.find_rule(node) or RULES.get(onnx_node.op_type)) if onnx_node.domain == "" else None
            if is_recurrent(onnx_node):
                rule = FUNCTION_RULES[onnx_node.op_type]
            if (rule := matched.get(onnx_node, rule)) is None:
                raise node.refuse("there is no rule for that operator")
            rule(node)
            node.require_attributes_read()
    return context


def _find_logits(graph: ir.Graph, context: Context) -> ops.Rows:
    logits = context.activations.get(result) if (result := find_result(graph)) else None
    if logits is None or len(logits.shape) != 1:
        raise ModelError("The graph has no output `logits` of shape [batch, tokens, vocab_size]. Is it a decoder?")
    return logits.rows


def _check_decoder(graph: ir.Graph, calls: list[ops.Op], vocab_size: int) -> None:
    if graph.opset_imports.get("", 0) < OLDEST_OPSET or not any(map(ops.is_stateful, calls)):
        raise ModelError(f"The graph has no Attention node of opset {OLDEST_OPSET} or later. Use `precast export`.")
    embeddings = [op for op in calls if isinstance(op, ops.Embed) and op.tokens == ops.TOKENS]
    if short := [op for op in embeddings if op.table.outputs < vocab_size]:
        raise ModelError(
            f"The graph predicts {vocab_size} tokens but embeds only {short[0].table.outputs}. Make them equal."
        )


def _find_origins(calls: list[ops.Op], context: Context) -> dict[ops.Array | ops.MatrixOperand, Origin]:
    """Return how to read each constant that `calls` use. An MoE's down matrix is read expert by expert."""
    origins = dict(context.constants.origins)
    by_name = {constant.name: origin for constant, origin in origins.items()}
    for op in calls:
        if isinstance(op, ops.MoE):
            origins[op.down] = split_origin(by_name[op.down.name], op.routing.width)
    return {x: origins[x] for x in ops.operands(tuple(calls)) if isinstance(x, ops.Array | ops.MatrixOperand)}
