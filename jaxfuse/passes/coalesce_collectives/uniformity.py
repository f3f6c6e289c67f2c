"""Proving that a `while` makes as many trips on each device of a reduction."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph import Scope, bodies, primitives, variables
from jaxfuse.passes.coalesce_collectives.loops import Loop
from jaxfuse.passes.coalesce_collectives.reductions import SCATTER, axes_of, groups_of, is_reduction

Axes = frozenset[Any]

_INDEXING = frozenset({"broadcast_in_dim", "concatenate", "dynamic_slice", "iota", "slice"})
# Given equal operands, these give each device the same result.
_REPEATABLE = primitives.ELEMENTWISE | primitives.REDUCTIONS | primitives.RESHAPES | _INDEXING


class Uniformity:
    """Which values of one jaxpr are the same on all devices along some axes."""

    def __init__(self, jaxpr: ClosedJaxpr, scope: Scope) -> None:
        self._jaxpr, self._scope = jaxpr, scope
        self._differing: dict[Axes, set[Var]] = {}

    def same_trips(self, loop: Loop, axes: Axes, typed: bool) -> bool:
        """With `typed`, as under `check_vma`, the predicate's type says so. Else its sources do."""
        if loop.test is None:
            return True
        [predicate] = loop.test.outvars
        if predicate.aval.shape or compat.has_side_effects(loop.test.jaxpr):
            return False
        if typed:
            return not compat.varying_axes(predicate.aval)
        if axes not in self._differing:
            inputs = _differing_inputs(self._jaxpr, self._scope, axes)
            self._differing[axes] = _spread(self._jaxpr, inputs, axes)
        tested, consts, carry, _ = loop.split_operands(
            _among(loop.eqn.invars, self._differing[axes])
        )
        while True:
            results = _among(loop.body.outvars, _spread(loop.body.jaxpr, consts + carry, axes))
            if (grown := [old or new for old, new in zip(carry, results)]) == carry:
                return not _among([predicate], _spread(loop.test.jaxpr, tested + carry, axes))[0]
            carry = grown


def _among(atoms: Sequence[Atom], differing: set[Var]) -> list[bool]:
    return [isinstance(atom, Var) and atom in differing for atom in atoms]


def _spread(jaxpr: ClosedJaxpr, inputs: Sequence[bool], axes: Axes) -> set[Var]:
    """The values that may differ between devices, given the inputs that may."""
    differing = {var for var, differs in zip(jaxpr.jaxpr.invars, inputs, strict=True) if differs}
    for eqn in jaxpr.eqns:
        if not _equalizes(eqn, axes) and (
            eqn.primitive.name not in _REPEATABLE or not differing.isdisjoint(variables(eqn.invars))
        ):
            differing.update(eqn.outvars)
    return differing


def _equalizes(eqn: JaxprEqn, axes: Axes) -> bool:
    everywhere = is_reduction(eqn) and eqn.primitive.name != SCATTER and groups_of(eqn) is None
    return everywhere and axes <= set(axes_of(eqn))


def _differing_inputs(jaxpr: ClosedJaxpr, scope: Scope, axes: Axes) -> list[bool]:
    unknown = [True] * len(jaxpr.jaxpr.invars)
    if not scope.parents:
        return unknown
    parent, outer = scope.parents[-1], Scope(scope.parents[:-1])
    name = parent.primitive.name
    if name == "shard_map" and axes <= parent.params["newly_manual_axes"]:
        return [not axes.isdisjoint(_named_in(spec)) for spec in parent.params["in_specs"]]
    if not outer.parents or name in ("shard_map", "while"):
        return unknown
    around = next(b for b in bodies(outer.parents[-1]) if any(e is parent for e in b.eqns))
    operands = _among(parent.invars, _spread(around, _differing_inputs(around, outer, axes), axes))
    if name == "scan":
        consts, carried = compat.scan_counts(parent)
        operands[consts : consts + carried] = [True] * carried
    return operands[1:] if name == "cond" else operands


def _named_in(spec: Any) -> list[Any]:
    return [axis for entry in spec for axis in (entry if isinstance(entry, tuple) else (entry,))]
