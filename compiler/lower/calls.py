"""Read a legalized `step` back as a list of kernel calls, grouped by operation and by layer.

The list is taken from the Relax function itself, so it cannot disagree with it, and no kernel is compiled twice.
"""

from collections import Counter
from itertools import accumulate, pairwise
from typing import Any

import tvm
from tvm import relax, tirx

from precast.compiler.lower.program import Program
from precast.runtime.plan.calls import Call, CallList
from precast.runtime.plan.manifest import Argument
from precast.targets import ops
from precast.targets.codegen.passes import calls


def list_calls(program: Program, module: tvm.IRModule) -> CallList:
    """Return the calls of `module`, which `emit_module` wrote for `program` and which is now legalized."""
    step = module["step"]
    reader = _Reader(step.params)
    results = {x.name for op in program.calls[:-1] for x in op.outputs}
    last_results = {op.outputs[-1].name for op in program.calls[:-1]}
    renamed: dict[str, str] = {}
    ends = [0]
    for binding in (binding for block in step.body.blocks for binding in block.bindings):
        reader.read(binding)
        if (name := str(binding.var.name)) in results:
            renamed[reader.tensors[binding.var][0]] = name
            if name in last_results:
                ends.append(len(reader.calls))
    assert len(ends) == len(program.calls), "each operation's results are bound under their own names"

    def rename(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name) for name in names)

    listed = [Call(call.kernel, rename(call.inputs), rename(call.outputs)) for call in reader.calls]
    values = [Argument(renamed.get(x.name, x.name), x.dtype, x.shape) for x in reader.values]
    operations = [listed[start:stop] for start, stop in zip(ends, [*ends[1:], len(listed)], strict=True)]
    return CallList(tuple(values), _with_own_indices(operations, values), tuple(layer_starts(program)))


def layer_starts(program: Program) -> list[int]:
    """Return each layer's first operation: between two token mixers, the last place where the fewest features cross."""
    last_reads = {x: i for i, op in enumerate(program.calls) for x in ops.inputs(op)}
    changes: Counter[int] = Counter()
    for i, op in enumerate(program.calls):
        for x in op.outputs:
            changes[i + 1] += x.width
            changes[last_reads.get(x, i) + 1] -= x.width
    crossing = list(accumulate(changes[i] for i in range(len(program.calls))))  # before each operation
    starts = [0]
    mixers = [i for i, op in enumerate(program.calls) if ops.mixes_tokens(op)]
    for earlier, later in pairwise(mixers):
        if any(isinstance(op, ops.Linear) for op in program.calls[earlier:later]):
            starts.append(min(range(later, earlier, -1), key=crossing.__getitem__))
    return starts


class _Reader:
    """Follows `step`'s bindings. Each Relax variable stands for the names of one tensor or of a tuple's."""

    def __init__(self, parameters: list[Any]) -> None:
        self.calls: list[Call] = []
        self.values: list[Argument] = []
        self.tensors: dict[Any, list[str]] = {}
        for x in parameters:
            is_tuple = isinstance(x.ty, relax.TupleType)
            self.tensors[x] = [f"{x.name}.{i}" for i in range(len(x.ty.fields))] if is_tuple else [str(x.name)]
        self._outputs = {x.name for x in parameters if isinstance(x.ty, relax.TensorType) and x.ty.dtype != "int32"}

    def read(self, binding: Any) -> None:
        """Record one binding."""
        value = binding.value
        if isinstance(value, relax.TupleGetItem):
            self.tensors[binding.var] = [self.tensors[value.tuple_value][value.index]]
        elif isinstance(value, relax.Var):
            self.tensors[binding.var] = self.tensors[value]
        elif calls(binding, "relax.builtin.alloc_tensor"):
            self._declare(binding.var)
        elif calls(binding, "relax.call_tir"):
            kernel, arguments = value.args
            self.calls.append(Call(str(kernel.name_hint), self._names(arguments.fields), self._declare(binding.var)))
        elif isinstance(value, relax.Call):  # it writes into the caller's memory
            names = self._names(value.args)
            first = next(i for i, name in enumerate(names) if name in self._outputs)
            self.calls.append(Call(str(value.op.name_hint), names[:first], names[first:]))

    def _names(self, variables: list[Any]) -> tuple[str, ...]:
        return tuple(self.tensors[x][0] for x in variables)

    def _declare(self, variable: Any) -> tuple[str, ...]:
        first = len(self.values)
        for kind in variable.ty.fields if isinstance(variable.ty, relax.TupleType) else [variable.ty]:
            shape = tuple(str(x.name) if isinstance(x, tirx.Var) else int(x) for x in kind.shape.values)
            self.values.append(Argument(f"t{len(self.values)}", str(kind.dtype), shape))
        self.tensors[variable] = [x.name for x in self.values[first:]]
        return tuple(self.tensors[variable])


def _with_own_indices(operations: list[list[Call]], values: list[Argument]) -> tuple[tuple[Call, ...], ...]:
    """Have each operation gather the step inputs that it reads, so that only activations pass between operations."""
    indices = {x.name for x in values if x.dtype == "int32"}
    writers = {name: call for own in operations for call in own for name in call.outputs if name in indices}
    completed = []
    for own in operations:
        needed = dict.fromkeys(writers[name] for call in own for name in call.inputs if name in writers)
        completed.append((*(call for call in needed if call not in own), *own))
    return tuple(completed)
