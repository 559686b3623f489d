"""How well a plan works as an agent, through a real server and the official openai client, decoding greedily.

    python benchmarks/agents.py PLAN              # round trips, and questions that no tool fits
    python benchmarks/agents.py PLAN --tuning     # the same on the smaller set, which is the only one to tune on
    python benchmarks/agents.py PLAN --latency    # only the time to first token with 64 tools

The cases are model-written. A round trip passes if the first reply is one call of the right tool with the right
arguments, and the second is text that uses the result. A question that no tool fits needs the right answer and no call.
"""

import argparse
import json
import re
import statistics
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import openai
from serving import running_server

Json = dict[str, Any]

DATA = Path(__file__).parent / "data"
MAX_TOKENS = 96
NUM_TOOLS = 64
ROUNDS = 5


@dataclass(frozen=True)
class Outcome:
    """What became of one case. `fault` is empty if it passed."""

    fault: str
    reply: str
    call_as_text: bool
    first_turn_tokens: int = 0
    cached_tokens: int = 0


def describe(tool: Json) -> Any:
    """Return a tool as the API takes it."""
    parameters = {"type": "object", "properties": {}, **tool.get("parameters", {})}
    return {"type": "function", "function": {**tool, "parameters": parameters}}


def matches(given: object, expected: object) -> bool:
    """Compare values. A string may say more than was expected, as "Lisbon, Portugal" does."""
    if isinstance(expected, str):
        return isinstance(given, str) and expected.casefold() in given.casefold()
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(matches, given, expected))
    return given == expected


def has_arguments(written: str, expected: Json, tool: Json) -> bool:
    """Return whether a call has the expected arguments, and any other only at its default."""
    properties = tool.get("parameters", {}).get("properties", {})
    defaults = {key: schema["default"] for key, schema in properties.items() if "default" in schema}
    try:
        given = defaults | json.loads(written)
    except ValueError:
        return False
    wanted = defaults | expected
    return given.keys() == wanted.keys() and all(matches(given[key], wanted[key]) for key in wanted)


def looks_like_call(text: str, tools: list[Json]) -> bool:
    """Return whether a text holds a call's marker, or a tool's name as JSON or Python would call it."""
    names = "|".join(tool["name"] for tool in tools)
    return bool(re.search(rf"""tool_call|["']({names})["']\s*[,:}}]|\b({names})\(""", text))


def run_case(client: openai.OpenAI, model: str, agent: Json, case: Json) -> Outcome:
    tools = {tool["name"]: tool for tool in agent["tools"]}
    messages: list[Any] = [{"role": "system", "content": agent["system"]}] if "system" in agent else []
    messages.append({"role": "user", "content": case["question"]})
    offered = [describe(tool) for tool in tools.values()]
    ask = partial(client.chat.completions.create, model=model, tools=offered, temperature=0, max_tokens=MAX_TOKENS)
    replies = [ask(messages=messages)]
    message = replies[0].choices[0].message
    fault = ""
    if "call" in case:
        calls: list[Any] = message.tool_calls or []
        if [call.function.name for call in calls] != [case["call"]]:
            fault = "wrong tool" if calls else "no call"
        elif not has_arguments(calls[0].function.arguments, case["arguments"], tools[case["call"]]):
            fault = "wrong arguments"
        else:
            messages += [message, {"role": "tool", "tool_call_id": calls[0].id, "content": case["result"]}]
            replies.append(ask(messages=messages))
            message = replies[1].choices[0].message
    text = message.content or ""
    as_text = any(looks_like_call(reply.choices[0].message.content or "", agent["tools"]) for reply in replies)
    if not fault and (message.tool_calls or as_text):
        fault = "call as text" if as_text else "needless call"
    if not fault and not re.search(case["answer"], text, re.IGNORECASE):
        fault = "wrong answer"
    last_calls: list[Any] = message.tool_calls or []
    shown = text + "".join(f"{call.function.name}({call.function.arguments})" for call in last_calls)
    if len(replies) == 1:
        return Outcome(fault, shown, as_text)
    usages: list[Any] = [reply.usage for reply in replies]
    return Outcome(fault, shown, as_text, usages[0].total_tokens, usages[1].prompt_tokens_details.cached_tokens)


