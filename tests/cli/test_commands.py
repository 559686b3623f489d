import io
import json
import shutil

import pytest
import tiny
from harness import HOST_TARGET, precast

from precast.cli.main import main
from precast.runtime import Engine, SamplingParams


@pytest.fixture
def run(tiny_plan, capsys):
    def call(*arguments):
        status = main(["run", str(tiny_plan()), "--max-tokens", "6", *map(str, arguments)])
        output = capsys.readouterr().out
        return status, [json.loads(line) for line in output.split("\n") if line] if output[:1] == "{" else output

    return call


def test_run_prints_what_the_api_returns(run, tiny_plan):
    with Engine(tiny_plan()) as engine:
        chat = engine.chat(tiny.CONVERSATION, SamplingParams(max_tokens=6, temperature=0))
        (raw,) = engine.generate("Hi", SamplingParams(max_tokens=6, temperature=0.7, seed=4))
    assert run("--system", tiny.CONVERSATION[0]["content"], "-p", tiny.CONVERSATION[1]["content"]) == (
        0,
        chat.text + "\n",
    )
    assert run("-p", "Hi", "--raw", "--temperature", 0.7, "--seed", 4, "--json")[1][0]["token_ids"] == raw.token_ids


def test_a_prompt_can_be_a_plain_argument(run, tiny_plan, capsys):
    assert main(["run", str(tiny_plan()), "Hi there", "--max-tokens", "6"]) == 0
    assert (0, capsys.readouterr().out) == run("-p", "Hi there")


def test_a_chat_remembers_until_it_is_cleared(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/clear\none\n"))
    _, (first, second, again) = run("--json")
    assert second["prompt_tokens"] > 2 * first["prompt_tokens"] - 12 and second["cached_tokens"] > 0
    assert again["token_ids"] == first["token_ids"]


def test_a_bad_line_gets_an_error_record_and_the_rest_run(run, tmp_path):
    lines = [
        b'{"id": "a", "prompt": "one"}',
        b'{"prompt": "cut sho',
        b'{"prompt": "caf\xe9"}',
        b'{"promt": "one"}',
        b'{"prompt": "one", "temperature": -1}',
        json.dumps({"id": 7, "prompt": "x" * 2000}).encode(),
        b'{"messages": [{"role": "user"}]}',
        b"[1]",
        b"",
        b'{"messages": [{"role": "user", "content": "one"}], "max_tokens": 2}',
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    status, (first, *bad, last) = run("--input", tmp_path / "in.jsonl")
    causes = ["valid JSON", "UTF-8", "promt", "temperature", "context", "content", "object"]
    assert all(cause in record["error"] for cause, record in zip(causes, bad, strict=True))
    assert (status, first["id"], bad[4]["id"], last["line"]) == (2, "a", 7, 10)
    assert last["token_ids"] == first["token_ids"][:2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["café\n\ntwo \n", '{"prompt": "café"}\n\n"two"'])
def test_a_file_saved_on_windows_works_like_a_clean_one(run, text, encoding, tmp_path):
    (tmp_path / "clean.txt").write_text("café\n\ntwo")
    (tmp_path / "saved.txt").write_text(text, encoding=encoding, newline="\r\n")
    assert run("--input", tmp_path / "saved.txt") == run("--input", tmp_path / "clean.txt")


def test_a_model_is_compiled_once_and_again_when_it_changes(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "mine")
    first, second = (precast("run", "mine", "-p", "Hi", "--max-tokens", 9, cwd=tmp_path) for _ in range(2))
    assert "Compiling" in first.stderr and not second.stderr and first.stdout == second.stdout
    tiny.edit_json(model / "config.json", rope_theta=9.0)
    changed = precast("run", "mine", "-p", "Hi", "--max-tokens", 9, cwd=tmp_path)
    assert "Compiling mine to" in changed.stderr and changed.stdout != first.stdout
    assert main(["check", str(tmp_path / "artifacts/mine-int8")]) == 0


def test_export_compile_and_inspect_need_no_other_program(checkpoint, new_cache, tmp_path):
    bare = {"env": {"PATH": "/nonexistent", "PRECAST_CACHE_DIR": new_cache.name}, "cwd": tmp_path}
    exported = json.loads(precast("export", checkpoint, "-o", "onnx", "--quant", "int4", "--json", **bare).stdout)
    built = precast("compile", exported["model"], "-o", "plan", "--target", HOST_TARGET, "--json", **bare)
    summary = json.loads(built.stdout)
    assert list(summary["formats"]) == ["int4", "int6", "int5"] and summary["layers"] == 2
    assert json.loads(precast("inspect", "plan", "--json", **bare).stdout) == summary
    assert f"{HOST_TARGET}: runs here" in precast("inspect", "plan", **bare).stdout
    bare["env"]["PYTHONIOENCODING"] = "ascii"
    assert precast("run", "plan", "-p", "Hi", "--regex", r"\x{1F99C}", **bare).stdout == "🦜\n"


def test_targets_marks_one_default_that_runs_here(capsys):
    assert main(["targets", "--json"]) == 0
    (default,) = [row for row in json.loads(capsys.readouterr().out) if row["default"]]
    assert default["unmet"] is None


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "/nowhere"],
        ["compile", "/nowhere"],
        ["run", "artifacts/nowhere"],
        ["run", ".", "--input", "/nowhere"],
    ],
)
def test_an_error_is_one_line_and_a_traceback_only_on_request(arguments, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and "nowhere" in line
    with pytest.raises(Exception, match="nowhere"):
        main([*arguments, "--debug"])
