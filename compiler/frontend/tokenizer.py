"""Read a model's tokenizer, chat template and generation defaults."""

import json

from precast.compiler.source.find import GENAI_CONFIG, OLD_TOKENIZERS, Source, missing_tokenizer
from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError
from precast.runtime.text import tokenizer


def read_tokenizer_files(folder: ModelFolder) -> dict[str, bytes]:
    """The files that `Tokenizer` reads, with what older models keep elsewhere folded in."""
    if folder.gguf_file:
        from precast.compiler.frontend.gguf.tokenizer import (
            tokenizer_files,  # too slow an import for a plan that is up to date
        )

        return tokenizer_files(folder)
    if not folder.has("tokenizer.json"):
        raise missing_tokenizer(folder.path, [name for name in OLD_TOKENIZERS if folder.has(name)])
    files = {name: folder.file(name).read_bytes() for name in tokenizer.FILES if folder.has(name)}
    if "chat_template.jinja" not in files and folder.has("chat_template.json"):
        files["chat_template.jinja"] = str(folder.read_json("chat_template.json").get("chat_template", "")).encode()
    generation = folder.read_json("generation_config.json") if "generation_config.json" in files else {}
    for name in ("config.json", GENAI_CONFIG):
        if generation.get("eos_token_id") is None and folder.has(name):
            config = folder.read_json(name)
            settings = config.get("model") if name == GENAI_CONFIG else config
            generation["eos_token_id"] = settings.get("eos_token_id") if isinstance(settings, dict) else None
            files["generation_config.json"] = json.dumps(generation, indent=2).encode()
    return files


def checked_tokenizer_files(source: Source, vocabulary: int) -> dict[str, bytes]:
    """A plan that could not be opened, or could not chat, should fail now and not when it is deployed."""
    files = read_tokenizer_files(source.folder)
    loaded = tokenizer.Tokenizer(files)
    if loaded.has_chat_template:
        loaded.chat_template.check_limits()
    if loaded.num_ordinary_tokens > vocabulary:
        raise ModelError(
            f"tokenizer.json has {loaded.num_ordinary_tokens:,} tokens and the model only {vocabulary:,}. "
            "Use the model's own tokenizer."
        )
    return files
