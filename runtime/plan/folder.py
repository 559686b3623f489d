"""Open a plan folder, and hand out its files only once they match the manifest."""

import logging
import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import xxhash

from precast.runtime.errors import OptionError, PlanError
from precast.runtime.plan.manifest import FileInfo, Manifest, StoredTensor, TargetInfo
from precast.runtime.plan.report import Report
from precast.runtime.plan.tasks import Task, require_task
from precast.runtime.system.memory import map_file, map_huge
from precast.runtime.system.pinning import map_pinned

MANIFEST = "plan.json"
REPORT = "report.json"
GRAPH = "graph.onnx"
TOKENIZER = "tokenizer"
READ_BYTES = 8 << 20

Content = TypeVar("Content", bound=mmap.mmap | bytes)

log = logging.getLogger("precast")


def is_plan(path: Path) -> bool:
    """Return whether a folder is a plan, even a damaged one."""
    return (path / MANIFEST).is_file() or all((path / name).exists() for name in (GRAPH, "kernels", "weights"))


class Plan:
    """An open plan. It holds every file open, so a build that replaces the folder does not disturb it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not is_plan(self.path):
            found = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise PlanError(f"{self.path} is not a plan: it {found}. Make one with `precast compile MODEL -o PLAN`.")
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        while True:
            folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._open_files(folder)
                return
            except PlanError:
                if os.path.samestat(os.fstat(folder), self.path.stat()):
                    raise
                _close_all(self._descriptors)  # the plan was replaced while it was being opened
            finally:
                os.close(folder)

    @classmethod
    def of(cls, plan: "Plan | str | os.PathLike[str]") -> "Plan":
        """Open a plan, unless it is open already."""
        return plan if isinstance(plan, Plan) else cls(plan)

    def _open_files(self, folder: int) -> None:
        self.manifest = Manifest.decode(_read_all(self._open(MANIFEST, folder)), str(self.path))
        for name in self.manifest.files:
            self._open(name, folder)
            self._size(name)
        try:
            self.report = Report.decode(_read_all(self._open(REPORT, folder)))
        except (PlanError, OSError):
            self.report = Report()  # nothing in it is needed to run

    @property
    def name(self) -> str:
        """The model's name, for display."""
        return self.report.name or self.path.resolve().name

    def require_task(self, task: Task) -> None:
        """Raise, saying what the plan is for, unless it can do this."""
        require_task(self.name, self.manifest.task, task)

    def choose_target(self, name: str | None = None) -> TargetInfo:
        """Return the target of that name, or the fastest that this machine can run."""
        built = self.manifest.targets
        wanted = [target for target in built if name in (None, target.name, target.name.partition("-")[0])]
        if not wanted:
            raise OptionError(
                f"{self.path} was built for {', '.join(target.name for target in built)}, not {name}. "
                f"Choose one of those, or add it: `precast compile {self.path} --target {name}`.",
                field="target",
            )
        for number, target in enumerate(wanted):
            if target.needs.unmet() is None:
                if not target.needs.gpu and (gpus := [other for other in wanted[:number] if other.needs.gpu]):
                    log.warning("Running %s on the CPU, as %s: %s.", self.path, target.name, _lacks(gpus))
                return target
        raise PlanError(
            f"{self.path} cannot run here: {_lacks(wanted)}. Run `precast compile {self.path} --target cpu`."
        )

    def map(self, name: str) -> mmap.mmap | bytes:
        """Return a file's checked content, for a brief use. Checking it also brings it into memory."""
        size, descriptor = self._size(name), self._descriptors[name]
        return self._checked(name, map_file(descriptor, size) if size else b"")

    def pin(self, name: str) -> mmap.mmap | bytes:
        """Return a file's checked content, which stays as it is even if the file is then overwritten."""
        size, descriptor = self._size(name), self._descriptors[name]
        return self._checked(name, map_pinned(descriptor, size) if size else b"")

    def copy_parts(self, name: str, tensors: Iterable[StoredTensor]) -> mmap.mmap:
        """Check a file, and return a copy of it that has only these tensors. The rest takes up no memory."""
        size = self._size(name)
        parts = [(x.offset, x.offset + x.nbytes) for x in tensors]
        copy = map_huge(size)
        digest = xxhash.xxh3_128()
        for offset in range(0, size, READ_BYTES):
            block = memoryview(os.pread(self._descriptors[name], READ_BYTES, offset))
            digest.update(block)
            for start, stop in ((max(start, offset), min(stop, offset + len(block))) for start, stop in parts):
                if start < stop:
                    copy[start:stop] = block[start - offset : stop - offset]
        if digest.hexdigest() != self.manifest.files[name].xxh3:
            raise self._damaged(f"{name} is not the file that it was built with")
        return copy

    def read(self, name: str) -> bytes:
        """Return a checked copy of a file's content."""
        return self._checked(name, _read_all(self._descriptors[name]))

    def read_part(self, name: str, offset: int, size: int) -> bytes:
        """Return some of a file, unchecked."""
        return os.pread(self._descriptors[name], size, offset)

    def descriptor(self, name: str) -> int:
        """Return a checked file's descriptor, which stays this plan's to close."""
        self.map(name)
        return self._descriptors[name]

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the content of the tokenizer folder, by file name."""
        names = [name for name in self.manifest.files if name.startswith(f"{TOKENIZER}/")]
        return {name.partition("/")[2]: self.read(name) for name in names}

    def _size(self, name: str) -> int:
        size = os.fstat(self._descriptors[name]).st_size
        expected = self.manifest.files[name].size
        if size != expected:
            raise self._damaged(f"{name} has {size:,} bytes where it was built with {expected:,}")
        return size

    def _checked(self, name: str, content: Content) -> Content:
        if FileInfo.of(content) != self.manifest.files[name]:
            raise self._damaged(f"{name} is not the file that it was built with")
        return content

    def _open(self, name: str, folder: int) -> int:
        try:
            self._descriptors[name] = os.open(name, os.O_RDONLY, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):
            raise self._damaged(f"{name} is missing") from None
        except PermissionError:
            raise PlanError(f"Cannot read {self.path / name}. Give this user permission to read the plan.") from None
        return self._descriptors[name]

    def _damaged(self, cause: str) -> PlanError:
        return PlanError(f"{self.path} is damaged: {cause}. Copy or compile the plan again.")


def open_verified(path: Path) -> Plan:
    """Open a plan, and check every one of its files against the manifest."""
    plan = Plan(path)
    for name in plan.manifest.files:
        plan.map(name)
    return plan


def _lacks(targets: list[TargetInfo]) -> str:
    return "; ".join(f"{target.name} {target.needs.unmet()}" for target in targets)


def _read_all(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
