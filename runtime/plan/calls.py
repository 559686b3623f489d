"""A target's `step` as a list of kernel calls, which lets any part of it be run by itself.

An argument is one of `step`'s own (`tokens`, `logits`), a field of one of its tuples (`caches.3`, `weights.17`), or a
value that one call writes and later ones read. An operation's result has the same name on every target.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from precast.runtime.errors import OptionError, PlanError
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import Argument, LayoutInfo, StoredTensor, TargetInfo

STATE, WEIGHTS = "caches", "weights"  # the tuples of `step`


class Call(Struct, frozen=True, array_like=True):
    """One call of a library's function, which takes the inputs and then the outputs, scratch included."""

    kernel: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.inputs + self.outputs


@dataclass(frozen=True)
class Span:
    """Consecutive calls, and the values that cross their two ends."""

    calls: Sequence[Call]
    values: dict[str, Argument]  # all that the calls read or write, and those that only pass by
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def fields(self, name: str) -> list[int]:
        """Return the places in the tuple `STATE` or `WEIGHTS` of the tensors that the calls use."""
        parts = (x.partition(".") for call in self.calls for x in call.inputs)
        return sorted({int(number) for owner, _, number in parts if owner == name})

    def weights(self, layout: LayoutInfo) -> dict[int, StoredTensor]:
        """Return the tensors of the weights file that the calls use, by their places in `WEIGHTS`."""
        tensors = layout.tensors
        return {number: tensors[number] for number in self.fields(WEIGHTS)}


class CallList(Struct, frozen=True):
    """Every call of a step, in order."""

    values: tuple[Argument, ...]
    operations: tuple[tuple[Call, ...], ...]  # the calls of each of the program's operations
    layers: tuple[int, ...]  # each layer's first operation. The first has the embedding, and the last the head

    @classmethod
    def of(cls, plan: Plan, target: TargetInfo) -> "CallList":
        """Read a target's calls, or raise if its plan is too old to have them."""
        if target.calls is None:
            raise PlanError(f"{plan.path} is from an earlier Precast. Lower it again: `precast compile {plan.path}`.")
        return msgspec.json.decode(plan.read(target.calls), type=cls)

    @property
    def cuts(self) -> list[int]:
        """The layers before which the step can be cut, since no state is used on both sides."""
        ends = (*self.layers[1:], len(self.operations))
        users: dict[str, list[int]] = {}
        for layer, (start, stop) in enumerate(zip(self.layers, ends, strict=True)):
            for name in (x for call in self._calls(start, stop) for x in call.inputs if x.startswith(f"{STATE}.")):
                users.setdefault(name, []).append(layer)
        return [cut for cut in range(1, len(self.layers)) if not any(x[0] < cut <= x[-1] for x in users.values())]

    def require_cut(self, count: int, field: str | None = None) -> None:
        """Raise unless the first `count` layers can run apart from the others."""
        allowed = [0, *self.cuts, len(self.layers)]
        if count not in allowed:
            nearest = " or ".join(map(str, sorted(sorted(allowed, key=lambda other: abs(other - count))[:2])))
            cause = "a later layer shares a KV cache with them" if 0 < count < allowed[-1] else "there is no such place"
            raise OptionError(f"The model cannot be cut after {count} layers: {cause}. Choose {nearest}.", field=field)

    def span(self, layers: range) -> Span:
        """Return the calls of some layers, or raise if that would separate layers which share state."""
        self.require_cut(layers.start)
        self.require_cut(layers.stop)
        starts = (*self.layers, len(self.operations))
        start = starts[layers.start]
        stop = starts[layers.stop]
        crossing = (self._read_first(self._calls(cut)) for cut in (start, stop))
        return self._span(self._calls(start, stop), *crossing)

    def select(self, operations: Sequence[int], outputs: tuple[str, ...]) -> Span:
        """Return the calls of some operations, of whose results `outputs` are wanted."""
        calls = [call for number in operations for call in self.operations[number]]
        return self._span(calls, self._read_first(calls), outputs)

    def _span(self, calls: Sequence[Call], inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Span:
        used = {*inputs, *(name for call in calls for name in call.outputs)}
        values = {x.name: x for x in self.values if x.name in used}
        return Span(calls, values, inputs, tuple(name for name in outputs if name in values))

    def _calls(self, start: int, stop: int | None = None) -> list[Call]:
        return [call for calls in self.operations[start:stop] for call in calls]

    def _read_first(self, calls: Sequence[Call]) -> tuple[str, ...]:
        """Return the values that these calls read before any of them has written them."""
        unwritten = {x.name for x in self.values}
        found: dict[str, None] = {}
        for call in calls:
            found |= dict.fromkeys(name for name in call.inputs if name in unwritten)
            unwritten.difference_update(call.outputs)
        return tuple(found)
