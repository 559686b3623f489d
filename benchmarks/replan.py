"""How long each kind of change takes to re-plan, and whether every route ends in the bytes of a fresh build."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from precast.compiler.source.find import find_source
from precast.runtime.plan.folder import Plan


def compile_in(folder: Path, cache: Path, title: str, *options: str) -> None:
    command = [Path(sys.executable).with_name("precast"), "compile", "model", "--quant", "int4", "-o", "plan", *options]
    start = time.perf_counter()
    environment = {**os.environ, "PRECAST_CACHE_DIR": str(cache)}
    done = subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True)
    said = [line for line in done.stderr.splitlines() if "reused" in line.lower() or "up to date" in line]
    print(f"{title}: {time.perf_counter() - start:.1f} s. {' '.join(said)}", flush=True)


def change_one_tensor(path: Path) -> None:
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(next(entry for name, entry in header.items() if "up_proj" in name)["data_offsets"][0], os.SEEK_CUR)
        file.write(bytes(64))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or checkpoint folder, which is copied")
    source = find_source(parser.parse_args().model, None, vet=lambda _: None, progress=True).folder.path
    with tempfile.TemporaryDirectory() as temporary:
        first, second, cache = (Path(temporary) / name for name in ("first", "second", "cache"))
        shutil.copytree(source, first / "model")
        compile_in(first, cache, "empty cache")
        compile_in(first, cache, "nothing changed")
        change_one_tensor(next(first.glob("model/*.safetensors")))
        compile_in(first, cache, "one tensor changed")
        both = ("--target", "cpu", "--target", "cpu-portable")
        compile_in(first, cache, "a new target", *both)
        (first / "model/chat_template.jinja").write_text("{{ messages[0].content }}")
        compile_in(first, cache, "a new template", *both)
        shutil.copytree(first / "model", second / "model")
        compile_in(
            second, cache.with_name("empty"), "the same from another folder and an empty cache", *both, "--no-eval"
        )
        same = Plan(first / "plan").manifest == Plan(second / "plan").manifest  # which has every file's hash
    print("identical" if same else "DIFFERENT")
    return int(not same)


if __name__ == "__main__":
    raise SystemExit(main())
