import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.cli.main import main
from precast.runtime import Engine, SamplingParams

PROMPTS = ['café, "two"\nlines; here', "plain"]
CSV = 'id,prompt,label\na,"café, ""two""\nlines; here",x\nb,plain,y\n'
SEMICOLONS = 'id;prompt;label\na;"café, ""two""\nlines; here";x\nb;plain;y\n'
TSV = 'id\tprompt\tlabel\na\t"café, ""two""\nlines; here"\tx\nb\tplain\ty\n'
OBJECTS = [{"id": "a", "prompt": PROMPTS[0], "label": "x"}, {"id": "b", "prompt": PROMPTS[1], "label": "y"}]


@pytest.fixture
def run(tiny_plan, capsys, tmp_path):
    def call(name, content, *arguments, encoding="utf-8", newline="\n"):
        if isinstance(content, str):
            content = content.replace("\n", newline).encode(encoding)
        (tmp_path / name).write_bytes(content)
        options = ["--raw", "--max-tokens", "6", "--input", str(tmp_path / name), *map(str, arguments)]
        status = main(["run", str(tiny_plan()), *options])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.split("\n") if line], err

    return call


@pytest.fixture(scope="module")
def expected(tiny_plan):
    with Engine(tiny_plan()) as engine:
        replies = engine.generate(PROMPTS, SamplingParams(max_tokens=6, temperature=0))
    return [(o["id"], o["label"], r.prompt_tokens, r.token_ids) for o, r in zip(OBJECTS, replies, strict=True)]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.tsv", TSV),
        ("semicolons.CSV", SEMICOLONS),
        ("declared.csv", "sep=;\n" + SEMICOLONS),
        ("titled.csv", "Prompt,,\n,,\n" + CSV.replace("x\n", "x\n,,\n\n") + ",,\n"),
        ("capitals.csv", CSV.replace("id,prompt", "ID,Prompt")),
        ("unicode-text.txt", TSV),
        ("piped", CSV),
        ("array.json", json.dumps(OBJECTS, indent=2)),
        ("compact.txt", json.dumps(OBJECTS)),
        ("jq.json", "\n".join(json.dumps(entry, indent=2) for entry in OBJECTS)),
        ("capitals.jsonl", "\n".join(map(json.dumps, OBJECTS)).replace('"prompt"', '"Prompt"')),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_kind_of_file_gives_the_same_records(run, expected, name, text, encoding, newline):
    status, records, _ = run(name, text, encoding=encoding, newline=newline)
    assert (status, [(r["id"], r["label"], r["prompt_tokens"], r["token_ids"]) for r in records]) == (0, expected)


def test_a_cell_sets_an_option_as_a_json_field_does(run):
    options = {"max_tokens": 3, "temperature": 0.7, "seed": 5, "ignore_eos": True, "stop": ["zz", "yy"]}
    _, from_json, _ = run("a.jsonl", json.dumps({"prompt": "a", **options}) + '\n"b"')
    table = 'Prompt;Max Tokens;temperature;seed;ignore_eos;stop\na;3;0,7;5;TRUE;"[""zz"", ""yy""]"\nb;;;;;\nc;1.000\n'
    _, (*from_table, ambiguous), _ = run("a.csv", table)
    assert [r["fingerprint"] for r in from_table] == [r["fingerprint"] for r in from_json]
    assert [r["token_ids"] for r in from_table] == [r["token_ids"] for r in from_json]
    assert ambiguous["line"] == 4 and "whole number" in ambiguous["error"]


def test_other_fields_are_carried_and_never_replace_the_reply(run):
    own = {"label": [1], "prompt_id": 2, "topic": "t", "text": "mine", "error": "e", "input_text": "taken"}
    status, (record,), _ = run("a.jsonl", json.dumps({"prompt": "a", **own}))
    assert status == 0 and "error" not in record and record["text"] != "mine"
    names = ["label", "prompt_id", "topic", "input_input_text", "input_error", "input_text"]
    assert [record[name] for name in names] == list(own.values())


def test_a_near_miss_of_an_option_is_an_error(run):
    misses = {"max_token": "max_tokens", "temprature": "temperature", "tpo_k": "top_k", "max_new_tokens": "max_tokens"}
    misses |= {"guided_json": "json_schema", "system": "messages"}
    status, records, _ = run("a.jsonl", "\n".join(json.dumps({"id": key, "prompt": "a", key: 1}) for key in misses))
    assert status == 2 and all(f"Use '{misses[record['id']]}'" in record["error"] for record in records)


