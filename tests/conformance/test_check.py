"""`gradkernels check`, on files as people produce them, and on PyTorch."""

import io
import itertools
import json
import shutil
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
import torch

from gradkernels import testing
from gradkernels._conformance import checking, files
from gradkernels._conformance.case import operators


@pytest.fixture
def folder(tmp_path):
    """One case in bfloat16, not yet answered."""
    case = next(testing.cases("avg_pool3d_grad", dtypes=["bfloat16"], shape=[2, 3, 4, 5, 6]))
    files.write(case, tmp_path / "case")
    return tmp_path / "case"


def right(folder):
    return files.read(folder).expected["dx"].astype(ml_dtypes.bfloat16)


def edit(folder, change):
    case = json.loads((folder / "case.json").read_text())
    change(case)
    (folder / "case.json").write_text(json.dumps(case))


def test_the_status_is_the_worst_verdict(command, folder):
    assert command("check", folder.parent).status == 1
    right(folder).tofile(folder / "actual/dx.bin")
    assert command("check", folder.parent).status == command("check", folder).status == 0
    (-right(folder)).tofile(shutil.copytree(folder, folder.parent / "b") / "actual/dx.bin")
    assert command("check", folder.parent).status == 1
    (shutil.copytree(folder, folder.parent / "c") / "case.json").unlink()
    outcome = command("check", folder.parent)
    assert outcome.status == 2
    assert "1 wrong, 1 unreadable, 1 right" in outcome.out


