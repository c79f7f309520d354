"""What a process without torch loads, and how it counts its threads."""

import os
import subprocess
import sys


def run_python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, "-c", f"import sys, numpy as np, gradkernels as gk\n{code}"]
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_package_and_its_references_load_no_compiler_or_framework():
    code = """
x = gk.hifloat8.encode(np.ones((1, 2, 2)))
gk.reference.avg_pool2d(x, 2), gk.hifloat8.decode(x)
print({"torch", "triton", "numba", "llvmlite", "en_dtypes", "ml_dtypes"} & set(sys.modules))
"""
    assert run_python(code) == "set()"


def test_numpy_calls_do_not_load_torch():
    code = "print(gk.avg_pool2d(np.ones((1, 2, 2), np.float32), 2).item(), 'torch' in sys.modules)"
    assert run_python(code) == "1.0 False"


def test_without_torch_the_thread_count_follows_openmps():
    assert run_python("print(gk.get_num_threads())", OMP_NUM_THREADS="5,2") == "5"
