"""Put a plan in a folder with only what running it needs."""

import shutil
from importlib import metadata, util
from pathlib import Path

from precast.compiler.plan import ray_files
from precast.compiler.plan.files import copy_plan
from precast.compiler.plan.ownership import foreign_to_plan
from precast.compiler.plan.staging import staged
from precast.runtime.errors import PlanError
from precast.runtime.executor import native
from precast.runtime.plan.folder import open_verified
from precast.runtime.system.gpus import is_cuda

REQUIREMENTS = (
    "apache-tvm-ffi",
    "httpx",
    "jinja2",
    "llguidance",
    "markdown-it-py",
    "msgspec",
    "nh3",
    "numpy",
    "platformdirs",
    "prometheus-client",
    "prompt-toolkit",
    "rich",
    "safetensors",
    "starlette",
    "tokenizers",
    "typer",
    "uvicorn",
    "webencodings",
    "xxhash",
)
CUDA_REQUIREMENT = "nvidia-cuda-runtime==13.0.*"
MAIN = "from precast.cli.main import main\n\nraise SystemExit(main())\n"
DOCKERFILE = """FROM python:3.12-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY precast precast
COPY plan plan
USER nobody
EXPOSE 8000
ENTRYPOINT ["python", "-m", "precast"]
CMD ["serve", "plan", "--host", "0.0.0.0"]
"""
CONTENTS = ("Dockerfile", "requirements.txt", "plan", "precast", *ray_files.NAMES)


def package_plan(path: Path, output: Path) -> None:
    """Write the plan at `path` as a package. An earlier package at `output` is replaced only by a whole one."""
    plan = open_verified(path)
    native.require_abi(plan)
    if path.resolve().is_relative_to(output.resolve()) or output.resolve().is_relative_to(path.resolve()):
        raise PlanError(f"{output} and {path} lie one inside the other. Choose another folder with -o.")
    cuda = any(target.needs.gpu and is_cuda(target.needs.gpu) for target in plan.manifest.targets)
    with staged(output, _foreign_to_package) as folder:
        copy_plan(
            plan,
            folder / "plan",
            plan.report,
            tokenizer_files=plan.tokenizer_files(),
            source_files=plan.manifest.source,
            link=False,
        )
        copy_runtime(folder, cuda=cuda)
        pins = [f"{name}=={metadata.version(name)}" for name in REQUIREMENTS] + ([CUDA_REQUIREMENT] if cuda else [])
        (folder / "requirements.txt").write_text("\n".join(pins) + "\n")
        (folder / "Dockerfile").write_text(DOCKERFILE)
        for name, content in ray_files.ray_files(plan).items():
            (folder / name).write_text(content)


def copy_runtime(folder: Path, *, cuda: bool) -> None:
    """Make `folder/precast` a package that runs plans, with TVM's runtime libraries and both licences in it."""
    package = folder / "precast"
    for name in ("runtime", "cli"):
        spec = util.find_spec(f"precast.{name}")
        assert spec and spec.origin
        shutil.copytree(Path(spec.origin).parent, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").write_text(f'__version__ = "{metadata.version("precast")}"\n')
    (package / "__main__.py").write_text(MAIN)
    tvm = native.runtime_folder()
    libraries = package / "runtime" / native.BUNDLED_LIBRARIES
    libraries.mkdir()
    for name in ("libtvm_runtime.so", *(["libtvm_runtime_cuda.so"] if cuda else []), "../LICENSE", "../NOTICE"):
        shutil.copy(tvm / name, libraries)
    shutil.copytree(tvm.parent / "licenses", libraries / "licenses")
    (package / "LICENSE").write_text(metadata.distribution("precast").read_text("licenses/LICENSE") or "Apache-2.0\n")


def _foreign_to_package(folder: Path) -> list[str]:
    names = [path.name for path in folder.iterdir()]
    if not (folder / "precast/runtime" / native.BUNDLED_LIBRARIES).is_dir():
        return names
    return [name for name in names if name not in CONTENTS] + foreign_to_plan(folder / "plan")
