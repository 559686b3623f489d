"""A model's tokenizer, chat template and generation defaults, from the files that Hugging Face models ship."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from precast.runtime.errors import ModelError, OptionError
from precast.runtime.params import MODEL_DEFAULTS, SamplingParams
from precast.runtime.text.backend import Backend, Encoded, LiteralBackend
from precast.runtime.text.markers import MARKERS

if TYPE_CHECKING:
    from precast.runtime.text.chat import ChatTemplate
    from precast.runtime.text.guard import Guard

TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
"""The templates that transformers chooses between, with their names. It uses others only when asked for by name."""

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
    "generation_config.json",
)
DEFAULT_TOP_K = 50  # what transformers applies to a model that asks for sampling and names no top_k
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

Message = Mapping[str, Any]


def is_conversation(prompt: object) -> bool:
    """Return whether a prompt is messages, rather than text or token ids."""
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def parse_json(name: str, content: bytes) -> dict[str, Any]:
    """Parse one of a model's JSON files, with or without a byte-order mark."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(parsed, dict):
        raise ModelError(f"{name} should hold a JSON object. Fix it or download it again.")
    return parsed


class Tokenizer:
    """Encodes texts and conversations, and decodes tokens. It is safe to share between threads."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        def settings(name: str) -> dict[str, Any]:
            return parse_json(name, files.get(name, b"{}"))

        config = settings("tokenizer_config.json")
        older = settings("special_tokens_map.json")
        config = {**older, **config} if "added_tokens_decoder" in config else {**config, **older}
        self._named, extra = _special_tokens(config)
        special = [*self._named.values(), *extra]
        self._definition = files["tokenizer.json"]
        declared = _declared_tokens(config)
        if "added_tokens_decoder" not in config:
            numbered = sorted((n, text) for text, n in settings("added_tokens.json").items() if isinstance(n, int))
            declared = [{"content": text, **({"special": True} if text in special else {})} for _, text in numbered]
        self._backend = Backend(self._definition, declared, special)
        self._library = self._backend.library
        self._added = self._backend.added
        self._added_ids = {added.content: token for token, added in self._added.items()}
        self._bytes: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}
        self._template = config.get("chat_template")
        self._template_files = {name: files[file] for file, name in TEMPLATE_FILES.items() if files.get(file)}

        generation = settings("generation_config.json")
        listed = generation.get("eos_token_id")
        ends = [*(listed if isinstance(listed, list) else [listed]), self.token_id(self._named.get("eos_token", ""))]
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int))
        self.defaults = _sampling_defaults(generation)

    @property
    def num_ordinary_tokens(self) -> int:
        """The vocabulary's size without added tokens, which some models have no embedding for."""
        return int(self._library.get_vocab_size(with_added_tokens=False))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template or self._template_files)

    @property
    def added_tokens(self) -> Mapping[str, int]:
        """The ids of the added tokens, by spelling."""
        return self._added_ids

    def token_id(self, token: str) -> int | None:
        """Return the id of a token, spelled as in the vocabulary."""
        found: int | None = self._added_ids.get(token, self._library.token_to_id(token))
        return found

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return a text's ids, never truncated or padded."""
        _require_unicode(text)
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def encode_batch(self, texts: list[str | tuple[str, str]], field: str = "texts") -> list[Encoded]:
        """Return the ids of several texts or pairs of texts, never truncated or padded. Errors blame `field`."""
        for number, text in enumerate(texts):
            _require_unicode(text if isinstance(text, str) else "".join(text), f"{field}[{number}]", field)
        return self._backend.encode_batch(texts)

    def encode_chat(self, messages: Sequence[Message], cut: str = "", /, **variables: Any) -> list[int]:
        """Encode a conversation, ready for the assistant's turn. `variables`, such as `tools`, go to the template.

        Only the template writes control tokens, the start token among them. In messages and variables their spellings
        are text, except for the markers of thoughts and calls in an assistant's content, and for `markers.trusted`.
        If a message holds the text `cut`, the prompt ends just before it.
        """
        parts = self._guard.render(messages, variables)
        if cut:
            parts = _before(cut, parts)
        text = "".join(parts)
        tokens = self.encode(text, add_special_tokens=False)
        control = set(self._control.values())
        # An ordinary tokenizer will do unless it finds a control token that the template did not write.
        written = iter([self._control[part] for part in parts[1::2]])
        is_forged = not all(token in written for token in tokens if token in control)
        if is_forged or any(map(self._guard.spells_control, parts[::2])):
            tokens = self._literal_backend.encode(parts)
        return tokens

    @functools.cached_property
    def chat_template(self) -> "ChatTemplate":
        """The model's template, compiled on first use since importing Jinja would slow every start."""
        from precast.runtime.text.chat import ChatTemplate

        if not self.has_chat_template:
            raise OptionError("This model has no chat template. Give it plain text instead (--raw).", field="messages")
        return ChatTemplate(self._template, self._template_files, self._named)

    @functools.cached_property
    def _control(self) -> dict[str, int]:
        """The ids, by spelling, of the tokens that give a conversation its structure.

        Many vocabularies do not call all of those special, and also add ordinary tokens, such as indents and HTML tags.
        """
        known = "\n".join([*self.chat_template.literals, *MARKERS, "<tool_response></tool_response>"])
        control = {
            text: token
            for text, token in self._added_ids.items()
            if self.is_silent(token) or _BARRED.search(text) or (_BRACKETED.fullmatch(text) and text in known)
        }
        control |= {self.spelling(token): token for token in self.end_tokens}
        return {text: token for text, token in control.items() if len(text.strip()) > 1}

    @functools.cached_property
    def _guard(self) -> "Guard":
        from precast.runtime.text.guard import Guard

        return Guard(self.chat_template, self._control)

    @functools.cached_property
    def _literal_backend(self) -> LiteralBackend:
        """The tokenizer that reads control tokens as text, made when a message first spells one."""
        return LiteralBackend(self._definition, self._backend, self._control)

    def spelling(self, token: int) -> str:
        """Return a token as the vocabulary spells it, or nothing for an id that it lacks."""
        return str(self._added[token].content if token in self._added else self._library.id_to_token(token) or "")

    def is_byte(self, token: int) -> bool:
        """Return whether a token is one of SentencePiece's tokens for a single byte."""
        return "ByteFallback" in self._backend.decoder and _BYTE_TOKEN.fullmatch(self.spelling(token)) is not None

    def is_silent(self, token: int) -> bool:
        """Return whether a token is a control token, which a reply's text leaves out."""
        added = self._added.get(token)
        return token in self.end_tokens or (added is not None and added.special and added.content not in MARKERS)

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text in which it is not the first. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        """Return `token_bytes` as text, or nothing if the tokens around it could change how they decode."""
        if token not in self._texts:
            text = self.token_bytes(token).decode(errors="replace")
            self._texts[token] = "" if "\ufffd" in text or self.is_byte(token) else text
        return self._texts[token]

    def first_token_bytes(self, token: int) -> bytes:
        """Return what a token adds to an empty text, where SentencePiece drops its leading space."""
        return self.token_bytes(token) if "ByteLevel" in self._backend.decoder else self.decode([token]).encode()

    def token_label(self, token: int) -> str:
        """Return a token as text, with any bytes that are not whole characters escaped."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the whole text of some ids, control tokens included."""
        known = [token for token in tokens if self._library.id_to_token(token) is not None]
        return str(self._library.decode(known, skip_special_tokens=False))

    def _spell(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if "ByteLevel" in self._backend.decoder:
            if token in self._added or not all(character in _BYTE_LEVEL for character in spelling):
                return spelling.encode()
            return b"".join(_BYTE_LEVEL[character] for character in spelling)
        if self.is_byte(token):
            return bytes.fromhex(spelling[3:5])
        # Decoders strip the space from a text's first token, so read the second of two.
        return self.decode([token, token])[len(self.decode([token])) :].encode()


def _before(cut: str, parts: list[str]) -> list[str]:
    for index, part in enumerate(parts):
        if cut in part:
            return [*parts[:index], part.partition(cut)[0]]
    cause = "The model's chat template leaves out the final message, so it cannot be continued"
    raise OptionError(f"{cause}. Start a new turn instead.", field="continue_final_message")


def _require_unicode(text: str, name: str = "The prompt", field: str = "prompt") -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"{name} is not valid Unicode at character {error.start}"
        raise OptionError(f"{cause}. Send it as UTF-8.", field=field) from None


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Return the special tokens that a tokenizer's config names, and those that it only lists."""

    def texts(entries: Mapping[Any, Any]) -> dict[Any, str]:
        contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in entries.items()}
        return {key: text for key, text in contents.items() if isinstance(text, str)}

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    named = {key: config.get(key) for key in (*NAMED_TOKENS, *config) if key.endswith("_token")}
    listed = dict(enumerate(extra)) if isinstance(extra, list) else {}
    return texts(named | (extra if isinstance(extra, dict) else {})), list(texts(listed).values())


