"""Planning: bringing all the floats that a trip adds into a carry to one total on each device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom, Aval
from jaxfuse.analysis.numbers import is_finite
from jaxfuse.analysis.purity import axes_of
from jaxfuse.analysis.zeros import is_nonzero, is_zero
from jaxfuse.ir import primitives, rule_for
from jaxfuse.ir.loops import Loop
from jaxfuse.ir.rules import Family
from jaxfuse.transforms.coalesce_collectives import digits, reductions
from jaxfuse.transforms.coalesce_collectives.routes import (
    ADDITIONS,
    Route,
    Step,
    is_in_gradient,
    scale_of,
)

_COMBINING = Family.REDUCTION, Family.WINDOW, Family.SORT
_APART = "its terms can't be added up in one total before the reduction, and apart they may cancel"


class Term(NamedTuple):
    """The operand of a reduction, or a `whole` value of which each device adds an equal part.

    It takes its `steps` on each trip, before it joins the device's total.
    """

    eqn: int
    operand: int = 0
    steps: tuple[Step, ...] = ()
    is_whole: bool = False

    def atom(self, loop: Loop) -> Atom:
        return loop.body.eqns[self.eqn].invars[self.operand]

    def aval(self, loop: Loop) -> Aval:
        """It has the shape that the term has after its steps."""
        eqns = (loop.body.eqns[step.eqn] for step in reversed(self.steps))
        return next((eqn.outvars[0] for eqn in eqns if _reshapes(eqn)), self.atom(loop)).aval


def in_one_total(
    loop: Loop, position: int, members: Mapping[int, Route], routes: Mapping[Var, Route | str]
) -> tuple[list[Term], Route] | str:
    """The terms of one carry and the route that they share, or why they stay in the loop."""
    eqns = loop.body.eqns
    terms = [Term(index, 0, route.steps) for index, route in members.items()]
    first = eqns[terms[0].eqn]
    for index, at in _other_terms(loop, position, members):
        route = routes[eqns[index].outvars[0]]
        if isinstance(route, str) or not _can_be_shared_out(eqns[index], at, first):
            return digits.OTHER_TERM
        terms.append(Term(index, at, route.steps, is_whole=True))
    shared = _shared_steps(loop, terms)
    terms = [term._replace(steps=term.steps[: len(term.steps) - len(shared)]) for term in terms]
    if len({_kind(eqns[index]) for index in members}) > 1:
        return _APART
    if not all(_may_precede(loop, step, first) for term in terms for step in term.steps):
        return _APART
    if len({_sign(loop, term) for term in terms}) > 1:
        return digits.OPPOSITE_TERMS
    return terms, Route(position, shared)


def _other_terms(
    loop: Loop, position: int, members: Mapping[int, Route]
) -> Iterator[tuple[int, int]]:
    """Each addition on the way into the carry that brings in something else, with that operand."""
    body, own = loop.body, set[Var]()
    for var in (loop.carry[position], *(body.eqns[index].outvars[0] for index in members)):
        while var not in own:
            own.add(var)
            var = next((body.eqns[index].outvars[0] for index in body.consumers(var)), var)
    for index in sorted(body.producers(own)):
        if body.eqns[index].primitive.name in ADDITIONS:
            for at, atom in enumerate(body.eqns[index].invars):
                if not (isinstance(atom, Var) and atom in own) and not is_zero(body, atom):
                    yield index, at


def _can_be_shared_out(addition: JaxprEqn, at: int, reduction: JaxprEqn) -> bool:
    """Whether it is a part of the same gradient, such as a penalty's, that all devices hold alike."""
    if not digits.joins_cotangents(addition) or reductions.groups_of(reduction):
        return False
    others = _jax.varying_axes(reduction.invars[0].aval) - {*axes_of(reduction)}
    is_typed = reduction.primitive.name == "psum_invariant"
    return is_typed and _jax.varying_axes(addition.invars[at].aval) <= others


def _shared_steps(loop: Loop, terms: Sequence[Term]) -> tuple[Step, ...]:
    """The last steps, which can wait for the total. One that adds up elements can't."""
    shared: list[Step] = []
    for steps in zip(*(reversed(term.steps) for term in terms)):
        if len({*steps}) > 1 or rule_for(loop.body.eqns[steps[0].eqn]).family in _COMBINING:
            break
        shared.insert(0, steps[0])
    return tuple(shared)


def _kind(eqn: JaxprEqn) -> object:
    varying = _jax.varying_axes(eqn.invars[0].aval)
    among = axes_of(eqn), reductions.groups_of(eqn), varying
    return eqn.primitive.name, among, reductions.layout_of(eqn)


def _reshapes(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name not in primitives.ELEMENTWISE


def _may_precede(loop: Loop, step: Step, reduction: JaxprEqn) -> bool:
    """Whether the step gives the same before the reduction as after it."""
    eqn = loop.body.eqns[step.eqn]
    if (scale := scale_of(loop, step)) is None:
        return reduction.primitive.name != reductions.SCATTER or not _reshapes(eqn)
    # Only a known number is sure to be the same on all devices.
    is_number = jnp.issubdtype(scale.aval.dtype, jnp.floating) and is_nonzero(loop.body, scale)
    keeps_shape = eqn.invars[step.operand].aval.shape == eqn.outvars[0].aval.shape
    return is_number and is_finite(loop.body, scale) and keeps_shape


def _sign(loop: Loop, term: Term) -> int | None:
    """A gradient is one term, whatever the signs of its parts."""
    sign: int | None = 1
    for step in term.steps:
        if not is_in_gradient(loop, eqn := loop.body.eqns[step.eqn]):
            factor = digits.sign_of_step(loop.body, eqn, step.operand)
            sign = sign and factor and sign * factor
    return sign
