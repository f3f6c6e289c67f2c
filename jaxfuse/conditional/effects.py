"""Recomputing a body that has effects, without repeating them."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis import purity
from jaxfuse.ir import Graph, holds, inline_calls, variables
from jaxfuse.ir.primitives import CUSTOM_VJPS
from jaxfuse.transforms.splicing import FlatFunction, as_function


def recomputing(jaxpr: ClosedJaxpr) -> FlatFunction:
    """`jaxpr` as a function whose only residuals are its inputs and the results of its effects.

    `jax.checkpoint` alone would print twice, and refuses callbacks. So the effects run first, with
    the work that they need, and the pure equations are then checkpointed on their results. XLA
    merges the work that the two parts share.
    """
    graph = Graph(inline_calls(jaxpr))
    effects = {index for index, eqn in enumerate(graph.eqns) if _must_run_once(eqn)}
    # In both parts, a custom VJP would get its cotangent in two, and its rule may clip.
    effects |= {i for i in graph.ancestors(effects) if holds(graph.eqns[i], CUSTOM_VJPS)}
    pure = [index for index in range(len(graph.eqns)) if index not in effects]
    read = variables([*graph.inputs_of(pure), *graph.outvars])
    stored = [var for var in read if var not in graph.producer or graph.producer[var] in effects]
    run_effects = as_function(graph, graph.ancestors(effects), graph.invars, stored)
    # The backward pass is a `cond` of its own, so there is no common subexpression to prevent.
    run_pure = jax.checkpoint(as_function(graph, pure, stored, graph.outvars), prevent_cse=False)

    def run(*args: Any) -> list[Any]:
        return list(run_pure(*run_effects(*args)))

    return run


def _must_run_once(eqn: JaxprEqn) -> bool:
    atoms = (*eqn.invars, *eqn.outvars)
    only_arrays = all(isinstance(atom.aval, _jax.ShapedArray) for atom in atoms)
    return not only_arrays or purity.impurity(eqn, rules=True) is not None
