"""Write a program as the Relax function `step`, over one target's kernels."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from precast.compiler.lower.generic import Generic
from precast.compiler.lower.program import Program
from precast.runtime.plan.manifest import Argument, TensorType, table_starts_name
from precast.targets import ops
from precast.targets.interface import Layout, Target

_LENGTHS = {ops.PAGE_TABLES: "num_table_entries", ops.LOGITS_INDICES: "num_logits"}  # any other has `num_tokens`


def step_inputs(program: Program) -> tuple[Argument, ...]:
    """Return the inputs of `step`, as the manifest declares them."""
    windows = sorted({window for window in program.caches.values() if window is not None})
    inputs = [*ops.STEP_INPUTS, *(ops.Indices(table_starts_name(window)) for window in windows)]
    if program.recurrent_states:
        inputs += [ops.STATE_READS, ops.STATE_WRITES]
    if program.longest_text:
        inputs += [ops.LENGTHS, ops.TOKEN_TYPES]
    return tuple(Argument(x.name, "int32", (_LENGTHS.get(x, "num_tokens"),)) for x in inputs)


def constant_tensors(constant: ops.Array | ops.MatrixOperand, layout: Layout) -> list[TensorType]:
    """Return the types of the tensors that a constant is stored as."""
    return (
        layout.matrix_tensors(constant)
        if isinstance(constant, ops.MatrixOperand)
        else [TensorType(constant.shape, "float32")]
    )


def emit_module(program: Program, target: Target) -> tvm.IRModule:
    """Return a module whose function `step` computes the logits.

    Its signature is `step(*inputs, logits, caches, weights)`, where `step_inputs` lists the inputs.
    Each operation's results are bound under their own names, by which `calls.py` finds them.
    """
    return _Emitter(program, target).emit()


class _Emitter:
    """Builds one module. It remembers the kernel of each operation, and the Relax value of each operand."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program = program
        self._target = target
        self._limits = program.limits(target.limits)
        self._builder = relax.BlockBuilder()
        self._kernels: dict[ops.Op, Any] = {}
        self._windows = program.caches
        self._rows_are_gathered = False
        lengths = {ops.Indices(x.name): str(x.shape[0]) for x in step_inputs(program)}
        sizes = {name: tirx.Var(name, "int64") for name in dict.fromkeys(lengths.values())}
        self._inputs = list(lengths)
        # The first axis of each step input.
        self._lengths: dict[ops.Operand, Any] = {x: sizes[name] for x, name in lengths.items()}
        self._tensors: dict[ops.Operand, list[Any]] = {
            x: [relax.Var(x.name, relax.TensorType((self._lengths[x],), "int32"))] for x in self._inputs
        }

    def emit(self) -> tvm.IRModule:
        self._emit_step()
        for name, kernel in self._target.entry_kernels(self._program.vocab_size).items():
            self._builder.add_func(kernel, name)
        return self._builder.finalize()

    def _emit_step(self) -> None:
        program = self._program
        layout = self._target.layout
        limits = self._limits
        builder = self._builder
        inputs = [self._tensors[x][0] for x in self._inputs]
        caches = self._state_types()
        weights = {
            x: [relax.TensorType(tensor.shape, tensor.dtype) for tensor in constant_tensors(x, layout)]
            for x in program.constants
        }
        state = [_tuple_parameter("caches", caches), _tuple_parameter("weights", weights)]
        logits = relax.Var(
            "logits", relax.TensorType((self._lengths[ops.LOGITS_INDICES], program.output_size), "float32")
        )
        attributes = {
            "num_input": len(inputs) + 2,  # the weights' shapes are not checked again at every step
            "tir_var_upper_bound": {"num_tokens": limits.max_tokens, "num_logits": limits.max_logits},
            "tir_non_negative_var": ["num_tokens", "num_logits"],
        }
        with builder.function("step", [*inputs, logits, *state], attrs=attributes, pure=False):
            self._unpack(state[0], caches)
            self._unpack(state[1], weights)
            *body, last = program.calls
            for op in body:
                self._call(op)
            scratch = [
                builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(x.shape), x.dtype, 0))
                for x in self._scratch(last)
            ]
            builder.emit(relax.Call(self._kernel(last), [*self._arguments(last), logits, *scratch]))
            builder.emit_func_output(relax.Tuple([]))

    def _state_types(self) -> dict[ops.Operand, list[Any]]:
        """Return the type of each cache and recurrent state. Each window has a pool of its own length."""
        num_pages = {window: tirx.Var("num_pages", "int64") for window in self._windows.values()}
        num_slots = tirx.Var("num_slots", "int64")
        types: dict[ops.Operand, list[Any]] = {}
        for cache, window in self._windows.items():
            page = self._target.layout.page(cache)
            types[cache] = [relax.TensorType((num_pages[window], *page.shape), page.dtype)]
        for state in self._program.recurrent_states:
            types[state] = [relax.TensorType((num_slots, *state.shape), "float32")]
        return types

    def _scratch(self, op: ops.Op) -> list[TensorType]:
        return self._target.scratch(op, self._limits.max_tokens)

    def _unpack(self, parameter: Any, types: dict[Any, list[Any]]) -> None:
        fields = iter(range(len(parameter.ty.fields)))
        for operand, own in types.items():
            self._tensors[operand] = [self._builder.emit(relax.TupleGetItem(parameter, next(fields))) for _ in own]

    def _call(self, op: ops.Op) -> None:
        self._rows_are_gathered |= isinstance(op, ops.GatherRows)
        length = self._lengths[ops.LOGITS_INDICES if self._rows_are_gathered else ops.TOKENS]
        results = [self._call_generic(op, length)] if isinstance(op, Generic) else self._call_kernel(op, length)
        for output, result in zip(op.outputs, results, strict=True):
            self._tensors[output] = [result]

    def _call_kernel(self, op: ops.Op, length: Any) -> Sequence[Any]:
        """Emit a call of the operation's kernel, and return its outputs.

        Attention writes to its cache, which Relax takes for a plain input. That is safe, as calls stay in order.
        """
        emit = self._builder.emit
        types = [relax.TensorType((length, output.width), "float32") for output in op.outputs]
        types += [relax.TensorType(kind.shape, kind.dtype) for kind in self._scratch(op)]
        if len(types) == 1:
            return [emit(relax.call_tir(self._kernel(op), self._arguments(op), types[0]), op.outputs[0].name)]
        results = emit(relax.call_tir(self._kernel(op), self._arguments(op), types))
        return [emit(relax.TupleGetItem(results, i), output.name) for i, output in enumerate(op.outputs)]

    def _kernel(self, op: ops.Op) -> Any:
        """Return the operation's kernel, which is built once for all operations that differ only in names."""
        if (shared := ops.anonymous(op)) not in self._kernels:
            kernel = self._target.kernel(shared, self._limits.max_tokens)
            self._kernels[shared] = self._builder.add_func(kernel, f"{_kernel_kind(op)}_{len(self._kernels)}")
        return self._kernels[shared]

    def _arguments(self, op: ops.Op) -> list[Any]:
        """Return a kernel's inputs. Attention finds the page tables of its cache's pool through that pool's starts."""
        inputs = ops.inputs(op)
        window = next((self._windows[x] for x in inputs if isinstance(x, ops.Cache)), None)
        starts = ops.Indices(table_starts_name(window))
        return [tensor for x in inputs for tensor in self._for_rows(starts if x == ops.TABLE_STARTS else x)]

    def _for_rows(self, operand: ops.Operand) -> list[Any]:
        """Return an operand's tensors. Once rows are gathered, a step input has an entry for each of those instead."""
        if not (self._rows_are_gathered and operand in self._inputs and operand not in _LENGTHS):
            return self._tensors[operand]
        if (gathered := ops.Indices(f"{operand.name}_gathered")) not in self._tensors:
            taken = relax.op.take(self._tensors[operand][0], self._tensors[ops.LOGITS_INDICES][0], 0, "clip")
            self._tensors[gathered] = [self._builder.emit(taken)]
        return self._tensors[gathered]

    def _call_generic(self, op: Generic, length: Any) -> Any:
        emit = self._builder.emit
        arguments = [
            emit(relax.op.reshape(self._tensors[x][0], (length if isinstance(x, ops.Rows) else 1, *shape)))
            for x, shape in zip(op.arguments, op.shapes, strict=True)
        ]
        return emit(relax.op.reshape(emit(op.build(*arguments)), (length, op.outputs[0].width)), op.outputs[0].name)


def _kernel_kind(op: ops.Op) -> str:
    """Return the start of a kernel's name. A profile finds `linear`, `attend` and `experts` by it, in any release."""
    return "experts" if isinstance(op, ops.MoE) else type(op).__name__.lower()


def _tuple_parameter(name: str, types: dict[Any, list[Any]]) -> Any:
    return relax.Var(name, relax.TupleType([kind for own in types.values() for kind in own]))
