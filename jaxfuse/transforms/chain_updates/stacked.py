"""Which updates of stacked layers can run inside the backward `scan`, a layer at a time."""

import dataclasses

from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.analysis.axes import AxisWalk, tiled_axes
from jaxfuse.analysis.dimensions import mesh_axes
from jaxfuse.analysis.tile_loops import TileLoop, phases, stays_in_tile
from jaxfuse.ir import Graph, bodies, connected_groups, is_array, variables
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial
from jaxfuse.ir.loops import Loop


@dataclasses.dataclass(frozen=True)
class LayerUpdates:
    """The updates that can join the loop at `loop`, their gradients, and what blocks the others."""

    loop: int
    updates: TileLoop
    gradients: list[Var]
    blockers: list[tuple[str, JaxprEqn]]


def plan_layers(graph: Graph, loop: int) -> LayerUpdates:
    scan = Loop(graph.eqns[loop])
    gradients = [y for y in scan.ys if is_array(y) and graph.consumers(y)]
    spread = AxisWalk(scan.length).spread(graph, [(y, 0) for y in gradients])
    later = graph.descendants([loop])
    usable = {i: rule for i, rule in spread.rules.items() if not _splits(graph.eqns[i], rule)}
    rules = {index: rule for index, rule in usable.items() if index in later}
    # To the updates the loop is like any equation with a rule. No trip knows the final carry.
    results: tuple[Part, ...] = (Partial.MAX,) * len(scan.final) + (0,) * len(scan.ys)
    rules[loop] = AxisRule((None,) * len(scan.eqn.invars), results)
    phase = phases(graph, rules)
    members = {index for index in rules if phase[index] == 0} - {loop}

    def related(node: int | Var) -> list[int | Var]:
        if isinstance(node, Var):
            return []
        return [*graph.predecessors[node], *variables(graph.eqns[node].invars)]

    moved: set[int] = set()
    consumed, blockers = [], []
    for group in connected_groups([*gradients, *sorted(members)], related):
        own = [node for node in group if isinstance(node, Var)]
        inside = {node for node in group if not isinstance(node, Var)}
        leaving = TileLoop.of(graph, scan.length, rules, inside).outputs
        stacks = [var for var, part in leaving.items() if isinstance(part, int)]
        # A gradient, or a stack on the way to an update, that outlives the loop spoils the gain.
        escaping = [*own, *(var for var in stacks if var not in graph.returned)]
        readers = sorted({i for var in escaping for i in graph.consumers(var)} - inside)
        if readers:
            blockers.append(_blocker(graph, rules, phase, readers[0], loop))
        elif own and stacks and graph.returned.isdisjoint(own):
            moved |= inside
            consumed += own
    rules |= usable
    _add_feeders(graph, rules, moved, excluded=later | graph.ancestors([loop]))
    updates = TileLoop.of(graph, scan.length, rules, moved)
    return LayerUpdates(loop, updates, consumed, [each for each in blockers if each])


def _splits(eqn: JaxprEqn, rule: AxisRule) -> bool:
    """Whether a type or a constraint splits the layers over devices, as no single layer can be."""
    stated = eqn.params["sharding"] if eqn.primitive.name == "sharding_constraint" else None
    here = (mesh_axes(stated or var.aval.sharding, axis) for var, axis in tiled_axes(eqn, rule))
    inside = (
        _splits(body.eqns[index], inner)
        for body, rules in zip(bodies(eqn), rule.inner)
        for index, inner in rules.items()
    )
    return any(here) or any(inside)


def _add_feeders(
    graph: Graph, rules: dict[int, AxisRule], moved: set[int], excluded: set[int]
) -> None:
    """Adds what works on the old state for the updates alone, such as the decay of a moment."""
    for index in sorted(rules.keys() - excluded, reverse=True):
        readers = graph.successors[index]
        layered = all(isinstance(part, int) for part in rules[index].results)
        joins = all(each in moved and stays_in_tile(graph, rules, index, each) for each in readers)
        if layered and readers and joins:
            moved.add(index)


def _blocker(
    graph: Graph, rules: dict[int, AxisRule], phase: list[int], reader: int, loop: int
) -> tuple[str, JaxprEqn] | None:
    """Why `reader` can't join the loop. `None` if it is more of the backward pass, not an update."""
    if _jax.is_backward(graph.eqns[reader]):
        return None
    # Go back to the first equation that has to wait for the whole loop.
    index = reader
    while waiting := [before for before in graph.predecessors[index] if phase[before]]:
        index = waiting[0]
    for before in graph.predecessors[index]:
        eqn = graph.eqns[before]
        if before != loop and before in rules and isinstance(rules[before].results[0], Partial):
            return f"they wait for a {eqn.primitive.name} over all layers", eqn
    eqn = graph.eqns[index]
    if _jax.is_backward(eqn) or not set(Loop(graph.eqns[loop]).final).isdisjoint(
        variables(eqn.invars)
    ):
        return "they wait for the rest of the backward pass", graph.eqns[reader]
    return f"{eqn.primitive.name} needs all layers at once", eqn