def _declared_tokens(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the entries of `added_tokens_decoder`, in the order of their ids."""
    declared = config.get("added_tokens_decoder") or {}
    if not isinstance(declared, dict) or not all(
        key.isdecimal() and isinstance(token, dict) and isinstance(token.get("content"), str)
        for key, token in declared.items()
    ):
        cause = "In tokenizer_config.json, added_tokens_decoder should map ids to tokens with a content"
        raise ModelError(f"{cause}. Fix it or download it again.")
    return [declared[key] for key in sorted(declared, key=int)]


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    # As in transformers, only the penalty applies to a model that does not ask for sampling.
    names = MODEL_DEFAULTS if generation.get("do_sample") else ("repetition_penalty",)
    defaults = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
        if "top_k" not in generation:
            defaults["top_k"] = DEFAULT_TOP_K
    if defaults.get("top_k") == -1:
        del defaults["top_k"]
    try:
        SamplingParams(**defaults)
    except OptionError as error:
        raise ModelError(f"In generation_config.json, {error}") from None
    return defaults


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's spelling of bytes: printable ones as themselves, the rest in order from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): bytes([byte]) for byte in printable} | {chr(256 + i): bytes([b]) for i, b in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARRED = re.compile(r"^<[|\uff5c]|[|\uff5c]>$|^\uff5c.+\uff5c$")
