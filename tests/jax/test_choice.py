"""Which calls are worth the kernels."""

import jax
import pytest

import gradkernels.jax as gkj
from gradkernels._bench.jax_suites import JAX_SUITES
from tests.jax.helpers import runs_kernels

JOBS = JAX_SUITES["jax-conv3d"][1] | JAX_SUITES["jax-others"][1]


@pytest.fixture(autouse=True, scope="module")
def any_size():
    """Here the real sizes count."""


def typed(*shapes):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_real_layers_run_on_the_kernels(job):
    assert runs_kernels(lambda *arrays: job.function(gkj, *arrays), *typed(*job.shapes))


@pytest.mark.parametrize(("batch", "by_kernels"), [(2, False), (4, True)])
def test_layer_norm_takes_the_kernels_from_half_a_million_elements(batch, by_kernels):
    assert runs_kernels(gkj.layer_norm, *typed((batch, 197, 768))) == by_kernels


def test_a_small_call_goes_to_jax():
    assert not runs_kernels(lambda x: gkj.group_norm(x, 2), *typed((2, 8, 8, 4)))
