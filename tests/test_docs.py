"""The Python in the README and the manual runs. A page's blocks run in order, as one script."""

import re
from pathlib import Path

import pytest

import gradkernels.torch
from gradkernels._core import settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def code_of(page):
    """With blank lines for the prose, so that a traceback gives the page's own line numbers."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(settings.chosen, "threads", settings.chosen["threads"])
    names = {"__name__": page.stem}
    try:
        exec(compile(code_of(page), page, "exec"), names)
    finally:
        gradkernels.torch.disable()
    assert len(names) > 2, "the code defined nothing"
