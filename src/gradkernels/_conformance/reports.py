"""Verdicts as JSON and as JUnit's XML."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradkernels._conformance.summary import Summary
from gradkernels._conformance.verdict import (
    SKIPPED,
    UNANSWERED,
    UNREADABLE,
    WRONG,
    Verdict,
    printable,
)

_ELEMENTS = {WRONG: "failure", UNANSWERED: "failure", UNREADABLE: "error", SKIPPED: "skipped"}
"""JUnit's element for each verdict but "right"."""


def as_json(verdicts: Sequence[Verdict], summaries: Sequence[Summary]) -> bytes:
    cases = json.dumps(list(map(dataclasses.asdict, verdicts)))
    cases = json.loads(cases, parse_constant=lambda _: None)  # JSON has no infinity and no NaN.
    document = {"counts": Counter(it.verdict for it in verdicts), "cases": cases}
    document["summaries"] = list(map(dataclasses.asdict, summaries))
    return f"{json.dumps(document, indent=2)}\n".encode()


def as_junit(verdicts: Sequence[Verdict]) -> bytes:
    counts = Counter(_ELEMENTS.get(it.verdict) for it in verdicts)
    totals = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    numbers = {key: str(counts[kind]) for key, kind in totals.items()}
    suite = Element("testsuite", numbers, tests=str(len(verdicts)), name="gradkernels check")
    for verdict in verdicts:
        case = SubElement(suite, "testcase", classname="gradkernels", name=printable(verdict.name))
        if kind := _ELEMENTS.get(verdict.verdict):
            lines = verdict.details()
            element = SubElement(case, kind, type=verdict.verdict, message=lines[0])
            element.text = "\n".join(lines)
    indent(suite)
    written: bytes = tostring(suite, "utf-8", xml_declaration=True)
    return written + b"\n"
