"""Carry a plan to a node that lacks it. Plans and their files are known by their hashes, so none is sent twice."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import xxhash

from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import MANIFEST, REPORT, Plan, open_verified
from precast.runtime.plan.manifest import FileInfo, Manifest
from precast.runtime.system.user_cache import RECEIVED, cache_folder

PART_BYTES = 8 << 20
PARTS_AT_ONCE = 4
KEPT_BUILDS = 2  # of one folder's plan, on a node. One that is running has its files open, and does not need them kept
ABANDONED_SECONDS = 3600  # after which a plan that was never wholly received is removed


class Remote(Protocol):
    """Calls a method of an object in another process. A lost process raises `ConnectionError`."""

    def __call__(self, method: str, *arguments: Any) -> Awaitable[Any]: ...


@dataclass(frozen=True)
class Offer:
    """All that a node needs to recognize a plan."""

    path: Path  # on the front's machine, which a node may be
    manifest: bytes
    report: bytes

    @classmethod
    def of(cls, plan: Plan) -> "Offer":
        return cls(plan.path.absolute(), plan.manifest.encode(), plan.report.encode())

    @property
    def digest(self) -> str:
        """The plan's identity: the manifest has the hash of every file."""
        return xxhash.xxh3_128_hexdigest(self.manifest)


async def send_plan(plan: Plan, offer: Offer, node: Remote) -> None:
    """Give a `Receiver` the files of a plan that it lacks. The plan's folder may have been replaced since."""
    if (missing := await node("begin_plan", offer)) is None:
        return
    parts = ((name, offset) for name in missing for offset in range(0, plan.manifest.files[name].size, PART_BYTES))

    async def send_parts() -> None:
        for name, offset in parts:
            content = await asyncio.to_thread(plan.read_part, name, offset, PART_BYTES)
            await node("write_part", offer.digest, name, offset, content)

    await asyncio.gather(*(send_parts() for _ in range(PARTS_AT_ONCE)))
    await node("finish_plan", offer)


class Receiver:
    """Keeps the plans that a node is sent in its user's cache. One appears there only whole and checked."""

    def __init__(self) -> None:
        self._folder = cache_folder() / RECEIVED
        self._partial: dict[str, Path] = {}

    def find(self, offer: Offer) -> Plan:
        """Open a plan that is on this machine."""
        for path in (*self._folder.glob(f"{offer.digest}-*"), offer.path):  # one is sent if the last is damaged
            with suppress(PlanError, OSError):
                if (plan := Plan(path)).manifest.encode() == offer.manifest:
                    return plan
        raise PlanError(f"{offer.path} was replaced while it was being loaded.")

    def begin_plan(self, offer: Offer) -> list[str] | None:
        """Return the files that must be sent, or None if the plan is here and undamaged."""
        with suppress(PlanError, OSError):
            open_verified(self.find(offer).path)
            return None
        with self._storing():
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if earlier := self._partial.get(offer.digest):
                shutil.rmtree(earlier, ignore_errors=True)
            partial = self._partial[offer.digest] = Path(tempfile.mkdtemp(".partial", offer.digest, self._folder))
            (partial / MANIFEST).write_bytes(offer.manifest)
            (partial / REPORT).write_bytes(offer.report)
            files = Manifest.decode(offer.manifest, str(offer.path)).files
            present = dict(self._files({*files.values()}))
            for name, info in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                if info in present:
                    (partial / name).hardlink_to(present[info])
                else:
                    (partial / name).touch()
            return [name for name, info in files.items() if info not in present]

    def write_part(self, digest: str, name: str, offset: int, content: bytes) -> None:
        """Store some of a file."""
        with self._storing(), (self._partial[digest] / name).open("r+b") as file:
            file.seek(offset)
            file.write(content)

    def finish_plan(self, offer: Offer) -> None:
        """Check what was sent, and put it in place of the oldest builds that came from the same folder."""
        partial = self._partial.pop(offer.digest)
        origin = xxhash.xxh3_64_hexdigest(os.fsencode(offer.path))
        try:
            open_verified(partial)
        except PlanError:
            shutil.rmtree(partial, ignore_errors=True)
            raise PlanError(f"{offer.path} was overwritten while it was being sent.") from None
        with self._storing():
            for copy in self._folder.glob(f"{offer.digest}-*"):  # which is damaged, or else no better
                shutil.rmtree(copy, ignore_errors=True)
            partial.rename(self._folder / f"{offer.digest}-{origin}").touch()
            builds = sorted(self._folder.glob(f"*-{origin}"), key=_modified)
            abandoned = [x for x in self._folder.glob("*.partial") if _modified(x) < time.time() - ABANDONED_SECONDS]
            for path in builds[:-KEPT_BUILDS] + abandoned:
                shutil.rmtree(path, ignore_errors=True)

    def _files(self, wanted: set[FileInfo]) -> Iterator[tuple[FileInfo, Path]]:
        """Yield the undamaged files of earlier plans that have one of these contents."""
        for path in self._folder.glob("*-*"):
            with suppress(PlanError, OSError):
                plan = Plan(path)
                for name, info in plan.manifest.files.items():
                    if info in wanted:
                        with suppress(PlanError):
                            plan.map(name)
                            yield info, path / name

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlanError(
                f"{os.uname().nodename} cannot keep a plan in {self._folder}: {error.strerror}. "
                "Make room there, or set PRECAST_CACHE_DIR where Ray starts."
            ) from error


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:  # another replica has just removed it
        return 0
