"""Read the manifest of an earlier plan format as one of today's. No file is changed, and nothing else knows of them."""

from typing import Any


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's fields in today's format. `format` still says which one the file has."""
    fields = _from_format_1(fields) if fields.get("format") == 1 else fields
    for layout in fields.get("layouts", {}).values():
        for weight in layout["weights"]:
            # These names once meant the formats with a float16 scale for each group. A rotated one's are float32.
            if weight["format"] in ("int4", "int8") and weight["tensors"][1]["dtype"] == "float16":
                weight["format"] += "-g32"
    return fields


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Declare what format 1 left unsaid: each plan generated text on Linux, and one number was all three limits."""
    limits = dict.fromkeys(("max_tokens", "max_sequences", "max_logits"), old["max_step_tokens"])
    lengths = {
        "tokens": "num_tokens",
        "positions": "num_tokens",
        "table_starts": "num_tokens",
        "page_tables": "num_table_entries",
        "logits_indices": "num_logits",
    }
    return {
        **old,
        "task": "generate",
        "vocab_size": old["vocabulary"],
        "inputs": [{"name": name, "dtype": "int32", "shape": [length]} for name, length in lengths.items()],
        "outputs": [{"name": "logits", "dtype": "float32", "shape": ["num_logits", old["vocabulary"]]}],
        "state": [{"kind": "attention", **cache} for cache in old["caches"]],
        "layouts": {name: _layout_from_format_1(layout) for name, layout in old["layouts"].items()},
        "targets": [
            {**target, "needs": {**target["needs"], "os": "linux"}, "limits": limits} for target in old["targets"]
        ],
    }


def _layout_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    dot_bits = {"int4": 4, "int8": 8}
    return {**old, "weights": [{**x, "dot_bits": dot_bits.get(x["format"])} for x in old["weights"]]}
