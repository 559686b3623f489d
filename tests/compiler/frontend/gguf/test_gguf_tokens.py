"""A GGUF file's end tokens and control tokens are the ones that llama.cpp would use."""

import json

import pytest
from gguf import TokenType
from gguf_files import FOLDER, read, rewrite
from vocabularies import spoken

from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.source.find import local_source
from precast.runtime.text.tokenizer import Tokenizer

TOKENS, TYPES = (read("mistral")[1][f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
END = TOKENS.index("<|end|>")


def files_of(path):
    return read_tokenizer_files(local_source(path, None).folder)


def respelled(path, token, text, kind, **changes):
    tokens, types = list(TOKENS), list(TYPES)
    tokens[token], types[token] = text, int(kind)
    changes |= {"tokens": tokens, "token_type": types}
    return rewrite("mistral", path, {f"tokenizer.ggml.{key}": value for key, value in changes.items()})


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.CONTROL])
@pytest.mark.parametrize(("token", "text"), [(END, "<end_of_turn>"), (END, "<eos>"), (TOKENS.index("</s>"), "</s>")])
def test_an_end_token_is_known_by_its_spelling_whatever_its_type(token, text, kind, tmp_path):
    path = respelled(tmp_path / "a.gguf", token, text, kind, eos_token_id=TOKENS.index("<|endoftext|>"))
    tokenizer = Tokenizer(files_of(path))
    assert [(piece.text, piece.finish_reason) for piece in spoken(tokenizer, [token, 0])] == [("", "stop")]
    assert tokenizer.encode(text)[-1] == token


def test_files_beside_it_cannot_take_an_end_token_away(tmp_path):
    path = rewrite("mistral", tmp_path / "a.gguf")
    (tmp_path / "tokenizer.json").write_bytes(files_of(path)["tokenizer.json"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 7}))
    assert Tokenizer(files_of(path)).end_tokens >= {7, END}


def test_a_tokenizer_beside_it_with_other_control_tokens_is_ignored(tmp_path):
    path = respelled(tmp_path / "a.gguf", END, "<|turn|>", TokenType.CONTROL)
    own = files_of(path)
    (tmp_path / "tokenizer.json").write_bytes(files_of(FOLDER / "mistral.gguf")["tokenizer.json"])
    assert files_of(path) == own
