"""Tell the files that Precast wrote, and may replace, from anything else in an output folder."""

from pathlib import Path

from precast.compiler.graph.export_folder import files_of_export
from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import GRAPH, MANIFEST, REPORT, TOKENIZER, is_plan
from precast.runtime.plan.manifest import Manifest

FOLDERS = ("kernels", "calls", "weights")


def foreign_to_plan(folder: Path) -> list[str]:
    """Return the files in a folder that are no part of a plan."""
    present = _contents(folder)
    if not is_plan(folder):
        return present
    try:
        own = set(Manifest.decode((folder / MANIFEST).read_bytes(), str(folder)).files)
    except (PlanError, OSError):  # a damaged plan is known by its folders
        if not all((folder / name).is_dir() for name in ("kernels", "weights")):
            return present
        own = {name for name in present if name.partition("/")[0] in (GRAPH, TOKENIZER, *FOLDERS)}
    return [name for name in present if name not in own | {MANIFEST, REPORT}]


def foreign_to_export(folder: Path) -> list[str]:
    """Return the files in a folder that are no part of an export."""
    own = files_of_export(folder)
    return [name for name in _contents(folder) if name not in own]


def _contents(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()]
