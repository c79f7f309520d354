"""Diagnosis across cases: what the failing ones share, and the cause that fits most of them."""

import functools
import itertools
import json
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradkernels._conformance import huge
from gradkernels._conformance.case import Case
from gradkernels._conformance.settings import size_of
from gradkernels._conformance.traits import traits_of
from gradkernels._conformance.verdict import RIGHT, UNANSWERED, WRONG, Verdict

_MOST_TRAITS, _MOST_CANDIDATES = 3, 40
"""The most traits in a condition, and the most that are combined in search of one."""

_DETAILS = re.compile(r": (?:its?|this|a guess|the sums)\b| of -?\d| in the order")
"""Where a cause's description goes on to what may differ from case to case."""

_LEAST_SHARE = 1 / 3
"""The least share of the wrong cases that a cause must fit. It may fit fewer by chance."""


@dataclass(frozen=True)
class Summary:
    """What an operator's cases with one verdict have in common. The fields are its JSON's keys."""

    operator: str
    verdict: str
    count: int
    outputs: list[str]
    """The outputs that are wrong in any of them."""
    shared: list[str]
    """Traits that they all have, and that few of the others have together."""
    others: int
    """The cases that they are compared with: the right ones, or for unanswered ones all judged."""
    others_sharing: int
    causes: dict[str, int]
    """The likely causes, and how many of the cases each fits."""
    smallest: str
    """The name of the smallest case."""
    smallest_call: str
    """Its arguments."""

    def lines(self) -> list[str]:
        outputs = f", in {' and '.join(self.outputs)}" if self.outputs else ""
        lines = [f"{self.operator}: {self.count} {self.verdict}{outputs}"]
        if self.shared:
            others = f"{self.others_sharing or 'none'} of the {self.others}"
            others += f" {'right' if self.verdict == WRONG else 'answered'} ones"
            verb = "have" if self.others_sharing > 1 else "has"
            traits = " and ".join(self.shared)
            lines.append(f"  all {self.count} have {traits}; {others} {verb}")
        lines += [f"  likely, in {n} of {self.count}: {it}" for it, n in self.causes.items()]
        return [*lines, f"  the smallest: {self.smallest}", f"    {self.smallest_call}"]


class _Record(NamedTuple):
    """What is kept of a failing case. They sort by size."""

    size: tuple[int, int]
    name: str
    call: str
    outputs: list[str]
    causes: list[str]


def _call(case: Case) -> str:
    """A case's arguments on one line."""
    arrays = [f"{n}={case._specs[n].dtype}{list(huge.shape_of(case, n))}" for n in case.inputs]
    attributes = huge.attributes_of(case)
    return ", ".join([*arrays, *(f"{key}={json.dumps(it)}" for key, it in attributes.items())])


def _with_heads(causes: Sequence[str]) -> list[str]:
    """The causes, and then each without its `_DETAILS`, so that cases can agree on that."""
    heads = (_DETAILS.split(it)[0] for it in causes)
    return list(dict.fromkeys([*causes, *heads]))


def _main_causes(records: Sequence[_Record]) -> dict[str, int]:
    """The cause that fits most cases; then the one that fits most of the rest, and so on.

    Unless together they fit two thirds, the true one is probably not among them, and none is named.
    """
    left, found = [_with_heads(it.causes) for it in records], {}
    while counts := Counter(cause for causes in left for cause in causes):
        ((cause, count),) = counts.most_common(1)
        if count < _LEAST_SHARE * len(records):
            break
        found[cause], left = count, [it for it in left if cause not in it]
    return found if len(left) <= _LEAST_SHARE * len(records) else {}


def _log_ways(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def _condition(
    failing: int, others: int, odds: Mapping[str, int], holders: Mapping[str, int]
) -> tuple[list[str], int]:
    """The traits that best tell `failing` cases from `others`, and how many of those have them all.

    Sets of cases are bit masks, and `holders` has the set of each trait. `odds` has the traits
    common to the failing cases, with the odds against each. The traits chosen are those that
    describe the failures in the fewest bits: the logarithms of their odds, plus that of the ways
    to pick the failing cases among all that have them. That may be no trait at all.
    """
    count = failing.bit_count()

    def sharing(traits: Sequence[str]) -> int:
        return functools.reduce(operator.and_, (holders[it] for it in traits), others).bit_count()

    def cost(traits: Sequence[str]) -> float:
        return _log_ways(count + sharing(traits), count) + sum(math.log(odds[it]) for it in traits)

    distinct: dict[int, str] = {}
    for trait in sorted(odds, key=lambda it: cost([it])):
        distinct.setdefault(holders[trait] & others, trait)
    candidates = list(distinct.values())[:_MOST_CANDIDATES]
    each = (itertools.combinations(candidates, n) for n in range(_MOST_TRAITS + 1))
    best = min(itertools.chain.from_iterable(each), key=cost)
    return list(best), sharing(best) if best else 0


@dataclass
class _Series:
    """The traits and verdicts of one operator's cases. Case number n is bit n of a mask."""

    count: int = 0
    holders: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    """For each trait and each verdict, the mask of the cases that have it."""
    common: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each failing verdict, the traits of all its cases, with their odds."""
    records: defaultdict[str, list[_Record]] = field(default_factory=lambda: defaultdict(list))

    def add(self, case: Case, verdict: Verdict) -> None:
        traits, word = traits_of(case), verdict.verdict
        for key in *traits, word:
            self.holders[key] |= 1 << self.count
        self.count += 1
        if word in (WRONG, UNANSWERED):
            common = self.common.get(word, traits)
            self.common[word] = {key: it for key, it in common.items() if key in traits}
            outputs = [fault.output for fault in verdict.faults]
            causes = [it for fault in verdict.faults for it in fault.likely]
            self.records[word].append(
                _Record(size_of(case), case.name, _call(case), outputs, causes)
            )

    def summary(self, name: str, word: str) -> Summary:
        records, smallest = self.records[word], min(self.records[word])
        others = self.holders[RIGHT] | (self.holders[WRONG] if word == UNANSWERED else 0)
        shared, sharing = _condition(self.holders[word], others, self.common[word], self.holders)
        outputs = list(dict.fromkeys(it for record in records for it in record.outputs))
        compared, causes = (shared, others.bit_count(), sharing), _main_causes(records)
        return Summary(
            name, word, len(records), outputs, *compared, causes, smallest.name, smallest.call
        )


class Tally:
    """Gathers verdicts, without keeping their cases' arrays."""

    def __init__(self) -> None:
        self._series: defaultdict[str, _Series] = defaultdict(_Series)
        self.suspects: set[str] = set()
        """The likely causes so far."""

    def add(self, case: Case, verdict: Verdict) -> None:
        self._series[case.operator].add(case, verdict)
        self.suspects.update(it for fault in verdict.faults for it in fault.likely)

    def summaries(self) -> list[Summary]:
        """One for each operator's wrong cases, and for unanswered ones that share a trait."""
        found = (it.summary(name, word) for name, it in self._series.items() for word in it.records)
        return [it for it in found if it.verdict == WRONG or it.shared]
