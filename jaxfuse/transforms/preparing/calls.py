"""Putting the body of a call in its place, where the call means no more than that."""

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis import purity
from jaxfuse.analysis.inflation import LIGHT
from jaxfuse.ir import Family, Graph, Scope, bodies, form_of, rule_for
from jaxfuse.ir.inlining import copy_into
from jaxfuse.transforms.splicing import Edit


def chooses_for_pallas(eqn: JaxprEqn) -> bool:
    """Whether it is a choice by platform of which XLA always gets the last branch."""
    return eqn.params.get("branches_platforms") == (("mosaic",), None)


def with_plain_calls_opened(nested: bool, jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """Such choices, and unless a gradient may be taken outside, custom derivatives of light work."""

    def is_plain(eqn: JaxprEqn) -> bool:
        if nested or eqn.primitive.name != "custom_jvp_call":
            return chooses_for_pallas(eqn)
        _, *inner = purity.contents(eqn)
        return all(
            form_of(each) or rule_for(each).family in {*LIGHT, Family.REDUCTION} for each in inner
        )

    return opened(jaxpr, [at for at, eqn in enumerate(jaxpr.eqns) if is_plain(eqn)])


def with_solves_opened(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """Only where no gradient is taken outside: it would go through the solver."""
    solves = [at for at, eqn in enumerate(jaxpr.eqns) if _is_solve(eqn) and not eqn.effects]
    return opened(jaxpr, solves)


def _is_solve(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_linear_solve"


def opened(jaxpr: ClosedJaxpr, calls: list[int]) -> ClosedJaxpr:
    """With the last bodies of these equations in their places, and their custom rules gone."""
    if not calls:
        return jaxpr
    edit = Edit(Graph(jaxpr))
    for at in calls:
        eqn, copies = jaxpr.eqns[at], list[JaxprEqn]()
        if _is_solve(eqn):
            body, operands = _jax.solver_of(eqn)
        else:
            *_, body = bodies(eqn) or [_jax.close(_jax.held_jaxprs(eqn)[0])]
            operands = eqn.invars[len(eqn.invars) - len(body.in_avals) :]
        results = copy_into(copies, body, operands, eqn)
        edit.add(copies, at)
        edit.remove([at])
        edit.substitute(dict(zip(eqn.outvars, results)))
    return edit.finish()
