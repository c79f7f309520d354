"""Fixtures for the tests that need a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

_PRELUDE = """import os, sys
import numpy as np, gradkernels as gk
from tests.safety.standalone import *
"""

_NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
"""The scripts start more threads than a small machine has cores."""


class Python:
    """Runs scripts in new interpreters, which have `standalone`'s names and no torch loaded."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, code, *, prelude=_PRELUDE, **environment):
        script = self._folder / f"script{len(self._started)}.py"
        script.write_text(prelude + textwrap.dedent(code), "utf-8")
        inherited = {name: text for name, text in os.environ.items() if "NUM_THREADS" not in name}
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", script],
            env=inherited
            | _NO_SPINNING
            | {"PYTHONPATH": path}
            | {k: str(v) for k, v in environment.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self._started.append(process)
        return process

    @staticmethod
    def finish(process, status=0):
        """Its output. The time limit only turns a deadlock into a failure."""
        out, err = process.communicate(timeout=900)
        assert process.returncode == status, f"{out}\n{err}"
        return subprocess.CompletedProcess(process.args, status, out.strip(), err)

    def __call__(self, code, status=0, **options):
        return self.finish(self.start(code, **options), status)

    def stop(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
                process.communicate()


@pytest.fixture
def python(tmp_path_factory):
    runner = Python(tmp_path_factory.mktemp("scripts"))
    yield runner
    runner.stop()
