"""The token mixers that keep a state of fixed size: a short convolution, Gated DeltaNet and Mamba-2."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.builder import GraphBuilder
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.layer import Scope
from precast.quantize.recurrent import CAUSAL_CONV, GATED_DELTA_RULE, SELECTIVE_SCAN

LINEAR = "linear_attention"  # what transformers calls a layer with a scan, in `layer_types`


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """LFM2's mixer, which computes `out_proj(C * conv(B * x))` from the three parts of one projection."""

    taps: int
    bias: bool = False

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.conv"
        size = scope.model.hidden_size
        sizes = dict.fromkeys(("B", "C", "x"), size)
        input_gate, output_gate, x = graph.fused_linear(f"{name}.in_proj", x, size, sizes, bias=self.bias)
        x = graph.op(f"{name}.gated_input", "Mul", input_gate, x)
        x = _convolve(graph, scope, f"{name}.conv", x, size, self.taps, bias=self.bias)
        x = graph.op(f"{name}.gated", "Mul", output_gate, x)
        return graph.linear(f"{name}.out_proj", x, size, size, bias=self.bias)


@dataclass(frozen=True, kw_only=True)
class _ScanBlock:
    """A convolution, and then a recurrence in which each head has a state of [key_dim, value_dim]."""

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled_heads: bool = False  # neighbouring heads take the key heads in turn, rather than share one
    stores_log_rate: bool = True  # the checkpoint has A_log, rather than A = -exp(A_log)

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def packed_size(self) -> int:
        """The features of a token's queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_dim + self.value_size

    def _scan(
        self, graph: GraphBuilder, scope: Scope, name: str, function: str, inputs: list[ir.Value], scale: NDArray[Any]
    ) -> ir.Value:
        """Call a scan's function, given the inputs that come before `dt_bias`."""
        if self.stores_log_rate:
            rate = -np.exp(_floats(graph, f"{name}.A_log", self.num_heads))
        else:
            rate = _floats(graph, f"{name}.A", self.num_heads)
        constants = [
            graph.vector(f"{name}.dt_bias", self.num_heads),
            graph.constant(f"{name}.A", rate),
            graph.constant(f"{name}.norm.weight", scale),
        ]
        sharing = self.num_heads // self.num_key_heads
        heads = range(self.num_heads)
        return graph.recurrent(
            name,
            function,
            [*inputs, *constants],
            f"{scope.index}.recurrent",
            (self.num_heads, self.key_dim, self.value_dim),
            key_heads=[head % self.num_key_heads if self.tiled_heads else head // sharing for head in heads],
            epsilon=scope.model.norm_eps,
        )


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_ScanBlock):
    """The linear attention of Qwen3.5 and Qwen3-Next."""

    fused_qkvz: bool = False  # one module holds each key head's query, key, values and gates in turn
    fused_ba: bool = False  # one module holds each key head's b and a in turn

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.linear_attn"
        packed, gate, beta, dt = self._project(graph, f"{name}.in_proj", x, scope.model.hidden_size)
        packed = _convolve(graph, scope, f"{name}.conv1d", packed, self.packed_size, self.taps, bias=False)
        packed = scope.model.activate(graph, f"{name}.act", packed)
        scale = np.tile(_floats(graph, f"{name}.norm.weight", self.value_dim), (self.num_heads, 1))
        mixed = self._scan(graph, scope, name, GATED_DELTA_RULE, [packed, gate, dt, beta], scale)
        return graph.linear(f"{name}.out_proj", mixed, self.value_size, scope.model.hidden_size)

    def _project(self, graph: GraphBuilder, name: str, x: ir.Value, hidden_size: int) -> list[ir.Value]:
        """Return the packed queries, keys and values, and then z, b and a."""
        sharing = self.num_heads // self.num_key_heads

        def apart(**sizes: int) -> list[ir.Value]:
            return [graph.linear(f"{name}_{part}", x, hidden_size, size) for part, size in sizes.items()]

        if self.fused_qkvz:
            *qkv, z = self._rows_by_key_head(self.key_dim, self.key_dim, *[sharing * self.value_dim] * 2)
            rows = {"qkv": np.concatenate(qkv), "z": z}
            wide = graph.split_linear(f"{name}_qkvz", x, hidden_size, rows, bias=False)
        else:
            wide = apart(qkv=self.packed_size, z=self.value_size)
        if not self.fused_ba:
            return wide + apart(b=self.num_heads, a=self.num_heads)
        rows = dict(zip("ba", self._rows_by_key_head(sharing, sharing), strict=True))
        return wide + graph.split_linear(f"{name}_ba", x, hidden_size, rows, bias=False)

    def _rows_by_key_head(self, *sizes: int) -> list[NDArray[Any]]:
        """Return the rows of each part of a matrix in which every key head has parts of these sizes."""
        rows = np.arange(self.num_key_heads * sum(sizes)).reshape(self.num_key_heads, -1)
        return [part.ravel() for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]


