"""Write the `tokenizer.json` of a BERT-like model that comes with only a `vocab.txt`."""

from typing import Any

from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError
from precast.runtime.plan.json_text import format_json
from precast.runtime.text.encoding import decode_text

VOCABULARY = "vocab.txt"
CLASSES = ("BertTokenizer", "DistilBertTokenizer")
SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


def wordpiece_definition(folder: ModelFolder) -> bytes | None:
    """Return the tokenizer that transformers makes of the folder's vocabulary, or None unless that is BERT's kind."""
    if not folder.has(VOCABULARY):
        return None
    config, model = (folder.read_json(x) if folder.has(x) else {} for x in ("tokenizer_config.json", "config.json"))
    kind = config.get("tokenizer_class") or model.get("tokenizer_class")
    is_bert = str(kind).removesuffix("Fast") in CLASSES if kind else model.get("model_type") in ("bert", "distilbert")
    if not is_bert or config.get("never_split") or not config.get("do_basic_tokenize", True):
        return None
    words = decode_text(folder.file(VOCABULARY).read_bytes()).removesuffix("\n").split("\n")
    vocabulary = {word: number for number, word in enumerate(words)}
    special = {role: _content(config.get(f"{role}_token") or usual) for role, usual in SPECIAL_TOKENS.items()}
    if missing := [special[role] for role in ("unk", "cls", "sep") if special[role] not in vocabulary]:
        raise ModelError(f"{folder.path / VOCABULARY} has no {missing[0]}. Download it again.")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = sorted({(vocabulary[token], token) for token in special.values() if token in vocabulary})
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token, **flags} for number, token in added],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [special[role], vocabulary[special[role]]] for role in ("sep", "cls")},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
    return format_json(definition, indent=1)


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)
