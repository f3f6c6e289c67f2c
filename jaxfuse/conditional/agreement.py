"""Sides that communicate, behind a predicate that isn't proved to be the same for all who take part.

A side that some devices skip would leave the others waiting. So the devices first agree: each side
runs everywhere if any of them wants it, and each device then picks its own result.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Axes
from jaxfuse._jax.casts import cast_like, retype
from jaxfuse.analysis import purity
from jaxfuse.analysis.derivatives import has_linear_vjp
from jaxfuse.analysis.uniformity import awaited_axes, may_differ_over
from jaxfuse.conditional.sides import on_its_own, opened, run_sides, zeros_like
from jaxfuse.ir import Graph, Kind, inline_calls
from jaxfuse.ir.primitives import CUSTOM_VJPS
from jaxfuse.transforms.divergence import divergent_axes, is_shared, vary_operands
from jaxfuse.transforms.splicing import Edit, FlatFunction
from jaxfuse.transforms.switch import guard, joined, select

# Marks the collective of a block inside another, which is no mistake of the user's.
_AGREEING = "agree_on_pred"


def check_divergence(pred: Any, side: ClosedJaxpr) -> None:
    """Refuses what is surely a mistake: the predicate's type says that it differs."""
    if not (axes := divergent_axes(pred)):
        return
    for eqn in (inner for outer in side.eqns for inner in purity.collectives(outer)):
        named = axes.intersection(purity.axes_of(eqn))
        if named and _AGREEING not in str(eqn.source_info.name_stack):
            raise ValueError(
                f"pred differs between the devices along {sorted(named, key=str)}, so the "
                f"{eqn.primitive.name} in the block would wait for those that skip it. Move the "
                "collective out of the block, or make pred the same everywhere, as with lax.pmax."
            )
    # A ref can't be cast to varying, so its gradient would never be summed.
    for aval in map(jax.typeof, side.consts):
        if isinstance(aval, jax.ref.AbstractRef) and is_shared(aval.inner_aval, axes):
            raise ValueError(
                f"pred differs between the devices along {sorted(axes, key=str)}, but the block "
                "uses a ref that they share. Read it before the block, or make it from a value "
                "that varies, as with lax.pcast(..., to='varying')."
            )


def unproved_axes(pred: Any, side: ClosedJaxpr) -> Axes:
    """The axes along which the side may wait for others, while `pred` may differ."""
    if not isinstance(pred, jax.core.Tracer) or not side.eqns:
        return frozenset()
    if not (axes := may_differ_over(jax.typeof(pred))):
        return axes
    awaited = awaited_axes(_collectives(side, pred), axes)
    return awaited | divergent_axes(pred) if _needs_whole_cotangent(side, pred) else awaited


def _custom_vjps(side: ClosedJaxpr) -> list[JaxprEqn]:
    inner = (each for eqn in side.eqns for each in purity.contents(eqn, rules=True))
    return [eqn for eqn in inner if eqn.primitive.name in CUSTOM_VJPS]


def _collectives(side: ClosedJaxpr, pred: Any) -> list[JaxprEqn]:
    """Those of custom rules too, but for a sum that ends a rule: that can move out of the block."""
    axes, movable = divergent_axes(pred), set()
    for rule in map(Graph, filter(None, map(purity.rule_of, _custom_vjps(side)))):
        for eqn in (rule.eqns[index] for index in rule.producers(rule.outvars)):
            sums = eqn.primitive.name == "psum_invariant" and axes >= {*purity.axes_of(eqn)}
            if sums and not rule.consumers(eqn.outvars[0]):
                movable.add(id(eqn))
    found = (each for eqn in side.eqns for each in purity.collectives(eqn, rules=True))
    return [eqn for eqn in found if id(eqn) not in movable]


def _needs_whole_cotangent(side: ClosedJaxpr, pred: Any) -> bool:
    """Whether a custom VJP of a shared value may clip, so each device can't apply it to its own term."""
    axes = divergent_axes(pred)
    return any(
        any(is_shared(var.aval, axes) for var in eqn.outvars) and not has_linear_vjp(eqn)
        for eqn in (_custom_vjps(side) if axes else ())
    )


def run_together(pred: Any, sides: Sequence[ClosedJaxpr], recomputes: bool) -> list[Any]:
    cases = []
    for wanted, side in zip((~pred, pred), sides):
        if axes := unproved_axes(pred, side):
            side = _jax.trace(_for_all(side, wanted), [])
            wanted = _anywhere(wanted, axes)
        cases.append(run_sides(wanted, (zeros_like(side), side), recomputes))
    results = [joined(*map(jax.typeof, pair)) for pair in zip(*cases)]
    return [select(pred, *(cast_like(x, aval) for x in xs)) for aval, *xs in zip(results, *cases)]


def _anywhere(wanted: Any, axes: Axes) -> Any:
    with jax.named_scope(_AGREEING):
        votes = wanted.astype(jnp.int32)
        if _jax.checks_varying_axes():
            manual = axes.intersection(jax.sharding.get_abstract_mesh().manual_axes)
            votes = retype(votes, manual, manual)
            # An axis that its type still lacks holds the rows of a `vmap`, which run both sides.
            axes -= manual - _jax.varying_axes(jax.typeof(votes))
        return lax.pmax(votes, tuple(sorted(axes, key=str))).astype(bool)


def _for_all(side: ClosedJaxpr, wanted: Any) -> FlatFunction:
    """The side as those run it who may not want it. They have no effects."""
    body = jaxpr_as_fun(_with_effects_gated(inline_calls(opened(side)), wanted))
    inputs = [*side.consts, wanted]
    if _collectives(side, wanted) or _needs_whole_cotangent(side, wanted):
        return lambda: body(*inputs)  # What they send has a gradient, so it can't be guarded.
    axes = divergent_axes(wanted)
    return lambda: on_its_own(body, inputs, axes)(*guard(wanted, vary_operands(inputs, axes)))


def _with_effects_gated(body: ClosedJaxpr, wanted: Any) -> ClosedJaxpr:
    """`body` with one more input, without which its effects don't happen."""
    gate = Var(jax.typeof(wanted))
    edit = Edit(Graph(_jax.rebuild(body, body.eqns, invars=[*body.jaxpr.invars, gate])))
    for index, eqn in enumerate(body.eqns):
        # A ref that the side makes itself is seen by nobody else.
        own = not all(isinstance(var.aval, _jax.ShapedArray) for var in eqn.outvars)
        if own or eqn.primitive.name == "freeze":
            continue
        if not purity.first_of(eqn, Kind.EFFECT, rules=True):
            continue
        if collective := purity.first_of(eqn, Kind.COLLECTIVE, rules=True):
            raise ValueError(
                f"a {eqn.primitive.name} in the block holds both an effect and a "
                f"{collective.primitive.name}, and nothing proves that pred is the same for all who "
                "take part in that. Move one of them out of it. Or, if you know that, use lax.cond."
            )
        edit.replace([index], _gated(eqn), [gate, *eqn.invars], eqn.outvars)
    return edit.finish()


def _gated(eqn: JaxprEqn) -> FlatFunction:
    def run(wanted: Any, *operands: Any) -> list[Any]:
        with _jax.context_of(eqn):
            effect = _jax.trace(lambda: _jax.bind(eqn, operands), [])
        return run_sides(wanted, (zeros_like(effect), effect), recomputes=False)

    return run
