"""A small vocabulary for writing TIR from Python.

Kernels are built rather than parsed: a Python `for` unrolls, a `with loop(...)` becomes a loop in the kernel,
and a Python function is inlined where it is called.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.interface import Layout

Expr: TypeAlias = Any
Buffer: TypeAlias = Any

ABSMAX_EPSILON = 1e-30  # added to an absolute maximum, so that its reciprocal is finite


class Arguments:
    """The parameters of the kernel being built, by operand."""

    def __init__(self, op: ops.Op, layout: Layout, scratch: Sequence[TensorType]) -> None:
        self.tokens = tirx.Var("tokens", "int64")  # the rows of every output
        self._layout = layout
        self._buffers = {operand: self._declare(operand, op) for operand in (*ops.inputs(op), *op.outputs)}
        self.scratch = [parameter(f"scratch_{i}", kind.shape, kind.dtype) for i, kind in enumerate(scratch)]

    def __getitem__(self, operand: ops.Operand) -> Buffer:
        (buffer,) = self._buffers[operand]
        return buffer

    def packed(self, matrix: ops.MatrixOperand) -> list[Buffer]:
        """Return the buffers that the layout packs `matrix` into."""
        return self._buffers[matrix]

    def _declare(self, operand: ops.Operand, op: ops.Op) -> list[Buffer]:
        name = operand.name
        own_length = tirx.Var(f"{operand.name}_length", "int64")
        match operand:
            case ops.Rows(width=width):
                shrinks = isinstance(op, ops.GatherRows) and operand == op.input
                return [parameter(name, (own_length if shrinks else self.tokens, width), "float32")]
            case ops.Array(shape=shape):
                return [parameter(name, shape, "float32")]
            case ops.MatrixOperand():
                tensors = self._layout.matrix_tensors(operand)
                return [parameter(f"{name}_{i}", tensor.shape, tensor.dtype) for i, tensor in enumerate(tensors)]
            case ops.Cache():
                page = self._layout.page(operand)
                return [parameter(name, (own_length, *page.shape), page.dtype)]
            case ops.RecurrentState(shape=shape):
                return [parameter(name, (own_length, *shape), "float32")]
        return [parameter(name, (own_length if operand == ops.PAGE_TABLES else self.tokens,), "int32")]


def build_kernel(
    op: ops.Op, layout: Layout, body: Callable[[Arguments], None], scratch: Sequence[TensorType] = ()
) -> tvm.tirx.PrimFunc:
    """Return the kernel for `op`, with the statements that `body` writes."""
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_name("kernel")
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
        body(Arguments(op, layout, scratch))
    return builder.get()


def parameter(name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
    """Declare the next parameter of the function being built."""
    return T.arg(name, T.buffer([index(extent) for extent in shape], dtype, buffer_name=name))


def index(value: Expr) -> Expr:
    """Return `value` as an int64, since an offset into a large tensor overflows 32 bits."""
    return tirx.const(value, "int64") if isinstance(value, int) else cast("int64", value)


@contextmanager
def loop(extent: Expr) -> Iterator[Expr]:
    """Count from zero up to `extent`."""
    with T.serial(index(extent)) as counter:
        yield counter


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """Run the block only if `condition` holds."""
    with T.If(condition), T.Then():
        yield


def let(value: Expr) -> Expr:
    """Compute `value` here, once."""
    return T.Bind(value)


def opaque(value: Expr) -> Expr:
    """Compute `value` once, hidden from TVM's simplifier, which takes minutes over nested divisions by variables."""
    return let(Variable(value).get())


def allocate(shape: Sequence[int], dtype: str, scope: str = "local") -> Buffer:
    """Allocate uninitialized memory: `local` to a thread, `shared` by a GPU block, or `global` to a CPU kernel."""
    # Without the annotation, TVM takes even a local scalar from its workspace pool rather than the stack.
    annotations = {"disable_lower_builtin": True} if scope != "global" else None
    return T.alloc_buffer([index(extent) for extent in shape], dtype, scope=scope, annotations=annotations)


def _indices(position: Sequence[Expr], lanes: int) -> list[Expr]:
    *outer, last = (index(i) for i in position)
    return [*outer, last if lanes == 1 else tirx.Ramp(last, index(1), lanes)]


def load(buffer: Buffer, *position: Expr, lanes: int = 1) -> Expr:
    """Load `lanes` consecutive elements."""
    return tirx.BufferLoad(buffer, _indices(position, lanes))


def store(buffer: Buffer, *position: Expr, value: Expr) -> None:
    """Write a scalar, or a vector to consecutive elements."""
    T.buffer_store(buffer, value, _indices(position, lanes_of(value)))


def lanes_of(value: Expr) -> int:
    """Return a vector's number of lanes, or 1 for a scalar."""
    return int(value.ty.dtype.lanes)


def _shaped(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def cast(dtype: str, value: Expr) -> Expr:
    """Convert each lane to `dtype`."""
    shaped = _shaped(dtype, lanes_of(value))
    return value if str(value.ty.dtype) == shaped else tirx.Cast(shaped, value)


def bitcast(dtype: str, value: Expr) -> Expr:
    """Reinterpret the bits of `value` as however many lanes of `dtype` they fill."""
    lanes = lanes_of(value) * value.ty.dtype.bits // tvm.DataType(dtype).bits
    return value if str(value.ty.dtype) == _shaped(dtype, lanes) else tirx.reinterpret(_shaped(dtype, lanes), value)


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    """Broadcast a scalar to every lane. A Python number becomes a constant of `dtype`."""
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def magnitude_bits(value: Expr) -> Expr:
    """Return the bits of absolute values, as int32.

    They order as the floats do, except that a NaN is the largest, so it cannot vanish in a maximum.
    """
    return bitcast("int32", value) & splat(0x7FFFFFFF, lanes_of(value), "int32")


def page_number(args: Arguments, token: Expr, number: Expr) -> Expr:
    """Look up page `number` of a token's sequence in the page tables."""
    return let(index(load(args[ops.PAGE_TABLES], index(load(args[ops.TABLE_STARTS], token)) + number)))


class Variable:
    """A mutable scalar or vector, which the backend keeps in a register."""

    def __init__(self, initial: Expr) -> None:
        self._buffer = allocate((1,), str(initial.ty.dtype))
        self.set(initial)

    def get(self) -> Expr:
        """Return an expression that reads the variable at the point where the expression is used."""
        return tirx.BufferLoad(self._buffer, [0])

    def set(self, value: Expr) -> None:
        """Assign `value` to the variable."""
        T.buffer_store(self._buffer, value, [0])
