"""Predicates that differ between the devices of a `shard_map`.

The gradient of a value that the devices share is a `psum`. In a branch that only some of them
take, it would wait forever. So the inputs are cast to varying outside the `cond`, which puts the
`psum` there, and inside it each device computes its own term alone.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxfuse import compat
from jaxfuse.conditional.switch import Branch
from jaxfuse.graph import bodies, is_array, variables, walk
from jaxfuse.graph.primitives import CUSTOM_DERIVATIVES, CUSTOM_VJPS
from jaxfuse.graph.splicing import vary

Axes = frozenset[Any]

# Changes the axes over which a value's type varies, and nothing else. So does its transpose.
_retype_p = Primitive("retype_varying")
_retype_p.def_impl(lambda value, *, varying: value)
_retype_p.def_abstract_eval(
    lambda aval, *, varying: aval.update(
        sharding=aval.sharding.update(mesh=jax.sharding.get_abstract_mesh()),
        manual_axis_type=aval.mat.update(varying=varying),
    )
)
ad.deflinear2(_retype_p, lambda ct, x, *, varying: [_retype(ct, compat.varying_axes(x.aval))])
batching.defvectorized(_retype_p)
mlir.register_lowering(_retype_p, lambda ctx, value, *, varying: [value])


def _retype(value: Any, varying: Axes) -> Any:
    return value if _varying(value) == varying else _retype_p.bind(value, varying=varying)


def _varying(value: Any) -> Axes:
    return compat.varying_axes(jax.typeof(value))


def check_no_collectives(side: ClosedJaxpr, axes: Axes) -> None:
    for eqn, _ in walk(side) if axes else ():
        named = compat.named_axes(eqn) & axes
        if named and eqn.primitive.name not in ("axis_index", "pvary") and not bodies(eqn):
            raise ValueError(
                f"pred differs between the devices along {sorted(named, key=str)}, so the "
                f"{eqn.primitive.name} in the block would wait for those that skip it. Move the "
                "collective out of the block, or make pred the same everywhere, as with lax.pmax."
            )


def check_no_shared_refs(side: ClosedJaxpr, axes: Axes) -> None:
    """A ref can't be cast to varying, so its gradient would never be summed."""
    for const in side.consts:
        aval = jax.typeof(const)
        if isinstance(aval, jax.ref.AbstractRef) and _is_shared_float(aval, axes):
            raise ValueError(
                f"pred differs between the devices along {sorted(axes, key=str)}, but the block "
                "uses a ref that they share. Read it before the block, or make it from a value "
                "that varies, as with lax.pcast(..., to='varying')."
            )


def vary_input(value: Any, axes: Axes) -> Any:
    """Casts a value that can have a gradient to varying over `axes`."""
    aval = jax.typeof(value)
    if not isinstance(aval, compat.ShapedArray) or not jnp.issubdtype(aval.dtype, jnp.inexact):
        return value
    return vary(value, axes)


def localized(branch: Branch, inputs: Sequence[Any], axes: Axes) -> Branch:
    """Adapts a branch that takes `inputs` to take them after `vary_input`. Its results vary."""
    if not axes:
        return branch
    original = [_varying(value) for value in inputs]

    def retyped(*args: Any) -> list[Any]:
        outs = branch(*map(_retype, args, original))
        return [_retype(out, _varying(out) | axes) for out in outs]

    return retyped


def rule_may_communicate(eqn: JaxprEqn, axes: Axes) -> bool:
    """Whether a custom derivative makes a value that differs between devices of a shared one."""
    if eqn.primitive.name not in CUSTOM_DERIVATIVES | CUSTOM_VJPS:
        return False
    results = filter(is_array, eqn.outvars)
    varying = axes & {axis for var in results for axis in compat.varying_axes(var.aval)}
    return any(
        _is_shared_float(var.aval, varying) for var in filter(is_array, variables(eqn.invars))
    )


def _is_shared_float(aval: Any, axes: Axes) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact) and not axes <= compat.varying_axes(aval)


def local_form(eqn: JaxprEqn, axes: Axes) -> Branch:
    def run(value: Any) -> list[Any]:
        if others := tuple(axis for axis in eqn.params["axes"] if axis not in axes):
            [value] = compat.bind(eqn, [value], axes=others)
        return [_retype(value, compat.varying_axes(eqn.outvars[0].aval))]

    return run
