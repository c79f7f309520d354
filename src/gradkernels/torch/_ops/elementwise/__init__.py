"""Elementwise steps and their sums in compiled graphs: whatever no other kernel has folded in."""

from gradkernels.torch import _report
from gradkernels.torch._ops.elementwise import grouping, target
from gradkernels.torch._ops.spellings import BEFORE_RUNNING

BEFORE_RUNNING.append(grouping.join_chains)
_report.operators.add(target.NAME)
