"""Read a model's tokenizer, chat template and generation defaults."""

from precast.compiler.frontend.wordpiece import wordpiece_definition
from precast.compiler.source.find import GENAI_CONFIG, OLD_TOKENIZERS, Source, missing_tokenizer
from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError
from precast.runtime.plan.json_text import format_json
from precast.runtime.text import tokenizer


def read_tokenizer_files(folder: ModelFolder) -> dict[str, bytes]:
    """Return the files that `Tokenizer` reads, with what older models keep elsewhere folded in."""
    if folder.gguf_file:
        # This import is too slow for a plan that is up to date.
        from precast.compiler.frontend.gguf.tokenizer import tokenizer_files

        return tokenizer_files(folder)
    files = {name: folder.file(name).read_bytes() for name in tokenizer.FILES if folder.has(name)}
    if "tokenizer.json" not in files:
        if not (definition := wordpiece_definition(folder)):
            raise missing_tokenizer(folder.path, [name for name in OLD_TOKENIZERS if folder.has(name)])
        files["tokenizer.json"] = definition
    if "chat_template.jinja" not in files and folder.has("chat_template.json"):
        files["chat_template.jinja"] = str(folder.read_json("chat_template.json").get("chat_template", "")).encode()
    generation = folder.read_json("generation_config.json") if "generation_config.json" in files else {}
    for name in ("config.json", GENAI_CONFIG):
        if generation.get("eos_token_id") is None and folder.has(name):
            config = folder.read_json(name)
            settings = config.get("model") if name == GENAI_CONFIG else config
            generation["eos_token_id"] = settings.get("eos_token_id") if isinstance(settings, dict) else None
            files["generation_config.json"] = format_json(generation, indent=2)
    return files


def checked_tokenizer_files(source: Source, vocab_size: int) -> dict[str, bytes]:
    """Return the tokenizer's files, or raise now if a plan with them would fail to open or to chat."""
    files = read_tokenizer_files(source.folder)
    loaded = tokenizer.Tokenizer(files)
    if loaded.has_chat_template:
        loaded.chat_template.check_limits()
    if loaded.num_ordinary_tokens > vocab_size:
        raise ModelError(
            f"tokenizer.json has {loaded.num_ordinary_tokens:,} tokens and the model only {vocab_size:,}. "
            "Use the model's own tokenizer."
        )
    return files
