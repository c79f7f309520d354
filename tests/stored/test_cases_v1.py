"""Conformance cases in format version 1 keep their verdicts. Never change the files."""

from pathlib import Path

FOLDER = Path(__file__).parent / "cases_v1"


def test_stored_cases_are_read_and_judged(command):
    outcome = command("check", FOLDER)
    assert outcome.out.splitlines()[-1] == "5 right, 1 wrong"
    assert "WRONG      doubled" in outcome.out
