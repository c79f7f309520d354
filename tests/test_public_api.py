"""The public names, signatures, schemas and flags, as tests/public_api.txt pins them.

After a deliberate change, `python -m tests.test_public_api > tests/public_api.txt`.
"""

import argparse
import doctest
import inspect
from pathlib import Path

import pytest
import torch

import gradkernels as gk
import gradkernels.jax as gkj
import gradkernels.torch as gkt
from gradkernels import aclnn, testing
from gradkernels._cli.command import _parser

MODULES = gk, gk.hifloat8, gk.reference, aclnn, testing, gkj, gkt

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in sorted(module.__all__)
}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
FUNCTIONS["gradkernels.torch.GroupNormSwish"] = gkt.GroupNormSwish


def _signature(function):
    empty = inspect.Parameter.empty
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=empty) for parameter in parameters]))


def _flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
        else:
            yield " ".join([parser.prog, *(action.option_strings or [action.metavar])])


def interface():
    for name, value in PUBLIC.items():
        yield name + (_signature(value) if name in FUNCTIONS else "")
    schemas = map(str, torch._C._jit_get_all_schemas())
    yield from sorted(s for s in schemas if s.startswith("gradkernels::") and "::_" not in s)
    yield from _flags(_parser())


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_no_other_module_looks_public():
    names = {path.name.partition(".")[0] for path in Path(gk.__file__).parent.iterdir()}
    expected = {"aclnn", "hifloat8", "jax", "py", "reference", "testing", "torch"}
    assert {name for name in names if name and not name.startswith("_")} == expected


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_has_errors_and_an_example(name):
    """An example of aclnn's two phases stands with the first."""
    own = inspect.getdoc(FUNCTIONS[name])
    with_example = inspect.getdoc(FUNCTIONS.get(f"{name}GetWorkspaceSize", FUNCTIONS[name]))
    examples = doctest.DocTestParser().get_examples(with_example)
    assert any(f"{name.rpartition('.')[2]}(" in example.source for example in examples)
    assert "Raises:" in own or not inspect.signature(FUNCTIONS[name]).parameters


if __name__ == "__main__":
    print(*interface(), sep="\n")