@dataclass(frozen=True, kw_only=True)
class Mamba2(_ScanBlock):
    """Mamba-2's mixer. Its groups are the key heads, and its `d_state` is `key_dim`."""

    conv_bias: bool
    projection_bias: bool

    def export(self, graph: GraphBuilder, scope: Scope, x: ir.Value) -> ir.Value:
        """Add the block, and return its result."""
        name = f"{scope.name}.mamba"
        hidden_size = scope.model.hidden_size
        sizes = {"z": self.value_size, "xBC": self.packed_size, "dt": self.num_heads}
        gate, packed, dt = graph.fused_linear(f"{name}.in_proj", x, hidden_size, sizes, bias=self.projection_bias)
        packed = _convolve(graph, scope, f"{name}.conv1d", packed, self.packed_size, self.taps, bias=self.conv_bias)
        packed = scope.model.activate(graph, f"{name}.act", packed)
        skip = graph.vector(f"{name}.D", self.num_heads)
        scale = _floats(graph, f"{name}.norm.weight", self.value_size).reshape(self.num_key_heads, -1)
        mixed = self._scan(graph, scope, name, SELECTIVE_SCAN, [packed, gate, dt, skip], scale)
        return graph.linear(f"{name}.out_proj", mixed, self.value_size, hidden_size, bias=self.projection_bias)


def read_taps(config: Config, field: str, default: int) -> int:
    """Return the number of tokens that a convolution sees."""
    if (taps := config.get(field, default)) < 2:
        raise config.unsupported(field, "a convolution should see at least 2 tokens")
    return taps


def read_recurrent_layers(
    config: Config, recurrent: tuple[str, ...], attention: tuple[str, ...]
) -> frozenset[int] | None:
    """Return the layers that `layer_types` gives one of the `recurrent` names, or None if there is no such field."""
    if (kinds := config.optional("layer_types", list)) is None:
        return None
    count = config.require("num_hidden_layers", int)
    if len(kinds) != count or any(kind not in (*recurrent, *attention) for kind in kinds):
        raise config.unsupported(
            "layer_types", f"each of the {count} layers should be {recurrent[0]} or {attention[0]}"
        )
    return frozenset(layer for layer, kind in enumerate(kinds) if kind in recurrent)


def _convolve(
    graph: GraphBuilder, scope: Scope, module: str, x: ir.Value, channels: int, taps: int, *, bias: bool
) -> ir.Value:
    """Apply one of the checkpoint's depthwise `torch.nn.Conv1d` modules, causally."""
    weight = _floats(graph, f"{module}.weight", channels, 1, taps)[:, 0].T
    biases = _floats(graph, f"{module}.bias", channels) if bias else np.zeros(channels, np.float32)
    inputs = [x, graph.constant(f"{module}.weight", weight.copy()), graph.constant(f"{module}.bias", biases)]
    return graph.recurrent(module, CAUSAL_CONV, inputs, f"{scope.index}.conv", (taps - 1, channels), channels=channels)


def _floats(graph: GraphBuilder, name: str, *shape: int) -> NDArray[np.float32]:
    return graph.checkpoint.take(name, shape).read().astype(np.float32)
