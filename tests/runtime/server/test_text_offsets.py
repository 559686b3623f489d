import numpy as np
import pytest
from vocabularies import STYLES, style_files

from precast.runtime import SamplingParams
from precast.runtime.api.text_choice import TextChoice
from precast.runtime.core.generation import Generation
from precast.runtime.text.tokenizer import Tokenizer


def echo(tokenizer, prompt, reply):
    """Return the choice for a prompt that a model continues with one token."""
    tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    params = SamplingParams(temperature=0, logprobs=0)
    generation = Generation(list(tokens), params, tokenizer, max_tokens=1, tier="default")
    choice = TextChoice(generation, tokenizer, prompt, echo=True, logprobs=0)
    logits = np.eye(1, 300, tokenizer.token_id(reply), np.float32)[0]
    pieces = [generation.advance(position, logits) for position in range(len(tokens))]
    return choice.whole(pieces[-1])


@pytest.mark.parametrize("as_ids", [False, True])
def test_the_space_that_sentencepiece_adds_has_no_width(as_ids):
    tokenizer = Tokenizer(style_files("sentencepiece"))
    choice = echo(tokenizer, tokenizer.encode("h w h w")[1:] if as_ids else "h w h w", "▁h")
    assert choice["text"] == "h w h w h"
    assert choice["logprobs"]["text_offset"] == [0] * (not as_ids) + [0, 1, 3, 5, 7]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("prompt", ["hello  world", " hello", "é🦜 old", "hello<|im_end|>world <b>lo", "<s>hello"])
def test_each_token_is_found_at_its_offset(style, prompt):
    choice = echo(Tokenizer(style_files(style)), prompt, "d")
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert offsets == sorted(offsets) and offsets[-1] == len(prompt)
    for token, offset in zip(tokens[1:], offsets[1:], strict=True):
        if "\\x" not in token:  # part of a character
            assert choice["text"][offset:].startswith((token, token.removeprefix(" ")))
