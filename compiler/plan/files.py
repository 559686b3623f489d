"""Put a plan's files in a folder. Every way of making a plan does it through these, and they load no compiler."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from precast.runtime.plan.folder import MANIFEST, REPORT, TOKENIZER, Plan
from precast.runtime.plan.manifest import FileInfo, Manifest
from precast.runtime.plan.report import Report


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write each file at its relative path."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write `plan.json`, which makes the folder a plan."""
    (folder / MANIFEST).write_bytes(manifest.encode())


def write_report(folder: Path, report: Report) -> None:
    """Write `report.json`."""
    (folder / REPORT).write_bytes(report.encode())


def copy_plan(
    plan: Plan,
    folder: Path,
    report: Report,
    *,
    tokenizer_files: Mapping[str, bytes],
    source_files: Mapping[str, FileInfo],
    link: bool,
) -> None:
    """Write a plan with the graph, weights and kernels of `plan`. With `link`, those are hard links if they can be."""
    files = {name: info for name, info in plan.manifest.files.items() if not name.startswith(f"{TOKENIZER}/")}
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not (link and _link(plan, name, folder / name)):
            (folder / name).write_bytes(plan.map(name))
    write_files(folder / TOKENIZER, tokenizer_files)
    files |= {f"{TOKENIZER}/{name}": FileInfo.of(content) for name, content in tokenizer_files.items()}
    source = dict(sorted(source_files.items()))
    write_manifest(folder, msgspec.structs.replace(plan.manifest, source=source, files=dict(sorted(files.items()))))
    write_report(folder, report)


def _link(plan: Plan, name: str, destination: Path) -> bool:
    """Try to link the open file, which is the one that was checked even if another build has replaced the plan."""
    descriptor = plan.descriptor(name)
    try:
        # With `src_dir_fd`, which an absolute path ignores, Python links what the path leads to.
        os.link(f"/proc/self/fd/{descriptor}", destination, src_dir_fd=descriptor)
    except OSError:
        return False
    return True
