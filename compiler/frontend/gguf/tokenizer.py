"""Write the tokenizer in a GGUF file's metadata as the files that the runtime reads."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from precast.compiler.frontend.gguf.header import CONVERT, Header, read_header
from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError
from precast.runtime.params import MODEL_DEFAULTS
from precast.runtime.text.tokenizer import FILES, Tokenizer

SPACE = "▁"
ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "</s>", "<turn|>"),
    *("<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
}
"""Most files name one end token where the model has several, so llama.cpp also knows them by their spelling."""


@dataclass(frozen=True)
class PreTokenizer:
    """How byte-level BPE cuts a text into words, which a file gives only as a name."""

    pattern: str | None = None  # None is GPT-2's
    first_patterns: tuple[str, ...] = ()  # these cut the text before `pattern` does
    individual_digits: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would give
    nfc: bool = False  # the text is first put in Unicode's form NFC
    add_bos: bool = False  # a text starts with the BOS token, unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKED = r"\p{L}\p{M}"  # letters, and the marks that combine with them
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)


def _pattern(*words: str, digits: str = "", after_signs: str = "", letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*words, r"\p{N}" + digits, signs, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer(individual_digits=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer(_pattern(*_WORDS), nfc=True)),
    "qwen35": PreTokenizer(_pattern(_CONTRACTION, f"{_LEAD}[{_MARKED}]+", letters=_MARKED), nfc=True),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer(_pattern(*_WORDS, digits="{1,3}"))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        PreTokenizer(_pattern(*_WORDS, digits="{1,3}"), ignore_merges=True, add_bos=True),
    ),
    "glm4": PreTokenizer(_pattern(*_WORDS, digits="{1,3}"), ignore_merges=True),
    "deepseek-v3": PreTokenizer("|".join(_DEEPSEEK_WORDS), (r"\p{N}{1,3}", _CJK)),
    "tekken": PreTokenizer(_pattern(*_CASED_WORDS, after_signs="/"), ignore_merges=True, add_bos=True),
    "gpt-4o": PreTokenizer(_pattern(*(f"{x}{_CONTRACTION}?" for x in _CASED_WORDS), digits="{1,3}", after_signs="/")),
}


def tokenizer_files(folder: ModelFolder) -> dict[str, bytes]:
    """Return the tokenizer's files. Those beside the GGUF file win, if their tokenizer.json has its vocabulary."""
    vocabulary = _Vocabulary(read_header(folder))
    names = [name for name in FILES if folder.has(name)] if folder.has("tokenizer.json") else []
    files = {name: folder.file(name).read_bytes() for name in names}
    beside = bool(files) and vocabulary.matches(files)
    files = files if beside else {}
    written = {"tokenizer_config.json": vocabulary.config(), "generation_config.json": vocabulary.generation()}
    for name in written.keys() & files.keys():
        written[name] |= {key: value for key, value in folder.read_json(name).items() if value is not None}
    if "generation_config.json" in files:  # it may add end tokens, but llama.cpp would still stop at the file's
        given = written["generation_config.json"]["eos_token_id"]
        ends = [*(given if isinstance(given, list) else [given]), *vocabulary.generation()["eos_token_id"]]
        written["generation_config.json"]["eos_token_id"] = sorted({end for end in ends if isinstance(end, int)})
    if not beside:
        written["tokenizer.json"] = vocabulary.definition()
    return files | {name: json.dumps(fields, ensure_ascii=False).encode() for name, fields in written.items()}


