"""Write a plan with no weights file, and the few numbers from which `random_weights.py` makes one."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx_ir as ir
import tiny
from random_weights import SAMPLES

from precast.compiler.frontend.checkpoint.checkpoint import HEAD, Checkpoint
from precast.compiler.frontend.model import read_model
from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.lower.program import read_program
from precast.compiler.options import KV_DTYPES
from precast.compiler.plan import writer
from precast.compiler.plan.kernels import generate_code
from precast.compiler.progress import Progress
from precast.compiler.quantization.weights import default_formats, quantized
from precast.compiler.source.find import local_source
from precast.quantize.rotation import BLOCK, count_blocks
from precast.quantize.rtn import quantize_rtn
from precast.quantize.weight import Weight
from precast.targets import ops

SAMPLE_SIZE = 1024  # elements of each packed tensor
SHARPNESS = (
    1.8  # of queries and keys. With less, a long context averages to nothing, and wrong attention would not show
)
OFFSET_NORMS = ("gemma", "qwen3_5")  # families whose scales are 1 + w, and so are about 2 already


class InventedCheckpoint(Checkpoint):
    """Has whatever tensors a family asks for. Its matrices are a hole in a file, and are never read."""

    def __init__(self, folder, config):
        super().__init__(folder, {}, lambda _: None)
        self.folder, self.config = folder, config
        with (folder / "hole").open("wb") as file:
            file.truncate(1 << 32)

    def __contains__(self, name):
        return name == HEAD and not self.config["tie_word_embeddings"]

    def take(self, name, shape, dtypes=()):
        if len(shape) == 2:
            self._tensors[name] = FileTensor(self.folder / "hole", 0, ir.DataType.BFLOAT16, shape)
            return self._tensors[name]
        values = tiny.random_tensor(re.sub(r"\d+\.", "", name), shape)  # the same in every layer, which compresses
        if re.search("input_layernorm|[qk]_norm", name) and not self.config["model_type"].startswith(OFFSET_NORMS):
            values *= SHARPNESS
        values.tofile(self.folder / name)
        self._tensors[name] = FileTensor(self.folder / name, 0, ir.DataType.FLOAT, shape)
        return self._tensors[name]


def write_weightless_plan(folder, model, targets, scratch):
    """`model` is a config, a --quant and a --kv-dtype. `targets` are objects, so that their settings can differ."""
    config, quant, kv_dtype = model
    source = tiny.write_checkpoint(scratch / "hollow" / folder.parent.name / folder.name, weights={})
    (source / "config.json").write_text(json.dumps(config))
    with mock.patch.object(Checkpoint, "open", lambda *_: InventedCheckpoint(source, config)):
        read = read_model(local_source(source, None), config["max_position_embeddings"])
    graph = read.copy_graph()
    quiet = Progress(visible=False)
    unmeasured = mock.patch("precast.compiler.quantization.smoothing.Entry")
    with unmeasured, quantized(read, graph, default_formats(graph, quant), quiet):
        program = read_program(graph, read.max_context, KV_DTYPES[kv_dtype])
    folder.mkdir(parents=True)
    libraries = [generate_code(program, target, folder, quiet, None) for target in targets]
    unhashed = SimpleNamespace(source_files=dict, max_context=read.max_context)
    with mock.patch.object(writer, "write_weights"), mock.patch.object(writer, "write_graph"):
        layouts = writer.pack_weights(folder, program, targets, quiet)
        options = {"quant": quant}
        writer.write_plan(folder, unhashed, graph, program, layouts, libraries, tiny.tokenizer_files(), options)
    (layout,) = layouts.values()
    samples = []
    for (constant, origin), record in zip(program.constants.items(), layout.weights, strict=True):
        if isinstance(constant, ops.MatrixOperand):
            deviation = 1 / math.sqrt(constant.inputs) if record.streamed else 1
            samples += packed_sample(targets[0].layout, constant.format, constant.inputs, deviation)
        else:
            samples += origin.read().arrays()
    np.savez(folder.with_name(folder.name + SAMPLES), *samples)


@cache
def packed_sample(layout, format, inputs, deviation):
    """Return some elements of each tensor that a random matrix is packed into."""
    random = np.random.default_rng(0)
    values = random.normal(scale=deviation, size=(32, inputs)).astype(np.float32)
    smoothing = np.ones((1, count_blocks(inputs) * BLOCK), np.float16) if format.is_rotated else None
    with ThreadPoolExecutor(1) as workers:
        is_float = not format.is_quantized
        weight = (
            Weight.of(format, values.astype(format.code_dtype))
            if is_float
            else quantize_rtn(values, format, smoothing, workers)
        )
    tensors = layout.pack(ops.MatrixOperand("sample", format, *values.shape), weight)
    return [random.choice(tensor.ravel(), min(SAMPLE_SIZE, tensor.size)) for tensor in tensors]
