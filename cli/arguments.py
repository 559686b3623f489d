"""Arguments that several commands share."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from precast.runtime.cluster.options import ClusterOptions
    from precast.runtime.engine_client import EngineOptions
    from precast.runtime.lora.adapter import Adapter

MODEL_HELP = "A hub name, a checkpoint folder, or an ONNX or GGUF file."

Plan = Annotated[str, Argument(metavar="PLAN", help="A plan's folder.")]
Quant = Annotated[
    str | None, Option(metavar="FORMAT", help="Compile a MODEL to this, as for `compile`; by default int8.")
]
Revision = Annotated[str | None, Option(metavar="NAME", help="The branch, tag or commit of a hub model.")]
Lora = Annotated[
    list[str] | None, Option(metavar="NAME=PATH", help="A peft adapter, which `model` names; may be repeated.")
]
Config = Annotated[Path | None, Option(metavar="FILE", help="By default, the nearest precast.toml.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
OutputFolder = Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")]

_engine = functools.partial(Option, rich_help_panel="Engine")
_cluster = functools.partial(Option, rich_help_panel="Cluster")


def read_lora(given: list[str] | None) -> dict[str, "Adapter"] | None:
    """Read the adapters of `--lora`. One that is given with no name takes its folder's."""
    if not given:
        return None
    from precast.runtime.errors import OptionError
    from precast.runtime.lora.adapter import read_adapters

    paths = {}
    for flag in given:
        is_named = "=" in flag and not Path(flag).is_dir()
        name, path = flag.split("=", 1) if is_named else (Path(flag).absolute().name, flag)
        if not (name.strip() and path) or name in paths:
            raise OptionError(f"Cannot use --lora {flag}. Give NAME=PATH, with a name of its own.", field="lora")
        paths[name] = path
    return read_adapters(paths)


def engine_options(
    target: Annotated[
        str | None, _engine(metavar="NAME", help="Which of the plan's targets; by default the fastest that can run.")
    ] = None,
    gpu_layers: Annotated[
        int | None, _engine(metavar="N", help="Layers on the GPU, with the rest on the CPU; by default all that fit.")
    ] = None,
    threads: Annotated[int | None, _engine(metavar="N", help="By default, the physical cores available.")] = None,
    max_context: Annotated[int | None, _engine(metavar="N", help="The most tokens in a prompt and its reply.")] = None,
    kv_cache_tokens: Annotated[int | None, _engine(metavar="N", help="Room for all running requests together.")] = None,
    no_prefix_cache: Annotated[bool, _engine("--no-prefix-cache", help="Never reuse earlier prompts' work.")] = False,
    speculate: Annotated[Literal["ngram"] | None, _engine(help="Draft tokens from the text so far.")] = None,
    draft: Annotated[str | None, _engine(metavar="PLAN", help="Draft tokens with this smaller model.")] = None,
    chat_template: Annotated[str | None, _engine(metavar="FILE", help="Use this Jinja chat template.")] = None,
) -> "EngineOptions":
    """Gather the flags of every command that runs a plan."""
    from precast.runtime.engine_client import EngineOptions

    return EngineOptions(
        target=target,
        gpu_layers=gpu_layers,
        threads=threads,
        max_context=max_context,
        kv_cache_tokens=kv_cache_tokens,
        prefix_cache=not no_prefix_cache,
        speculate=speculate,
        draft=draft,
        chat_template=chat_template,
    )


def cluster_options(
    replicas: Annotated[
        str | None, _cluster(metavar="N|MIN:MAX", help="Run this many copies, or a range that follows the load.")
    ] = None,
    stages: Annotated[int | None, _cluster(metavar="N", help="Split each copy's layers over N processes.")] = None,
    ray_address: Annotated[
        str | None, _cluster(metavar="ADDRESS", help="A Ray cluster to run on: auto, or HOST:PORT. By default, here.")
    ] = None,
) -> "ClusterOptions | None":
    """Gather the flags that spread a plan over several processes."""
    if replicas is None and stages is None and ray_address is None:
        return None
    from precast.runtime.cluster.options import ClusterOptions

    return ClusterOptions.of(replicas, stages, ray_address)
