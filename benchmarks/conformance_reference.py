"""transformers' side of conformance.py. It reads questions from standard input, and writes answers to a file."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import find_adapter_config_file, has_file


def named_base(model):
    """The base of an adapter, or None for any other model."""
    config = find_adapter_config_file(model)
    return config and (json.loads(Path(config).read_text())["base_model_name_or_path"] or model)


def load_model(model):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if named_base(model) and not Path(model, "config.json").exists():
        from peft import AutoPeftModelForCausalLM

        return AutoPeftModelForCausalLM.from_pretrained(model, **options)
    return AutoModelForCausalLM.from_pretrained(model, **options)


def load_tokenizer(model):
    base = named_base(model)
    return AutoTokenizer.from_pretrained(base if base and not has_file(model, "tokenizer_config.json") else model)


def render(tokenizer, chat, template):
    """The prompt, or None if the template refuses the conversation or there is no template."""
    try:
        return tokenizer.apply_chat_template(
            chat["messages"], chat.get("tools"), chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except Exception:  # a template can raise whatever Python can
        return None


def answer(question):
    tokenizer = load_tokenizer(question["model"])
    prompts = [render(tokenizer, chat, question.get("template")) for chat in question["chats"]]
    if "template" in question:
        return {"prompts": prompts}
    with torch.no_grad():
        logits = load_model(question["model"]).eval()(torch.tensor([question["tokens"]])).logits[0]
    np.save(question["logits_file"], logits.numpy())
    # A reply is decoded after other text, since decoders drop the space from the first token.
    lead, *whole = (
        tokenizer.decode(question["lead"] + ids, clean_up_tokenization_spaces=False)
        for ids in [[], *question["replies"]]
    )
    return {
        "ids": [tokenizer.encode(text) for text in question["texts"]],
        "decoded": [text[len(lead) :] for text in whole],
        "prompts": prompts,
        "prompt_ids": [None if text is None else tokenizer.encode(text, add_special_tokens=False) for text in prompts],
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([answer(question) for question in json.load(sys.stdin)]))
