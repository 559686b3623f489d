"""`plan.json`: what a plan holds and what it needs. docs/plan-format.md describes each field."""

import math
from typing import Any

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from precast.runtime.errors import PlanError
from precast.runtime.plan.migrate import migrate
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.plan.tasks import Pooling, Task
from precast.runtime.system.hardware import Needs

FORMAT = 2
PAGE_SIZE = 16
ALIGNMENT = 64  # of every tensor that a kernel is handed


class TensorType(Struct, frozen=True):
    """A shape and a NumPy element type."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class StoredTensor(TensorType, frozen=True):
    """A tensor at a byte offset in a weights file."""

    offset: int


class WeightRecord(Struct, frozen=True):
    """Where one constant of the graph lies in a weights file, and how the kernels use it."""

    format: str
    shape: tuple[int, ...]  # [outputs, inputs] for a matrix
    packed: bool  # in the layout's order, rather than stored as it is
    streamed: bool  # every step multiplies by it
    tensors: tuple[StoredTensor, ...]
    initializers: tuple[str, ...]  # of graph.onnx that it holds: the values, then any scales and zero points
    transposed: bool  # those initializers are [inputs, outputs]
    share: float  # of a streamed matrix that one token needs: less than 1 for the experts of a MoE
    dot_bits: int | None  # the width at which a CPU multiplies its codes as integers; None if it multiplies floats


class LayoutInfo(Struct, frozen=True):
    """A weights file, in the order that `step` takes its tensors, and the shape of each cache's pages."""

    version: int
    file: str
    weights: tuple[WeightRecord, ...]
    pages: tuple[TensorType, ...]

    @property
    def tensors(self) -> list[StoredTensor]:
        """Every tensor of every weight."""
        return [tensor for weight in self.weights for tensor in weight.tensors]

    @property
    def page_bytes(self) -> int:
        """The bytes of one KV page, over all layers."""
        return sum(page.nbytes for page in self.pages)

    @property
    def streamed_bytes(self) -> float:
        """The bytes of weights that one token is multiplied by."""
        return sum(x.share * tensor.nbytes for x in self.weights if x.streamed for tensor in x.tensors)


class TargetInfo(Struct, frozen=True):
    """One library of kernels: what it needs of a machine, and how it is called."""

    name: str
    needs: Needs
    library: str
    entries: tuple[str, ...]
    limits: StepLimits
    layout: str
    scratch: tuple[int, ...]  # the bytes of each buffer that the runtime allocates for `step`
    calls: str | None = None  # the file that lists `step`'s kernel calls


class Argument(Struct, frozen=True):
    """An input or output of `step`. A length that differs from step to step is a name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class AttentionState(Struct, frozen=True, tag_field="kind", tag="attention"):
    """One cache of keys and values, which one attention layer writes and any number read."""

    dtype: str
    heads: int
    head_dim: int
    window: int | None  # how many earlier keys a token sees


class RecurrentState(TensorType, frozen=True, tag_field="kind", tag="recurrent"):
    """One tensor that a recurrent layer carries from each token to the next."""


def table_starts_name(window: int | None) -> str:
    """Return the name of the input that says where each token's page table for this window starts."""
    return "table_starts" if window is None else f"table_starts_{window}"


class FileInfo(Struct, frozen=True):
    """A file's size and hash, which tell whether it has changed."""

    size: int
    xxh3: str

    @classmethod
    def of(cls, content: Any) -> "FileInfo":
        """Describe bytes, or anything else that exposes a buffer."""
        return cls(len(content), xxhash.xxh3_128_hexdigest(content))


class Manifest(Struct, frozen=True):
    """The whole of `plan.json`."""

    format: int  # of the file that it was read from
    tvm_abi: str
    toolchain: dict[str, str]
    source: dict[str, FileInfo]
    options: dict[str, Any]
    task: Task
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    state: tuple[AttentionState | RecurrentState, ...]  # what a sequence keeps between steps, the caches first
    vocab_size: int
    max_context: int
    page_size: int
    targets: tuple[TargetInfo, ...]
    layouts: dict[str, LayoutInfo]
    files: dict[str, FileInfo]
    num_layers: int | None = None  # or else each has one entry in `state`
    pooling: Pooling | None = None  # for every task but `generate`

    @property
    def output_size(self) -> int:
        """The numbers in one row of `step`'s output: the vocabulary's logits, an embedding, or the labels' logits."""
        return int(self.outputs[0].shape[1])

    @property
    def caches(self) -> list[AttentionState]:
        """The KV caches, in the order of a layout's `pages`."""
        return [state for state in self.state if isinstance(state, AttentionState)]

    @property
    def recurrent_states(self) -> list[RecurrentState]:
        return [state for state in self.state if isinstance(state, RecurrentState)]

    @property
    def windows(self) -> list[int]:
        """The sliding windows that have page tables of their own, narrowest first. In format 1, none has."""
        inputs = {x.name for x in self.inputs}
        return sorted({x.window for x in self.caches if x.window is not None and table_starts_name(x.window) in inputs})

    def encode(self) -> bytes:
        """Return the manifest as JSON in today's format, with a checksum of its own."""
        fields = {**msgspec.to_builtins(self), "format": FORMAT}
        return msgspec.json.format(msgspec.json.encode({**fields, "checksum": _checksum(fields)}), indent=1) + b"\n"

    @classmethod
    def decode(cls, text: bytes, plan: str) -> "Manifest":
        """Read a manifest of today's format or an earlier one. `plan` names the folder in errors."""
        try:
            fields = msgspec.json.decode(text, type=dict[str, Any])
            if isinstance(found := fields.get("format"), int) and found > FORMAT:
                raise PlanError(
                    f"{plan} has plan format {found}, and this Precast reads up to format {FORMAT}. "
                    "Upgrade Precast, or compile the model again with this one."
                )
            if fields.pop("checksum", None) != _checksum(fields):
                raise msgspec.DecodeError("it does not match its checksum")
            return msgspec.convert(migrate(fields), cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PlanError(f"{plan}/plan.json is damaged ({error}). Copy or compile the plan again.") from error


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(fields, order="sorted"))
