"""Tile loops: equations that run together, one tile of an axis at a time."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.axes import supplies
from jaxfuse.ir import Graph
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """Equations of which none needs, directly or through others, more than its tile of another.

    Attributes:
        rows: The length of the axis that is cut.
        steps: The position of each equation of a tile, in order. One may recur with another rule.
        yields: For each value that the loop hands on, the number of the step that makes it.
    """

    graph: Graph
    rows: int
    steps: Sequence[tuple[int, AxisRule]]
    yields: Mapping[Var, int]

    @staticmethod
    def of(
        graph: Graph,
        rows: int,
        rules: Mapping[int, AxisRule],
        members: Collection[int] | None = None,
        outputs: Iterable[Var] | None = None,
    ) -> "TileLoop":
        """One that runs each member once, and by default yields all that others read."""
        order = sorted(rules if members is None else members)
        numbers = {index: number for number, index in enumerate(order)}
        outputs = graph.outputs_of(numbers.keys()) if outputs is None else outputs
        yields = {var: numbers[graph.producer[var]] for var in outputs}
        return TileLoop(graph, rows, [(index, rules[index]) for index in order], yields)

    @functools.cached_property
    def rules(self) -> dict[int, AxisRule]:
        return dict(self.steps)

    @functools.cached_property
    def sources(self) -> list[list[int | None]]:
        """For each step and operand, the step that supplies it, if any."""
        made: dict[tuple[Atom | None, Part], int] = {}
        sources = []
        for number, (index, rule) in enumerate(self.steps):
            eqn = self.graph.eqns[index]
            read = (
                (x if isinstance(x, Var) else None, at) for x, at in zip(eqn.invars, rule.operands)
            )
            sources.append([made.get((var, part), made.get((var, None))) for var, part in read])
            made.update(dict.fromkeys(zip(eqn.outvars, rule.results), number))
        return sources

    @functools.cached_property
    def inputs(self) -> list[tuple[Var, int | None]]:
        """Each value from outside, once for each way that it is read: along an axis, or whole."""
        found = (
            (var, part if isinstance(part, int) else None)
            for (index, rule), sources in zip(self.steps, self.sources)
            for var, part, source in zip(self.graph.eqns[index].invars, rule.operands, sources)
            if isinstance(var, Var) and source is None
        )
        return list(dict.fromkeys(found))

    @property
    def arguments(self) -> list[Var]:
        return list(dict.fromkeys(var for var, _ in self.inputs))

    @functools.cached_property
    def outputs(self) -> dict[Var, Part]:
        """What a tile holds of each value that it yields."""
        steps = ((var, *self.steps[number]) for var, number in self.yields.items())
        return {v: rule.results[self.graph.eqns[i].outvars.index(v)] for v, i, rule in steps}

    @functools.cached_property
    def tiled(self) -> list[Var]:
        """The values that it makes a tile at a time."""
        made = (zip(self.graph.eqns[index].outvars, rule.results) for index, rule in self.steps)
        return [var for pairs in made for var, part in pairs if isinstance(part, int)]

    def restricted_to(self, members: Collection[int]) -> "TileLoop":
        return TileLoop.of(self.graph, self.rows, self.rules, members)


def accumulator_dtype(var: Var, part: Part) -> np.dtype:
    dtype = var.aval.dtype
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow and part is Partial.SUM else dtype


def stays_in_tile(
    graph: Graph, rules: Mapping[int, AxisRule], producer: int, consumer: int
) -> bool:
    """Whether both have rules, and a tile of the one gives the other all that it needs."""
    if producer not in rules or consumer not in rules:
        return False
    held = dict(zip(graph.eqns[producer].outvars, rules[producer].results))
    wanted = zip(graph.eqns[consumer].invars, rules[consumer].operands)
    return all(supplies(held.get(var), part) for var, part in wanted if isinstance(var, Var))


def phases(graph: Graph, rules: Mapping[int, AxisRule]) -> list[int]:
    """For each equation, how many times all tiles must finish before it can start."""
    phase = [0] * len(graph.eqns)
    for index, earlier in enumerate(graph.predecessors):
        for before in earlier:
            waits = before in rules and not stays_in_tile(graph, rules, before, index)
            phase[index] = max(phase[index], phase[before] + waits)
    return phase


def loop_around(graph: Graph, rows: int, rules: Mapping[int, AxisRule], seed: int) -> TileLoop:
    """The seed's loop. It runs as late as it can, so that forward and backward work meet."""
    phase = phases(graph, rules)
    fed = {seed}
    for index in sorted(rules):
        before = fed.intersection(graph.predecessors[index])
        if any(stays_in_tile(graph, rules, earlier, index) for earlier in before):
            fed.add(index)
    members = _able_to_run_in(graph, rules, phase, phase[seed])
    for later in sorted({phase[index] for index in fed} - {phase[seed]}):
        if seed not in (delayed := _able_to_run_in(graph, rules, phase, later)):
            break
        members = delayed
    return TileLoop.of(graph, rows, rules, members)


def _able_to_run_in(
    graph: Graph, rules: Mapping[int, AxisRule], phase: Sequence[int], when: int
) -> set[int]:
    """The equations of one phase, and the earlier ones that can wait for it."""
    members: set[int] = set()
    # Equations outside the loop that it waits for. What feeds one of them must stay outside.
    awaited: set[int] = set()
    for index in reversed(range(max(rules) + 1)):
        inside = [later for later in graph.successors[index] if later in members]
        if not awaited.isdisjoint(graph.successors[index]) or not all(
            stays_in_tile(graph, rules, index, later) for later in inside
        ):
            awaited.add(index)
        elif index in rules and phase[index] <= when:
            members.add(index)
    return members
