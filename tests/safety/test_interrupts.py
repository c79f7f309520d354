"""Ctrl-C, at any moment, leaves no thread in the caller's memory and the library usable."""

import pytest

_INTERRUPT_AT = """
import gc, itertools, threading

def interrupted(action, moment, files):
    '''Run `action`, with Ctrl-C at its nth call or return in these files, where Python checks.'''
    seen = itertools.count()

    def profile(frame, event, argument):
        # Python 3.14 checks there too, and so can leave any lock held, even those of `threading`.
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if event != "c_call" and any(name in frame.f_code.co_filename for name in files):
            if next(seen) == moment:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt as error:
        error.cycle = error  # As a debugger or notebook does, leave the frames to the collector.
    finally:
        sys.setprofile(None)
    return next(seen) > moment
"""


def test_an_interrupted_start_of_helpers_harms_nothing(python):
    code = """
from gradkernels._cpu import pool

helpers, files = pool.Pool(), ["pool.py", "threading.py"]
pool._serve.address()
for moment in range(100):
    wanted = 1 + moment // 4
    interrupted(lambda: helpers.grow(wanted), moment, files)
helpers.grow(wanted)
gk.set_num_threads(4)
check_pooling()
print(sum(it.is_alive() for it in helpers._helpers.values()) == wanted)
"""
    assert python(_INTERRUPT_AT + code).stdout == "True"


def test_an_interrupted_compilation_harms_nothing(python, tmp_path):
    code = """
from gradkernels._cpu import target
from gradkernels._cpu.jit import compiler, module

def load(name):
    with module.tracing(target.current(), name, "") as empty:
        return compiler.load(empty)

load("first")
for moment in itertools.count():
    if not interrupted(lambda: load(f"f{moment}"), moment, ["llvmlite", "_cpu", "threading"]):
        break
    gc.collect()
other = threading.Thread(target=lambda: print(bool(check_pooling()), moment), daemon=True)
other.start()
other.join(120)
"""
    worked, moments = python(_INTERRUPT_AT + code, GRADKERNELS_CACHE_DIR=tmp_path).stdout.split()
    assert worked == "True"
    assert int(moments) > 0


@pytest.mark.parametrize(
    "first", ["", pytest.param("import torch; torch.set_num_threads(3)", marks=pytest.mark.stress)]
)
def test_real_signals_during_long_calls(python, first):
    code = f"""
import signal, threading, time
{first}
signal.signal(signal.SIGINT, signal.default_int_handler)
gk.set_num_threads(3)
x, window = normal(1, 32, 12, 32, 32), ((1,) * 5, (1,) * 6, (1,) * 5, 1, "NCDHW")

def call():
    return gk.conv3d_backprop_filter(x, (32, 32, 3, 3, 3), x, *window)

expected = call()
for delay in np.linspace(0.001, 0.02, 20):
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            assert (call() == expected).all()
    except KeyboardInterrupt:
        print((call() == expected).all())
"""
    assert python(code).stdout.split() == ["True"] * 20
