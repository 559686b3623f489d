"""Load a tokenizer.json with the `tokenizers` library, version 0.x or 1.x."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from precast.runtime.errors import ModelError

LONG_TEXT = 4096
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Encoded(NamedTuple):
    """The ids of a text or a pair of texts, and the type of each, which tells an encoder the two texts apart."""

    tokens: list[int]
    types: Sequence[int]


class Backend:
    """A tokenizer.json, with the tokens that the model's other files add to it."""

    def __init__(
        self, definition: bytes, declared: Sequence[Mapping[str, Any]] = (), named: Sequence[str] = ()
    ) -> None:
        """`declared` tokens have flags, which override the definition's. `named` ones are added if they are missing."""
        try:
            editable = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
            self.decoder = repr(editable.decoder)
            self.library, self.added = _finish(editable)
            if missing := _missing(self.added.values(), declared, named):
                editable.add_tokens(missing)
                self.library, self.added = _finish(editable)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"tokenizer.json cannot be read ({error}). Download it again.") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Turn text into ids."""
        # Only the batch call lets go of the GIL in every version, and a long text would otherwise stall the engine.
        if len(text) > LONG_TEXT:
            return list(self.library.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self.library.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_batch(self, texts: list[str | tuple[str, str]]) -> list[Encoded]:
        """Turn texts and pairs of texts into ids, with the special tokens."""
        return [Encoded(list(x.ids), list(x.type_ids)) for x in self.library.encode_batch(texts)]


class LiteralBackend:
    """A twin of a tokenizer that knows its control tokens by secret names, and so reads their spellings as text.

    Encoding the texts between control tokens one by one would not do: how a text's ends are treated depends on the
    token beside it, and on whether it comes first.
    """

    def __init__(self, definition: bytes, original: Backend, control: Mapping[str, int]) -> None:
        secret = os.urandom(16).hex()
        self._names = {text: f"<{secret}:{token}>" for text, token in control.items()}
        fields = json.loads(definition)
        _rename(fields["model"], self._names)
        added = {t.content: {flag: getattr(t, flag) for flag in FLAGS} for _, t in sorted(original.added.items())}
        for text, name in self._names.items():
            added[name] = {**added.pop(text, {}), "single_word": False, "normalized": False}
        bare = json.dumps({**fields, "added_tokens": [], "post_processor": None, "padding": None})
        self._twin = Backend(bare.encode(), [{"content": text, **flags} for text, flags in added.items()])
        ids = {t.content: token for token, t in original.added.items()}
        ids |= {name: control[text] for text, name in self._names.items()}
        self._ids = {token: ids[t.content] for token, t in self._twin.added.items()}

    def encode(self, parts: Sequence[str]) -> list[int]:
        """Turn texts, at even places, and the control tokens between them into ids."""
        text = "".join(self._names[part] if i % 2 else part for i, part in enumerate(parts))
        return [self._ids.get(token, token) for token in self._twin.encode(text, add_special_tokens=False)]


def _finish(editable: Any) -> tuple[Any, dict[int, Any]]:
    """Return a tokenizer that neither truncates nor pads, and its added tokens by id."""
    if hasattr(editable, "compile"):
        editable.truncation = editable.padding = None
        compiled = editable.compile()
        return compiled, dict(compiled.added_tokens)
    editable.no_truncation()
    editable.no_padding()
    return editable, dict(editable.get_added_tokens_decoder())


def _missing(added: Collection[Any], declared: Sequence[Mapping[str, Any]], named: Sequence[str]) -> list[Any]:
    """Return the tokens that transformers would add, in its order."""
    known = {token.content: token for token in added}
    missing = []
    for fields in declared:
        flags = {flag: fields[flag] for flag in FLAGS if flag in fields}
        token = known.get(fields["content"])
        if token is None or any(getattr(token, flag) != value for flag, value in flags.items()):
            known[fields["content"]] = tokenizers.AddedToken(fields["content"], **flags)
            missing.append(known[fields["content"]])
    new = [text for text in dict.fromkeys(named) if text not in known]
    # A model may name an ordinary character as its padding, and a reply must still show that character.
    return missing + [tokenizers.AddedToken(text, special=len(text) > 1, normalized=False) for text in new if text]


def _rename(model: dict[str, Any], names: Mapping[str, str]) -> None:
    """Rename tokens in a model's own vocabulary, so that no merge or whole-word match can reach them."""
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
        return
    model["vocab"] = {names.get(text, text): token for text, token in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if names.keys().isdisjoint((*pair, "".join(pair)))]
