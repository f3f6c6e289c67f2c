"""One product for all that are equal, as XLA has it. In different tiles they would round apart."""

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.twins import first_twins
from jaxfuse.ir import Family, Graph, Scope, is_array, is_inexact, rule_for
from jaxfuse.transforms.splicing import Edit

_SUMS = Family.CONTRACTION, Family.REDUCTION
_COMPARED = {Family.IDENTITY, Family.ARITHMETIC, Family.TRANSCENDENTAL, Family.RESHAPE, *_SUMS}
_COMPARED |= {Family.BROADCAST, Family.INDEXING}


def with_twins_merged(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """Sums to a vector or a number stay as they are: no tile is cut from them."""
    edit = Edit(graph := Graph(jaxpr))
    for var, first in first_twins(graph, _is_comparable).items():
        is_sum = rule_for(graph.eqns[graph.producer[var]]).family in _SUMS
        if (
            var is not first
            and is_sum
            and is_inexact(var)
            and sum(n > 1 for n in var.aval.shape) > 1
        ):
            edit.remove([graph.producer[var]])
            edit.substitute({var: first})
    merged = edit.finish()
    return jaxpr if merged is jaxpr else _jax.without_dead_code(merged)


def _is_comparable(eqn: JaxprEqn) -> bool:
    arrays = all(map(is_array, (*eqn.invars, *eqn.outvars)))
    return rule_for(eqn).family in _COMPARED and arrays and _jax.is_plain(eqn)
