"""Opening calls that hide from a region what it could tile."""

from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse.analysis import purity
from jaxfuse.ir import Graph, bodies, primitives, size
from jaxfuse.transforms.preparing.calls import chooses_for_pallas
from jaxfuse.transforms.splicing import Edit, FlatFunction, as_function, with_derivative_of


def with_calls_opened(jaxpr: ClosedJaxpr, least_elements: float) -> ClosedJaxpr:
    """Opens those on values of at least so many elements."""
    edit = Edit(Graph(jaxpr))
    for index, eqn in enumerate(jaxpr.eqns):
        large = any(size(atom) >= least_elements for atom in (*eqn.invars, *eqn.outvars))
        if large and (fun := _outside_kernels(eqn) or _reductions_first(eqn)):
            edit.replace([index], _marked(eqn, fun), eqn.invars, eqn.outvars)
    return edit.finish()


def _marked(eqn: JaxprEqn, fun: FlatFunction) -> FlatFunction:
    def marked(*args: Any) -> Any:
        with _jax.context_of(eqn):
            return fun(*args)

    return marked


def _outside_kernels(eqn: JaxprEqn) -> FlatFunction | None:
    """The branch that XLA gets, of a choice by platform whose other branch is for Pallas alone."""
    if not chooses_for_pallas(eqn):
        return None
    return lambda _, *operands: jaxpr_as_fun(bodies(eqn)[1])(*operands)


def _reductions_first(eqn: JaxprEqn) -> FlatFunction | None:
    """A custom JVP's reductions, and then the rest, which mixes no axis and keeps the whole rule."""
    if eqn.primitive.name != "custom_jvp_call" or not purity.is_pure_and_local(eqn, rules=True):
        return None
    body = Graph(bodies(eqn)[0])
    reductions = [
        i for i, each in enumerate(body.eqns) if each.primitive.name in primitives.REDUCTIONS
    ]
    shrinks = any(size(var) < max(map(size, eqn.invars), default=0) for var in eqn.outvars)
    if not reductions or shrinks or body.jaxpr.consts:
        return None
    totals = [var for index in reductions for var in body.eqns[index].outvars]
    first = as_function(body, body.ancestors(reductions), body.invars, totals)
    others = [each for index, each in enumerate(body.eqns) if index not in reductions]
    rest = _jax.detached(body.jaxpr, others, [*body.invars, *totals], body.outvars)
    whole = lambda *args: _jax.bind(eqn, args[: len(eqn.invars)])
    then = with_derivative_of(whole, jaxpr_as_fun(_jax.without_dead_code(rest)))
    return lambda *args: then(*args, *first(*map(lax.stop_gradient, args)))
