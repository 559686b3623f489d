"""`precast embed`, and the other commands on a plan that does not generate."""

import json
import os

import encoders
import numpy as np
import pytest
from encoders import TEXTS

from precast.cli.main import main
from precast.compiler import QualityError, compile_model
from precast.runtime import OptionError

SHORT = TEXTS[:4]


@pytest.fixture
def precast(capsys):
    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


def test_texts_from_arguments_and_each_kind_of_file_give_the_same_rows(precast, encoder_plan, tmp_path):
    files = {
        "a.txt": "\r\n\r\n".join(SHORT),
        "a.jsonl": "\n".join(json.dumps({"line": i, "Text": text}) for i, text in enumerate(SHORT)),
        "a.csv": "id,text\n" + "".join(f'{i},"{text}"\n' for i, text in enumerate(SHORT)),
    }
    records = {"": precast("embed", encoder_plan("bert"), *SHORT)[1]}
    for name, content in files.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
        records[name] = precast("embed", encoder_plan("bert"), "--input", tmp_path / name)[1]
    records = {name: list(map(json.loads, output.splitlines())) for name, output in records.items()}
    for own in records.values():
        np.testing.assert_allclose([x["embedding"] for x in own], encoders.expected("bert")[:4], atol=2e-5)
    assert (records["a.txt"][1]["line"], records["a.jsonl"][1]["input_line"], records["a.csv"][1]["id"]) == (3, 1, "1")


def test_a_long_text_is_named_before_any_work_unless_it_may_be_cut(precast, encoder_plan, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(TEXTS))
    command = ("embed", encoder_plan("bert"), "--input", tmp_path / "a.json", "-o", tmp_path / "a.npy")
    status, _, error = precast(*command)
    assert status == 2 and "a.json, item 7, has" in error and not (tmp_path / "a.npy").exists()
    assert precast(*command, "--truncate", "--prompt-name", "query")[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), encoders.expected("bert-query"), atol=2e-5)


def test_a_prompt_file_may_hold_requests_for_embeddings(precast, encoder_plan, tmp_path):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": SHORT}}
    (tmp_path / "a.jsonl").write_text(json.dumps(line))
    status, output, error = precast("run", encoder_plan("bert"), "--input", tmp_path / "a.jsonl")
    rows = [x["embedding"] for x in json.loads(output)["response"]["body"]["data"]]
    np.testing.assert_allclose(rows, encoders.expected("bert")[:4], atol=2e-5)
    assert (status, error) == (0, "")


@pytest.mark.parametrize("command", [["run", "Hi"], ["run"], ["bench"], ["bench", "--profile"]])
def test_a_command_that_generates_says_what_the_plan_is_for(command, precast, encoder_plan):
    status, output, error = precast(command[0], encoder_plan("bert"), *command[1:])
    assert (status, output) == (2, "") and error.startswith("error: ") and "`precast embed`" in error


def test_a_build_reports_its_cosine_and_can_be_held_to_it(precast, encoder, tmp_path):
    config = tmp_path / "precast.toml"
    config.write_text(f"[plans.a]\nmodel = '{encoder('modernbert')}'\nmin_cosine = 0.99")
    status, output, _ = precast("compile", "--config", config)
    assert status == 0 and "embed: max pooling, 40 dimensions" in output and "cosine 0.99" in output
    measured = json.loads(precast("eval", tmp_path / "artifacts/a", "--json")[1])
    assert 0.99 < measured["lowest_cosine"] < measured["cosine"] < 1
    assert precast("check", "--config", config)[0] == 0
    config.write_text(config.read_text().replace("0.99", "1"))
    assert f"its cosine is {measured['cosine']:.7g}, under min_cosine 1" in precast("check", "--config", config)[1]
    with pytest.raises(QualityError, match=r"under min_cosine 1\. Lower the limit"):
        compile_model(tmp_path / "artifacts/a", min_cosine=1)


@pytest.mark.parametrize("name", ["bert-reranker", "modernbert-classifier"])
def test_an_unquantized_classifier_agrees_with_its_model(name, precast, encoder_plan, tmp_path):
    (tmp_path / "own.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    measured = json.loads(precast("eval", encoder_plan(name), "--text", tmp_path / "own.txt", "--json")[1])
    assert measured["agreement"] == 1 and measured["largest_score_error"] < 1e-4 and measured["texts"] >= 7


@pytest.mark.skipif(not os.environ.get("PRECAST_LARGE_TESTS"), reason="it builds kernels of its own")
def test_calibration_on_a_users_text_loses_less(encoder, tmp_path):
    (tmp_path / "own.txt").write_text(" ".join(TEXTS), encoding="utf-8")
    losses = []
    for text in (None, tmp_path / "own.txt"):
        plan = compile_model(encoder("bert"), tmp_path / "plan", quant="int4", calibration_text=text, evaluate=False)
        losses.append(1 - encoders.cosines(encoders.plan_outputs(plan), encoders.expected("bert")).mean())
    assert losses[1] < losses[0] / 2


def test_a_limit_for_another_task_is_refused(encoder, checkpoint, tmp_path):
    for model, options, message in [
        (encoder("bert"), {"max_kld": 0.1}, "embedding model.*Use --min-cosine"),
        (encoder("bert"), {"max_kld": 0.1, "quant": "auto"}, "--quant auto"),
        (encoder("bert"), {"calibrate": True}, "Give at least 168 with --calibration-text"),
        (encoder("distilbert"), {"min_cosine": 0.9}, "classifier.*Use --min-agreement"),
        (checkpoint, {"min_agreement": 0.9}, "Use --max-kld"),
        (checkpoint, {"min_cosine": 99}, "up to 1"),
    ]:
        with pytest.raises(OptionError, match=message):
            compile_model(model, tmp_path / "plan", **options)