def measure_round_trips(client: openai.OpenAI, model: str, cases: Path) -> None:
    trips: list[Outcome] = []
    plain: list[Outcome] = []
    for agent in tomllib.loads(cases.read_text(encoding="utf-8"))["agents"]:
        with ThreadPoolExecutor(len(agent["cases"])) as pool:
            outcomes = list(pool.map(partial(run_case, client, model, agent), agent["cases"]))
        for case, outcome in zip(agent["cases"], outcomes, strict=True):
            (trips if "call" in case else plain).append(outcome)
            print(f"{outcome.fault or 'passed':16}{case['question']} -> {outcome.reply!r}", flush=True)
    print(f"Round trips finished: {sum(not each.fault for each in trips)} of {len(trips)}")
    print(f"Answered plainly when no tool fits: {sum(not each.fault for each in plain)} of {len(plain)}")
    print(f"Calls that came back as text: {sum(each.call_as_text for each in trips + plain)}")
    if shares := [each.cached_tokens / each.first_turn_tokens for each in trips if each.first_turn_tokens]:
        print(f"First turn found in the prefix cache: mean {statistics.mean(shares):.1%}, least {min(shares):.1%}")


def seconds(request: Callable[[], object]) -> float:
    start = time.perf_counter()
    request()
    return time.perf_counter() - start


def measure_latency(client: openai.OpenAI, url: str, model: str) -> None:
    """Time one token with and without the grammar. The prompt is cached for both, so its noise hides nothing."""
    messages: list[Any] = [{"role": "user", "content": "Look up record 7 in table 12."}]
    kinds = ("string", "integer", "number", "boolean")
    delays = []
    for round_ in range(ROUNDS):
        numbers = [*range(NUM_TOOLS - 1), NUM_TOOLS + round_]  # a new last tool, so that no grammar is reused
        schemas = {n: {"properties": {f"key{n}": {"type": kinds[n % 4]}}, "required": [f"key{n}"]} for n in numbers}
        tools = [describe({"name": f"table{n}", "description": "Read.", "parameters": schemas[n]}) for n in numbers]
        body = {"model": model, "messages": messages, "tools": tools}
        tokenized: Any = client.post(f"{url}/tokenize", body=body, cast_to=object)
        prompt = tokenized["tokens"]
        free = partial(client.completions.create, model=model, prompt=prompt, temperature=0, max_tokens=1)
        held = partial(client.chat.completions.create, model=model, messages=messages, temperature=0, max_tokens=1)
        free()
        without, with_grammar = seconds(free), seconds(partial(held, tools=tools))
        delays.append(with_grammar - without)
        print(f"{len(prompt)} tokens: {with_grammar:.3f} s with the grammar, {without:.3f} s without", flush=True)
    later = statistics.median(delays[1:])
    print(f"{NUM_TOOLS} tools add {delays[0]:.3f} s to a server's first such request, then a median of {later:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plan")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tuning", action="store_true", help="use the tuning set")
    mode.add_argument("--latency", action="store_true", help=f"only time the first token with {NUM_TOOLS} tools")
    parser.add_argument("--threads", help="for the server")
    arguments = parser.parse_args()
    with running_server(arguments.plan, *(["--threads", arguments.threads] if arguments.threads else [])) as (url, _):
        url = url.removesuffix("/v1")
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        model = client.models.list().data[0].id
        if arguments.latency:
            measure_latency(client, url, model)
        else:
            measure_round_trips(client, model, DATA / ("agents_tuning.toml" if arguments.tuning else "agents.toml"))


if __name__ == "__main__":
    main()
