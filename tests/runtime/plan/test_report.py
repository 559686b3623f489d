import json
import os
import shutil
from pathlib import Path

import pytest

from precast.compiler.evaluate.limits import missed_limits
from precast.compiler.options import CompileOptions
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.report import Origin, Report

RELEASED = Path(__file__).parents[2] / "fixtures/plan-format-1"


def test_a_released_report_is_read_whole():
    written = json.loads((RELEASED / "report.json").read_text())
    assert json.loads(Plan(RELEASED).report.encode()).items() >= written.items()


@pytest.mark.parametrize(
    "content", [None, b"", b"[]", b"\xff\xfe", b'{"name": "\xff"}', b'{"fully_measured": true, "quality": {"kld": 0}}']
)
def test_a_plan_with_a_damaged_report_opens_and_meets_no_budget(content, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "mine", ignore=shutil.ignore_patterns("report.json"))
    if content is not None:
        (folder / "report.json").write_bytes(content)
    plan = Plan(folder)
    assert (plan.report, plan.name) == (Report(), "mine")
    assert "not been measured" in next(missed_limits(plan, CompileOptions(model="m", max_kld=1)))


def test_a_path_that_is_not_utf8_does_not_cost_the_report():
    origin = Origin(source=os.fsdecode(b"/caf\xe9"), base=Origin(source="owner/base"))
    report = Report.decode(Report(name="m").with_origin(origin).encode())
    assert (report.name, report.source, report.base) == ("m", "/caf?", origin.base)
