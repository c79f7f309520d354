"""The kernel language: Python that runs once, on traced values, and leaves LLVM IR behind.

Python's own `for`, `if`, lists and calls happen while tracing, so they unroll and specialise.
`loop`, `when` and `Var` happen at run time. In annotations, `int`, `float` and `bool` stand for
traced scalars as well as Python's, and arithmetic written for one works on the other.
"""

from gradkernels._cpu.jit.calls import outlined
from gradkernels._cpu.jit.control import Var, branch, cases, loop, loop_down, when
from gradkernels._cpu.jit.memory import Pointer, on_stack
from gradkernels._cpu.jit.trees import Const, either
from gradkernels._cpu.jit.values import (
    Vector,
    convert,
    count_true,
    fma,
    in_range,
    maximum,
    minimum,
    pinned,
    select,
    shuffle,
    splat,
    sqrt,
    vector_lanes,
)
