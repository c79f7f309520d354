"""Each function on a mesh of four CPU devices, in a process of its own that has no torch."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax import numpy as jnp
from jax.sharding import AxisType

from tests.jax.helpers import assert_close, random, runs_kernels
from tests.jax.test_transformations import FUNCTIONS, TRANSFORMATIONS, gradient

ROWS = jax.P("rows")


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))


def specs_for(arrays):
    return ROWS, *[jax.P()] * (len(arrays) - 1)


def placed(arrays):
    return [jax.device_put(*it) for it in zip(arrays, specs_for(arrays), strict=True)]


def stacked(arrays):
    return [jnp.stack([arrays[0], -2 * arrays[0]]), *arrays[1:]]


def over_first(function, arrays, **options):
    return jax.vmap(function, (0, *[None] * (len(arrays) - 1)), **options)


def by_rows(function, arrays, **options):
    return jax.shard_map(function, in_specs=specs_for(arrays), out_specs=ROWS, **options)


def assert_alike(transform, ours, theirs, arrays, tolerance=2e-5):
    """The values, types and shardings are those of JAX's own function."""
    found, expected = (jax.jit(transform(it))(*arrays) for it in (ours, theirs))
    assert_close(found, expected, tolerance)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(one) == jax.typeof(other)
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)


def on_a_mesh(kind, ours, theirs, arrays):
    with jax.set_mesh(mesh_of(kind)):
        assert_alike(gradient, ours, theirs, placed(arrays))
        longer = placed(stacked(arrays))
        assert_alike(lambda f: gradient(over_first(f, arrays)), ours, theirs, longer)
        part = by_rows(ours, arrays, axis_names={"rows"})
        assert runs_kernels(part, *placed(arrays))
        assert_close(jax.jit(gradient(part))(*placed(arrays)), jax.jit(gradient(theirs))(*arrays))


def with_auto_axes(ours, theirs, arrays):
    on_a_mesh(AxisType.Auto, ours, theirs, arrays)
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        compiled = jax.jit(gradient(ours)).lower(*placed(arrays)).compile().as_text()
        assert "callback" in compiled
        assert not any(f" {it}(" in compiled for it in ("convolution", "dot", "rsqrt"))


def with_explicit_axes(ours, theirs, arrays):
    on_a_mesh(AxisType.Explicit, ours, theirs, arrays)


def with_manual_axes(ours, theirs, arrays):
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        assert runs_kernels(by_rows(ours, arrays), *arrays)
        assert_alike(lambda f: gradient(by_rows(f, arrays)), ours, theirs, arrays)
        if len(arrays) == 1:
            twice = TRANSFORMATIONS["second grad"]
            assert_alike(lambda f: by_rows(twice(f), arrays), ours, theirs, arrays, 1e-4)


def with_vmap_over_shard_map_and_pmap(ours, theirs, arrays):
    def over_columns(f):
        return gradient(over_first(by_rows(f, arrays), arrays, spmd_axis_name="columns"))

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        assert_alike(over_columns, ours, theirs, stacked(arrays))
    axes = 0, *[None] * (len(arrays) - 1)
    assert_close(*(jax.pmap(gradient(f), in_axes=axes)(*stacked(arrays)) for f in (ours, theirs)))


def check(names, *cases):
    for name in names:
        ours, theirs, shapes = FUNCTIONS[name]
        for case in cases:
            case(ours, theirs, random(*shapes))


def quickly():
    check(FUNCTIONS, with_manual_axes)
    check(["conv"], with_auto_axes, with_explicit_axes)


def thoroughly():
    check(FUNCTIONS, with_auto_axes, with_explicit_axes, with_vmap_over_shard_map_and_pmap)


@pytest.mark.parametrize("how", ["quickly", pytest.param("thoroughly", marks=pytest.mark.stress)])
def test_sharded_arrays_and_shard_map(how):
    code = f"""import sys; sys.modules["torch"] = None
import gradkernels.jax as gkj
for module in gkj._convolution, gkj._normalisation, gkj._pooling, gkj._resizing:
    module.check_worth = lambda *_: None
from tests.jax.{Path(__file__).stem} import {how}; {how}()"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, check=True, timeout=600)
