"""A primitive that holds a pair of equivalent programs: `ours`, with kernels, and JAX's `own`.

`own` defines the result: it gives the types, and `jet` and `checkify` interpret it.
Differentiation and `vmap` transform both programs and make a new pair. Lowering picks one.

Either program may run for any pair, so a derivative cannot use values that a forward saved. It
takes the inputs and repeats what it needs of the forward pass, and XLA merges the repeated calls.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax._src import checkify  # It has no public table of rules.
from jax.experimental import jet
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from gradkernels._core.arrays import Array
from gradkernels._core.errors import DeclinedError, InvalidArgumentError

Function = Callable[..., Sequence[Array]]

_pair = Primitive("gradkernels")
_pair.multiple_results = True


def paired(ours: Function, own: Function, *arrays: Array) -> Sequence[Array]:
    """`own(*arrays)`, for which `ours` may stand in unless it declines or has other types."""
    with jax.disable_jit():  # `debug_nans` cannot look into a `jit` that is left in a jaxpr.
        by_jax = jax.make_jaxpr(own)(*arrays)
    if not all(map(_is_plain, [*by_jax.in_avals, *by_jax.out_avals])):
        return own(*arrays)
    try:
        by_kernels = jax.make_jaxpr(ours)(*arrays)
    except (DeclinedError, InvalidArgumentError):
        return own(*arrays)
    if by_kernels.out_avals != by_jax.out_avals:
        return own(*arrays)
    read = [any(it) for it in zip(_inputs_read(by_kernels), _inputs_read(by_jax), strict=True)]
    programs = {"ours": _pruned(by_kernels, read), "own": _pruned(by_jax, read)}
    results: Sequence[Array] = _pair.bind(*compress(arrays, read), **programs)
    return results


def _is_plain(aval: Any) -> bool:
    """Whether an array has a known size above zero, and no explicit sharding."""
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    axes = *spec.partitions, *spec.unreduced, *spec.reduced, *manual.unreduced, *manual.reduced
    return not any(axes) and all(isinstance(size, int) and size > 0 for size in aval.shape)


def _inputs_read(program: ClosedJaxpr, result: int | None = None) -> list[bool]:
    """For each input, whether the result with this index depends on it; by default, any result."""
    wanted = [result in (None, index) for index in range(len(program.out_avals))]
    return partial_eval.dce_jaxpr(program.jaxpr, wanted)[1]


def _pruned(program: ClosedJaxpr, kept: list[bool]) -> ClosedJaxpr:
    """The program without its dead code, and with only the `kept` inputs."""
    jaxpr, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), kept)
    return ClosedJaxpr(jaxpr, program.consts)


def _transformed(
    transform: Callable[[Function], Function], *arrays: Array, ours: ClosedJaxpr, own: ClosedJaxpr
) -> Sequence[Array]:
    return paired(transform(jaxpr_as_fun(ours)), transform(jaxpr_as_fun(own)), *arrays)


def _closed_over(function: Function, is_free: Sequence[bool], arrays: Sequence[Any]) -> Function:
    """`function` of its free arguments alone. The others are taken from `arrays`."""

    def of_free(*free: Array) -> Sequence[Array]:
        each = iter(free)
        return function(*(next(each) if it else a for it, a in zip(is_free, arrays, strict=True)))

    return of_free


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], **programs: ClosedJaxpr) -> Any:
    varies, count = [type(it) is not ad.Zero for it in tangents], len(arrays)

    def part(index: int) -> Callable[[Function], Function]:
        """The transformation of a program into its results (0) or their tangents (1)."""
        return lambda function: (
            lambda *given: jax.jvp(
                _closed_over(function, varies, given[:count]),
                tuple(compress(given, varies)),
                given[count:],
            )[index]
        )

    # The results also come from `jvp`, to be the very kernel calls that the derivative repeats.
    given = *arrays, *compress(tangents, varies)
    return _transformed(part(0), *given, **programs), _transformed(part(1), *given, **programs)


def _transpose(cotangents: Sequence[Any], *arrays: Any, **programs: ClosedJaxpr) -> list[Any]:
    is_linear = [ad.is_undefined_primal(it) for it in arrays]
    is_given = [type(it) is not ad.Zero for it in cotangents]
    if not any(is_given):
        return [None] * len(arrays)
    avals = [it.aval for it in compress(arrays, is_linear)]

    def transposed(function: Function) -> Function:
        def pull_back(known: Sequence[Array], given: list[Array]) -> Any:
            linear = _closed_over(function, is_linear, known)
            return jax.linear_transpose(lambda *x: [*compress(linear(*x), is_given)], *avals)(given)

        return lambda *leaves: pull_back(*jax.tree.unflatten(structure, leaves))

    known = [None if linear else it for it, linear in zip(arrays, is_linear, strict=True)]
    leaves, structure = jax.tree.flatten((known, [*compress(cotangents, is_given)]))
    gradients = iter(_transformed(transposed, *leaves, **programs))
    return [next(gradients) if linear else None for linear in is_linear]


def _batch(mapping: Any, arrays: Sequence[Array], axes: Any, **programs: ClosedJaxpr) -> Any:
    """`vmap`'s rule. A result that reads no mapped input stays unmapped."""
    own, is_mapped = programs["own"], [axis is not None for axis in axes]
    varies = [any(compress(is_mapped, _inputs_read(own, i))) for i in range(len(own.out_avals))]
    if not any(varies):
        return _pair.bind(*arrays, **programs), [None] * len(varies)
    vmap = functools.partial(jax.vmap, in_axes=tuple(axes), spmd_axis_name=mapping.spmd_name)
    results = _transformed(vmap, *arrays, **programs)
    kept = [it if mapped else it[0] for it, mapped in zip(results, varies, strict=True)]
    return kept, [0 if mapped else None for mapped in varies]


