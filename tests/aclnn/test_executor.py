"""The rules of the second phase."""

import tracemalloc

import numpy as np
import pytest
import torch

import gradkernels as gk
from gradkernels import aclnn
from tests.support.checks import assert_equal_values, refuses, threads
from tests.support.data import FLOAT32, make
from tests.support.storage import nans, sliced

SHAPE = (2, 8, 64, 64)


class Planned:
    """A pooling gradient whose sliced gradOutput has to go through the workspace."""

    def __init__(self, convert=np.asarray):
        self.dy = convert(sliced(make("dy", (2, 8, 32, 32), FLOAT32, {})))
        self.dx, self.kernel = convert(nans(SHAPE, FLOAT32)), [2, 2]
        self.size, self.executor = aclnn.aclnnAvgPool2dBackwardGetWorkspaceSize(
            self.dy, SHAPE, self.kernel, [], [0], False, True, 0, 0, self.dx
        )
        self.workspace = convert(np.empty(self.size, np.uint8))

    def run(self, **changes):
        given = {"workspace": self.workspace, "workspaceSize": self.size, "executor": self.executor}
        aclnn.aclnnAvgPool2dBackward(**given | changes)

    def assert_right(self):
        assert_equal_values(self.dx, gk.avg_pool2d_grad(self.dy, SHAPE, 2))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_an_executor_runs_again_on_the_current_values(convert):
    planned = Planned(convert)
    assert np.isnan(np.asarray(planned.dx)).all()
    planned.run()
    planned.assert_right()
    planned.dy *= -3
    planned.kernel[0] = 5
    planned.run()
    planned.assert_right()


def test_the_size_is_the_plans_and_room_to_align_it():
    planned = Planned()
    needed = gk.explain(gk.avg_pool2d_grad, planned.dy, SHAPE, 2).workspace_bytes
    assert planned.dy.size * 4 <= needed <= planned.size < needed + 64


def test_an_executor_keeps_its_thread_count(guarded):
    with threads(1):
        planned = Planned()
    with threads(7):
        planned.run(workspace=guarded.workspace(planned.size))
    planned.assert_right()
    assert all(fence.intact() for fence in guarded._fences)


def test_the_second_phase_allocates_nothing_of_tensor_size():
    x, w = np.ones((2, 8, 12, 24, 24), FLOAT32), np.ones((8, 8, 3, 3, 3), FLOAT32)
    outputs = np.empty_like(x), np.empty_like(w), np.empty(8, FLOAT32)
    size, executor = aclnn.aclnnConvolutionBackwardGetWorkspaceSize(
        sliced(x), x, w, None, [1], [1], [1], False, [0], 1, [True] * 3, 0, *outputs
    )
    workspace = np.empty(size, np.uint8)
    aclnn.aclnnConvolutionBackward(workspace, size, executor)  # Loads the kernels.
    tracemalloc.start()
    try:
        aclnn.aclnnConvolutionBackward(workspace, size, executor)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 8


def read_only(planned):
    planned.workspace.flags.writeable = False
    return planned.workspace


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("workspaceSize", lambda planned: planned.size - 1),
        ("workspaceSize", lambda planned: float(planned.size)),
        ("workspace", lambda planned: planned.workspace[:-1]),
        ("workspace", lambda planned: None),
        ("workspace", lambda planned: bytearray(planned.size)),
        ("workspace", lambda planned: np.empty(planned.size, FLOAT32)),
        ("workspace", lambda planned: np.empty(2 * planned.size, np.uint8)[::2]),
        ("workspace", lambda planned: torch.empty(planned.size, dtype=torch.uint8, device="meta")),
        ("workspace", lambda planned: planned.dx.ravel().view(np.uint8)),
        ("workspace", read_only),
        ("executor", lambda planned: None),
        ("stream", lambda planned: "default"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(name, value):
    planned = Planned()
    with refuses(name):
        planned.run(**{name: value(planned)})
    assert np.isnan(planned.dx).all()


def test_another_calls_executor_is_refused():
    planned = Planned()
    with refuses("executor", "aclnnAvgPool3dBackwardGetWorkspaceSize"):
        aclnn.aclnnAvgPool3dBackward(planned.workspace, planned.size, planned.executor)


def test_a_tensor_may_move_between_the_phases_but_not_change_its_form():
    planned = Planned(torch.from_numpy)
    planned.dx.data = torch.empty(SHAPE)
    planned.run()
    planned.assert_right()
    planned.dx.data = torch.empty(SHAPE, dtype=torch.float16)
    with refuses("executor", "changed"):
        planned.run()


def test_without_work_no_workspace_is_needed():
    dy, dx = np.ones((0, 1, 2, 2), FLOAT32), np.empty((0, 1, 4, 4), FLOAT32)
    size, executor = aclnn.aclnnUpsampleBicubic2dBackwardGetWorkspaceSize(
        dy, [2, 2], dx.shape, False, 0, 0, dx
    )
    assert size == 0
    assert aclnn.aclnnUpsampleBicubic2dBackward(None, 0, executor) is None
