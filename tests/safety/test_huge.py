"""More than 2^31 elements through each operator. These need about 7 GiB of memory.

One sample holds everything, so that offsets within a sample pass 2^31 too.
"""

import math

import pytest

from tests.safety.layers import plans
from tests.safety.stretched import CALLS, LAYERS, Stretched
from tests.support.data import BFLOAT16

pytestmark = pytest.mark.stress

SHAPES = {1: (1, 16, 12 * 11_200_000), 2: (1, 16, 11_604, 11_604), 3: (1, 16, 516, 516, 516)}
"""By the number of spatial axes."""


def check_huge(name, direction, x, layout):
    assert math.prod(x) > 2**31
    call = Stretched(name, direction, x, BFLOAT16, layout)
    # The convolutions share their algorithms, which take long. One layer tries them all.
    for planned in [call.case] if "conv" in name and name != "conv3d" else plans(call.case):
        call.check(planned, call.with_outs(planned).run())


@pytest.mark.parametrize(("name", "direction"), CALLS)
def test_a_sample_of_more_than_2_to_the_31_elements(name, direction, layout):
    check_huge(name, direction, SHAPES[LAYERS[name][0]], layout)


@pytest.mark.parametrize(
    ("name", "direction"),
    [call for call in CALLS if call[0] in ("plain", "max_pool 2/2", "instance norm")],
)
def test_a_channel_of_more_than_2_to_the_31_positions(name, direction):
    """These operators count a channel's positions as one axis."""
    check_huge(name, direction, (1, 1, 1296, 1296, 1296), "first")
