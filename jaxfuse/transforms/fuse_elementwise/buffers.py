"""Which operand each result of a chain may overwrite without making XLA copy it first."""

import dataclasses
from collections.abc import Mapping, Sequence

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse.ir import Control, Graph, Scope, bodies, control, primitives
from jaxfuse.transforms.fuse_elementwise.chains import Chain

# For each output of a jaxpr that takes an input's buffer, that input.
Threading = Mapping[Var, Var]


@dataclasses.dataclass(frozen=True)
class Boundary:
    """What is known of the buffers that a jaxpr reads and returns.

    Attributes:
        threading: The outputs that take the buffers of inputs.
        stored: The inputs that are in memory anyway. XLA may fuse what makes another into its reader.
        fresh: Whether the other outputs get new buffers, from which nothing has to copy them.
    """

    threading: Threading
    stored: frozenset[Var]
    fresh: bool


def outermost_boundary(jaxpr: ClosedJaxpr, aliases: Mapping[int, int], nested: bool) -> Boundary:
    """`aliases` pairs the positions of inputs with those of outputs."""
    stored = frozenset(() if nested else jaxpr.jaxpr.invars)
    return Boundary(_threading(jaxpr, aliases), stored, fresh=not nested)


def boundary_within(scope: Scope, outermost: Boundary) -> Boundary:
    """Follows the donated state into a sub-jaxpr. A loop's carry is threaded in any case."""
    boundary = outermost
    for eqn in scope.parents:
        threading: dict[Var, Var] = {}
        stored: set[Var] = set()
        for body in bodies(eqn):
            threading |= _threading(body, _aliases(control(eqn), body, boundary.threading))
            stored.update(_stored(control(eqn), body, boundary.stored))
        boundary = Boundary(threading, frozenset(stored), fresh=False)
    return boundary


def _threading(jaxpr: ClosedJaxpr, aliases: Mapping[int, int]) -> Threading:
    inputs, outputs = jaxpr.jaxpr.invars, jaxpr.jaxpr.outvars
    pairs = ((outputs[target], inputs[source]) for source, target in aliases.items())
    return {output: source for output, source in pairs if isinstance(output, Var)}


def _stored(view: Control, body: ClosedJaxpr, outer: frozenset[Var]) -> Sequence[Var]:
    inputs = body.jaxpr.invars
    if not view.is_unrolled:
        return inputs if body is view.test else inputs[: view.carry.stop]  # The rest are slices.
    operands = () if view.is_loop else view.eqn.invars
    return [var for var, atom in zip(inputs, operands) if isinstance(atom, Var) and atom in outer]


def _aliases(view: Control, body: ClosedJaxpr, outer: Threading) -> dict[int, int]:
    if view.is_loop:
        return {} if body is view.test else view.threaded
    position = {
        var: i for i, var in enumerate(view.inputs(view.eqn.invars)) if isinstance(var, Var)
    }
    sources = ((outer.get(var), i) for i, var in enumerate(view.eqn.outvars))
    return {position[source]: i for source, i in sources if source in position}


def overwritten(graph: Graph, chain: Chain, threading: Threading) -> list[Var | None]:
    """For each result, the operand whose buffer it takes."""

    def owns_buffer(var: Var) -> bool:
        views = primitives.RESHAPES | primitives.IDENTITIES
        return (maker := graph.maker(var)) is not None and maker.primitive.name not in views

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
