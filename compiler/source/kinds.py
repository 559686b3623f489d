"""Name the part of a model that each of its files is."""

from precast.compiler.source.adapter import BASE, LORA
from precast.compiler.source.sentence_transformers import FILES
from precast.runtime.lora.config import ADAPTER_FILES
from precast.runtime.text.tokenizer import TEMPLATE_FILES

TEXT_KINDS = {
    "tokenizer.json": "tokenizer",
    "tokenizer_config.json": "tokenizer",
    "special_tokens_map.json": "tokenizer",
    "added_tokens.json": "tokenizer",
    "vocab.txt": "tokenizer",
    **dict.fromkeys(TEMPLATE_FILES, "chat template"),
    "chat_template.json": "chat template",
    "generation_config.json": "generation defaults",
}
"""The files that shape only a plan's tokenizer folder."""


def file_kind(name: str) -> str:
    """Return the part of a model that a source file is, such as "weights" or "chat template"."""
    if name in ADAPTER_FILES or name.startswith(LORA):
        return "adapter"
    if name.startswith(BASE):
        return "base model"
    return TEXT_KINDS.get(name) or ("config" if name.rpartition("/")[2] in ("config.json", *FILES) else "weights")
