"""CONTRIBUTING.md's new operator comes under every common rule, with no other change."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gradkernels

ROOT = Path(__file__).parents[1]
RULES = (
    "tests/core",
    "tests/test_reference.py",
    "tests/test_public_api.py",
    "tests/torch/test_operators.py",
    "tests/safety/test_properties.py",
)


def test_the_worked_example_takes_three_files(tmp_path):
    shutil.copytree(Path(gradkernels.__file__).parent, tmp_path / "src" / "gradkernels")
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    changes = re.findall(r"^```python\n# (\S+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert len(changes) == 3
    for name, code in changes:
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)

    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-k",
        "scale",
        tmp_path / "src" / "gradkernels" / "__init__.py",
        *RULES,
    ]
    command += ["--config-file", "pyproject.toml", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for rule in "any_strides", "every_thread_count", "prints_its_fields", "opcheck", "derivative":
        assert re.search(rf"{rule}\w*\[\S*scale\S*\] PASSED", done.stdout), rule
