import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from serving import Server

from precast.cli.main import main
from precast.runtime.bench.roofline import CpuProbes
from precast.runtime.plan.folder import Plan


@pytest.fixture
def bench(capsys):
    def call(subject, *arguments):
        status = main(["bench", str(subject), "--output-tokens", "5", "--json", *map(str, arguments)])
        return status, json.loads(capsys.readouterr().out)

    return call


def test_a_plan_gets_a_prediction_and_a_page_of_charts(bench, tiny_plan, tmp_path):
    page = tmp_path / "report.html"
    status, report = bench(tiny_plan(), "--concurrency", 1, 3, "--requests", 6, "--prompt-tokens", 9, "--html", page)
    assert status == 0 and [(x["load"], x["output_tokens"]) for x in report["results"]] == [(1, 30), (3, 30)]
    assert report["results"][0]["decode"].keys() == {"predicted", "measured"}
    charts = [
        ElementTree.fromstring("<svg" + x.partition("</svg>")[0] + "</svg>") for x in page.read_text().split("<svg")[1:]
    ]
    assert [len(chart.findall("circle")) for chart in charts] == [6, 6, 6, 2]
    assert "http" not in page.read_text()


def test_the_prediction_is_the_best_bandwidth_over_the_bytes_of_a_step(bench, tiny_plan, monkeypatch):
    rates = iter([1e9, 2e9, 4e9, 3e9])  # of memory, then before, between and after the two levels
    monkeypatch.setattr(CpuProbes, "bandwidth", lambda *_: next(rates))
    _, report = bench(tiny_plan("int8"), "--concurrency", 1, 1, "--requests", 2, "--prompt-tokens", 9)
    manifest = Plan(tiny_plan("int8")).manifest
    (layout,) = manifest.layouts.values()
    weights = sum(tensor.nbytes for weight in layout.weights if weight.streamed for tensor in weight.tensors)
    kv_bytes_a_token = layout.page_bytes / manifest.page_size
    assert report["machine"]["bandwidth_gb_per_second"] == 1
    for result in report["results"]:
        context = result["prompt_tokens"] / 2 + 5 / 2
        assert result["decode"] == {
            "predicted": pytest.approx(4e9 / (weights + context * kv_bytes_a_token)),
            "measured": pytest.approx(1000 / result["between_tokens_ms"]["p50"]),
        }


def test_no_rate_is_predicted_with_speculation(bench, tiny_plan):
    _, report = bench(tiny_plan(), "--speculate", "ngram", "--concurrency", 1, "--requests", 1, "--prompt-tokens", 9)
    assert report["results"][0]["decode"] is None and "speculation" in report["notes"][0]


def test_a_server_is_sent_the_users_prompts_at_a_rate(bench, tiny_plan, tmp_path):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "abc", "ignore_eos": true}}\n"{"x" * 2000}"')
    with Server(tiny_plan(), "--api-key", "k") as server:
        options = ["--rate", 50, "--requests", 4, "--raw", "--input", tmp_path / "in.jsonl", "--api-key", "k"]
        status, report = bench(server.url.removesuffix("/v1"), *options)
    (result,) = report["results"]
    assert (status, result["failed"], result["prompt_tokens"], result["output_tokens"]) == (1, 2, 8, 10)
    assert "400" in result["first_error"]


class PlainServer(BaseHTTPRequestHandler):
    """Knows no extensions, reports no usage, and writes its events with CRLF."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        unknown = sorted({"ignore_eos", "stream_options"} & set(body))
        self.send_response(400 if unknown else 200)
        self.end_headers()
        deltas = [{"delta": {"role": "assistant"}}, *[{"delta": {"content": "a"}}] * 3, {"finish_reason": "stop"}]
        events = "".join(f": ping\r\n\r\ndata:{json.dumps({'choices': [delta]})}\r\n\r\n" for delta in deltas)
        self.wfile.write((f"Unknown argument: {unknown[0]}" if unknown else events).encode())


def test_a_server_without_extensions_is_measured_and_the_report_says_how(bench):
    with ThreadingHTTPServer(("127.0.0.1", 0), PlainServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        status, report = bench(f"http://127.0.0.1:{server.server_port}/v1", "--model", "m", "--concurrency", 2)
        server.shutdown()
    assert (status, report["results"][0]["output_tokens"], len(report["notes"])) == (0, 24, 3)


def test_a_profile_counts_each_kernels_work_and_holds_it_against_its_roofline(bench, tiny_plan, capsys):
    plan = tiny_plan("int8")
    status, report = bench(plan, "--profile", "--prompt-tokens", 20, "--concurrency", 1, 3)
    assert status == 0 and [(x["sequences"], x["tokens"]) for x in report["steps"]] == [(1, 20), (1, 1), (3, 1)]
    manifest = Plan(plan).manifest
    (layout,) = manifest.layouts.values()
    weights = sum(math.prod(weight.shape) for weight in layout.weights if weight.packed and weight.streamed)
    step = report["steps"][2]

    def total(kind, key):
        return sum(kernel[key] for kernel in step["kernels"] if kernel["name"].startswith(kind))

    assert total("linear", "products") == 3 * weights and total("attend", "calls") == len(manifest.state)
    assert total("attend", "bytes") == 3 * 21 * layout.page_bytes // manifest.page_size
    assert 0 < total("", "ms") < step["ms"] and all(kernel["ms"] > 0 for kernel in step["kernels"])
    assert all(kernel["bound"] and kernel["share_of_roofline"] > 0 for kernel in step["kernels"] if kernel["bytes"])
    assert main(["bench", str(plan), "--profile", "--concurrency", "2"]) == 0
    assert re.search(r"linear_\d+ +int8 \d+x\d+.*% of (bandwidth|arithmetic)\n", capsys.readouterr().out)


def test_a_profile_takes_the_best_roof_over_the_bytes_that_its_step_reads(bench, tiny_plan, monkeypatch):
    asked = []

    def bandwidth(self, working_set=None):
        asked.append(working_set)
        return 8e3 if len(asked) == 4 else 1e3  # so slow that it binds every kernel

    monkeypatch.setattr(CpuProbes, "bandwidth", bandwidth)
    monkeypatch.setattr(CpuProbes, "arithmetic", lambda *_: 1e12)
    _, report = bench(tiny_plan(), "--profile", "--prompt-tokens", 20, "--concurrency", 1)
    step = report["steps"][0]
    size = sum(kernel["bytes"] for kernel in step["kernels"])
    assert asked[3] == pytest.approx(size)
    assert step["share_of_roofline"] == pytest.approx(size / 8e3 / (step["ms"] / 1000))  # far over 1: nothing clamps it


@pytest.mark.parametrize(
    ("subject", "arguments", "remedy"),
    [
        ("http://127.0.0.1:1/v1", [], "rather than a URL"),
        (None, ["--rate", "1"], "--rate has no effect"),
        (None, ["--concurrency", "257"], "Lower --concurrency"),
        (None, ["--prompt-tokens", "99999"], "Lower --concurrency or --prompt-tokens"),
    ],
)
def test_what_cannot_be_profiled_is_refused(subject, arguments, remedy, tiny_plan, capsys):
    assert main(["bench", str(subject or tiny_plan()), "--profile", *arguments]) == 2
    assert remedy in capsys.readouterr().err
