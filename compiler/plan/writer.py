"""Write a lowered model as a plan: its weights, libraries, tokenizer, graph and manifest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from precast.compiler.cache.toolchain import toolchain
from precast.compiler.frontend.model import Model
from precast.compiler.graph.onnx_file import serialize
from precast.compiler.graph.pooling import read_task
from precast.compiler.lower.emit import constant_tensors, step_inputs
from precast.compiler.lower.program import Program
from precast.compiler.plan.files import write_files, write_manifest
from precast.compiler.plan.kernels import Library
from precast.compiler.plan.modules import list_matmuls
from precast.compiler.plan.restore import RestoredModel
from precast.compiler.progress import Progress
from precast.compiler.source.folder import describe_file
from precast.quantize.formats import FLOAT32
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError
from precast.runtime.executor.native import TVM_ABI
from precast.runtime.plan import modules
from precast.runtime.plan.folder import GRAPH, TOKENIZER
from precast.runtime.plan.manifest import (
    ALIGNMENT,
    FORMAT,
    PAGE_SIZE,
    Argument,
    AttentionState,
    LayoutInfo,
    Manifest,
    RecurrentState,
    StoredTensor,
    TargetInfo,
    WeightRecord,
)
from precast.targets import ops
from precast.targets.interface import Layout, Target

WRITE_BYTES = 32 << 20  # Linux caches large writes in huge pages, which the kernels read faster
WEIGHTS_ELSEWHERE = "weights"  # where graph.onnx says that its weights are: a folder, so that no tool misreads them


def describe_layout(program: Program, layout: Layout) -> LayoutInfo:
    """Return where each of a program's constants goes in the weights file."""
    shares = {x: 1.0 for op in program.calls if isinstance(op, ops.Linear | ops.HeadLinear) for x in ops.operands(op)}
    shares |= {
        x: op.top_k / op.routing.width for op in program.calls if isinstance(op, ops.MoE) for x in ops.matrices(op)
    }
    weights = []
    end = 0
    for constant, origin in program.constants.items():
        tensors = []
        for kind in constant_tensors(constant, layout):
            tensors.append(StoredTensor(kind.shape, kind.dtype, end + -end % ALIGNMENT))
            end = tensors[-1].offset + kind.nbytes
        format = constant.format if isinstance(constant, ops.MatrixOperand) else FLOAT32
        weights.append(
            WeightRecord(
                format=format.name,
                shape=(constant.outputs, constant.inputs)
                if isinstance(constant, ops.MatrixOperand)
                else constant.shape,
                packed=isinstance(constant, ops.MatrixOperand),
                streamed=constant in shares,
                tensors=tuple(tensors),
                initializers=tuple(str(value.name) for value in origin.initializers),
                transposed=origin.transposed,
                share=shares.get(constant, 1.0),
                dot_bits=(8 if format.bits == 8 else 4) if format.is_integer else None,
            )
        )
    pages = tuple(map(layout.page, program.caches))
    return LayoutInfo(layout.version, f"weights/{layout.name}.bin", tuple(weights), pages)


def pack_weights(
    folder: Path, program: Program, targets: Sequence[Target], progress: Progress
) -> dict[str, LayoutInfo]:
    """Write one weights file for each layout that the targets use, and return their descriptions by name."""
    layouts: dict[str, LayoutInfo] = {}
    for layout in (target.layout for target in targets):
        if layout.name not in layouts:
            layouts[layout.name] = describe_layout(program, layout)
            write_weights(folder, program, layout, layouts[layout.name], progress)
    return layouts


def write_plan(
    folder: Path,
    model: Model | RestoredModel,
    graph: ir.Model,
    program: Program,
    layouts: dict[str, LayoutInfo],
    libraries: Sequence[Library],
    tokenizer_files: Mapping[str, bytes],
    options: dict[str, Any],
) -> None:
    """Write the libraries, tokenizer, graph and manifest beside the weights. `program` was lowered from `graph`."""
    write_files(folder, {library.file: library.code for library in libraries})
    write_files(folder, {library.calls_file: library.calls for library in libraries})
    write_files(folder / TOKENIZER, tokenizer_files)
    write_graph(folder, graph, program)
    task, pooling = read_task(graph)
    if task == "generate":
        write_files(folder, {modules.FILE: msgspec.json.encode(list_matmuls(graph, program))})
    paths = sorted((path for path in folder.rglob("*") if path.is_file()), key=str)
    manifest = Manifest(
        format=FORMAT,
        tvm_abi=TVM_ABI,
        toolchain=toolchain([library.target.name for library in libraries]),
        source=model.source_files(),  # last, so that a file which changed while it was read is noticed
        options=options,
        task=task,
        pooling=pooling,
        inputs=step_inputs(program),
        outputs=(Argument("logits", "float32", ("num_logits", program.output_size)),),
        vocab_size=program.vocab_size,
        max_context=model.max_context,
        page_size=PAGE_SIZE,
        state=(
            *(AttentionState(x.dtype, x.heads, x.head_dim, window) for x, window in program.caches.items()),
            *(RecurrentState(x.shape, "float32") for x in program.recurrent_states),
        ),
        num_layers=program.num_layers,
        targets=tuple(describe_target(library, program) for library in libraries),
        layouts=layouts,
        files={str(path.relative_to(folder)): describe_file(path) for path in paths},
    )
    write_manifest(folder, manifest)


def write_weights(folder: Path, program: Program, layout: Layout, info: LayoutInfo, progress: Progress) -> None:
    """Read, quantize, pack and write each constant in turn, so that only one is in memory."""
    constants = list(zip(program.constants.items(), info.weights, strict=True))
    (folder / info.file).parent.mkdir(exist_ok=True)
    with (folder / info.file).open("wb", WRITE_BYTES) as file:
        for (constant, origin), record in progress.track("Writing weights", constants):
            for array, tensor in zip(_pack(constant, origin.read(), record, layout), record.tensors, strict=True):
                file.write(bytes(tensor.offset - file.tell()))
                file.write(array.data)


def _pack(
    constant: ops.Array | ops.MatrixOperand, weight: Weight, record: WeightRecord, layout: Layout
) -> list[np.ndarray]:
    _require_numbers(weight, record.initializers)
    return layout.pack(constant, weight) if isinstance(constant, ops.MatrixOperand) else weight.arrays()


def write_graph(folder: Path, graph: ir.Model, program: Program) -> None:
    """Write the graph without the initializers that the weights files hold."""
    packed = [value for origin in program.constants.values() for value in origin.initializers]
    (folder / GRAPH).write_bytes(serialize(graph, WEIGHTS_ELSEWHERE, dict.fromkeys(packed, 0)))


def describe_target(library: Library, program: Program) -> TargetInfo:
    """Return a library's entry in the manifest."""
    target = library.target
    limits = program.limits(target.limits)
    return TargetInfo(
        target.name,
        target.needs,
        library.file,
        target.entries,
        limits,
        target.layout.name,
        library.scratch,
        library.calls_file,
    )


def _require_numbers(weight: Weight, initializers: tuple[str, ...]) -> None:
    floats = [array for array in weight.arrays() if array.dtype.kind not in "iu"]
    if not all(np.isfinite(array).all() for array in floats):
        name = initializers[0] if initializers else "A constant of the graph"
        raise ModelError(f"{name} holds NaN or infinite values. Use an undamaged copy of the model.")
