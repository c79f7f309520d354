"""Any declared operator as a JAX primitive, with its derivatives taken from the declaration.

JAX differentiates forwards, and transposes that to go backwards. An operator's declared rules are
the transposes. If it is linear in each input, the forward derivative is the operator itself.
Otherwise that is a second primitive, `_tangent`, which runs as the formula's derivative unless it
is transposed first.

These primitives stand only inside a pair (`_pair.py`), which keeps shardings, other devices and the
remaining transformations away from them.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array
from gradkernels._core.derivative import by_rules
from gradkernels.jax._step import Step

_operator, _tangent = Primitive("gradkernels_operator"), Primitive("gradkernels_tangent")
_operator.multiple_results = True

FORWARD_RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The `jvp` rules of operators that are not linear, and whose formula JAX cannot trace.

Each takes the inputs, their tangents and the attributes, and gives the results and their tangents.
"""

_SHAPES = "x", "input_size"
"""The names of the attributes that hold an activation's shape, whose batch `vmap` lengthens."""


def _varying(array: Array) -> frozenset[Any]:
    """The axes of a `shard_map` along which an array differs from device to device."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _bind(arrays: Sequence[Array], step: Step) -> Any:
    """Call the primitive, whose inputs must all vary along the same axes."""
    axes = frozenset().union(*map(_varying, arrays))
    alike = [lax.pcast(it, tuple(axes - _varying(it)), to="varying") for it in arrays]
    return _operator.bind(*alike, step=step)


def apply(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Call an operator on JAX's arrays. Its other arguments have to be hashable."""
    arrays = {name: it for name, it in arguments.items() if isinstance(it, jax.Array)}
    attributes = tuple(item for item in arguments.items() if item[0] not in arrays)
    step = Step(function, attributes, tuple(arrays))
    results = step.with_nones([*arrays.values()], _bind([*arrays.values()], step))
    return results if len(results) > 1 else results[0]


def _typed_like(first: Any, shape: Shape, dtype: Any) -> Any:
    """An unsharded type with the mesh and the varying axes of the type `first`."""
    whole = first.sharding.update(spec=jax.P(*[None] * len(shape)))
    return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def _result_types(*types: Any, step: Step) -> list[Any]:
    return [_typed_like(types[0], *it) for it in step.result_types(types)]


