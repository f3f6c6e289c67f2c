"""Stretches: equations that can run together, one tile of rows at a time."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxfuse.analysis.axes import supplies
from jaxfuse.ir import Graph
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Equations of which none needs, directly or through others, more than its tile of another."""

    graph: Graph
    rows: int
    rules: Mapping[int, AxisRule]

    @functools.cached_property
    def inputs(self) -> list[tuple[Var, int | None]]:
        """Each value from outside, once for each way that it is read: along an axis, or whole."""
        found = (
            (var, part if isinstance(part, int) else None)
            for index in sorted(self.rules)
            for var, part in zip(self.graph.eqns[index].invars, self.rules[index].operands)
            if isinstance(var, Var) and self.graph.producer.get(var) not in self.rules
        )
        return list(dict.fromkeys(found))

    @functools.cached_property
    def outputs(self) -> list[Var]:
        return self.graph.outputs_of(self.rules.keys())

    @functools.cached_property
    def parts(self) -> dict[Var, Part]:
        """What a tile holds of each value that the stretch produces."""
        eqns = self.graph.eqns
        return {
            var: part
            for index in sorted(self.rules)
            for var, part in zip(eqns[index].outvars, self.rules[index].results)
        }

    def restricted_to(self, members: Iterable[int]) -> "Stretch":
        kept = {index: self.rules[index] for index in sorted(members)}
        return dataclasses.replace(self, rules=kept)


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


def stretch_around(graph: Graph, rows: int, rules: Mapping[int, AxisRule], seed: int) -> Stretch:
    """The seed's stretch. It runs as late as it can, so that forward and backward work meet."""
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
    return Stretch(graph, rows, rules).restricted_to(members)


def _able_to_run_in(
    graph: Graph, rules: Mapping[int, AxisRule], phase: Sequence[int], when: int
) -> set[int]:
    """The equations of one phase, and the earlier ones that can wait for it."""
    members: set[int] = set()
    # Equations outside the stretch that it waits for. What feeds one of them must stay outside.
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
