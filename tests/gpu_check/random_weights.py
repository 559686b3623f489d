"""Give a weightless plan random weights, on the machine that runs it."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from precast.runtime.plan.manifest import FileInfo, Manifest

SAMPLES = ".samples.npz"  # beside the plan: each small constant, and some elements of each packed tensor
PERIOD = 1_000_003  # elements. It is a prime, so no two panels of a matrix are alike


@contextmanager
def with_weights(weightless):
    """Yield a copy of the plan, each of whose packed tensors is drawn from the elements of a real one."""
    with tempfile.TemporaryDirectory() as folder, np.load(f"{weightless}{SAMPLES}") as samples:
        plan = shutil.copytree(weightless, Path(folder) / weightless.name)
        manifest = Manifest.decode((plan / "plan.json").read_bytes(), str(plan))
        (layout,) = manifest.layouts.values()
        packed = [weight.packed for weight in layout.weights for _ in weight.tensors]
        random = np.random.default_rng(0)
        (plan / layout.file).parent.mkdir(exist_ok=True)
        with (plan / layout.file).open("wb") as file:
            for number, tensor in enumerate(layout.tensors):
                values, size = samples[f"arr_{number}"], int(np.prod(tensor.shape))
                if packed[number]:
                    values = np.resize(random.choice(values, min(size, PERIOD)), size)
                assert values.nbytes == tensor.nbytes
                file.seek(tensor.offset)
                file.write(np.ascontiguousarray(values).data)
        files = {**manifest.files, layout.file: FileInfo.of(np.memmap(plan / layout.file, np.uint8, "r"))}
        (plan / "plan.json").write_bytes(msgspec.structs.replace(manifest, files=files).encode())
        yield plan
