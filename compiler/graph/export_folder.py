"""The files that `precast export` writes."""

from pathlib import Path

from precast.runtime.text import tokenizer

MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
PRODUCER = "precast"


def files_of_export(folder: Path) -> set[str]:
    """Return the names that an earlier export to this folder may have written, or none if it holds no export."""
    if not (folder / MODEL_FILE).is_file():
        return set()
    with (folder / MODEL_FILE).open("rb") as file:
        is_ours = PRODUCER.encode() in file.read(32)
    return {MODEL_FILE, DATA_FILE, *tokenizer.FILES} if is_ours else set()
