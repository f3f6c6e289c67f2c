"""Running one of two sides. Each was traced without arguments, so its inputs are its constants."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Axes
from jaxfuse._jax.casts import cast_like, vary, zeros
from jaxfuse.analysis import purity
from jaxfuse.conditional.effects import recomputing
from jaxfuse.ir import Form, Graph, Scope, descend
from jaxfuse.transforms.convolutions import with_fast_convolutions
from jaxfuse.transforms.divergence import (
    divergent_axes,
    localized,
    rule_sums_a_gradient,
    vary_operands,
    without_communication,
)
from jaxfuse.transforms.splicing import Edit, FlatFunction
from jaxfuse.transforms.switch import Derivative, joined, switch


def zeros_like(side: ClosedJaxpr) -> ClosedJaxpr:
    return _jax.trace(lambda: list(map(zeros, side.out_avals)), [])


def opened(side: ClosedJaxpr) -> ClosedJaxpr:
    """The side as a function of its constants."""
    return _jax.detached(side, side.eqns, side.jaxpr.constvars, side.jaxpr.outvars)


def run_sides(pred: Any, sides: Sequence[ClosedJaxpr], recomputes: bool) -> list[Any]:
    """`sides[pred]`, by a switch if they are pure, else by a `cond` that JAX differentiates."""
    inputs = {id(const): const for side in sides for const in side.consts}
    # A ref that only a backward rule uses is a residual, which not every JAX's `cond` can return.
    has_refs = any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in inputs.values())
    if all(_suits_switch(side, rules=not has_refs) for side in sides):
        derivative = Derivative(recomputes and not has_refs, guarded=True)
        return switch(pred, list(map(jaxpr_as_fun, sides)), [], derivative)
    axes = divergent_axes(pred)
    operands = vary_operands([*inputs.values()], axes)
    results = [joined(*pair) for pair in zip(*(side.out_avals for side in sides), strict=True)]

    def branch(side: ClosedJaxpr) -> FlatFunction:
        body = with_fast_convolutions(opened(side), everywhere=True)
        fun = recomputing(body) if recomputes else jaxpr_as_fun(body)

        def run(*args: Any) -> list[Any]:
            given = dict(zip(inputs, args))
            return list(map(cast_like, fun(*(given[id(c)] for c in side.consts)), results))

        return on_its_own(run, [*inputs.values()], axes)

    return lax.cond(pred, branch(sides[1]), branch(sides[0]), *operands)


def _suits_switch(side: ClosedJaxpr, rules: bool) -> bool:
    avals = [*map(jax.typeof, side.consts), *side.out_avals]
    if not all(isinstance(aval, _jax.ShapedArray | jax.ref.AbstractRef) for aval in avals):
        return False
    # The checker would take a draw that is recomputed for a key that is used twice.
    if jax.config.jax_debug_key_reuse and any(map(purity.is_key, side.jaxpr.constvars)):
        return False
    return not any(purity.impurity(eqn, rules) for eqn in side.eqns)


def on_its_own(branch: FlatFunction, inputs: Sequence[Any], axes: Axes) -> FlatFunction:
    """`branch` on `inputs` that were cast to vary over `axes`, with no gradient summed inside."""
    if not axes:
        return branch

    def as_switch(eqn: JaxprEqn) -> FlatFunction:
        call = lambda *args: _jax.bind(eqn, args)
        return lambda *args: switch(vary(True, axes), [call, call], args, Derivative(False, False))

    def rewrite(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        edit = Edit(Graph(jaxpr))
        for index, eqn in enumerate(jaxpr.eqns):
            # Its rule is traced later, and a switch keeps what is traced then from communicating.
            if rule_sums_a_gradient(eqn, axes) and not scope.within(Form.CUSTOM_DERIVATIVE):
                edit.replace([index], as_switch(eqn), eqn.invars, eqn.outvars)
        return edit.finish()

    def run(*args: Any) -> list[Any]:
        local = localized(branch, [jax.typeof(value) for value in inputs], axes)
        traced = _jax.trace(local, [jax.typeof(arg) for arg in args])
        return jaxpr_as_fun(without_communication(descend(traced, rewrite), axes))(*args)

    return run
