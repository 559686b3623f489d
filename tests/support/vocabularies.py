"""Tiny tokenizers in the styles of real ones, and a stand-in model that says given tokens."""

import json

import numpy as np
import tiny
import tokenizers

from precast.runtime import SamplingParams
from precast.runtime.core.generation import Generation

DEFINITION = "tokenizer.json"
STYLES = ("byte-level", "sentencepiece", "metaspace", "gemma")
CONTROL = ["<|im_start|>", "<|im_end|>", "[INST]"]
UNMARKED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|user|>"]
"""Real vocabularies add tokens such as these without calling them special."""


def style_files(style, template=None):
    """Return a tokenizer's files. Each has `CONTROL`, `UNMARKED`, and ordinary added tokens."""
    definition = json.loads(
        (tiny.tokenizer_files() if style == "byte-level" else tiny.sentencepiece_files())[DEFINITION]
    )
    definition["truncation"] = None
    ordinary = ["<b>", "  \t", "龘"]
    if style != "byte-level" or not tokenizers.__version__.startswith("0."):  # 0.x itself decodes that é as a byte
        ordinary.append("café")
    if style == "metaspace":  # as in Mistral, only the first text gets a space before it
        marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        definition |= {"normalizer": None, "pre_tokenizer": marks}
    if style == "gemma":  # no space before a text, and indents are added tokens
        definition["normalizer"]["normalizers"].pop(0)
        definition["decoder"]["decoders"].pop()
        ordinary += ["▁▁▁", "▁▁▁▁", "\n\n"]
    added = definition["added_tokens"]
    for text in [*CONTROL, *UNMARKED, *ordinary]:
        flags = {"special": text in CONTROL, "rstrip": text == "<|user|>"}
        added.append({**added[0], "id": added[-1]["id"] + 1, "content": text, **flags})
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return {DEFINITION: json.dumps(definition).encode(), "tokenizer_config.json": json.dumps(config).encode()}


def spoken(tokenizer, script, max_tokens=None, *, starts_text=False, **options):
    """Return the pieces from a model that says the tokens in `script`."""
    params = SamplingParams(temperature=0, **options)
    limit = max_tokens or len(script)
    generation = Generation([0], params, tokenizer, max_tokens=limit, tier="default", starts_text=starts_text)
    pieces = []
    while not pieces or not pieces[-1].finish_reason:
        pieces.append(generation.advance(len(pieces), np.eye(1, 2000, script[len(pieces)], np.float32)[0]))
    return pieces


def texts(*arguments, **options):
    return [piece.text for piece in spoken(*arguments, **options)]
