"""Which equations of a gradient run in a loop over microbatches, and which on the whole batch.

One loop does, unless the backward pass waits for something that needs all examples' activations, as
that of `sqrt(mean(e))` does. Then a first loop runs the forward pass, and a second runs it again
with the backward pass. The two copies may round differently. So whatever meets a result of the first
loop reads that loop's own values, and the second loop takes in only what it is linear in.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from jax.extend.core import Var

from jaxfuse.analysis.axes import Spread
from jaxfuse.analysis.tile_loops import TileLoop, stays_in_tile
from jaxfuse.flax.microbatches.following import Batch
from jaxfuse.ir import Graph, bodies, is_inexact, primitives, rule_for
from jaxfuse.ir.axis_rules import AxisRule


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A gradient as loops over microbatches, with the work around them.

    Attributes:
        whole: The equations that run on the whole batch.
        prologue: Those of them that only prepare the batch, such as a count of its tokens.
        turns: Those of them that need all examples, and that the backward pass waits for.
    """

    graph: Graph
    batch: Batch
    spread: Spread
    loops: Sequence[TileLoop]
    whole: set[int]
    prologue: set[int]
    turns: set[int]


def schedule(graph: Graph, batch: Batch, rows: int, spread: Spread) -> Schedule:
    rules, backward = spread.rules, batch.backward(graph)
    waits = [
        (before, index)
        for index, earlier in enumerate(graph.predecessors)
        for before in earlier
        if before in rules and not stays_in_tile(graph, rules, before, index)
    ]
    model = _model(graph, batch, rules) | backward
    prologue = graph.ancestors(before for before, _ in waits if before not in model)
    waiting = {index for before, index in waits if before in model}
    tiled = rules.keys() - prologue
    first = tiled - graph.descendants(waiting)
    needed = graph.ancestors(index for index in backward & tiled if _has_rows(rules[index]))
    groups = [first]
    if turns := waiting & needed:
        held_back = graph.ancestors(turns | _hiding_meetings(graph, turns, backward))
        second = (tiled & backward) - held_back - graph.descendants(waiting - needed)
        groups = [first - (backward - held_back), second]
    whole = set(range(len(graph.eqns))).difference(*groups)
    loops, kept = [], set[Var]()
    for group in groups:
        # What a later loop reads, it makes again, unless it is kept for another reason.
        outputs = [
            var
            for var in graph.outputs_of(group)
            if var in graph.returned or not whole.isdisjoint(graph.consumers(var))
        ]
        if outputs:
            members = _needed_for(graph, rules, outputs, tiled - whole, prologue, kept)
            loops.append(TileLoop.of(graph, rows, rules, members, outputs))
            kept.update(outputs)
    return Schedule(graph, batch, spread, loops, whole, prologue, turns)


def _model(graph: Graph, batch: Batch, rules: Mapping[int, AxisRule]) -> set[int]:
    """What comes after the parameters, or after heavy work on the batch."""
    is_heavy = lambda eqn: eqn.primitive.name in primitives.CONTRACTIONS or bodies(eqn)
    readers = (index for var in batch.params for index in graph.consumers(var))
    return graph.descendants([*readers, *(i for i in rules if is_heavy(graph.eqns[i]))])


def _has_rows(rule: AxisRule) -> bool:
    return any(isinstance(part, int) for part in (*rule.operands, *rule.results))


def _hiding_meetings(graph: Graph, turns: set[int], backward: set[int]) -> set[int]:
    """Backward calls that read a total. A checkpoint may compare it with its other operands."""
    totals = graph.descendants(turns) - backward
    calls = (index for index in backward if bodies(graph.eqns[index]))
    return {index for index in calls if not totals.isdisjoint(graph.predecessors[index])}


def _needed_for(
    graph: Graph,
    rules: Mapping[int, AxisRule],
    outputs: Sequence[Var],
    tiled: set[int],
    prologue: set[int],
    kept: set[Var],
) -> list[int]:
    """The equations of a loop that yields `outputs`, in order."""
    members = set(graph.producers(outputs))
    for index in reversed(range(max(members))):
        eqn = graph.eqns[index]
        fresh = (var for var in eqn.outvars if var not in kept)
        if not (readers := members.intersection(i for v in fresh for i in graph.consumers(v))):
            continue
        # What is repeated bit for bit needn't be stored, as one-hot labels needn't.
        is_exact = rule_for(eqn).keeps_values or not any(map(is_inexact, eqn.outvars))
        if index in tiled or (
            index in prologue
            and is_exact
            and all(stays_in_tile(graph, rules, index, reader) for reader in readers)
        ):
            members.add(index)
    return sorted(members)
