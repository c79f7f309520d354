"""Fixtures for the whole suite."""

import sys

import numpy as np
import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.command import command, uninstall  # noqa: E402, F401
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, LAYOUTS, TYPES  # noqa: E402

# Each entry compiles every kernel anew, so this samples target × type × layout. The full product of
# type and layout runs on the host's own target.
VARIANTS = {
    "4 lanes-float32-last": ({"lanes": 4}, FLOAT32, "last"),
    "4 lanes-bfloat16-first": ({"lanes": 4}, BFLOAT16, "first"),
    "8 lanes-float32-first": ({"lanes": 8}, FLOAT32, "first"),
    "8 lanes-float32-last": ({"lanes": 8}, FLOAT32, "last"),
    "16 lanes-float32-first": ({"lanes": 16}, FLOAT32, "first"),
    "16 lanes-float16-last": ({"lanes": 16}, FLOAT16, "last"),
    "generic-float16-first": ({"isa": "generic"}, FLOAT16, "first"),
}


@pytest.fixture(params=TYPES, ids=str)
def dtype(request):
    """Each type that the kernels take."""
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """Channels "first" or "last", both in `data_format` and in memory."""
    return request.param


@pytest.fixture(params=VARIANTS)
def variant(request):
    """Compile for another vector width or CPU. Gives the `dtype` and `layout` to run there."""
    from gradkernels._cpu import target

    choice, dtype, layout = VARIANTS[request.param]
    with target.use(**choice):
        yield {"dtype": dtype, "layout": layout}


@pytest.fixture
def run_in_python(monkeypatch):
    """The binding of each call that Python runs from now on. A replay adds none."""
    from gradkernels import avg_pool2d
    from gradkernels._core import dispatch, replay

    avg_pool2d(np.ones((1, 1, 1, 1), np.float32), 1)  # Replayers are native from here on.
    if torch := sys.modules.get("torch"):  # The first call with a new type only learns it.
        replay._learn([torch.ones(1), torch.nn.Parameter(), torch.Size()])
    seen, run = [], dispatch.Binding.run
    monkeypatch.setattr(
        dispatch.Binding, "run", lambda *given: seen.append(given[0]) or run(*given)
    )
    return seen
