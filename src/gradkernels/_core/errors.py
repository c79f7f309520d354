"""The library's exceptions."""

from collections.abc import Mapping

_MARK = "\0"
"""The delimiter of arguments' names in a message. No value shows it, since `repr` escapes it."""


def named(argument: str) -> str:
    """An argument's name for an `InvalidArgumentError`, marked so that `renaming` finds it."""
    return argument if _MARK in argument else f"{_MARK}{argument}{_MARK}"


class InvalidArgumentError(ValueError):
    """An argument was refused. The message names it, its value and what is allowed."""

    __module__ = "gradkernels"

    def __init__(self, *args: object) -> None:
        self._pieces = str(args[0]).split(_MARK) if args else [""]
        """The message's parts: prose and arguments' names alternate."""
        super().__init__(*(["".join(self._pieces)] if len(self._pieces) > 1 else args))


class IndexOutOfRangeError(InvalidArgumentError, IndexError):
    """An array holds an index that points nowhere. That shows only as the call runs."""


class renaming:
    """Within the block, errors call the operators' arguments by a front end's `names` for them."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidArgumentError):
            error._pieces[1::2] = map(self._renamed, error._pieces[1::2])
            error.args = ("".join(error._pieces),)

    def _renamed(self, name: str) -> str:
        array, bracket, index = name.partition("[")
        return self._names.get(name) or self._names.get(array, array) + bracket + index


class DeclinedError(Exception):
    """An implementation does not take a problem, or a plan its values; the message says why."""


class UnavailableError(RuntimeError):
    """This process cannot compile or load a kernel. The arguments say why, and what to do."""

    def __str__(self) -> str:
        return f"gradkernels cannot load a kernel: {'. '.join(self.args)}"


def invalid(name: str, given: object, allowed: str, advice: str = "") -> InvalidArgumentError:
    """The error for argument `name`, where `allowed` completes "`name` must ..."."""
    try:
        shown = repr(given).replace(_MARK, "")
    except ValueError:  # Python refuses to print integers of thousands of digits.
        shown = "a number too long to print"
    if len(shown) > 120:
        shown = f"{shown[:120]}..."
    return InvalidArgumentError(
        f"{named(name)} must {allowed}, got {shown}{advice and ': '}{advice}"
    )


def missing_attribute(name: str) -> object:
    """The package's `__getattr__`, which says what to import for the names that need it."""
    advice = ""
    if name in ("torch", "jax", "aclnn", "testing"):
        advice = f": run `import gradkernels.{name}` first"
    elif name in ("enable", "disable", "fuse", "report", "GroupNormSwish"):
        advice = f": run `import gradkernels.torch`, and use `gradkernels.torch.{name}`"
    elif name.startswith("aclnn"):
        advice = f": run `import gradkernels.aclnn`, and use `gradkernels.aclnn.{name}`"
    raise AttributeError(f"module 'gradkernels' has no attribute {name!r}{advice}")
