"""Run a step that has adapters: before each matmul that they change, call `adapt` (`targets/gpu/adapters.py`)."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast.runtime.executor.calls import BUFFER_ALIGNMENT, CallRunner, Lengths, Placed
from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.native import Library
from precast.runtime.executor.step import Step
from precast.runtime.lora.adapter import Adapter
from precast.runtime.lora.fit import factors_by_key, module_key
from precast.runtime.lora.packing import ENTRY_SIZE, LANES, AdaptedCall, pack_adapters
from precast.runtime.plan.calls import WEIGHTS
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import LayoutInfo, TensorType

ROWS = ("num_tokens", "num_logits")  # the last matmuls see only the rows that have logits
CHECKED_ROWS = 8
TOLERANCE = 1e-3


class _Arguments(NamedTuple):
    """Those of `adapt` that follow the matmul's input."""

    adapters: Placed
    norm: Placed
    table: Placed
    codes: Placed
    scales: Placed
    shrunk: Placed
    deltas: Placed


class DeviceAdapters:
    """Holds the adapters' factors for the matmuls of a runner, whose `weights` are placed."""

    def __init__(
        self,
        plan: Plan,
        layout: LayoutInfo,
        adapters: Sequence[Adapter],
        *,
        device: Device,
        library: Library,
        runner: CallRunner,
        weights: Mapping[str, Placed],
        capacities: Lengths,
    ) -> None:
        self._adapters = adapters
        self._device = device
        self._runner = runner
        self._adapt = library.module.get_function("adapt", True)
        self._by_row = {name: Placed(device.allocate(4 * capacities[name]), (name,), "int32") for name in ROWS}
        packed = pack_adapters(plan, layout, adapters, set(runner.span.fields(WEIGHTS)))
        self._entries = packed.entries
        self._scales = packed.scales
        self._calls: dict[int, tuple[AdaptedCall, _Arguments]] = {}  # by their places among the runner's
        if not packed.calls:
            return
        linears = {x: i for i, call in enumerate(runner.span.calls) if "linear" in call.kernel for x in call.inputs}
        places = [linears[f"{WEIGHTS}.{call.tensor}"] for call in packed.calls]
        shrunk = []
        deltas = []
        for call, place in zip(packed.calls, places, strict=True):
            rows = str(runner.placed[runner.span.calls[place].inputs[0]].shape[0])
            widths = [layout.weights[number].shape[0] for number in call.matmul.matrices]
            shrunk.append(Placed(0, (rows, len(widths), call.blocks * LANES), "float32"))
            deltas.append(Placed(0, (rows, len(widths), max(widths)), "float32"))
        sizes = [max(x.type(capacities).nbytes for x in own) for own in (shrunk, deltas)]
        shrunk_address, deltas_address = map(device.allocate, sizes)
        self._deltas = device.tensor(deltas_address, TensorType((sizes[1] // 4,), "float32"))
        codes = Placed(device.hold(packed.codes), (packed.codes.size // 2,), "int32")
        scales = Placed(device.hold(packed.scales), packed.scales.shape, "float32")
        tables = _hold_each(device, [_table(call, layout, packed.entries, len(adapters)) for call in packed.calls])
        for number, (call, place) in enumerate(zip(packed.calls, places, strict=True)):
            self._calls[place] = (
                call,
                _Arguments(
                    self._by_row[str(deltas[number].shape[0])],
                    scales if call.norm is None else weights[f"{WEIGHTS}.{call.norm}"],  # it is not read then
                    tables[number],
                    codes,
                    scales,
                    shrunk[number]._replace(address=shrunk_address),
                    deltas[number]._replace(address=deltas_address),
                ),
            )

    def send(self, step: Step, lengths: Lengths, staging: Staging) -> None:
        """Queue the copy of each row's adapter. Rows that only pad the step have none."""
        adapters = [x.adapter for x in step]
        for name, counts in zip(ROWS, ([len(x.tokens) for x in step], [x.num_logits for x in step]), strict=True):
            rows = np.zeros(lengths[name], np.int32)
            rows[: sum(counts)] = np.repeat(adapters, counts)
            staging.upload(self._by_row[name].address, rows.tobytes())

    def run(self, lengths: Lengths) -> None:
        """Call every kernel of the runner's, with the adapters that were sent."""
        for place, (kernel, tensors) in enumerate(self._runner.bind(lengths)):
            if place in self._calls:
                self._adapt(
                    tensors[0], *(self._device.tensor(x.address, x.type(lengths)) for x in self._calls[place][1])
                )
                kernel(*tensors[:-1], self._deltas)
            else:
                kernel(*tensors)

    def is_right(self) -> bool:
        """Return whether `adapt` agrees with NumPy on the first matmul. It allocates, so call it while `freeing`."""
        if not self._calls:
            return True
        device = self._device
        call, arguments = next(iter(self._calls.values()))
        random = np.random.RandomState(0)
        rows = random.uniform(-1, 1, (CHECKED_ROWS, call.matmul.inputs)).astype(np.float32)
        norm = random.uniform(0.5, 1.5, call.matmul.inputs).astype(np.float32)
        adapters = np.arange(CHECKED_ROWS, dtype=np.int32) % (len(self._adapters) + 1)
        placed = [Placed(device.hold(x), x.shape, x.dtype.name) for x in (rows, adapters, norm)]
        lengths = dict.fromkeys(ROWS, CHECKED_ROWS)
        self._adapt(*(device.tensor(x.address, x.type(lengths)) for x in (*placed, *arguments[2:])))
        found = np.empty(arguments.deltas.type(lengths).shape, np.float32)
        device.download(found, arguments.deltas.address)
        device.wait()
        if call.norm is not None:
            rows = rows * norm / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + call.matmul.epsilon)
        for row, adapter, deltas in zip(rows, adapters.tolist(), found, strict=True):
            factors = factors_by_key(self._adapters[adapter - 1]) if adapter else {}
            for matrix, (module, actual) in enumerate(zip(call.matmul.modules, deltas, strict=True)):
                if module and (own := factors.get(module_key(module.name))):
                    whole = (own.a @ row * own.scales) @ own.b
                    expected = np.concatenate([whole[start:stop] for start, stop in module.runs])
                    if divisor := self._entries[call.first_entry + (adapter - 1) * len(deltas) + matrix, -1]:
                        expected /= self._scales[divisor:][: len(expected)]
                    if not np.linalg.norm(actual[: len(expected)] - expected) <= TOLERANCE * np.linalg.norm(expected):
                        return False
                elif module and actual[: module.count].any():
                    return False
        return True


def _table(call: AdaptedCall, layout: LayoutInfo, entries: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    matrices = call.matmul.matrices
    by_matrix = entries[call.first_entry :][: count * len(matrices)].reshape(count, len(matrices), -1).swapaxes(0, 1)
    epsilon = np.float32(-1 if call.norm is None else call.matmul.epsilon).view(np.int32)
    starts = [[epsilon, layout.weights[number].shape[0], *[0] * ENTRY_SIZE] for number in matrices]
    return np.hstack([np.array(starts, np.int32), by_matrix.reshape(len(matrices), -1)])


def _hold_each(device: Device, tables: Sequence[NDArray[np.int32]]) -> list[Placed]:
    padded = [np.pad(table.ravel(), (0, -table.size % (BUFFER_ALIGNMENT // 4))) for table in tables]
    addresses = accumulate((x.nbytes for x in padded), initial=device.hold(np.concatenate(padded)))
    return [Placed(address, table.shape, "int32") for table, address in zip(tables, addresses, strict=False)]
