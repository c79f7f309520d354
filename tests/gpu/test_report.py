"""The report of `make device`, with stand-ins for the parts that need a card."""

import runpy
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def tool(pytestconfig, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--output", str(tmp_path / "report.md")])
    return runpy.run_path(str(pytestconfig.rootpath / "tools/device_report.py"))["main"].__globals__


def test_every_part_has_a_verdict_and_a_slow_one_keeps_its_output(tool, tmp_path):
    codes = {"good": "import os; print(os.getcwd() + '/')", "bad": "1 / 0"}
    parts = [tool["Part"](title, ["-c", code], 60) for title, code in codes.items()]
    parts.append(tool["Part"]("slow", ["-c", "import time; print('so far'); time.sleep(60)"], 1))
    tool.update(FIND_CARD="print('npu')", parts_for=lambda card: parts * (card == "npu"))
    assert tool["main"]() == 1
    report = (tmp_path / "report.md").read_text("utf-8")
    for text in "Machine: passed", "good: passed", "\n./\n", "bad: FAILED", "ZeroDivisionError":
        assert text in report
    assert "slow: ran out of time" in report


def test_networks_come_last_and_may_use_all_the_time_that_is_left(tool, tmp_path):
    assert all(
        "gpu-training" in it.arguments and it.may_stop for it in tool["parts_for"]("cuda")[-2:]
    )
    limits, parts = [], [tool["Part"]("quick", [], 100), tool["Part"]("networks", [], 50, True)]

    def run(part):
        limits.append(part.seconds)
        return tool["STOPPED"] if part.may_stop else "passed", "cuda"

    sys.argv += "--minutes", "20"
    tool.update(run=run, parts_for=lambda _: parts, time=SimpleNamespace(monotonic=lambda: 0))
    assert (tool["main"](), limits[-2:]) == (0, [200, 360])
    assert "networks: stopped when" in (tmp_path / "report.md").read_text("utf-8")


def test_the_real_parts_fit_ten_minutes_and_name_what_exists(tool, pytestconfig):
    from gradkernels._cli.command import _parser

    for part in (parts := tool["parts_for"]("cuda")):
        if "bench" in part.arguments:
            assert _parser().parse_args(part.arguments[2:]).device == "cuda"
        assert all((pytestconfig.rootpath / it).exists() for it in part.arguments if ".py" in it)
    assert sum(part.seconds + 8 for part in parts) + 60 < 600
