"""Conformance cases that earlier releases wrote keep their verdicts. Never change the files.

`gradkernels cases` of the release that wrote `v2` also wrote `v2/cases`, and its kernels answered.
"""

import json
import shutil
from pathlib import Path

FOLDER = Path(__file__).parent


def test_stored_cases_are_read_and_judged(command):
    outcome = command("check", FOLDER / "cases_v1")
    assert outcome.out.splitlines()[-1] == "5 right, 1 wrong"
    assert "WRONG      doubled" in outcome.out
    assert command("check", FOLDER / "v2/cases").out.splitlines()[-1] == "8 right"


def test_stored_cases_with_their_keys_sorted(command, tmp_path):
    for path in shutil.copytree(FOLDER / "v2/cases", tmp_path / "cases").glob("*/case.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert command("check", tmp_path / "cases").out.splitlines()[-1] == "8 right"


def test_stored_cases_can_be_shrunk(command, tmp_path):
    for case in (FOLDER / "v2/cases").iterdir():
        assert (
            command("cases --count 4 --shrink", case, "--output", tmp_path / case.name).status == 0
        )
        assert command("check", tmp_path / case.name).out.splitlines()[-1] == "4 unanswered"
