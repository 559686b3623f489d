"""Show what a plan holds and what it needs."""

import re
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from precast.cli import arguments, display
from precast.cli.eval import caveats, describe_pooled
from precast.cli.loss_words import explain_loss, suggest


def command(
    plan: arguments.Plan,
    context: Annotated[
        int | None,
        Option(metavar="N", help="Count memory for sequences of this many tokens; by default the plan's most."),
    ] = None,
    sequences: Annotated[int, Option(metavar="N", help="Count memory for this many sequences at once.")] = 1,
    as_json: arguments.Json = False,
) -> None:
    (display.print_json if as_json else print_summary)(describe_plan(plan, context, sequences))


def describe_plan(path: str | Path, context: int | None = None, sequences: int = 1) -> dict[str, Any]:
    """Return a plan's summary, with the reply format that its chat template teaches."""
    from precast.runtime.chat.model import ChatModel
    from precast.runtime.plan.folder import Plan
    from precast.runtime.plan.summary import summarize
    from precast.runtime.text.tokenizer import Tokenizer

    plan = Plan(path)
    tokenizer = Tokenizer(plan.tokenizer_files())
    chats = plan.manifest.task == "generate" and tokenizer.has_chat_template
    chat = ChatModel(tokenizer, plan.manifest.vocab_size).format.summary() if chats else None
    return {**summarize(plan, context, sequences), "chat": chat}


def print_summary(plan: dict[str, Any]) -> None:
    """Print a plan's summary as a table."""
    formats = ", ".join(f"{count / plan['parameters']:.0%} {name}" for name, count in plan["formats"].items())
    cache = f", at up to {display.size(plan['kv_bytes_per_token'])} of KV cache each"
    rows = [
        ("Plan", f"{plan['path']} (format {plan['format']})"),
        ("Model", f"{plan['name']}: {plan['parameters'] / 1e6:,.1f}M parameters in {plan['layers']} layers"),
        *_describe_task(plan),
        ("Weights", f"{display.size(plan['weight_bytes'])}, {plan['bits_per_weight']:.2f} bits a weight ({formats})"),
        *(("Mix", line) for line in (_describe_mix(plan["tensors"]) if plan["options"]["quant"] == "auto" else ())),
        *_describe_loss(plan["quality"], plan["options"]),
        (
            "Context",
            f"{plan['max_context']:,} tokens" + (cache if plan["kv_bytes_per_token"] or not plan["pooling"] else ""),
        ),
        *_describe_memory(plan["memory"]),
        *_describe_chat(plan["chat"]),
        *(("Target", f"{target['name']}: {target['unmet'] or 'runs here'}") for target in plan["targets"]),
        *(("Note", note) for note in plan["notes"]),
    ]
    display.print_table(rows)


def _describe_task(plan: dict[str, Any]) -> list[tuple[str, str]]:
    if not (pooling := plan["pooling"]):
        return []
    output = f"{plan['output_size']:,} dimensions"
    if pooling["labels"]:
        labels = ", ".join(pooling["labels"]) if plan["task"] == "classify" else "one score"
        output = f"{labels}, with {pooling['activation']} activation"
    prompts = [
        ("Prompt", f"{name}{' (the default)' * (name == pooling['default_prompt'])}: {text!r}")
        for name, text in pooling["prompts"].items()
    ]
    return [("Task", f"{plan['task']}: {pooling['mode']} pooling, {output}"), *prompts]


def _describe_memory(memory: dict[str, Any]) -> list[tuple[str, str]]:
    names = {"weights": "weights", "kv_cache": "KV cache", "recurrent_state": "recurrent state", "working": "working"}
    parts = ", ".join(f"{display.size(memory[part])} {name}" for part, name in names.items() if memory[part])
    load = "one sequence" if memory["sequences"] == 1 else f"{memory['sequences']} sequences"
    snapshots = f"the prefix cache may add {display.size(memory['snapshots'])} of snapshots"
    return [
        ("Memory", f"{display.size(memory['total'])} for {load} of {memory['context']:,} tokens on {memory['target']}"),
        ("", parts),
        *([("", snapshots)] if memory["snapshots"] else []),
    ]


def _describe_loss(quality: dict[str, Any] | None, options: dict[str, Any]) -> list[tuple[str, str]]:
    if not quality:
        return [("Loss", "not measured; `precast eval` measures it")]
    if "kld" in quality:
        figures = f"KLD {quality['kld']:.3g}, same top token {quality['top_token_agreement']:.1%}"
        words = [*explain_loss(quality), *suggest(quality, options)]
    else:
        figures = describe_pooled(quality)
        words = []
    sample = f"{quality['tokens']:,} tokens, {quality['text']}"
    return [("Loss", f"{figures} ({sample})"), *(("", sentence) for sentence in (*words, *caveats(quality)))]


def _describe_chat(chat: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not chat:
        return []
    origins = {
        "template": "learned from the chat template",
        "table": "known for this template, which shows no call",
        "fallback": f"taught by Precast, since {chat['problem'] or 'the chat template has no tools'}",
    }
    how_many = "several" if chat["parallel_calls"] else "one"
    return [
        ("Calls", ascii(chat["call"])[1:-1]),
        ("", f"{chat['arguments']} arguments, {how_many} a reply; {origins[chat['origin']]}"),
        *([("Thought", ascii(chat["reasoning"])[1:-1])] if chat["reasoning"] else []),
    ]


def _describe_mix(tensors: dict[str, str]) -> list[str]:
    """Return one line for the tensors whose names differ only in a layer's number."""
    kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, format in tensors.items():
        number = re.search(r"(?<=\.)\d+(?=\.)", name)
        kind = f"{name[: number.start()]}*{name[number.end() :]}" if number else name
        kinds[kind][format] += [int(number[0])] if number else []
    return [
        f"{kind}: " + "; ".join(f"{format} {_ranges(layers)}".strip() for format, layers in sorted(formats.items()))
        for kind, formats in kinds.items()
    ]


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
