"""Branches behind a predicate that differs between the devices of a `shard_map`.

The gradient of a value that the devices share is a `psum`. In a branch that only some of them
take, it would wait forever. So the operands are cast to varying outside the `cond`, which puts the
`psum` there, and inside it each device computes its own term alone.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse._jax import Aval, Axes
from jaxfuse._jax.casts import retype, vary
from jaxfuse.ir import Graph, Scope, descend, is_array, primitives, variables
from jaxfuse.transforms.splicing import Edit, FlatFunction


def divergent_axes(pred: Any) -> Axes:
    """The axes over which a gradient in a branch on `pred` would be summed, though `pred` varies."""
    return _jax.varying_axes(jax.typeof(pred)) if _jax.checks_varying_axes() else frozenset()


def vary_operands(operands: Sequence[Any], axes: Axes) -> list[Any]:
    return [vary(x, axes) if isinstance(jax.typeof(x), _jax.ShapedArray) else x for x in operands]


def localized(branch: FlatFunction, avals: Sequence[Aval], axes: Axes) -> FlatFunction:
    """Adapts a branch on `avals` to operands that vary over `axes`. Its results vary too."""
    if not axes:
        return branch

    def retyped(*args: Any) -> list[Any]:
        types = (getattr(getattr(aval, "mat", None), "varying", axes) for aval in avals)
        results = branch(*(retype(arg, axes, own) for arg, own in zip(args, types, strict=True)))
        return [retype(result, axes, axes) for result in results]

    return retyped


def without_communication(branch: ClosedJaxpr, axes: Axes) -> ClosedJaxpr:
    """`branch`, with each device keeping its own term wherever a gradient is summed over `axes`."""

    def rewrite(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        edit = Edit(Graph(jaxpr))
        for index, eqn in enumerate(jaxpr.eqns):
            if eqn.primitive.name in ("pvary", "psum_invariant") and axes & {*eqn.params["axes"]}:
                edit.replace([index], _local_form(eqn, axes), eqn.invars, eqn.outvars)
        return edit.finish()

    return descend(branch, rewrite) if axes else branch


def _local_form(eqn: JaxprEqn, axes: Axes) -> FlatFunction:
    def run(value: Any) -> list[Any]:
        if others := tuple(axis for axis in eqn.params["axes"] if axis not in axes):
            [value] = _jax.bind(eqn, [value], axes=others)
        return [retype(value, axes, _jax.varying_axes(eqn.outvars[0].aval))]

    return run


def rule_sums_a_gradient(eqn: JaxprEqn, axes: Axes) -> bool:
    """Whether a custom derivative makes a value that differs between devices of a shared one."""
    if eqn.primitive.name not in primitives.CUSTOM_DERIVATIVES | primitives.CUSTOM_VJPS:
        return False
    results = filter(is_array, eqn.outvars)
    varying = axes & {axis for var in results for axis in _jax.varying_axes(var.aval)}
    return any(is_shared(var.aval, varying) for var in variables(eqn.invars))


def is_shared(aval: Aval, axes: Axes) -> bool:
    """Whether the value has a gradient, which would be summed over one of the axes."""
    return _jax.has_tangent(aval) and not axes <= _jax.varying_axes(aval)
