"""Recognizing reductions that are accumulated in the state, over several calls.

Such a total mixes a reduction with an input, and comes back unless a scalar predicate clears it.
Only the report depends on this.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxfuse._jax import Atom
from jaxfuse.ir import Form, control, form_of, primitives, rule_for
from jaxfuse.transforms.coalesce_collectives.reductions import SUMS, is_reduction


class _Origin(NamedTuple):
    reduction: JaxprEqn | None = None
    stored: bool = False
    zero: bool = False
    predicate: bool = False
    cleared: bool = False

    @property
    def is_total(self) -> bool:
        return self.stored and self.reduction is not None


def accumulated_across_calls(jaxpr: ClosedJaxpr) -> list[JaxprEqn]:
    outputs = _follow(jaxpr, [_Origin(stored=True)] * len(jaxpr.jaxpr.invars))
    return [origin.reduction for origin in outputs if origin.cleared and origin.reduction]


def _follow(jaxpr: ClosedJaxpr, inputs: Sequence[_Origin]) -> list[_Origin]:
    origins = dict(zip(jaxpr.jaxpr.invars, inputs))

    def read(atom: Atom) -> _Origin:
        if isinstance(atom, Literal):
            return _Origin(zero=not atom.aval.shape and bool(atom.val == 0))
        if getattr(atom.aval, "shape", None) == () and atom.aval.dtype == jnp.bool_:
            return _Origin(predicate=True)
        return origins.get(atom, _Origin())

    for eqn in jaxpr.eqns:
        origins.update(zip(eqn.outvars, _results(eqn, [read(atom) for atom in eqn.invars])))
    return [read(atom) for atom in jaxpr.jaxpr.outvars]


def _results(eqn: JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
    name = eqn.primitive.name
    if name in SUMS and is_reduction(eqn):
        return [_Origin(eqn)]
    if form_of(eqn) and not (view := control(eqn)).is_loop:
        sides = [_follow(branch, view.inputs(operands)) for branch in view.branches]
        return list(map(_either, zip(*sides))) if view.form is Form.COND else sides[0]
    if (rule := rule_for(eqn)).keeps_values:
        return operands[:1]
    if name not in primitives.ELEMENTWISE or not (rule.linear or rule.bilinear or name == "div"):
        return []
    if name == "select_n":
        return [_either(operands[1:])] if operands[0].predicate else []
    gated = any(operand.predicate for operand in operands)
    if gated and name == "sub" and isinstance(eqn.invars[0], Literal):
        return [_Origin(predicate=True)]
    cleared = gated and name == "mul" and any(operand.is_total for operand in operands)
    return [_mixed(operands)._replace(cleared=cleared)]


def _either(sides: Sequence[_Origin]) -> _Origin:
    clears = any(side.zero for side in sides) and any(side.is_total for side in sides)
    return _mixed(sides)._replace(cleared=clears or any(side.cleared for side in sides))


def _mixed(origins: Sequence[_Origin]) -> _Origin:
    reduction = next((origin.reduction for origin in origins if origin.reduction), None)
    return _Origin(reduction, any(origin.stored for origin in origins))
