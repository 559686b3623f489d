"""Write the files of a plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from precast.compiler.cache.entries import Entry
from precast.compiler.cache.toolchain import toolchain
from precast.compiler.graph.onnx_file import serialize
from precast.compiler.lower.emit import STEP_INPUTS, constant_tensors, emit_module
from precast.compiler.lower.program import Program
from precast.compiler.progress import Progress
from precast.compiler.source.folder import describe_file
from precast.quantize.formats import FLOAT32
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError
from precast.runtime.executor.native import TVM_ABI
from precast.runtime.plan import manifest
from precast.runtime.plan.folder import GRAPH, MANIFEST, TOKENIZER
from precast.runtime.plan.manifest import (
    Argument,
    AttentionState,
    FileInfo,
    LayoutInfo,
    Manifest,
    StoredTensor,
    TargetInfo,
    WeightRecord,
)
from precast.targets import ops
from precast.targets.interface import Layout, Target

WRITE_BYTES = 32 << 20  # Linux caches large writes in huge pages, which the kernels read faster
WEIGHTS_ELSEWHERE = "weights"  # where graph.onnx says that its weights are: a folder, so that no tool misreads them


def describe_layout(program: Program, layout: Layout) -> LayoutInfo:
    """Where each of a program's constants goes in its weights file."""
    shares = {x: 1.0 for op in program.calls if isinstance(op, ops.Linear) for x in ops.operands(op)}
    shares |= {
        x: op.top_k / op.routing.width for op in program.calls if isinstance(op, ops.MoE) for x in ops.matrices(op)
    }
    weights, end = [], 0
    for constant, origin in program.constants.items():
        tensors = []
        for kind in constant_tensors(constant, layout):
            tensors.append(StoredTensor(kind.shape, kind.dtype, end + -end % manifest.ALIGNMENT))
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
                dot_bits=format.bits if format.is_integer else None,
            )
        )
    pages = tuple(layout.page(op.cache) for op in program.attentions)
    return LayoutInfo(layout.version, f"weights/{layout.name}.bin", tuple(weights), pages)


class PlanWriter:
    """Fills a folder, and then describes it in `plan.json`."""

    def __init__(self, folder: Path, program: Program, progress: Progress) -> None:
        self._folder, self._program, self._progress = folder, program, progress
        self._layouts: dict[str, LayoutInfo] = {}
        self._targets: list[TargetInfo] = []
        for name in ("kernels", "weights", TOKENIZER):
            (folder / name).mkdir()

    def write_targets(self, targets: Sequence[Target]) -> None:
        """Each target's weights and kernels."""
        for target in targets:
            self._write_weights(target.layout)
        for target in self._progress.track("Building kernels", targets):
            self._write_kernels(target)

    def _write_weights(self, layout: Layout) -> None:
        """Read, round and pack each constant in turn, unless a target with this layout already has."""
        if layout.name in self._layouts:
            return
        info = self._layouts[layout.name] = describe_layout(self._program, layout)
        constants = list(zip(self._program.constants.items(), info.weights, strict=True))
        with (self._folder / info.file).open("wb", WRITE_BYTES) as file:
            for (constant, origin), stored in self._progress.track("Writing weights", constants):
                _require_numbers(weights := origin.read(), stored.initializers)
                arrays = layout.pack(constant, weights) if isinstance(constant, ops.MatrixOperand) else weights.arrays()
                for array, tensor in zip(arrays, stored.tensors, strict=True):
                    file.write(bytes(tensor.offset - file.tell()))
                    file.write(array.data)

    def _write_kernels(self, target: Target) -> None:
        """Build one target's library."""
        library = f"kernels/{target.name}.so"

        def build() -> bytes:
            scratch = target.build(emit_module(self._program, target), self._folder / library)
            return msgspec.msgpack.encode((scratch, (self._folder / library).read_bytes()))

        entry = Entry(
            "kernels", repr(target), target.needs, target.limits, toolchain([target.name]), repr(self._program.calls)
        )
        scratch, code = msgspec.msgpack.decode(entry.fetch(build, self._progress), type=tuple[tuple[int, ...], bytes])
        (self._folder / library).write_bytes(code)
        self._targets.append(
            TargetInfo(target.name, target.needs, library, target.entries, target.limits, target.layout.name, scratch)
        )

    def write_graph(self, model: ir.Model) -> None:
        """The graph, less the initializers that the weights files hold."""
        held = [value for origin in self._program.constants.values() for value in origin.initializers]
        (self._folder / GRAPH).write_bytes(serialize(model, WEIGHTS_ELSEWHERE, dict.fromkeys(held, 0)))

    def write_tokenizer(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            path = self._folder / TOKENIZER / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)

    def write_manifest(self, source: dict[str, FileInfo], options: dict[str, Any], max_context: int) -> None:
        """Describe all that has been written."""
        paths = sorted((path for path in self._folder.rglob("*") if path.is_file()), key=str)
        described = Manifest(
            format=manifest.FORMAT,
            tvm_abi=TVM_ABI,
            toolchain=toolchain([target.name for target in self._targets]),
            source=source,
            options=options,
            task="generate",
            inputs=STEP_INPUTS,
            outputs=(Argument("logits", "float32", ("num_logits", self._program.vocab_size)),),
            vocab_size=self._program.vocab_size,
            max_context=max_context,
            page_size=manifest.PAGE_SIZE,
            state=tuple(
                AttentionState(op.cache.dtype, op.cache.heads, op.cache.head_dim, op.window)
                for op in self._program.attentions
            ),
            targets=tuple(self._targets),
            layouts=self._layouts,
            files={str(path.relative_to(self._folder)): describe_file(path) for path in paths},
        )
        (self._folder / MANIFEST).write_bytes(described.encode())


def _require_numbers(weight: Weight, initializers: tuple[str, ...]) -> None:
    floats = [array for array in weight.arrays() if array.dtype.kind not in "iu"]
    if not all(np.isfinite(array).all() for array in floats):
        name = initializers[0] if initializers else "A constant of the graph"
        raise ModelError(f"{name} holds NaN or infinite values. Use an undamaged copy of the model.")
