"""The library's exceptions."""


class InvalidArgumentError(ValueError):
    """An argument was refused. The message names it, its value and what is allowed."""

    __module__ = "gradkernels"


class DeclinedError(Exception):
    """An implementation does not take a problem, or a plan its values; the message says why."""


def invalid(name: str, given: object, allowed: str) -> InvalidArgumentError:
    """The error for argument `name`, where `allowed` completes "`name` must ..."."""
    try:
        shown = repr(given)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        shown = "a number too long to print"
    if len(shown) > 120:
        shown = f"{shown[:120]}..."
    return InvalidArgumentError(f"{name} must {allowed}, got {shown}")
