"""Which operand each result of a chain may overwrite without making XLA copy it first."""

from collections.abc import Mapping, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph import Graph, Scope, bodies, primitives
from jaxfuse.passes.fuse_elementwise.chains import Chain

# For each output of a jaxpr that takes an input's buffer, that input.
Threading = Mapping[Var, Var]


def threading_of(jaxpr: ClosedJaxpr, aliases: Mapping[int, int]) -> Threading:
    """`aliases` pairs the positions of inputs with those of outputs."""
    inputs, outputs = jaxpr.jaxpr.invars, jaxpr.jaxpr.outvars
    pairs = ((outputs[target], inputs[source]) for source, target in aliases.items())
    return {output: source for output, source in pairs if isinstance(output, Var)}


def threading_within(scope: Scope, outermost: Threading) -> Threading:
    """Follows the donated state into a sub-jaxpr. A loop's carry is threaded in any case."""
    threading = outermost
    for eqn in scope.parents:
        outer, threading = threading, {}
        for body in bodies(eqn):
            threading |= threading_of(body, _aliases(eqn, body, outer))
    return threading


def _aliases(eqn: JaxprEqn, body: ClosedJaxpr, outer: Threading) -> dict[int, int]:
    name = eqn.primitive.name
    if name == "scan":
        constants, carried = compat.scan_counts(eqn)
        return {constants + i: i for i in range(carried)}
    if name == "while":
        if body.jaxpr is not eqn.params["body_jaxpr"].jaxpr:
            return {}
        return {eqn.params["body_nconsts"] + i: i for i in range(len(eqn.outvars))}
    operands: Sequence[Atom] = eqn.invars[1:] if name == "cond" else eqn.invars
    position = {var: i for i, var in enumerate(operands) if isinstance(var, Var)}
    sources = ((outer.get(var), i) for i, var in enumerate(eqn.outvars))
    return {position[source]: i for source, i in sources if source in position}


def overwritten(graph: Graph, chain: Chain, threading: Threading) -> list[Var | None]:
    """For each result, the operand whose buffer it takes."""

    def owns_buffer(var: Var) -> bool:
        producer = graph.producer_of(var)
        views = primitives.RESHAPES | primitives.IDENTITIES
        return producer is not None and graph.eqns[producer].primitive.name not in views

    free = [var for var in chain.dense_operands if var in chain.dying]
    chosen: list[Var | None] = []
    for result in chain.translation.results:
        if result in threading:
            # In any other buffer it would have to be copied to this one afterwards.
            fitting = (var for var in free if var is threading[result])
        else:
            fitting = (var for var in free if owns_buffer(var))
        chosen.append(next((v for v in fitting if v.aval.dtype == result.aval.dtype), None))
        free = [var for var in free if var is not chosen[-1]]
    return chosen
