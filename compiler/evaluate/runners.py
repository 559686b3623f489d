"""Cut a graph's stages further, so that its largest weights are never in float32 whole.

A table gives only the rows that are looked up, a very large matrix is widened a slab at a time, and an MoE an expert at
a time. ONNX Runtime runs all the other nodes as they are.
"""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir

from precast.compiler.evaluate.experts import ExpertRunner, find_block
from precast.compiler.graph.weights import WeightInitializers, find_matrix
from precast.quantize.session import InputType, Session
from precast.quantize.stages import Stage, StageRunner, State, link_stages
from precast.quantize.store import decode_weight, encode_weight

LARGE_WEIGHTS = 1 << 28  # a GiB of float32
SLAB_WEIGHTS = 1 << 22


class Runner(Protocol):
    """Holds the weights of a part of a stage."""

    def run(self, states: Sequence[State]) -> list[State]:
        """Return each sequence's state after this part."""


_Maker = Callable[..., Runner]  # takes a `Stage`, and `threads` by keyword


def cut_stage(stage: Stage, threads: int) -> list[Callable[[], Runner]]:
    """Return a function for each of the stage's parts, in order, which reads its weights and returns its runner."""
    parts: list[tuple[list[ir.Node], _Maker]] = []
    blocks = list(filter(None, map(find_block, stage.matmuls)))
    rest = []
    for node in stage.nodes:  # those that read only the stage's inputs can go first
        if not any(node in block.nodes for block in blocks) and (maker := _lone_runner(node, stage)):
            parts.append(([node], maker))
        else:
            rest.append(node)
    for block in blocks:
        if set(block.nodes).issubset(rest):
            end = rest.index(block.down) + 1
            parts.append(([node for node in rest[:end] if node not in block.nodes], StageRunner))
            parts.append(([node for node in rest if node in block.nodes], partial(ExpertRunner, block=block)))
            rest = rest[end:]
    parts = [part for part in (*parts, (rest, StageRunner)) if part[0]]
    known = {*stage.constants, *stage.inputs, *(value for node in stage.nodes for value in node.outputs)}
    stages = link_stages(
        [nodes for nodes, _ in parts],
        stage.kept,
        stage.constants.__contains__,
        lambda node: [value for value in node.inputs if value in known and value is not None],
    )
    return [partial(maker, own, threads=threads) for own, (_, maker) in zip(stages, parts, strict=True)]


def _lone_runner(node: ir.Node, stage: Stage) -> _Maker | None:
    """Return what runs a lookup of the tokens or a very large matmul, or None for any other node."""
    if node.domain or node.op_type not in ("Gather", "MatMul"):
        return None
    first, second = node.inputs
    if node.op_type == "Gather":
        by_token = second is not None and second.is_graph_input() and node.attributes.get_int("axis", 0) == 0
        table = find_matrix(first, transposed=False) if by_token else None
        return partial(_Lookup, table=table) if table else None
    matrix = find_matrix(second, transposed=True) if first in stage.inputs else None
    is_large = matrix is not None and (codes := matrix.values[0].const_value) is not None and codes.size > LARGE_WEIGHTS
    return partial(_SlabMatMul, matrix=matrix) if matrix and is_large else None


class _Lookup:
    """Runs a stage that is one `Gather` of a table's rows."""

    def __init__(self, stage: Stage, table: WeightInitializers, threads: int) -> None:
        self._stage = stage
        self._table = table.load()

    def run(self, states: Sequence[State]) -> list[State]:
        (ids,) = self._stage.inputs
        return [self._stage.keep(x, [self._table.take_outputs(x[ids][0]).dequantize()[None]]) for x in states]


class _SlabMatMul:
    """Runs a stage that is one `MatMul`, a slab of outputs at a time.

    The slabs wait in a temporary file, since an output head is needed while the plan's weights are in memory too.
    """

    def __init__(self, stage: Stage, matrix: WeightInitializers, threads: int) -> None:
        self._stage = stage
        weight = matrix.load()
        self._outputs, self._inputs = weight.shape
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        step = max(SLAB_WEIGHTS // self._inputs, 1)
        self._slabs = {Path(folder, str(i)): slice(i, i + step) for i in range(0, self._outputs, step)}
        for path, kept in self._slabs.items():
            path.write_bytes(encode_weight(weight.take_outputs(kept)))
        types: dict[str, InputType] = dict.fromkeys(("rows", "slab"), (np.dtype(np.float32), None))
        product = onnx.helper.make_node("Gemm", list(types), ["product"], transB=1)
        self._session = Session([product], types, ["product"], {"": stage.opsets[""]}, threads)

    def run(self, states: Sequence[State]) -> list[State]:
        (source,) = self._stage.inputs
        results = [np.empty((*state[source].shape[:-1], self._outputs), np.float32) for state in states]
        for path, kept in self._slabs.items():
            slab = decode_weight(path.read_bytes()).dequantize()
            for state, result in zip(states, results, strict=True):
                (product,) = self._session.run({"rows": state[source].reshape(-1, self._inputs), "slab": slab})
                result.reshape(-1, self._outputs)[:, kept] = product
        return [self._stage.keep(state, [result]) for state, result in zip(states, results, strict=True)]
