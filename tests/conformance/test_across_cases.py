"""What `check` says of all cases together, and shrinking one of them."""

import functools
import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from gradkernels import testing
from gradkernels._conformance import files, mistakes, settings, shrinking, summary
from gradkernels._conformance.case import operators, widened
from gradkernels._conformance.mistakes import formulas
from gradkernels._conformance.verdict import RIGHT, WRONG, Verdict
from gradkernels._core.reference import by_formula
from tests.support.checks import refuses

SMALL = "--kinds random,edges,tiles"


def answer(folder, is_affected):
    """Answers the cases, with one element wrong where `is_affected`. No known mistake fits that."""
    affected = []
    for path in sorted(folder.iterdir()):
        case = files.read(path)
        ((name, values),) = case.expected.items()
        if is_affected(case):
            values.flat[0] += 100
            affected.append(case)
        np.save(path / f"actual/{name}.npy", values)
    return affected


def is_dilated_in_groups(case):
    height = case.attributes["data_format"].index("H")
    return case.attributes["groups"] > 1 and case.attributes["dilations"][height] > 1


def test_failures_are_traced_to_two_traits_and_shrunk_to_those(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(f"cases conv2d_backprop_filter --count 120 {SMALL} --output", "my $cases")
    count = len(answer(tmp_path / "my $cases", is_dilated_in_groups))
    out = command("check", "my $cases").out
    traits = "dilation > 1 along the height and groups > 1"
    assert f"all {count} have {traits}; none of the {120 - count} right ones has" in out

    _, *words = shlex.split(out.partition("for smaller ones: ")[2].splitlines()[0])
    assert command("", *words).status == 0
    answer(tmp_path / words[-1], is_dilated_in_groups)
    command("check --json report.json", words[-1])
    (found,) = json.loads((tmp_path / "report.json").read_text())["summaries"]
    smallest = files.read(tmp_path / words[-1] / found["smallest"])
    assert is_dilated_in_groups(smallest)
    assert smallest.attributes["groups"] == 2
    assert smallest.inputs["x"].size <= 8


def test_failures_at_random_seldom_get_a_condition(monkeypatch):
    for name in "traits_of", "size_of", "_call":  # The same cases come again and again.
        monkeypatch.setattr(summary, name, functools.cache(getattr(summary, name)))
    cases = list(testing.cases("avg_pool2d", 24, kinds=["random", "edges"]))
    random, named = np.random.default_rng(0), []
    for _ in range(100):
        tally = summary.Tally()
        for case, place in zip(cases, random.permutation(24), strict=True):
            tally.add(case, Verdict(case.name, WRONG if place < 6 else RIGHT))
        named.append(bool(tally.summaries()[0].shared))
    assert np.mean(named) <= 0.1


def test_what_unanswered_cases_share_is_said_too(command, tmp_path):
    command(f"cases avg_pool2d --count 18 {SMALL} --output", tmp_path)
    answer(tmp_path, lambda _: False)
    for path in tmp_path.glob("*-last/actual/*"):
        path.unlink()
    assert "all 9 have channels last; none of the 9 answered" in command("check", tmp_path).out


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.stress)])
@pytest.mark.parametrize("operator", operators())
def test_a_case_is_drawn_again_from_its_settings(operator, count):
    for case in testing.cases(operator, count, kinds=["random", "edges"]):
        again = shrinking.with_settings(case, settings.settings_of(case), seed=0)
        ignored = {"data_format": ""}  # With two axes, either format means the same.
        assert again.attributes | ignored == case.attributes | ignored
        assert again._specs == case._specs


@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.stress)])
@pytest.mark.parametrize("operator", operators())
def test_every_known_mistake_can_be_made(operator, count):
    for case in testing.cases(operator, count, kinds=["edges", "random"]):
        with np.errstate(all="ignore"):
            made = [mistakes.outputs(case, it) for it in mistakes.known(case)]
        assert sum(map(bool, made)) > 0.9 * len(made)
        assert all(it[name].shape == case.expected[name].shape for it in made for name in it)


def test_the_cubic_of_the_mistakes_is_right_without_any():
    for case in testing.cases("resize_bicubic_grad", 15, kinds=["random", "edges", "hard"]):
        formula = formulas._with_terms("", formulas._cubic_terms).formula
        np.testing.assert_allclose(
            by_formula(case._call(), formula), case.expected["dx"], atol=1e-9
        )


def test_an_empty_case_cannot_be_shrunk():
    case = next(testing.cases("avg_pool2d"))
    with refuses(case.name, "empty array"):
        shrinking.neighbours(replace(case, inputs={"x": case.inputs["x"][:0]}), 5, seed=0)


def test_neighbours_are_smaller_and_keep_an_infinity():
    hard = testing.cases("avg_pool3d_grad", 40, kinds=["hard"])
    case = next(it for it in hard if np.isinf(it.expected["dx"]).any())
    *smaller, same = shrinking.neighbours(case, 20, seed=0)
    assert (len(smaller), same.inputs) == (19, case.inputs)
    for it in smaller:
        assert settings.size_of(it) < settings.size_of(case)
        assert np.isinf(widened(it.inputs["grad_output"])).any()
