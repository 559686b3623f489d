"""A step's inputs in a GPU's memory."""

import numpy as np

from precast.runtime.executor.calls import Lengths, Placed
from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.gpu.page_tables import PageTables
from precast.runtime.executor.interface import StepInputs
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.manifest import Manifest
from precast.runtime.plan.step_limits import StepLimits

TABLE_STAGING_BYTES = 1 << 20  # a step that changes more of the page tables waits for the device in between


class DeviceInputs:
    """Sends the inputs that have an entry for each token in one copy. The page tables stay on the device."""

    def __init__(self, device: Device, manifest: Manifest, limits: StepLimits) -> None:
        self._inputs = inputs = StepInputs(manifest, limits)
        self.capacities = inputs.capacities
        self._block = inputs.used_memory({"page_tables": 0}) if manifest.state else inputs.memory
        self._address = device.allocate(self._block.nbytes)
        self.staging_bytes = self._block.nbytes  # enough for any one copy, and for all of a usual step's
        self.placed = {
            x.name: Placed(self._address + inputs.byte_offsets[x.name], x.shape, x.dtype) for x in manifest.inputs
        }
        self._tables = PageTables(device, manifest, limits.max_sequences) if manifest.state else None
        if self._tables:
            self.placed["page_tables"] = Placed(self._tables.address, (self._tables.size,), "int32")
            self.staging_bytes += max(TABLE_STAGING_BYTES, 4 * self._tables.width)
        self._padding = Segment(0, [0], (), 1)

    def set_padding(self, size: CacheSize) -> None:
        """Have the segments that fill a step up to a graph's size write only the spare entry of each pool."""
        self._padding = self._padding._replace(state_writes={1: size.slots + 1})
        if self._tables:
            self._tables.set_padding(size)

    def send(self, step: Step, padded_size: int, staging: Staging) -> Lengths:
        """Queue the copies for a step, with one-token segments after it up to `padded_size`. Return its lengths."""
        arrays = self._inputs.arrays
        num_padding = max(padded_size - sum(len(segment.tokens) for segment in step), 0)
        segments = [segment._replace(page_table=(), window_tables=()) for segment in step]
        segments += [self._padding] * num_padding
        used = self._inputs.fill(segments)
        if self._tables:
            counts = [len(segment.tokens) for segment in segments]
            for name, starts in self._tables.place(step, num_padding, staging).items():
                arrays[name][: used[name]] = np.repeat(starts, counts)
        if not used["logits_indices"]:  # a grid cannot be empty
            arrays["logits_indices"][0] = 0
            used["logits_indices"] = 1
        staging.upload(self._address, self._block.view(np.uint8).data)
        return self._inputs.named_lengths(used)
