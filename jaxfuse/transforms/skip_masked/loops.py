"""Dividing the work of a mask into loops, each of which waits for the one before."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxfuse.analysis.inflation import LIGHT
from jaxfuse.analysis.masked import MaskedWork
from jaxfuse.analysis.rows import RowRule, Rows, row_rule
from jaxfuse.analysis.ties import Run, Ties
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.analysis.zeros import keeps_values
from jaxfuse.ir import Family, bodies, is_inexact, nbytes, rule_for
from jaxfuse.ir.axis_rules import AxisRule

# What a loop makes itself, rather than gather it, lies within so many equations. What may round
# otherwise there must be made of so many times fewer bytes.
_DEEPEST, _INFLATION = 12, 4
_WHOLE = AxisRule((None,), (None,))


@dataclasses.dataclass(frozen=True)
class KeptLoop:
    """A tile loop over the kept rows. `reads` and `writes` are for its inputs and its outputs."""

    loop: TileLoop
    reads: Sequence[Rows]
    writes: Sequence[Rows]


def loops_of(work: MaskedWork, ties: Ties, recomputes: bool) -> list[KeptLoop]:
    """A later loop redoes the light work of earlier ones, and if it `recomputes`, products that widen.

    It redoes nothing if a copy could matter. There are no loops if one would hold a value in two ways.
    """
    for repeats in (True, False):
        loops = _Divider(work, repeats, repeats and recomputes).loops()
        if not repeats or not next(ties.broken_by(_as_one_run(work, loops)), None):
            break
    return loops


class _Divider:
    def __init__(self, work: MaskedWork, repeats: bool, recomputes: bool) -> None:
        self._work, self._graph = work, work.graph
        self._repeats, self._recomputes = repeats, recomputes
        self._made: dict[tuple[Var, Rows, int], tuple[int, dict[int, RowRule]]] = {}
        graph, core = self._graph, work.core
        self._phase = dict.fromkeys(core, 0)
        self._wanted = {var for i in core for var in graph.eqns[i].outvars if var in graph.returned}
        for index in sorted(graph.descendants(core)):
            own = max((self._phase.get(i, 0) for i in graph.predecessors[index]), default=0)
            for at, var in enumerate(graph.eqns[index].invars):
                if graph.producer_of(var) in core and not self._stays_in_tile(index, at):
                    self._wanted.add(var)
                    own = max(own, self._phase[graph.producer[var]] + 1)
            self._phase[index] = own

    def loops(self) -> list[KeptLoop]:
        graph, found = self._graph, []
        for phase in sorted({self._phase[index] for index in self._work.core}, reverse=True):
            own = (i for i in sorted(self._work.core) if self._phase[i] == phase)
            if outputs := [v for i in own for v in graph.eqns[i].outvars if v in self._wanted]:
                found.append(self._loop(self._members(outputs, phase), outputs))
        return [each for each in reversed(found) if each] if all(found) else []

    def _made_as(self, var: Var) -> Rows:
        eqn = self._graph.eqns[index := self._graph.producer[var]]
        return self._work.rules[index].parts[len(eqn.invars) + eqn.outvars.index(var)]

    def _stays_in_tile(self, reader: int, at: int) -> bool:
        var = self._graph.eqns[reader].invars[at]
        rows = self._made_as(var)
        is_member = reader in self._work.core
        return is_member and rows.all_in(var) and self._work.rules[reader].parts[at] == rows

    def _members(self, outputs: Iterable[Var], phase: int) -> dict[int, RowRule]:
        graph, work = self._graph, self._work
        members: dict[int, RowRule] = {}
        pending = graph.producers(outputs)
        while pending:
            if (index := pending.pop()) in members:
                continue
            members[index] = rule = work.rules[index]
            for var, rows in zip(graph.eqns[index].invars, rule.parts):
                if (maker := graph.producer_of(var)) not in work.core:
                    members |= self._inflation(var, rows)[1] if maker is not None else {}
                elif maker is not None and (self._phase[maker] == phase or self._is_redone(var)):
                    pending.append(maker)
                else:
                    self._wanted.add(var)
        return members

    def _is_redone(self, var: Var) -> bool:
        eqn = self._graph.eqns[index := self._graph.producer[var]]
        if var in self._wanted or not self._repeats:
            return False
        if rule_for(eqn).family in LIGHT | {Family.REDUCTION}:
            return True
        rows = zip(eqn.invars, self._work.rules[index].parts)
        widest = max((nbytes(atom) for atom, own in rows if own.all_in(atom)), default=0)
        return self._recomputes and (nbytes(var) > widest or bool(bodies(eqn)))

    def _inflation(self, var: Var, rows: Rows, depth: int = 0) -> tuple[int, dict[int, RowRule]]:
        if (key := (var, rows, depth)) not in self._made:
            self._made[key] = self._making(*key)
        return self._made[key]

    def _making(self, var: Var, rows: Rows, depth: int) -> tuple[int, dict[int, RowRule]]:
        """The fewest bytes to gather for a value from before the work, and what makes it of those."""
        if not isinstance(rows.axes[-1], int):
            return 0, self._turning(var, rows)
        index, gathered = self._graph.producer.get(var), nbytes(var)
        if index is None or index in self._work.core or depth == _DEEPEST or not rows.all_in(var):
            return gathered, {}
        eqn = self._graph.eqns[index]
        may_go_in = _is_exact(eqn) or (self._repeats and index in self._work.rules)
        rule = row_rule(eqn, len(eqn.invars), rows) if may_go_in and len(eqn.outvars) == 1 else None
        if not rule or not rule.tile:
            return gathered, {}
        operands = (each for each in zip(eqn.invars, rule.parts) if isinstance(each[0], Var))
        earlier = [self._inflation(*each, depth + 1) for each in operands]
        total = sum(own for own, _ in earlier)
        if total * (1 if _is_exact(eqn) else _INFLATION) >= gathered:
            return gathered, {}
        return total, {index: rule} | {i: each for _, own in earlier for i, each in own.items()}

    def _turning(self, var: Var, rows: Rows) -> dict[int, RowRule]:
        """A product reads transposed weights in place, but only if the transposition is beside it."""
        eqn = self._graph.maker(var)
        if not eqn or eqn.primitive.name != "transpose" or rows.group is not None:
            return {}
        is_early = self._graph.producer[var] not in self._phase
        return {self._graph.producer[var]: RowRule((rows, rows), _WHOLE)} if is_early else {}

    def _loop(self, members: dict[int, RowRule], outputs: list[Var]) -> KeptLoop | None:
        ways: dict[tuple[Var, int | None], Rows] = {}
        for index, rule in members.items():
            eqn = self._graph.eqns[index]
            for var, rows in zip((*eqn.invars, *eqn.outvars), rule.parts):
                axis = rows.axes[-1] if isinstance(rows.axes[-1], int) else None
                way = rows if axis is not None else rows._replace(axes=(None,), lengths=())
                if isinstance(var, Var) and ways.setdefault((var, axis), way) != way:
                    return None
        turned = (
            self._graph.eqns[i].outvars[0] for i, rule in members.items() if rule.tile is _WHOLE
        )
        if not {var for var, axis in ways if axis is not None}.isdisjoint(turned):
            return None
        tiles = {index: rule.tile for index, rule in members.items() if rule.tile}
        rows = self._work.masks[0].rows
        loop = TileLoop.of(self._graph, rows.total // (rows.groups or 1), tiles, outputs=outputs)
        return KeptLoop(loop, [ways[each] for each in loop.inputs], [*map(self._made_as, outputs)])


def _is_exact(eqn: JaxprEqn) -> bool:
    """Whether it is light, and gives the same bits wherever it runs."""
    rule, atoms = rule_for(eqn), (*eqn.invars, *eqn.outvars)
    moves = keeps_values(eqn) and (not rule.rounds or not is_inexact(eqn.invars[0]))
    counts = rule.family in (Family.ARITHMETIC, Family.BROADCAST) and not any(
        map(is_inexact, atoms)
    )
    return moves or counts


def _as_one_run(work: MaskedWork, loops: Collection[KeptLoop]) -> Run:
    steps: list[tuple[int, Sequence[int | None]]] = []
    yields: dict[Var, int] = {}
    stored = lambda atom: yields.get(atom) if isinstance(atom, Var) else None
    for loop in (each.loop for each in loops):
        first = len(steps)
        for (index, _), sources in zip(loop.steps, loop.sources):
            pairs = zip(work.graph.eqns[index].invars, sources)
            steps.append((index, [stored(x) if n is None else first + n for x, n in pairs]))
        yields |= {var: first + number for var, number in loop.yields.items()}
    return Run(steps, yields, work.core)
