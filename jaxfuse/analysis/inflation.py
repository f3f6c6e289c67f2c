"""Inflated values, such as masks: those that light work makes from values much smaller than they are."""

from jax.extend.core import Var

from jaxfuse.ir import Family, Graph, rule_for, size, variables

# All that such a value is computed from is so many times smaller.
_INFLATION = 4
_EXPENSIVE = Family.TRANSCENDENTAL, Family.DRAW
# Work that combines no elements.
LIGHT = {Family.IDENTITY, Family.ARITHMETIC, Family.RESHAPE, Family.BROADCAST, *_EXPENSIVE}
LIGHT |= {Family.PLACEMENT, Family.INDEXING}


def inflated_values(graph: Graph, gathers_cost: bool = False) -> tuple[set[Var], set[Var]]:
    """All of them, and those among them that take draws, transcendental functions or such gathers."""
    origin: dict[Var, int] = {}
    inflated, expensive = set[Var](), set[Var]()
    for eqn in graph.eqns:
        if (family := rule_for(eqn).family) in LIGHT and len(eqn.outvars) == 1:
            [result], operands = eqn.outvars, variables(eqn.invars)
            origin[result] = max((origin.get(var, size(var)) for var in operands), default=0)
            costs = family in _EXPENSIVE or (gathers_cost and eqn.primitive.name == "gather")
            if is_inflated := origin[result] * _INFLATION <= size(result):
                inflated.add(result)
            if (costs and is_inflated) or not expensive.isdisjoint(operands):
                expensive.add(result)
    return inflated, expensive & inflated