class _Vocabulary:
    def __init__(self, header: Header) -> None:
        self._path = header.path
        self._metadata = header.metadata
        self._tokens: list[str] = self._list("tokens", str)
        self._types: list[int] = self._list("token_type", int) or [TokenType.NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise self._damaged("token_type")
        self._ends = self._spelled_ends()
        self._given_types = self._types
        self._types = [TokenType.CONTROL if i in self._ends else kind for i, kind in enumerate(self._types)]

    def _spelled_ends(self) -> set[int]:
        """Find the tokens that end a reply by their spelling. Files often give them the type of ordinary text."""
        ends = {text: i for i, text in enumerate(self._tokens) if text in END_TOKENS}
        if {"<|return|>", "<|call|>"} <= ends.keys() or {"<|flush|>", "<|calls|>"} <= ends.keys():
            ends.pop("<|end|>", None)  # there it ends one message of a reply
        # SentencePiece puts its own "</s>" after "<s>". Elsewhere, as in Gemma and Qwen, an ordinary one is HTML.
        if (i := ends.get("</s>")) and self._types[i] != TokenType.CONTROL and self._tokens[i - 1] != "<s>":
            del ends["</s>"]
        return set(ends.values())

    def matches(self, files: Mapping[str, bytes]) -> bool:
        """Whether a tokenizer gives each token, ordinary or added, the id that the model knows it by."""
        other = Tokenizer(files)

        def agrees(i: int, text: str, kind: int) -> bool:
            if kind == TokenType.UNUSED or other.token_id(text) == i:
                return True
            if kind == TokenType.NORMAL:
                return False
            spelling = other.spelling(i)
            if not spelling:  # converters fill the ids that a tokenizer lacks
                return re.fullmatch(r"\[PAD\d+\]|<dummy\d+>", text) is not None
            return spelling.replace(SPACE, " ") == text.replace(SPACE, " ")

        return all(agrees(i, *typed) for i, typed in enumerate(zip(self._tokens, self._given_types, strict=True)))

    def config(self) -> dict[str, Any]:
        """Return the content of tokenizer_config.json."""
        named = {key: self._tokens[i] for role, key in NAMED.items() if (i := self._id(role)) is not None}
        prefix = "tokenizer.chat_template"
        templates = [
            {"name": key.removeprefix(prefix).lstrip(".") or "default", "template": text}
            for key, text in self._metadata.items()
            if key == prefix or key.startswith(f"{prefix}.")
        ]
        template = templates if len(templates) > 1 else self._metadata.get(prefix)
        return {"tokenizer_class": "PreTrainedTokenizerFast", **named, "chat_template": template}

    def generation(self) -> dict[str, Any]:
        """Return the content of generation_config.json."""
        ends = self._ends | {i for role in END_ROLES if (i := self._id(role)) is not None}
        renamed = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
        stored = {name: self._metadata.get(f"general.sampling.{renamed.get(name, name)}") for name in MODEL_DEFAULTS}
        sampling = {name: round(value, 6) for name, value in stored.items() if isinstance(value, int | float)}
        return {"eos_token_id": sorted(ends), **sampling, "do_sample": bool(sampling.keys() - {"repetition_penalty"})}

    def definition(self) -> dict[str, Any]:
        """Return the content of tokenizer.json."""
        kind = self._get("model")
        name = self._get("pre")
        if kind == "llama" and self._tokens:
            return self._sentencepiece(self._derived_merges())
        if kind == "gemma4" and self._tokens:
            return self._sentencepiece(self._merges())
        if kind != "gpt2" or not self._tokens:
            cause = f"a tokenizer of the kind '{kind}', which Precast does not read" if self._tokens else "no tokenizer"
        elif name in (None, "default"):
            cause = "no name for its pre-tokenizer, and a guess would cut text into the wrong tokens"
        elif str(name) not in PRE_TOKENIZERS:
            cause = f"the pre-tokenizer '{name}', which Precast does not know"
        else:
            return self._byte_level(PRE_TOKENIZERS[name])
        stranger = (self._path.parent / "tokenizer.json").exists()
        raise ModelError(
            f"{self._path} has {cause}. Put the original model's tokenizer.json beside it"
            + (": the one there has another vocabulary." if stranger else ".")
        )

    def _merges(self) -> list[list[str]]:
        if not (merges := self._list("merges", str)):
            raise self._damaged("merges")
        return [merge.split(" ") for merge in merges]

    def _byte_level(self, pre_tokenizer: PreTokenizer) -> dict[str, Any]:
        merges = self._merges()
        spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps: list[dict[str, Any]] = (
            [{"type": "Digits", "individual_digits": True}] if pre_tokenizer.individual_digits else []
        )
        for regex in filter(None, (*pre_tokenizer.first_patterns, pre_tokenizer.pattern)):
            pattern = {"Regex": regex}
            steps.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
        steps.append({**spelling, "use_regex": not pre_tokenizer.pattern})
        return {
            **self._common(
                self._tokens, pre_tokenizer.add_bos, merges=merges, ignore_merges=pre_tokenizer.ignore_merges
            ),
            "normalizer": {"type": "NFC"} if pre_tokenizer.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": {**spelling, "use_regex": True},
        }

    def _derived_merges(self) -> list[list[str]]:
        """Derive the merges that a file omits: any two pieces that spell a third, the best-scored third first."""
        scores = self._list("scores", float) or [0.0] * len(self._tokens)
        if len(scores) != len(self._tokens):
            raise self._damaged("scores")
        typed = zip(self._tokens, self._types, strict=True)
        pieces = {text: scores[i] for i, (text, kind) in enumerate(typed) if kind == TokenType.NORMAL}
        return [
            [piece[:cut], piece[cut:]]
            for piece in sorted(pieces, key=lambda piece: -pieces[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]

    def _sentencepiece(self, merges: list[list[str]]) -> dict[str, Any]:
        typed = list(zip(self._tokens, self._types, strict=True))
        # Added tokens are found in the text before its spaces are marked.
        tokens = [text.replace(SPACE, " ") if kind == TokenType.USER_DEFINED else text for text, kind in typed]
        unknown = next((text for text, kind in typed if kind == TokenType.UNKNOWN), None)
        definition = self._common(tokens, True, merges=merges, byte_fallback=True, unk_token=unknown, fuse_unk=True)
        if self._metadata.get("general.architecture") == "phi3":  # its markers take the white space after them
            for token in definition["added_tokens"]:
                token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        unmark = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
        decoders: list[dict[str, Any]] = [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._get("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            **definition,
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _common(self, tokens: list[str], add_bos: bool, **model: Any) -> dict[str, Any]:
        ids: dict[str, int] = {}
        for i, text in enumerate(tokens):
            if self._types[i] != TokenType.UNUSED:  # those only pad the vocabulary to the embedding's size
                ids.setdefault(text, i)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": i, "content": text, **flags, "special": self._types[i] != TokenType.USER_DEFINED}
            for text, i in ids.items()
            if self._types[i] in ADDED
        ]
        return {
            "version": "1.0",
            "added_tokens": added,
            "post_processor": self._bos_processor(tokens) if self._get("add_bos_token", add_bos) else None,
            "model": {"type": "BPE", "vocab": ids, **model},
        }

    def _bos_processor(self, tokens: list[str]) -> dict[str, Any]:
        if (start := self._id("bos")) is None:
            raise self._damaged("bos_token_id")
        text = tokens[start]
        single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {text: {"id": text, "ids": [start], "tokens": [text]}},
        }

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def _id(self, role: str) -> int | None:
        token = self._get(f"{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < len(self._tokens) else None

    def _list(self, name: str, kind: type) -> list[Any]:
        values = self._get(name, [])
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise self._damaged(name)
        return values

    def _damaged(self, name: str) -> ModelError:
        return ModelError(f"In {self._path}, tokenizer.ggml.{name} is missing or damaged. {CONVERT}")
