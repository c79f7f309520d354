"""The parallel loop, the sum of partial sums, and what makes a kernel compile anew."""

from dataclasses import dataclass

import numpy as np
import pytest

from gradkernels._cpu import target
from gradkernels._cpu.jit import Const, Pointer, compiler, module, trees
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.partials import adding_step


@dataclass(frozen=True)
class Count(Kernel):
    counts: Pointer

    def run(self, task):
        self.counts.take_ticket(task)


@pytest.mark.parametrize(("tasks", "workers"), [(1, 1), (7, 1), (5, 5), (100_003, 2), (1000, 7)])
def test_every_task_runs_once(tasks, workers, launch):
    launch(Count(counts := np.zeros(tasks + 1, np.int64)), tasks, workers)
    assert counts.tolist() == [1] * tasks + [0]


@pytest.mark.parametrize("size", [1, 15, 16, 1023, 1024, 2049])
def test_partial_sums_are_added_in_float64(lanes, size, launch):
    rows = np.full((3, size + 5), np.nan, np.float32)
    rows[0, :size], rows[1, :size], rows[2, :size] = 2.0**30, np.arange(size), -(2.0**30)
    result = np.full(size + 1, -1, np.float32)
    step = adding_step(len(rows), size + 5, size, (rows, result))
    launch(step.kernel, step.tasks)
    assert result.tolist() == [*range(size), -1]


def test_the_cache_is_keyed_on_the_traced_code_and_the_target(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(tmp_path))

    def define():
        """A new class of the same name, as in another process."""

        @dataclass(frozen=True)
        class Scale(Kernel):
            values: Pointer
            passed: float
            compiled_in: Const[float]

            def run(self, task):
                self.values[0] = self.values[0] * self.passed + self.compiled_in

        return Scale

    def value_and_entries(passed, compiled_in):
        launch(define()(values := np.ones(1, np.float32), passed, compiled_in))
        return values.item(), len(list(tmp_path.iterdir()))

    with target.use():
        assert value_and_entries(2.0, 1.0) == (3, 1)
        assert value_and_entries(5.0, 1.0) == (6, 1)
        assert value_and_entries(5.0, 2.0) == (7, 2)
    with target.use(isa="generic"):
        assert value_and_entries(5.0, 2.0) == (7, 3)


def test_faulty_code_raises_in_the_calling_thread():
    with module.tracing(target.current(), "faulty", "") as written:
        written.write("no such instruction")
    with pytest.raises(RuntimeError, match="no such instruction"):
        compiler.load(written)


def test_const_is_seen_in_a_postponed_annotation():
    @dataclass(frozen=True)
    class Postponed:
        passed: "int"
        compiled_in: "Const[int]"

    key, leaves = trees.flatten(Postponed(5, 7))
    assert (leaves, key[-1]) == ([5], (7,))
