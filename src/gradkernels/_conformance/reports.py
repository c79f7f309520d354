"""Verdicts as JSON and as JUnit's XML."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from gradkernels._conformance.verdict import (
    SKIPPED,
    UNANSWERED,
    UNREADABLE,
    WRONG,
    Verdict,
    printable,
)

_ELEMENTS = {WRONG: "failure", UNANSWERED: "failure", UNREADABLE: "error", SKIPPED: "skipped"}


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in fields
    }


def as_json(verdicts: Sequence[Verdict]) -> bytes:
    cases = [dataclasses.asdict(it, dict_factory=_finite) for it in verdicts]
    document = {"counts": Counter(it.verdict for it in verdicts), "cases": cases}
    return f"{json.dumps(document, indent=2)}\n".encode()


def as_junit(verdicts: Sequence[Verdict]) -> bytes:
    counts = Counter(_ELEMENTS.get(it.verdict) for it in verdicts)
    totals = {
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    numbers = {key: str(count) for key, count in (totals | {"tests": len(verdicts)}).items()}
    suite = ElementTree.Element("testsuite", numbers, name="gradkernels check")
    for verdict in verdicts:
        case = ElementTree.SubElement(
            suite, "testcase", classname="gradkernels", name=printable(verdict.name)
        )
        if kind := _ELEMENTS.get(verdict.verdict):
            lines = verdict.details()
            element = ElementTree.SubElement(case, kind, type=verdict.verdict, message=lines[0])
            element.text = "\n".join(lines)
    ElementTree.indent(suite)
    written: bytes = ElementTree.tostring(suite, "utf-8", xml_declaration=True)
    return written + b"\n"
