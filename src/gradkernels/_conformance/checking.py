"""From a folder or a device to a verdict on each case."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gradkernels._conformance import files, judging, verdict
from gradkernels._conformance.case import TYPES, Case
from gradkernels._conformance.files import UnreadableError
from gradkernels._conformance.judging import Standard
from gradkernels._conformance.verdict import SKIPPED, UNANSWERED, UNREADABLE, Verdict
from gradkernels._core.arrays import NumpyArray


class Answer(NamedTuple):
    """A case's outputs in float64, and what they are held to."""

    case: Case
    standards: dict[str, Standard]
    outputs: dict[str, NumpyArray]


class _UnansweredError(Exception):
    """The arguments are the verdict, and its reason."""


def folders_in(folder: Path) -> list[Path]:
    """The folder if it is a case; else those in it that are, or were meant to be."""

    def is_case(path: Path) -> bool:
        return any((path / name).exists() for name in ("case.json", "input", "expected", "actual"))

    if (folder / "case.json").exists():
        return [folder.resolve()]
    return sorted(
        path
        for path in folder.iterdir()
        if path.is_dir() and path.name != "__MACOSX" and is_case(path)
    )


def from_files(folder: Path) -> Answer:
    """The answer in a case's folder.

    What is right follows from the inputs. If `expected` differs, a file has changed.
    """
    case = files.read(folder)
    standards = judging.standards(case)
    for name, stored in files.arrays(folder, "expected", case).items():
        if stored is not None and standards[name].wrong(stored).any():
            raise UnreadableError(f"expected/{name} is not what case.json and the inputs give")
    outputs = files.arrays(folder, "actual", case)
    if missing := [name for name, array in outputs.items() if array is None]:
        raise _UnansweredError(UNANSWERED, f"there is no actual/{missing[0]}.bin or .npy")
    return Answer(case, standards, {name: it for name, it in outputs.items() if it is not None})


def from_pytorch(case: Case, device: str) -> Answer:
    """PyTorch's answer on a device. Each output is judged in the type that PyTorch gives it."""
    from gradkernels._conformance import in_pytorch
    from gradkernels.torch._ops.spellings import LackingError

    try:
        tensors = in_pytorch.answer(case, device)
    except LackingError as error:
        raise _UnansweredError(SKIPPED, str(error)) from None
    except (RuntimeError, ValueError) as error:
        reason = f"PyTorch failed on {device}: {in_pytorch.first_line(error)}"
        raise _UnansweredError(UNANSWERED, reason) from None
    standards = {
        name: replace(it, dtype=TYPES[str(tensors[name].dtype).removeprefix("torch.")])
        for name, it in judging.standards(case, has_own_statistics=True).items()
    }
    return Answer(case, standards, {name: it.double().numpy() for name, it in tensors.items()})


def checked(name: str, obtain: Callable[[], Answer]) -> tuple[Verdict, Answer | None]:
    """The verdict on what `obtain` gives, or on its failure to."""
    try:
        answer = obtain()
    except UnreadableError as error:
        return Verdict(name, UNREADABLE, str(error)), None
    except _UnansweredError as error:
        return Verdict(name, *error.args), None
    return verdict.judge(*answer), answer
