"""Compile each CPU kernel into an object file of its own, so that a build can take it from an earlier one.

The Relax module then holds only an empty function with each kernel's signature, and the linker points that function's
name at the kernel. So a plan in which one layer's format changed compiles only that layer's kernels.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
import xxhash
from tvm import tirx
from tvm.tirx.script import builder as T

from precast.runtime.executor.cpu.native_step import SYMBOL_PREFIX
from precast.targets import ops
from precast.targets.codegen import toolchain
from precast.targets.codegen.tir import build_kernel
from precast.targets.cpu.target import CpuTarget, pass_context, stamped

Fetch = Callable[[str, Callable[[], bytes]], bytes]
"""`fetch(name, make)` returns the object file of that name, and calls `make` if it has none."""

_SYMBOL = "precast.symbol"  # the attribute in which an empty function names its kernel


@dataclass(frozen=True)
class SeparateKernels(CpuTarget):
    """A CPU target for one build, which collects its kernels' object files as `step` is emitted."""

    fetch: Fetch
    _objects: dict[str, bytes] = field(default_factory=dict)

    def kernel(self, op: ops.Op, max_tokens: int) -> tirx.PrimFunc:
        symbol = self._add((op, max_tokens), lambda: stamped(CpuTarget.kernel(self, op, max_tokens)))
        return build_kernel(op, self.layout, lambda _: T.evaluate(0)).with_attr(_SYMBOL, symbol)

    def entry_kernels(self, vocab_size: int) -> dict[str, tirx.PrimFunc]:
        def emptied(name: str, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
            return kernel.with_body(tirx.Evaluate(0)).with_attr(_SYMBOL, self._add(name, lambda: kernel))

        return {name: emptied(name, kernel) for name, kernel in super().entry_kernels(vocab_size).items()}

    def link(self, module: tvm.IRModule, library: str, objects: Sequence[str | Path], scratch: Path) -> None:
        for symbol, content in self._objects.items():
            (scratch / f"{symbol}.o").write_bytes(content)
        aliases = {
            SYMBOL_PREFIX + name.name_hint: SYMBOL_PREFIX + str(function.attrs[_SYMBOL])
            for name, function in module.functions_items()
            if _SYMBOL in function.attrs
        }
        toolchain.link(library, [*objects, *(scratch / f"{symbol}.o" for symbol in self._objects)], aliases)

    def _add(self, key: Any, write: Callable[[], tirx.PrimFunc]) -> str:
        """Fetch the object file of the kernel that `key` fully describes, and return its symbol."""
        symbol = "kernel_" + xxhash.xxh3_128_hexdigest(repr((self.isa, key)).encode())

        def compile_kernel() -> bytes:
            module = tvm.IRModule({symbol: write().with_attr("global_symbol", symbol)})
            with pass_context(), tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "kernel.o"
                tirx.build(module, self.llvm_target).write_to_file(str(path))
                return path.read_bytes()

        self._objects[symbol] = self.fetch(symbol, compile_kernel)
        return symbol
