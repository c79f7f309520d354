"""Getting a case's answer from its folder or from PyTorch, and the verdict on that."""

from collections.abc import Callable, Collection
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
    """A case has no answer to judge. The arguments are the case, its verdict and the reason."""


def folders_in(folder: Path) -> list[Path]:
    """`folder` if it is a case; else the folders in it that hold any part of one."""
    if (folder / "case.json").exists():
        return [folder.resolve()]
    parts = "case.json", *files.PARTS
    inner = sorted(it for it in folder.iterdir() if it.is_dir() and it.name != "__MACOSX")
    return [it for it in inner if any((it / part).exists() for part in parts)]


def from_files(folder: Path) -> Answer:
    """The answer in a case's folder.

    What is right follows from the inputs. If `expected` differs, a file has changed.
    """
    case = files.read(folder)
    standards = judging.standards(case)
    for name, stored in files.arrays(folder, "expected", case).items():
        if standards[name].wrong(stored).any():
            raise UnreadableError(f"expected/{name} is not what case.json and the inputs give")
    outputs = files.arrays(folder, "actual", case)
    if missing := [name for name in standards if name not in outputs]:
        raise _UnansweredError(
            case, UNANSWERED, files.absence(folder, "actual", missing[0], case._specs)
        )
    return Answer(case, standards, outputs)


def from_pytorch(case: Case, device: str) -> Answer:
    """PyTorch's answer on a device. Each output is judged in the type that PyTorch gives it."""
    from gradkernels._conformance import in_pytorch
    from gradkernels.torch._ops.spellings import LackingError

    if case._huge:
        raise _UnansweredError(case, SKIPPED, "PyTorch is not given huge cases")
    try:
        tensors = in_pytorch.answer(case, device)
    except LackingError as error:
        raise _UnansweredError(case, SKIPPED, str(error)) from None
    except (RuntimeError, ValueError) as error:
        reason = f"PyTorch failed on {device}: {in_pytorch.first_line(error)}"
        raise _UnansweredError(case, UNANSWERED, reason) from None
    standards = {
        name: replace(it, dtype=TYPES[str(tensors[name].dtype).removeprefix("torch.")])
        for name, it in judging.standards(case, has_own_statistics=True).items()
    }
    return Answer(case, standards, {name: it.double().numpy() for name, it in tensors.items()})


def checked(
    name: str, obtain: Callable[[], Answer], suspects: Collection[str] = ()
) -> tuple[Verdict, Answer | None]:
    """The verdict on the case `name`, and what `obtain` gives for it if it is readable.

    `suspects` are the likely causes in other cases, which are tried first.
    """
    try:
        answer = obtain()
    except UnreadableError as error:
        return Verdict(name, UNREADABLE, str(error)), None
    except _UnansweredError as error:
        case, *said = error.args
        return Verdict(name, *said), Answer(case, {}, {})
    return verdict.judge(*answer, suspects), answer
