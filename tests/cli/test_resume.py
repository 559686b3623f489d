import contextlib
import fcntl
import json
import signal
import subprocess
import sys
import time

import pytest

from precast.cli.main import main

STALLING = """
import sys
from precast.cli.main import main
from precast.runtime.core.loop import StepLoop

submit = StepLoop.submit
StepLoop.submit = lambda self, generations, listener: submit(
    self, [generation for generation in generations if generation.num_prompt_tokens < 50], listener
)
sys.exit(main())
"""
"""The command, with an engine that never finishes a long prompt."""


def write_prompts(path, count, first="p0"):
    prompts = [first, *(f"p{number}" for number in range(1, count))]
    path.write_text("".join(json.dumps({"id": id, "prompt": prompt}) + "\n" for id, prompt in enumerate(prompts)))


def ids(text):
    return [json.loads(line)["id"] for line in text.split("\n") if line]


@pytest.fixture
def command(tiny_plan, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    return ["run", str(tiny_plan()), "--raw", "--max-tokens", "2", "--threads", "1", "--input", "in.jsonl"]


@contextlib.contextmanager
def stalling(arguments, output):
    with output.open("w") as file, subprocess.Popen([sys.executable, "-c", STALLING, *arguments], stdout=file) as run:
        try:
            yield run
        finally:
            run.kill()


def wait_for_records(process, folder, pattern, count):
    deadline = time.monotonic() + 120
    while sum(path.read_bytes().count(b"\n") for path in folder.glob(pattern)) < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_slow_line_holds_up_no_other_and_a_signal_prints_them_in_order(command, tmp_path, number):
    write_prompts(tmp_path / "in.jsonl", 2001, first="slow " * 20)
    with stalling(command, tmp_path / "printed") as process:
        wait_for_records(process, tmp_path, "tmp/*.jsonl", 2000)
        process.send_signal(number)
        assert process.wait(60) == 130
    assert ids((tmp_path / "printed").read_text()) == list(range(1, 2001))
    assert not any((tmp_path / "tmp").iterdir())
    assert main([*command, "--output", "printed"]) == 0
    assert ids((tmp_path / "printed").read_text()) == list(range(2001))


def test_records_that_wait_to_be_printed_outlive_sigkill(command, tmp_path, capsys):
    write_prompts(tmp_path / "in.jsonl", 50, first="slow " * 20)
    with stalling(command, tmp_path / "printed") as process:
        wait_for_records(process, tmp_path, "tmp/*.jsonl", 49)
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert ids(out) == list(range(50)) and "49 of 50" in err
    assert not any((tmp_path / "tmp").iterdir())


def test_order_holds_while_the_temporary_file_is_compacted(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("precast.runtime.batch.output.MAX_PRINTED_BYTES", 500)
    lines = [json.dumps({"id": id, "prompt": "a", "max_tokens": 1 + id * 7 % 9}) for id in range(60)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert main(command) == 0 and ids(capsys.readouterr().out) == list(range(60))


def test_a_run_killed_three_times_ends_with_each_id_once(command, tmp_path):
    write_prompts(tmp_path / "in.jsonl", 4000, first="slow " * 20)
    out, kept = tmp_path / "out.jsonl", set()
    for count, number in ((500, signal.SIGKILL), (1500, signal.SIGTERM), (2500, signal.SIGKILL)):
        with stalling([*command, "--output", out], tmp_path / "printed") as process:
            wait_for_records(process, tmp_path, out.name, count)
            process.send_signal(number)
            process.wait(60)
        kept.update(out.read_bytes().split(b"\n")[:-1])
    assert main([*command, "--output", str(out)]) == 0
    assert ids(out.read_text()) == list(range(4000)) and kept <= set(out.read_bytes().split(b"\n"))


@pytest.mark.parametrize("torn", [1, 5, 30, -1])
def test_a_torn_last_line_is_run_again_and_whole_ones_are_not(command, tmp_path, torn):
    write_prompts(tmp_path / "in.jsonl", 3)
    assert main([*command, "--output", "out"]) == 0
    first, second, third = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    marked = third.replace(b'"text": "', b'"text": "kept')
    (tmp_path / "out").write_bytes(marked + first[:torn])
    assert main([*command, "--output", "out"]) == 0
    assert (tmp_path / "out").read_bytes() == first + second + marked


def test_a_corrected_line_and_an_added_one_are_run(command, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 0, "promt": "p0"}\n{"id": 1, "prompt": "p1"}\n')
    (tmp_path / "link").symlink_to("out")
    assert main([*command, "--output", "link"]) == main([*command, "--output", "link"]) == 2
    assert ids((tmp_path / "out").read_text()) == [0, 1]
    write_prompts(tmp_path / "in.jsonl", 3)
    assert main([*command, "--output", "link"]) == 0
    assert ids(text := (tmp_path / "out").read_text()) == [0, 1, 2] and "error" not in text


def test_results_are_never_mixed_and_no_other_file_is_touched(command, tmp_path, tiny_plan, capsys):
    def refusal(*arguments, output="out"):
        before = (tmp_path / output).read_bytes()
        assert main([*arguments, "--output", output]) == 2 and (tmp_path / output).read_bytes() == before
        return capsys.readouterr().err

    write_prompts(tmp_path / "in.jsonl", 3)
    assert main([*command, "--output", "out"]) == 0
    assert "other options" in refusal(*command, "--seed", "1")
    assert "another plan" in refusal("run", str(tiny_plan("int8")), *command[2:])
    assert "other than records" in refusal(*command, output="in.jsonl")
    (tmp_path / "notes").write_text("one line with no end")
    assert "other than records" in refusal(*command, output="notes")
    with (tmp_path / "out").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another run" in refusal(*command)
    write_prompts(tmp_path / "in.jsonl", 3, first="changed")
    assert "line 1 differs" in refusal(*command)
    write_prompts(tmp_path / "in.jsonl", 2)
    assert "line 3 differs" in refusal(*command)
