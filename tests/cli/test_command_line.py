import contextlib
import functools
import importlib
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from precast.cli.main import COMMANDS, main

PRECAST = [sys.executable, "-c", "from precast.cli.main import main; raise SystemExit(main())"]


@pytest.fixture
def parse(monkeypatch):
    """The arguments that a command would get, with each group's own flags."""

    def call(line):
        words, got = shlex.split(line), {}
        module = importlib.import_module(f"precast.cli.{words[0]}")
        monkeypatch.setattr(module, "command", functools.wraps(module.command)(lambda **given: got.update(given)))
        assert main(words) == 0
        return got

    return call


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bench a --concurrency 1 4 16 --html r.html", {"concurrency": [1, 4, 16]}),
        ("bench --concurrency 1 4 a --concurrency=8", {"concurrency": [1, 4, 8], "subject": "a"}),
        ("bench http://127.0.0.1/v1 --rate 0.5 1 2 --input p --json", {"rate": [0.5, 1, 2], "input_file": "p"}),
        ("bench a --profile --prompt-tokens 512 --warmup 0", {"profile": True, "prompt_tokens": 512, "warmup": 0}),
        ("compile m --target a --target b -o=p --no-eval", {"target": ["a", "b"], "output": "p", "no_eval": True}),
        ("compile m --quant auto --max-kld 0.035 --calibrate", {"quant": "auto", "max_kld": 0.035, "calibrate": True}),
        ("run a -p -o=x --presence-penalty -0.5", {"prompt": "-o=x", "presence_penalty": -0.5, "output": None}),
        ("run --choice 1 --choice 2 3 --stop ''", {"choice": ["1", "2"], "plan": "3", "stop": [""]}),
        ("run a --speculate ngram --no-prefix-cache -- -p=x", {"speculate": "ngram", "text": "-p=x"}),
        ("serve a --port 0 --max-queue 2 --draft b", {"port": 0, "max_queue": 2, "draft": "b"}),
        ("cache --prune 2048", {"prune": 2048}),
    ],
)
def test_documented_spellings_are_read(parse, line, expected):
    got = parse(line)
    assert {name: got[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run a --max-token 3", "Did you mean '--max-tokens'?"),
        ("run a --temp 3", "Did you mean '--temperature'?"),
        ("compile a --qaunt int4", "Did you mean '--quant'?"),
        ("--versoin", "Did you mean '--version'?"),
        ("complie a", "Did you mean 'compile'?"),
        ("run", "PLAN"),
        ("export a", "--output"),
        ("run a --seed [/bold]", "'[/bold]'"),
        ("run a --speculate other", "ngram"),
        ("run a b -p c", "PROMPT and --prompt"),
        ("run a -p '' --input c", "--prompt and --input"),
        ("run a --raw --system b", "--raw and --system"),
        ("run a --regex b --choice c", "--regex and --choice"),
        ("run a --json-schema {", "not valid JSON"),
        ("diff a b --json --markdown", "--markdown and --json"),
        ("compile --max-kld 0", "--max-kld needs a MODEL"),
        ("bench a --concurrency 1 --rate 1", "--concurrency and --rate"),
        ("bench a --concurrency 1 0", "--concurrency"),
        ("bench a --concurrency", "--concurrency"),
        ("bench a --rate nan", "--rate"),
    ],
)
def test_misuse_is_one_line_that_names_the_cause(line, message, capsys):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and message in err and err.count("\n") == 1


def test_the_bare_command_shows_help_and_each_command_has_its_own(capsys):
    assert main([]) == 2
    bare = capsys.readouterr().out
    for name in COMMANDS:
        assert re.search(rf"\b{name}  ", bare)
        assert main([name, "-h"]) == 0 and f"precast {name}" in capsys.readouterr().out
    assert main(["--version"]) == 0 and re.fullmatch(r"precast \d\S+\n", capsys.readouterr().out)


def test_debug_may_come_before_the_command():
    with pytest.raises(Exception, match="nowhere"):
        main(["--debug", "inspect", "/nowhere"])


@pytest.mark.parametrize(("typed", "offered"), [("com", "compile"), ("run a --max-t", "--max-tokens")])
def test_the_shell_completes_commands_and_flags(typed, offered):
    asked = {"COMP_WORDS": f"precast {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = os.environ | asked | {"_PRECAST_COMPLETE": "complete_bash"}
    assert subprocess.check_output(PRECAST, env=environment, text=True).split() == [offered]


def test_one_prompt_loads_neither_rich_nor_another_command(tiny_plan):
    script = f"""
import sys
from precast.cli.main import main
assert main(["run", {str(tiny_plan())!r}, "hi", "--max-tokens", "3"]) == 0
assert not {{"rich", "pydantic", "prompt_toolkit", "precast.cli.bench", "precast.runtime.batch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_table_shows_text_as_it_is_with_a_row_a_line(tiny_plan, tmp_path, capsys):
    plan = shutil.copytree(tiny_plan(), tmp_path / "[" / f"bold] [red]:smile: {'long ' * 30}name")
    assert main(["inspect", str(plan)]) == 0
    assert re.match(rf"Plan +{re.escape(str(plan))} \(format \d+\)\nModel", capsys.readouterr().out)


def test_a_bar_on_the_terminal_leaves_the_records_alone(tiny_plan, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    command = [*PRECAST, "run", tiny_plan(), "--input", tmp_path / "in.txt", "--choice", "[/b]:smile:"]
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
            while part := file.read(4096):
                drawn += part
        assert [json.loads(line)["text"] for line in run.stdout] == ["[/b]:smile:"] * 2
    assert b"2/2" in drawn and b"smile" not in drawn