@dataclass
class _Tape:
    """A call as its derivative's rules see it. An input being transposed is only a type here."""

    attributes: dict[str, Any]
    inputs: dict[str, Any]
    needed: Sequence[str]
    further_results: Sequence[Array] = ()

    def shape(self, name: str) -> Shape:
        array = self.inputs[name]
        return tuple((array.aval if ad.is_undefined_primal(array) else array).shape)

    def needs(self, name: str) -> bool:
        return name in self.needed

    def stored_like(self, name: str, array: Array) -> Array:
        return array

    def repeated(self, name: str, array: Array) -> Array:
        return jnp.broadcast_to(array, self.shape(name))

    def apply(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        known = {name: it for name, it in self.inputs.items() if not ad.is_undefined_primal(it)}
        names = inspect.signature(function).parameters
        shared = {name: it for name, it in (self.attributes | known).items() if name in names}
        return apply(function, **shared | arguments)


def _gradients(step: Step, tape: _Tape, dy: Array, unknown: Sequence[Any]) -> list[Any]:
    """The gradient of each input that is an undefined primal in `unknown`, and else None."""
    found = {} if type(dy) is ad.Zero else by_rules(step.operator.derivative, tape, dy)
    return [
        found[name].astype(it.aval.dtype) if name in found and tape.needs(name) else None
        for name, it in step.named(unknown).items()
    ]


def _unknown(step: Step, arrays: Sequence[Any]) -> list[str]:
    return [name for name, it in step.named(arrays).items() if ad.is_undefined_primal(it)]


def _transpose(gradients: Sequence[Array], *arrays: Any, step: Step) -> list[Any]:
    tape = _Tape(dict(step.attributes), step.named(arrays), _unknown(step, arrays))
    return _gradients(step, tape, gradients[0], arrays)


def _jvp_of(function: Callable[..., Any], arrays: Sequence[Array], tangents: Sequence[Any]) -> Any:
    return jax.jvp(function, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, step: Step) -> Any:
    if own := FORWARD_RULES.get(step.function):
        return own(*arrays, *tangents, **dict(step.attributes))
    results, rules = _operator.bind(*arrays, step=step), step.operator.derivative
    if rules and not any({*rule.gives} & {*rule.reads} for rule in rules):
        terms = [
            _operator.bind(*arrays[:index], tangent, *arrays[index + 1 :], step=step)[0]
            for index, tangent in enumerate(tangents)
            if type(tangent) is not ad.Zero
        ]
        return results, [functools.reduce(jnp.add, terms)]
    first, *further = _jvp_of(step.by_formula, arrays, tangents)[1]
    if rules:
        tangents = [*map(ad.instantiate_zeros, tangents)]
        first = _tangent.bind(*arrays, *results[1:], *tangents, step=step)
    return results, [first, *further]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, step: Step) -> Any:
    """`vmap`'s rule: the mapped axis joins the batch if only activations have it, or is a loop."""
    mapped = {
        i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    count = len(next(iter(mapped.values())))

    def merged(parts: dict[int, Any]) -> list[Any]:
        return [parts.get(index, array) for index, array in enumerate(arrays)]

    one = merged({i: jax.ShapeDtypeStruct(it.shape[1:], it.dtype) for i, it in mapped.items()})
    problem, types = step.call(one).problem, step.result_types(one)
    activations = {it.name for it in problem.inputs if it.read and it.channel_axis is not None}
    first = problem.results[0]
    if activations == {step.names[i] for i in mapped} and first and first.channel_axis is not None:
        longer = [
            (name, (count * it[0], *it[1:]) if name in _SHAPES else it)
            for name, it in step.attributes
        ]
        joined = merged({i: lax.collapse(it, 0, 2) for i, it in mapped.items()})
        results = _bind(joined, replace(step, attributes=tuple(longer)))
        results = [it.reshape(count, *shape) for it, (shape, _) in zip(results, types, strict=True)]
    else:
        results = lax.map(lambda parts: _bind(merged(parts), step), mapped)
    return results, [0] * len(results)


def _first_tangent(*operands: Array, step: Step) -> Array:
    """The first result's tangent, by the formula.

    `operands` are the inputs, the results after the first, and the inputs' tangents.
    """
    count = len(step.names)
    return _jvp_of(step.by_formula, operands[:count], operands[-count:])[1][0]


def _tangent_transpose(dy: Array, *operands: Any, step: Step) -> list[Any]:
    count = len(step.names)
    inputs, tangents = operands[:count], operands[-count:]
    further = step.with_nones(inputs, [None, *operands[count:-count]])[1:]
    tape = _Tape(dict(step.attributes), step.named(inputs), _unknown(step, tangents), further)
    return [None] * (len(operands) - count) + _gradients(step, tape, dy, tangents)


def _tangent_batch(operands: Sequence[Array], axes: Sequence[int | None], *, step: Step) -> Any:
    return jax.vmap(functools.partial(_first_tangent, step=step), tuple(axes))(*operands), 0


def _by_kernels(*arrays: Array, step: Step) -> Sequence[Array]:
    axes = tuple(_varying(arrays[0]))  # A callback's results do not say that they vary.
    return [lax.pcast(it, axes, to="varying") for it in step.by_kernels(*arrays)]


_operator.def_abstract_eval(_result_types)
mlir.register_lowering(_operator, mlir.lower_fun(_by_kernels))
ad.primitive_jvps[_operator] = _jvp
ad.primitive_transposes[_operator] = _transpose
batching.primitive_batchers[_operator] = _batch

_tangent.def_abstract_eval(
    lambda *types, step: _result_types(*types[: len(step.names)], step=step)[0]
)
mlir.register_lowering(_tangent, mlir.lower_fun(_first_tangent, multiple_results=False))
ad.primitive_jvps[_tangent] = lambda operands, tangents, step: _jvp_of(
    functools.partial(_first_tangent, step=step), operands, tangents
)
ad.primitive_transposes[_tangent] = _tangent_transpose
batching.primitive_batchers[_tangent] = _tangent_batch
