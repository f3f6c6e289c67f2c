"""Which equations must run whatever the predicate says."""

import enum

from jax.extend.core import JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.graph import Scope, bodies, holds, is_inexact, primitives, variables, with_nested
from jaxfuse.graph.dimensions import can_cut
from jaxfuse.graph.folding import Constants
from jaxfuse.passes.select_to_cond.derivatives import has_linear_vjp


class Obstacle(enum.Enum):
    """Why work stays where it is, and what would unblock it."""

    EFFECT = (
        "the discarded work has effects, or feeds one",
        "use conditional_block if the effect should be skipped too",
    )
    COLLECTIVE = (
        "the discarded work holds a collective, and the predicate may differ between devices",
        "derive the predicate from replicated values, in a shard_map with check_vma=True",
    )
    SHARED_VALUE = (
        "the predicate differs between devices, and the discarded work reads a value that they "
        "share, whose gradient is a collective",
        "cast the value with lax.pcast(..., to='varying') first, or use conditional_block",
    )
    SHARDING = (
        "the discarded work has an unreduced or reduced value, or changes the mesh's axis types",
        "use lax.cond, or call the fused function inside auto_axes or explicit_axes",
    )
    CUSTOM_VJP = (
        "a gradient may be taken outside, and a custom VJP in the discarded work may make "
        "something of a zero cotangent",
        "take the gradient inside the fused function, and call that directly",
    )
    ELEMENTWISE = (
        "the discarded work is only elementwise, and XLA fuses it with the select",
        "SelectToCond(policy='always') moves it anyway",
    )
    CHEAP = (
        "the discarded work is too cheap to pay for a cond",
        "SelectToCond(policy='always') moves it anyway",
    )
    RECOMPUTATION = (
        "the conds would repeat too much of the work when it is kept",
        "SelectToCond(policy='always') moves it anyway",
    )
    LIKELY = (
        "the predicate is drawn at random, and keeps the work too often to pay for recomputing it",
        "conditional_block(..., residuals='save') skips it without recomputing",
    )
    MEMORY = (
        "a cond would raise peak memory by more than 15%",
        "SelectToCond(policy='always') moves it anyway",
    )
    ENTANGLED = (
        "the cond and that of another predicate would each need the other's results",
        "use conditional_block to say where each begins and ends",
    )


def obstacle(
    eqn: JaxprEqn, pred: Var, scope: Scope, constants: Constants, differentiable: bool
) -> Obstacle | None:
    """What keeps the equation out of a `cond` on `pred`.

    `differentiable` says that a transformation around the step may take its derivative.
    """
    nested = with_nested(eqn)
    if compat.has_side_effects(eqn) or holds(eqn, primitives.UNREPEATABLE):
        return Obstacle.EFFECT
    if not all(isinstance(atom.aval, compat.ShapedArray) for atom in (*eqn.invars, *eqn.outvars)):
        return Obstacle.EFFECT
    if not can_cut(eqn):
        return Obstacle.SHARDING
    divergent = compat.varying_axes(pred.aval)
    named = compat.named_axes(eqn)
    communicates = named and any(
        e.effects and e.primitive.name != "axis_index" and not bodies(e) for e in nested
    )
    if communicates and (divergent or not named <= _checked_axes(eqn, scope)):
        return Obstacle.COLLECTIVE
    for var in variables(eqn.invars) if divergent else ():
        if is_inexact(var) and var not in constants and divergent - compat.varying_axes(var.aval):
            return Obstacle.SHARED_VALUE
    custom = (e for e in nested if e.primitive.name in primitives.CUSTOM_VJPS)
    if differentiable and not all(map(has_linear_vjp, custom)):
        return Obstacle.CUSTOM_VJP
    return None


def _checked_axes(eqn: JaxprEqn, scope: Scope) -> set[object]:
    """The axes over which a type that doesn't vary proves that its value doesn't."""
    axes = {axis for atom in eqn.invars for axis in compat.varying_axes(atom.aval)}
    for parent in scope.parents:
        if parent.primitive.name == "shard_map" and parent.params["check_vma"]:
            axes.update(parent.params["newly_manual_axes"])
    return axes
