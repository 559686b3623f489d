"""A model's tokenizer, chat template and generation defaults, from the files that Hugging Face models ship."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tokenizers

from precast.runtime.errors import ModelError, OptionError
from precast.runtime.params import MODEL_DEFAULTS, SamplingParams

if TYPE_CHECKING:
    from precast.runtime.text.chat import ChatTemplate

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
LONG_TEXT = 4096
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
MARKERS = (THINK_OPEN, THINK_CLOSE, "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]")
"""These give a reply its structure, so they stay in its text even where they are control tokens."""

Message = Mapping[str, Any]


def is_conversation(prompt: object) -> bool:
    """Whether it is messages, rather than text or token ids."""
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def parse_json(name: str, content: bytes) -> dict[str, Any]:
    """One of a model's JSON files, with or without a byte-order mark."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(parsed, dict):
        raise ModelError(f"{name} should hold a JSON object. Fix it or download it again.")
    return parsed


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        def settings(name: str) -> dict[str, Any]:
            return parse_json(name, files.get(name, b"{}"))

        self._backend, self._decoder = _load(files["tokenizer.json"])
        added = getattr(self._backend, "added_tokens", None) or self._backend.get_added_tokens_decoder()
        self._added: dict[int, Any] = dict(added)
        self._bytes: dict[int, bytes] = {}

        config = {**settings("special_tokens_map.json"), **settings("tokenizer_config.json")}
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        self._named = {key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)}
        self._template = files.get("chat_template.jinja") or config.get("chat_template")

        generation = settings("generation_config.json")
        listed = generation.get("eos_token_id")
        ends = [*(listed if isinstance(listed, list) else [listed]), self.token_id(self._named.get("eos_token", ""))]
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int))
        self.defaults = _sampling_defaults(generation)

    @property
    def num_ordinary_tokens(self) -> int:
        """Not counting added tokens, which some models have no embedding for."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    def token_id(self, token: str) -> int | None:
        """The id of a token, spelled as in the vocabulary."""
        found: int | None = self._backend.token_to_id(token)
        return found

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Text to ids, never truncated or padded."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            cause = f"The prompt is not valid Unicode at character {error.start}"
            raise OptionError(f"{cause}. Send it as UTF-8.", field="prompt") from None
        # Only the batch call lets go of the GIL in every version, and a long text would otherwise stall the engine.
        if len(text) > LONG_TEXT:
            return list(self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """A conversation, ready for the assistant's turn. The template writes any start token itself."""
        return self.encode(self.chat_template.render(messages, **variables), add_special_tokens=False)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        """Whether a prompt ends inside a thought that its template has opened."""
        return self.decode(prompt[-16:]).rstrip().endswith(THINK_OPEN)

    @functools.cached_property
    def chat_template(self) -> "ChatTemplate":
        """Compiled on first use, since importing Jinja would slow every start."""
        from precast.runtime.text.chat import ChatTemplate

        if not self._template:
            raise OptionError("This model has no chat template. Give it plain text instead (--raw).", field="messages")
        return ChatTemplate(self._template, self._named)

    def is_silent(self, token: int) -> bool:
        """Whether it is a control token, which a reply's text leaves out."""
        added = self._added.get(token)
        return token in self.end_tokens or (added is not None and added.special and added.content not in MARKERS)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text in which it is not the first. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def token_label(self, token: int) -> str:
        """A token as text, with any bytes that are not whole characters escaped."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, control tokens included."""
        known = [token for token in tokens if self._backend.id_to_token(token) is not None]
        return str(self._backend.decode(known, skip_special_tokens=False))

    def _spell(self, token: int) -> bytes:
        spelling: str | None = self._backend.id_to_token(token)
        if spelling is None or token in self._added:
            return (spelling or "").encode()
        if "ByteLevel" in self._decoder:
            return b"".join(_BYTE_LEVEL.get(character) or character.encode() for character in spelling)
        if "ByteFallback" in self._decoder and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", spelling)):
            return bytes.fromhex(byte[1])
        # Decoders strip the space from a text's first token, so read the second of two.
        return self.decode([token, token])[len(self.decode([token])) :].encode()


def _load(definition: bytes) -> tuple[Any, str]:
    """The tokenizer and a description of its decoder, under tokenizers 0.x or 1.x."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
        decoder = repr(tokenizer.decoder)
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile(), decoder
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"tokenizer.json cannot be read ({error}). Download it again.") from error
    return tokenizer, decoder


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    # As in transformers, only the penalty applies to a model that does not ask for sampling.
    names = MODEL_DEFAULTS if generation.get("do_sample") else ("repetition_penalty",)
    defaults = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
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
