"""Values that a jaxpr computes twice in the same way. To XLA they are one."""

from collections.abc import Callable, Hashable

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import Graph


def first_twins(graph: Graph, counts: Callable[[JaxprEqn], bool]) -> dict[Var, Var]:
    """Maps the result of each equation that `counts` to the first that is computed the same way."""
    first: dict[Var, Var] = {}
    by_recipe: dict[Hashable, Var] = {}

    def identify(atom: Atom) -> Hashable:
        if isinstance(atom, Var):
            return first.get(atom, atom)
        return atom.aval, id(atom.val) if atom.aval.shape else np.asarray(atom.val).tobytes()

    for eqn in graph.eqns:
        if len(eqn.outvars) == 1 and counts(eqn) and not _jax.has_side_effects(eqn):
            recipe = eqn.primitive, tuple(eqn.params.items()), tuple(map(identify, eqn.invars))
            first[eqn.outvars[0]] = by_recipe.setdefault(recipe, eqn.outvars[0])
    return first
