"""Compare Precast with references that are not its own reading of a model. Exits 1 on any mismatch.

    python benchmarks/conformance.py model FOLDER|HUB_NAME --python PYTHON    # ids, prompts, streamed text and logits
    python benchmarks/conformance.py templates FOLDER --python PYTHON         # each .jinja file's prompts
    python benchmarks/conformance.py vocabularies FOLDER                      # each .gguf file with its .inp and .out

PYTHON is the interpreter of an environment that has torch and transformers, and peft for an adapter.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import unicodedata
from itertools import takewhile
from pathlib import Path

import numpy as np

from precast.compiler import compile_model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.source.find import find_source
from precast.quantize.divergence import divergence, log_softmax
from precast.runtime import Engine, PrecastError, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer

HERE = Path(__file__).parent
MAX_MEAN_KLD = 1e-4  # an unquantized plan differs only by its float16 KV cache
TEXT_END = "\n__ggml_vocab_test__\n"  # in llama.cpp's .inp files
PROSE = (HERE / "data/opticks.txt").read_text()
TEXTS = [
    PROSE[:2000],
    "",
    " a leading space, and two trailing  ",
    "def f(x):\n    if x:\n\t\treturn {'a': [1, 22, 333, 4444]}\r\n\n\n        # done",
    "Où est le café? Cafe\u0301. Straße, Ελλάδα, привет, مرحبا, 你好，世界, こんにちは, 한국어",  # noqa: RUF001
    "🦜 👩\u200d👩\u200d👧 \u00a0\u2003 don't DON'T I'll 3.14159 , . !?",
]
USER, ASSISTANT = {"role": "user", "content": "Où est 🦜?"}, {"role": "assistant", "content": " In the tree.\n"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "<Zürich>"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": CITY}}]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "Bern"}}}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": '{"celsius": 21}'}
CHATS = [
    {"messages": [USER]},
    {"messages": [{"role": "system", "content": "Be brief. "}, USER]},
    {"messages": [USER, ASSISTANT, {"role": "user", "content": "  Which\n\none?"}]},
    {"messages": [USER], "tools": TOOLS},
    {"messages": [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT], "tools": TOOLS},
]


def ask_transformers(python, questions):
    """The answers of conformance_reference.py, one for each question."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.NamedTemporaryFile("r") as answers:
        command = [python, HERE / "conformance_reference.py", answers.name]
        if subprocess.run(command, input=json.dumps(questions), text=True, env=env).returncode:
            print("error: transformers gave no reference, so nothing was compared.", file=sys.stderr)
            sys.exit(2)
        return json.load(answers)


def compare(label, ours, theirs):
    """Print how many cases agree, and where the others first differ. Returns whether all agree."""
    pairs = list(zip(ours, theirs, strict=True))
    wrong = [(case, own, other) for case, (own, other) in enumerate(pairs) if own != other]
    print(f"{'MISMATCH' if wrong else 'ok':8} {label}: {len(pairs) - len(wrong)} of {len(pairs)}")
    for case, own, other in wrong:
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(own or (), other or (), strict=False))
        start = max(len(list(shared)) - 8, 0)
        own, other = ("a refusal" if x is None else repr(x[start : start + 60]) for x in (own, other))
        print(f"           case {case}, from {start}: {own}, where the reference has {other}")
    return not wrong


def for_each_chat(function):
    """None stands for a refusal, which agrees only with another."""
    results = []
    for chat in CHATS:
        variables = {name: value for name, value in chat.items() if name != "messages"}
        try:
            results.append(function(chat["messages"], **variables))
        except PrecastError:
            results.append(None)
    return results


def render(tokenizer):
    return for_each_chat(lambda messages, **tools: tokenizer.chat_template.render(messages, **tools))


def spell(tokenizer, ids):
    """The text that a reply of these ids streams."""
    return b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")


