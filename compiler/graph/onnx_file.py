"""Read and write ONNX files, a tensor at a time."""

import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from precast.compiler.graph.export_folder import DATA_FILE, MODEL_FILE
from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.progress import Progress
from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError

INLINE_BYTES = 256  # ONNX's shape inference cannot read external data, so shapes and axes must stay in the graph
DATA_ALIGNMENT = 64


def lazy_tensor(
    name: str, dtype: ir.DataType, shape: tuple[int, ...], read: Callable[[], NDArray[Any]]
) -> ir.LazyTensor:
    """Return a tensor that is read each time it is needed, and never kept."""
    return ir.LazyTensor(lambda: ir.Tensor(read(), dtype), dtype, ir.Shape(shape), name=name)


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    """Return an initializer's tensor."""
    assert value.const_value is not None
    return value.const_value


def load_onnx(folder: ModelFolder, name: str) -> ir.Model:
    """Return the model, with every external tensor checked to be there but none read."""
    path = folder.file(name)
    try:
        model = ir.from_proto(onnx.load_model(path, format="protobuf", load_external_data=False))
    except (DecodeError, ir.serde.SerdeError) as error:
        raise ModelError(f"{path} is cut short or is not ONNX ({error}). Export or copy it again.") from error
    if not (len(model.graph) and model.graph.outputs):
        raise ModelError(f"{path} holds no graph. Export or copy it again.")

    def checked(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        data = folder.file(posixpath.join(posixpath.dirname(name), tensor.location))
        stored = FileTensor(data, tensor.offset or 0, tensor.dtype, tensor.shape.numpy())
        return lazy_tensor(str(tensor.name), stored.dtype, stored.shape, stored.read)

    graphs = [
        *model.graphs(),
        *(x for function in model.functions.values() for x in (function.graph, *function.subgraphs())),
    ]
    for graph in graphs:  # a tensor may also be an attribute, or inside a branch
        for value in graph.initializers.values():
            value.const_value = checked(tensor_of(value))
        for node in graph:
            for attribute in list(node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes.add(ir.AttrTensor(attribute.name, checked(attribute.as_tensor())))
    return model


def save_onnx(model: ir.Model, folder: Path, progress: Progress) -> None:
    """Write `model.onnx` and its data."""
    places = {}
    large = [value for value in model.graph.initializers.values() if tensor_of(value).nbytes > INLINE_BYTES]
    with (folder / DATA_FILE).open("wb") as data:
        for value in progress.track("Writing ONNX", large):
            data.write(bytes(-data.tell() % DATA_ALIGNMENT))
            places[value] = data.tell()
            tensor = tensor_of(value)
            data.write(ir.Tensor(np.ascontiguousarray(tensor.numpy()), tensor.dtype).tobytes())
    (folder / MODEL_FILE).write_bytes(serialize(model, DATA_FILE, places))


def serialize(model: ir.Model, location: str, offsets: dict[ir.Value, int]) -> bytes:
    """Serialize the model, with the initializers in `offsets` referring to the file `location` for their data."""
    tensors = {value: tensor_of(value) for value in offsets}
    try:
        for value, tensor in tensors.items():
            value.const_value = ir.ExternalTensor(
                location,
                offsets[value],
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=str(value.name),
            )
        return bytes(ir.to_proto(model).SerializeToString(deterministic=True))
    finally:
        for value, tensor in tensors.items():
            value.const_value = tensor