def _jet(primals_in: Any, series_in: Any, **programs: Any) -> Any:
    return jet.jet(jaxpr_as_fun(programs["own"]), primals_in, series_in, factorial_scaled=False)


def _check(error: Any, enabled: Any, *arrays: Array, **programs: ClosedJaxpr) -> Any:
    """`checkify`'s rule. XLA removes whatever of `own` no enabled check reads."""
    error, _ = checkify.checkify_jaxpr(programs["own"], enabled, error, *arrays)
    return error, _pair.bind(*arrays, **programs)


def _evaluate(*arrays: Array, own: ClosedJaxpr, **_: Any) -> Any:
    """Run `own` step by step, as `disable_jit` and `debug_nans` ask."""
    return jax.core.eval_jaxpr(own.jaxpr, own.consts, *arrays)


def _lower(context: Any, *values: Any, ours: ClosedJaxpr, own: ClosedJaxpr) -> Any:
    """Lower to `ours` on the CPU. Other devices and exports get `own`: they cannot call Python."""
    module = context.module_context
    can_call = [*module.platforms] == ["cpu"] and not module.lowering_parameters.for_export

    def sharded_like_own(*arrays: Array) -> Any:
        """`ours`, joined to `own` by a constant select, since shardings cross no callback."""
        both = zip(jaxpr_as_fun(ours)(*arrays), jaxpr_as_fun(own)(*arrays), strict=True)
        return [jax.lax.select(jax.lax.is_finite(0.0), *it) for it in both]

    if not can_call:
        return mlir.lower_fun(jaxpr_as_fun(own))(context, *values)
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    return mlir.lower_fun(jaxpr_as_fun(ours) if is_alone else sharded_like_own)(context, *values)


_pair.def_effectful_abstract_eval(lambda *_, ours, own: (own.out_avals, own.effects))
_pair.def_impl(_evaluate)
mlir.register_lowering(_pair, _lower)
ad.primitive_jvps[_pair] = _jvp
ad.primitive_transposes[_pair] = _transpose
batching.fancy_primitive_batchers[_pair] = _batch
jet.jet_rules[_pair] = _jet
checkify.error_checks[_pair] = _check
