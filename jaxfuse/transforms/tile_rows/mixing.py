"""What ends a tile loop."""

from jax.extend.core import JaxprEqn

from jaxfuse.analysis import purity
from jaxfuse.analysis.axes import Spread
from jaxfuse.analysis.dimensions import can_cut
from jaxfuse.analysis.tile_loops import stays_in_tile
from jaxfuse.context import Context
from jaxfuse.ir import Graph, bodies, primitives, user_line
from jaxfuse.ir.axis_rules import Partial


def report_mixers(graph: Graph, spread: Spread, context: Context) -> bool:
    for eqn in (found := _mixers(graph, spread)):
        cause, hint = purity.why_opaque(eqn), None
        if not can_cut(eqn):
            cause = "an unreduced or reduced value, or a change of axis types, is in the way"
        elif not cause:
            cause = f"{eqn.primitive.name} mixes the rows"
            hint = "only work that treats each row on its own can share a tile"
        context.declined(f"{cause}, which ends a tile loop", eqn, hint)
    return bool(found)


def _mixers(graph: Graph, spread: Spread) -> list[JaxprEqn]:
    """The equations that need all rows of an activation at once, and that rows then wait for."""
    rules = spread.rules
    heavy = [
        index
        for index, eqn in enumerate(graph.eqns)
        if eqn.primitive.name in primitives.CONTRACTIONS or bodies(eqn)
    ]
    # What mixes only the batch, such as a count of its tokens, is done before the loop begins.
    activations = graph.descendants(heavy) if heavy else set(range(len(graph.eqns)))
    awaited = graph.ancestors(i for i in rules if any(type(p) is int for p in rules[i].results))
    found = {
        index
        for index in rules.keys() & awaited & activations
        if any(isinstance(part, Partial) for part in rules[index].results)
    }
    for var, _ in spread.axes:
        if (producer := graph.producer.get(var)) in activations:
            assert producer is not None
            found.update(
                reader
                for reader in graph.consumers(var)
                if reader not in rules
                or (producer in rules and not stays_in_tile(graph, rules, producer, reader))
            )
    # A line's gradient mixes the rows as the line does, so the first equation of each tells enough.
    by_line = {user_line(graph.eqns[index]): index for index in sorted(found, reverse=True)}
    return [graph.eqns[index] for index in sorted(by_line.values())]
