"""What the release of format version 2 stored opens whole. `write_v2.py` wrote the files.

A failure here is a reason to change the library, and never the files.
"""

import pickle
from pathlib import Path

import pytest
import torch

import gradkernels.torch as gkt
from tests.stored.test_v1 import assert_computes
from tests.torch.conftest import no_rules  # noqa: F401
from tests.torch.helpers import run_python

FOLDER = Path(__file__).parent / "v2"

KERNEL_CALLS = {"sequential": 5, "traced": 1, "monai_block": 2, "wan_block": 2}
"""In a forward pass of each pickled model. The last two are MONAI's and diffusers' classes."""


def expected_of(name):
    return torch.load(FOLDER / f"{name}.expected.pt", weights_only=True)


@pytest.mark.usefixtures("no_rules")
@pytest.mark.parametrize("name", KERNEL_CALLS)
def test_a_pickled_model_is_whole_and_still_fused(name):
    model, expected = torch.load(FOLDER / f"{name}.pt", weights_only=False), expected_of(name)
    torch.testing.assert_close(dict(model.state_dict()), expected["state_dict"], rtol=0, atol=0)
    for twin in model, pickle.loads(pickle.dumps(model)):
        before = gkt.report().count()
        twin(*expected["inputs"])
        assert gkt.report().count() - before == KERNEL_CALLS[name]
    assert_computes(model, expected)


def test_a_graph_of_every_operator():
    assert_computes(torch.export.load(FOLDER / "operators.pt2").module(), expected_of("operators"))


def test_pickles_open_in_a_process_that_has_not_imported_the_library():
    code = f"""import pathlib, pickle, torch
folder = pathlib.Path({str(FOLDER)!r})
torch.load(folder / "sequential.pt", weights_only=False)
import gradkernels.torch as gkt
names = pickle.loads((folder / "public_names.pickle").read_bytes())
print(all(it is getattr(gkt, name) for name, it in names.items()))"""
    assert run_python("-c", code) == "True\n"
