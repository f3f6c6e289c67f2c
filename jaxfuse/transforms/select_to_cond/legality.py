"""Which equations must run whatever the predicate says."""

import enum

import jax
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Axes
from jaxfuse.analysis import purity
from jaxfuse.analysis.derivatives import has_linear_vjp
from jaxfuse.analysis.dimensions import can_cut
from jaxfuse.analysis.uniformity import awaited_axes
from jaxfuse.analysis.zeros import Constants
from jaxfuse.ir import Kind, primitives, variables
from jaxfuse.transforms.divergence import is_shared

FORCE = "SelectToCond(policy='always') moves it anyway"


class Obstacle(enum.Enum):
    """Why work stays where it is, and what would unblock it."""

    EFFECT = (
        "the discarded work has effects, or feeds one",
        "use conditional_block if the effect should be skipped too",
    )
    UNKNOWN = (
        "the discarded work isn't known to be pure",
        "use conditional_block if it may be skipped",
    )
    COLLECTIVE = (
        "the discarded work holds a collective, and the predicate may differ between devices, or "
        "between the rows of a vmap",
        "make the predicate the same for all, as with lax.pmax",
    )
    AUTOMATIC_AXES = (
        "the predicate may differ between devices, and XLA may add collectives to the discarded "
        "work over axes that are not manual",
        "make the predicate the same for all, as with lax.pmax, or map over every axis",
    )
    BATCHING = (
        "a vmap may be put around the step, and in a cond it could change a draw from an rbg key, "
        "or what a custom_vmap gives",
        "call the fused function directly, or use threefry keys",
    )
    KEY_REUSE = (
        "jax_debug_key_reuse would take a key that two conds read for one that is used twice",
        None,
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
    TIE = (
        "two conds would each compute a value that meets one of its own entries, and may round it "
        "otherwise",
        "conditional_block(..., residuals='save') computes it once",
    )
    ELEMENTWISE = (
        "the discarded work is only elementwise, and XLA fuses it with the select",
        FORCE,
    )
    CHEAP = ("the discarded work is too cheap to pay for a cond", FORCE)
    RECOMPUTATION = ("the conds would repeat too much of the work when it is kept", FORCE)
    LIKELY = (
        "the predicate is drawn at random, and keeps the work too often to pay for recomputing it",
        "conditional_block(..., residuals='save') skips it without recomputing",
    )
    ENTANGLED = (
        "the cond and that of another predicate would each need the other's results",
        "use conditional_block to say where each begins and ends",
    )


class Legality:
    """What keeps equations out of a `cond` on one predicate.

    Args:
        pred: The predicate.
        differing: The axes over which it isn't proved to be the same everywhere.
        constants: The values that each branch makes for itself.
        nested: Whether a transformation around the step may differentiate or batch it.
    """

    def __init__(self, pred: Var, differing: Axes, constants: Constants, nested: bool) -> None:
        self._typed, self._differing = _jax.varying_axes(pred.aval), differing
        self._constants, self._nested = constants, nested

    def obstacle(self, eqn: JaxprEqn) -> Obstacle | None:
        atoms, nested = (*eqn.invars, *eqn.outvars), self._nested
        if impure := purity.impurity(eqn, rules=nested):
            return Obstacle.EFFECT if purity.kind(impure) is Kind.EFFECT else Obstacle.UNKNOWN
        if not all(isinstance(atom.aval, _jax.ShapedArray) for atom in atoms):
            return Obstacle.EFFECT
        if not can_cut(eqn):
            return Obstacle.SHARDING
        if purity.has_checked_key(eqn):
            return Obstacle.KEY_REUSE
        if nested and purity.depends_on_batching(eqn, rules=True):
            return Obstacle.BATCHING
        if differing := self._differing:
            if awaited_axes((), differing):
                return Obstacle.AUTOMATIC_AXES
            # On a GPU even groups that are apart set up their communication together.
            on_mesh = not differing.isdisjoint(
                manual := jax.sharding.get_abstract_mesh().manual_axes
            )
            for each in purity.collectives(eqn, rules=nested):
                if not {*differing, *(manual if on_mesh else ())}.isdisjoint(purity.axes_of(each)):
                    return Obstacle.COLLECTIVE
        for var in variables(eqn.invars) if self._typed else ():
            if var not in self._constants and is_shared(var.aval, self._typed):
                return Obstacle.SHARED_VALUE
        inner = purity.contents(eqn, rules=True) if nested else ()
        if not all(has_linear_vjp(e) for e in inner if e.primitive.name in primitives.CUSTOM_VJPS):
            return Obstacle.CUSTOM_VJP
        return None


def describe(obstacle: Obstacle, eqn: JaxprEqn) -> tuple[str, str | None]:
    """The reason and the hint for a report."""
    reason, hint = obstacle.value
    cause = purity.why_opaque(eqn) if obstacle is Obstacle.UNKNOWN else None
    return f"{reason}: {cause}" if cause else reason, hint