@pytest.mark.parametrize(
    "bad",
    [
        r'{"prompt": "b", "regex": "\ud800"}',
        r'{"prompt": "b", "choices": ["\ud800"]}',
        r'{"prompt": "b", "json_schema": {"const": "\udc00"}}',
        r'{"messages": [{"role": "user", "content": "b"}, 7], "label": "\ud800"}',
        '{"prompt": "b", "logit_bias": {"%s": 1}}' % ("1" * 5000),
        '{"prompt": "b", "seed": %s}' % ("1" * 5000),
        '{"prompt": %s}' % ("[" * 5000),
        '{"prompt": "b", "label": %s}' % ("[" * 200 + "]" * 200),
        json.dumps({"messages": json.dumps([{"role": "user", "content": "b"}])}),
    ],
    ids=range(9),
)
def test_whatever_a_line_holds_it_spoils_no_other(run, bad):
    status, records, _ = run("a.jsonl", f'"a"\n{bad}\n"c"')
    assert (status, ["error" in record for record in records]) == (2, [False, True, False])


def test_a_list_that_is_not_json_is_never_taken_for_text(run):
    messages = [{"role": "user", "content": "a"}]
    rows = [(messages, ""), (json.dumps(messages)[:-1], ""), ("a", ["x", "y"]), ("[a] plain text", "[INST]")]
    csv.writer(table := io.StringIO()).writerows([("messages", "stop"), *rows])
    status, records, _ = run("a.csv", table.getvalue().encode())
    assert (status, ["looks like a list" in x.get("error", "") for x in records]) == (2, [True, True, True, False])
    assert "error" not in records[-1]


def test_a_bad_row_spoils_no_other(run):
    status, records, _ = run("a.csv", b"id,prompt\n1,Hello, world\n2,caf\xe9\n3,\n4,fine\n")
    assert all(cause in r["error"] for cause, r in zip(["more cells", "UTF-8", "prompt"], records, strict=False))
    assert (status, records[3]["id"], len(records[3]["token_ids"])) == (2, "4", 6)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,question\n1,Why?\n2,prompt\n", "no column named prompt"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "line 2, has a quotation mark"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", "id,prompt\n,\n", "no prompts"),
        ("a.json", '[\n {"prompt": "a"},\n {"prompt": b}\n]', "line 3, is not valid JSON"),
        ("a.json", '[\n {"prompt": "a"},\n', "not valid JSON"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00", "binary"),
        ("a.txt", "a\nb\n".encode("utf-16-le"), "byte-order mark"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(run, name, content, cause):
    status, records, message = run(name, content)
    assert (status, records) == (2, []) and cause in message


def test_prose_is_not_taken_for_a_table_or_for_json(run):
    lines = ["[INST] Define these three English words: eager, prompt, late.", "prompt", '"Quoted", he said']
    status, records, _ = run("a.txt", "\n".join(lines))
    assert (status, [record["prompt_tokens"] - 1 for record in records]) == (0, list(map(len, lines)))


CELLS = st.text(st.sampled_from("ab ,;\t|\"'\né\u2028🦜"), min_size=1).filter(str.strip)


@settings(max_examples=200)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_any_table_that_is_written_is_read_back(tmp_path_factory, rows, delimiter, encoding):
    from precast.runtime.batch.prompt_file import read_jobs

    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("prompt", "label"), *rows])
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(text.getvalue().encode(encoding))
    assert [(job.prompt, job.carried["label"]) for job in read_jobs(str(path))] == rows


def test_a_schema_saved_on_windows_is_read(run, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": "é"}\n', encoding="utf-16", newline="\r\n")
    assert run("a.txt", "a", "--json-schema", schema)[1][0]["text"] == '"é"'


def test_bench_reads_the_same_files(tiny_plan, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Title;\nPrompt;Max tokens;ignore_eos\nabc;2;TRUE\n", encoding="utf-16")
    options = ["--raw", "--input", str(tmp_path / "a.csv"), "--concurrency", "1", "--requests", "3", "--json"]
    assert main(["bench", str(tiny_plan()), *options]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["prompt_tokens"], result["output_tokens"]) == (12, 6)