SAVED = {
    "void16": lambda it: it,
    "bits": lambda it: it.view(np.uint16),
    "signed bits": lambda it: it.view(np.int16),
    "big-endian bits": lambda it: it.view(np.uint16).astype(">u2"),
    "Fortran order": np.asfortranarray,
    "wider": lambda it: it.astype(np.float64),
    "big-endian": lambda it: np.asfortranarray(it.astype(">f4")),
    "flat": np.ravel,
    "axes of size 1": lambda it: it[None, :, :, None, ..., None],
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_npy_files_give_the_same_verdict(command, folder, saved):
    for answer, status in (right(folder), 0), (-right(folder), 1):
        np.save(folder / "actual/dx.npy", saved(answer))
        assert command("check", folder).status == status


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_case_saved_on_windows(command, folder, encoding):
    right(folder).tofile(folder / "actual/dx.bin")
    path = folder / "case.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert command("check", folder).status == 0


def test_a_case_written_by_hand(command, tmp_path):
    (tmp_path / "case.json").write_text("""{"format_version": 1, "operator": "AvgPool3dGrad",
        "attributes": {"x": [1, 1, 2, 2, 2], "kernel_size": 2, "data_format": "NCDHW"},
        "inputs": {"grad_output": {"shape": [1, 1, 1, 1, 1], "dtype": "float32"}},
        "outputs": {"result": {"shape": [1, 1, 2, 2, 2], "dtype": "float32"}}}""")
    for name, values in ("input/grad_output", [8]), ("actual/result", [1] * 8):
        (tmp_path / name).parent.mkdir()
        np.float32(values).tofile(tmp_path / f"{name}.bin")
    assert command("check", tmp_path).status == 0


def test_an_npy_file_may_lack_axes_of_size_one(command, tmp_path):
    case = next(testing.cases("avg_pool3d_grad", shape=[1, 3, 1, 5, 6]))
    files.write(case, tmp_path / "case")
    np.save(tmp_path / "case/actual/dx.npy", case.expected["dx"].squeeze())
    assert command("check", tmp_path).status == 0


def test_sizes_with_a_point_and_short_names_of_types(command, folder):
    right(folder).tofile(folder / "actual/dx.bin")
    text = (folder / "case.json").read_text().replace("bfloat16", "BF16")
    (folder / "case.json").write_text(json.dumps(json.loads(text, parse_int=float)))
    assert command("check", folder).status == 0


@pytest.mark.parametrize("names", ["dx dgamma dbeta", "result dgamma dbeta", "result dgamma shift"])
def test_the_order_of_the_outputs_does_not_matter(command, tmp_path, names):
    case = next(testing.cases("group_norm_swish_grad"))
    files.write(case, folder := tmp_path / "case")
    shutil.rmtree(folder / "expected")
    entries = []
    for name, values in zip(names.split(), case.expected.values(), strict=True):
        np.save(folder / f"actual/{name}.npy", values)
        entries.append((name, {"shape": values.shape, "dtype": "float32"}))
    for order in itertools.permutations(entries):
        edit(folder, lambda it, order=order: it.update(outputs=dict(order)))
        assert command("check", folder).status == 0


@pytest.mark.parametrize("stray", ["actual/dx.bin.npy", "actual/DX.BIN", "output/dx.bin", "dx.bin"])
def test_an_unanswered_case_names_its_stray_file(command, folder, stray):
    (folder / stray).parent.mkdir(exist_ok=True)
    right(folder).tofile(folder / stray)
    outcome = command("check", folder)
    if (folder / "actual/dx.bin").exists():  # The file system ignores case.
        assert outcome.status == 0
    else:
        assert f"there is no actual/dx.bin or .npy, but there is {stray}\n" in outcome.out


def test_int32_indices_are_named(command, tmp_path):
    case = next(testing.cases("max_pool", attributes={"return_indices": True}))
    files.write(case, tmp_path / "case")
    np.int32(case.expected["indices"]).tofile(tmp_path / "case/actual/indices.bin")
    assert "It would fit int32: write indices as int64" in command("check", tmp_path).out


def npy_in_a_bin(folder):
    np.save(saved := io.BytesIO(), right(folder))
    (folder / "actual/dx.bin").write_bytes(saved.getvalue())


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def raw(change):
    return lambda folder: change(right(folder)).tofile(folder / "actual/dx.bin")


def npy(change):
    return lambda folder: np.save(folder / "actual/dx.npy", change(right(folder)))


def described(change):
    return lambda folder: edit(folder, change)


def replaced(name, content):
    return lambda folder: (folder / name).write_bytes(content)


DAMAGE = {
    "would fit float32": raw(lambda it: it.astype(np.float32)),
    "[1, 3, 4, 5, 6]": raw(lambda it: it[:1]),
    "cut short": raw(lambda it: it.ravel()[1:]),
    "another layout": npy(lambda it: np.moveaxis(it, 1, -1)),
    "plain numbers": npy(lambda _: np.array([Trap()])),
    "complex64": npy(lambda it: it.astype(np.complex64)),
    "not a whole .npy": replaced("actual/dx.npy", b"PK"),
    "is a .npy file: name it dx.npy": npy_in_a_bin,
    '"operator" is given twice': replaced("case.json", b'{"operator": 1, "operator": 2}'),
    "list of up to 8 sizes": described(lambda it: it["outputs"]["dx"].update(shape=[2.5])),
    "must rise": described(lambda it: it["outputs"]["dx"].update(stored_samples=[0, 2])),
    "at '// mine'": replaced("case.json", b"// mine"),
    "line 1": replaced("case.json", b"{'format_version': 1}"),
    "input/grad_output.bin has 0 bytes": replaced("input/grad_output.bin", b""),
    "expected/dx is not": replaced("expected/dx.bin", bytes(8 * 720)),
    '"format_version" must be 1': described(lambda it: it.update(format_version=3)),
    "kernel": described(lambda it: it["attributes"].update(kernel=2)),
    "letters, digits": described(lambda it: it.update(outputs={"../x": it["outputs"]["dx"]})),
    '"dtype" of dx': described(lambda it: it["outputs"]["dx"].update(dtype="float")),
    "a case may have": described(lambda it: it["inputs"]["grad_output"].update(shape=[9999] * 5)),
    "may have 33,554,432": described(
        lambda it: (
            it["attributes"].update(x=[2, 3, *[900] * 3], kernel_size=900, stride=1, padding=0)
            or it["inputs"]["grad_output"].update(shape=[2, 3, 1, 1, 1])
        )
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_an_unreadable_file_gets_its_cause(command, folder, words):
    DAMAGE[words](folder)
    outcome = command("check", folder)
    assert outcome.status == 2
    assert words in outcome.out


def test_reports_and_a_picture(command, folder):
    (2 * right(folder)).tofile(folder / "actual/dx.bin")
    top, name = folder.parent, "a&b $x^$ 'é'"
    folder.rename(top / name)
    flags = "--json", top / "r.json", "--junit", top / "r.xml", "--pictures", top / "pictures"
    assert command("check", top, *flags).status == 1
    (case,) = json.loads((top / "r.json").read_text())["cases"]
    assert (case["name"], case["verdict"]) == (name, "wrong")
    assert case["faults"][0]["likely"] == ["a constant factor of 2"]
    (test,) = ElementTree.parse(top / "r.xml").getroot()
    assert test.get("name") == name
    assert "a constant factor of 2" in test.find("failure").text
    assert (top / "pictures" / f"{name}-dx.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "words"), [("", "name a folder"), ("missing", "not a folder"), (".", "has no cases")]
)
def test_nothing_to_check_is_an_error(command, tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    outcome = command(f"check {line}")
    assert outcome.status == 2
    assert words in outcome.err


@pytest.mark.parametrize("operator", operators())
def test_pytorch_is_right_in_float32(operator):
    """That holds the expected values, and the bounds, against an independent implementation."""
    kinds, verdicts = ["random", "edges", "tiles", "integer"], set()
    for case in testing.cases(operator, 12, dtypes=["float32"], kinds=kinds):
        verdict, _ = checking.checked(case.name, lambda it=case: checking.from_pytorch(it, "cpu"))
        assert verdict.verdict in ("right", "skipped"), (case, verdict.details())
        verdicts.add(verdict.verdict)
    assert "right" in verdicts


def test_a_device_that_fails_is_not_skipped(monkeypatch):
    """The meta device stands in for a card."""
    resize = torch.nn.functional.interpolate

    def failing(x, *args, **kwargs):
        if x.is_meta:
            raise RuntimeError("an illegal memory access")
        return resize(x, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "interpolate", failing)
    case = next(testing.cases("resize_bicubic"))
    verdict, _ = checking.checked(case.name, lambda: checking.from_pytorch(case, "meta"))
    assert verdict.verdict == "unanswered"
    assert "illegal memory access" in verdict.reason


def test_pytorchs_half_filter_gradient_is_right_for_one_sample(command, tmp_path):
    """It adds samples up in the half type, which is all that the alarms on it come from."""
    line = "cases conv3d_backprop_filter --count 10 --dtypes bfloat16,float16 --shape 1,4,5,6,7"
    command(f"{line} --output", tmp_path)
    assert command("check --device cpu", tmp_path).status == 0