def check_model(args):
    with tempfile.TemporaryDirectory() as scratch:
        plan = compile_model(args.path, Path(scratch, "plan"), quant="none", evaluate=False)
        tokenizer, context = Tokenizer(Plan(plan).tokenizer_files()), Plan(plan).manifest.max_context
        tokens, lead = tokenizer.encode(PROSE)[: min(args.tokens, context)], tokenizer.encode("Then")
        replies = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
        streamed = [spell(tokenizer, ids) for ids in replies]
        with Engine(plan, kv_cache_tokens=len(tokens) + 64) as engine:
            logits = engine.logits(tokens)
            for seed in range(4):  # so hot that rare tokens and parts of characters come up
                params = SamplingParams(max_tokens=32, temperature=2.0, top_k=0, top_p=1.0, seed=seed, ignore_eos=True)
                pieces = list(engine.stream(lead, params))
                replies.append([x for piece in pieces for x in piece.token_ids if not tokenizer.is_silent(x)])
                streamed.append("".join(piece.text for piece in pieces))
        saved = str(Path(scratch, "logits.npy"))
        question = {"model": args.path, "texts": TEXTS, "chats": CHATS, "lead": lead, "replies": replies}
        (answer,) = ask_transformers(args.python, [{**question, "tokens": tokens, "logits_file": saved}])
        expected = np.load(saved)
    agreed = [
        compare("token ids", [tokenizer.encode(text) for text in TEXTS], answer["ids"]),
        compare("streamed text", streamed, answer["decoded"]),
    ]
    if tokenizer.has_chat_template or any(answer["prompts"]):
        agreed.append(compare("rendered prompts", render(tokenizer), answer["prompts"]))
        agreed.append(compare("ids of prompts", for_each_chat(tokenizer.encode_chat), answer["prompt_ids"]))
    errors = divergence(log_softmax(expected), log_softmax(logits))
    agreed.append(bool(errors.mean() <= MAX_MEAN_KLD))
    same_top = (expected.argmax(-1) == logits.argmax(-1)).sum()
    print(
        f"{'ok' if agreed[-1] else 'MISMATCH':8} logits: mean KLD {errors.mean():.1e}, largest {errors.max():.1e}, "
        f"the same top token at {same_top} of {len(tokens)} positions"
    )
    return agreed


def check_templates(args):
    """Each template is given a tokenizer that has only a start and an end token, since only text is compared."""
    model = {"type": "BPE", "vocab": {"<s>": 0, "</s>": 1}, "merges": []}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {
        "tokenizer.json": json.dumps({"version": "1.0", "added_tokens": [], "model": model}).encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }
    paths = sorted(Path(args.path).glob("*.jinja"))
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        questions = [{"model": folder, "template": path.read_text(), "chats": CHATS} for path in paths]
        answers = ask_transformers(args.python, questions)
    prompts = [prompt for answer in answers for prompt in answer["prompts"]]
    print(f"transformers renders {sum(prompt is not None for prompt in prompts)} of {len(prompts)} conversations")
    return [
        compare(path.name, render(Tokenizer({**files, "chat_template.jinja": path.read_bytes()})), answer["prompts"])
        for path, answer in zip(paths, answers, strict=True)
    ]


def is_composed_first(tokenizer, text):
    """Whether the tokenizer changes the text to Unicode's form NFC before it cuts it."""
    composed = unicodedata.normalize("NFC", text)
    return composed != text and tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == composed


def check_vocabularies(args):
    """A vocabulary that Precast refuses is listed, and is no mismatch."""
    agreed = []
    for inputs in sorted(Path(args.path).glob("*.gguf.inp")):
        path = inputs.with_suffix("")
        try:
            tokenizer = Tokenizer(read_tokenizer_files(find_source(path, None, vet=print, progress=False).folder))
        except PrecastError as error:
            print(f"refused  {str(error).replace(str(path.absolute()), path.name)}")
            continue
        texts = inputs.read_bytes().decode().removesuffix(TEXT_END).split(TEXT_END)
        expected = [list(map(int, line.split())) for line in inputs.with_suffix(".out").read_text().splitlines()]
        comparable = [i for i, text in enumerate(texts) if not is_composed_first(tokenizer, text)]
        if left_out := len(texts) - len(comparable):
            print(f"skipped  {path.name}: {left_out} texts that the model puts in NFC, which llama.cpp does not")
        ids = [tokenizer.encode(texts[i], add_special_tokens=False) for i in comparable]
        agreed.append(compare(f"{path.name}, token ids", ids, [expected[i] for i in comparable]))
        prefix = spell(tokenizer, tokenizer.encode("a", add_special_tokens=False))[:-1]  # SentencePiece adds a space
        streamed = [spell(tokenizer, own).removeprefix(prefix) for own in expected]
        agreed.append(compare(f"{path.name}, streamed text", streamed, texts))
    return agreed


def main():
    modes = {"model": check_model, "templates": check_templates, "vocabularies": check_vocabularies}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("path")
    parser.add_argument("--python", help="an interpreter that has torch and transformers")
    parser.add_argument("--tokens", type=int, default=300, help="how many positions' logits to compare")
    args = parser.parse_args()
    if args.mode != "vocabularies" and not args.python:
        parser.error(f"{args.mode} needs --python")
    try:
        agreed = modes[args.mode](args)
    except PrecastError as error:
        parser.exit(2, f"error: {error}\n")
    if not agreed:
        parser.error(f"{args.path} holds nothing to compare")
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
