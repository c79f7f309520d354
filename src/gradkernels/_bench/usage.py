"""Requests that cannot be met, reported without a traceback."""

import importlib.util


class UsageError(Exception):
    """The command line asks for something impossible; the message says what to do instead."""


def installed(package: str) -> bool:
    """Whether `package` could be imported."""
    return importlib.util.find_spec(package) is not None


def require(purpose: str, extra: str, *packages: str) -> None:
    """Refuse `purpose` unless `packages`, which our extra `extra` provides, are installed."""
    if missing := [package for package in packages if not installed(package)]:
        raise UsageError(
            f"{purpose} needs {' and '.join(missing)}: "
            f'run `pip install ".[{extra}]"` in a checkout of gradkernels'
        )
