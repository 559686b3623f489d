"""Find the files that hold a checkpoint's weights."""

from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weights_entry(folder: ModelFolder) -> str | None:
    """Return the weights file or index that `config.json` names in place of the usual ones, if it does."""
    named = folder.read_json("config.json").get("transformers_weights") if folder.has("config.json") else None
    return str(named) if named else None


def find_shards(folder: ModelFolder) -> list[str]:
    """Return the files that transformers would load. Only the config and the index need to be there."""
    entry = weights_entry(folder) or next((name for name in (SINGLE, INDEX) if folder.has(name)), None)
    if entry and not entry.endswith(".index.json"):
        return [entry]
    if entry:
        files = folder.read_json(entry).get("weight_map")
        if not isinstance(files, dict):
            raise ModelError(f"{folder.path / entry} has no weight_map. Download the model again.")
        return sorted({str(name) for name in files.values()})
    if any(folder.path.glob("*-of-*.safetensors")):
        raise ModelError(f"{folder.path / INDEX} is missing. Copy it there, or download the model again.")
    raise ModelError(
        f"{folder.path} has no {SINGLE}. Precast never opens pickled weights (.bin, .pt), which can run code: "
        "if you trust them, load and save the model with transformers, which writes safetensors."
    )
