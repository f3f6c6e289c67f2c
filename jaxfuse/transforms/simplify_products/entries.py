"""Planning: the values of which only a few entries are read, and those that hold only a few."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var
from jax.lax import GatherScatterMode

from jaxfuse._jax import Atom
from jaxfuse.analysis import picks, sensitivity
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.analysis.numbers import keeps_range
from jaxfuse.analysis.picks import Column, Pick
from jaxfuse.analysis.ties import Ties
from jaxfuse.analysis.zeros import is_zero, zeros_through
from jaxfuse.ir import Family, connected_groups, is_inexact, rule_for, size, variables
from jaxfuse.ir.axis_rules import AxisRule, Partial
from jaxfuse.transforms.simplify_products.kinds import is_unsharded, is_wide_float

# More than this share of a value is sooner computed whole.
_FEW = 0.5
_EXACT = Family.IDENTITY, Family.RESHAPE, Family.BROADCAST, Family.INDEXING
_SUMS = Family.CONTRACTION, Family.REDUCTION
_BY_ENTRY = *_EXACT, *_SUMS, Family.ARITHMETIC, Family.TRANSCENDENTAL
_ONLY_WHOLE = frozenset({"conv_general_dilated", "gather", "pvary"})


@dataclasses.dataclass(frozen=True)
class ByEntry:
    """An equation that runs for each entry. `rule` is that of one of the axes that are picked."""

    operands: Sequence[Pick]
    result: Pick
    rule: AxisRule


class Entries:
    """What a jaxpr can compute entry by entry.

    A *sparse* value is a sum of entries that are placed among zeros, as the gradient of a pick is.

    Attributes:
        readers: The equations that pick from a value.
        sources: Those that make a sparse value of others. With a diagonal mask, also of which.
        sparse: Those that are linear in a sparse value, and so run on its entries.
        sampled: Those whose result need never exist, with each pick of it that is read.
    """

    def __init__(self, ties: Ties) -> None:
        self.graph, self._ties = ties.graph, ties
        self.readers: dict[int, Pick] = {}
        self.sources: dict[int, tuple[Pick, Atom | None]] = {}
        self.sparse: dict[int, ByEntry] = {}
        self.sampled: dict[int, dict[Pick, ByEntry]] = {}
        self.held: dict[Var, Pick] = {}
        for index, eqn in enumerate(self.graph.eqns):
            self._follow(index, eqn)
        if self.readers or self.sources:
            self._find_sampled()

    def groups(self) -> Iterator[list[int]]:
        """The equations that change together, where that spares a sum over many entries."""
        graph, inner = self.graph, {*self.sampled, *self.sparse}
        changed = sorted({*inner, *self.readers, *self.sources})
        feeding = lambda at: [i for i in graph.predecessors[at] if i in inner or i in self.sources]
        for group in connected_groups(changed, feeding):
            families = [
                (at in self.sampled, rule_for(graph.eqns[at]).family) for at in group if at in inner
            ]
            # A sum over a sparse value alone, as of the gradient of labels, XLA does as well.
            if any(f is Family.CONTRACTION or (own and f in _SUMS) for own, f in families):
                yield group

    def _follow(self, index: int, eqn: JaxprEqn) -> None:
        graph = self.graph
        held = [at for at, x in enumerate(eqn.invars) if isinstance(x, Var) and x in self.held]
        if held and (step := self._linear_step(eqn, held)):
            self.sparse[index] = step
            self.held.update({eqn.outvars[0]: step.result} if step.result.axes else {})
        elif (pick := picks.read_by(graph, eqn)) and self._may_pick(eqn, pick):
            self.readers[index] = pick
        else:
            pick, kept = picks.kept_by_diagonal(graph, eqn) or (picks.placed_by(graph, eqn), None)
            is_few = pick and pick.share(eqn.outvars[0]) <= _FEW
            if pick and is_few and self._may_pick(eqn, pick) and is_wide_float(eqn.outvars[0]):
                self.sources[index], self.held[eqn.outvars[0]] = (pick, kept), pick

    def _may_pick(self, eqn: JaxprEqn, pick: Pick) -> bool:
        """Where bounds are only promised, a gather clips an index and its transpose drops it."""
        is_promised = eqn.params.get("mode") is GatherScatterMode.PROMISE_IN_BOUNDS
        may_differ = self._ties.surroundings.nested and is_promised and pick.sources
        return is_unsharded(eqn) and not may_differ

    def _linear_step(self, eqn: JaxprEqn, held: Sequence[int]) -> ByEntry | None:
        rule, name, first = rule_for(eqn), eqn.primitive.name, eqn.invars[held[0]]
        if not _runs_by_entry(eqn) or not is_wide_float(eqn.outvars[0]):
            return None
        zero = [at in held or is_zero(self.graph, x) for at, x in enumerate(eqn.invars)]
        if rule.bilinear or rule.divides:
            # In the gradient the zeros meet what nobody read. Elsewhere they may be meant to make a NaN.
            is_linear = len(held) == 1 and sensitivity.is_backward(eqn, self._is_backward)
        else:
            is_linear = bool(rule.linear) and (
                not rule.rounds or (name == "convert_element_type" and keeps_range(eqn))
            )
        if not is_linear or not zeros_through(eqn, zero) or self.held[first].share(first) > _FEW:
            return None
        step = _by_entry(eqn, held[0], self.held[first])
        return (
            step
            if step and all(step.operands[i] == self.held[eqn.invars[i]] for i in held)
            else None
        )

    @property
    def _is_backward(self) -> bool:
        return self._ties.surroundings.backward

    def _find_sampled(self) -> None:
        graph = self.graph
        wanted: dict[Var, dict[Pick, None]] = defaultdict(dict)
        whole = set(graph.returned)

        def want(atom: Atom, pick: Pick) -> None:
            whole.update(pick.sources if pick.axes else variables([atom]))
            if pick.axes and isinstance(atom, Var):
                wanted[atom][pick] = None

        for index, eqn in reversed(list(enumerate(graph.eqns))):
            steps: list[ByEntry] = []
            if index in self.sparse:
                steps = [self.sparse[index]]
            elif index in self.readers:
                want(eqn.invars[0], self.readers[index])
                whole.update(variables(eqn.invars[1:]))
            elif (source := self.sources.get(index)) and source[1] is not None:
                want(source[1], source[0])
            elif not source and whole.isdisjoint(eqn.outvars) and (own := self._steps(eqn, wanted)):
                self.sampled[index], steps = own, [*own.values()]
            else:
                whole.update(variables(eqn.invars))
            for step in steps:
                for atom, pick in zip(eqn.invars, step.operands):
                    want(atom, pick)

    def _steps(self, eqn: JaxprEqn, wanted: dict[Var, dict[Pick, None]]) -> dict[Pick, ByEntry]:
        if len(eqn.outvars) != 1 or not (own := wanted.get(result := eqn.outvars[0])):
            return {}
        if sum(pick.share(result) for pick in own) > _FEW or not _runs_by_entry(eqn):
            return {}
        # Two picks may hold one entry, and would round it apart.
        rounds = rule_for(eqn).family not in _EXACT and any(map(is_inexact, eqn.invars))
        if len(own) > 1 and rounds and any(x in self._ties.exposure for x in (result, *eqn.invars)):
            return {}
        steps = {pick: _by_entry(eqn, len(eqn.invars), pick) for pick in own}
        return steps if all(steps.values()) else {}  # type: ignore[return-value]


def _runs_by_entry(eqn: JaxprEqn) -> bool:
    is_known = rule_for(eqn).family in _BY_ENTRY and eqn.primitive.name not in _ONLY_WHOLE
    return is_known and len(eqn.outvars) == 1 and is_unsharded(eqn)


def _by_entry(eqn: JaxprEqn, position: int, pick: Pick) -> ByEntry | None:
    """If one of the operands and results has this pick, and the entries take less than the whole."""
    atoms, rules = (*eqn.invars, *eqn.outvars), axis_rules_of(eqn)
    columns: list[dict[int, Column | None]] = [{} for _ in atoms]
    for axis in pick.axes:
        rule = next((r for r in rules if (*r.operands, *r.results)[position] == axis), None)
        if not rule:
            return None
        for atom, own, part in zip(atoms, columns, (*rule.operands, *rule.results)):
            if isinstance(part, int):
                if atom.aval.shape[part] != atoms[position].aval.shape[axis]:
                    return None
                own[part] = pick.columns[axis]
            elif part not in (None, Partial.SUM):
                return None
    found = [
        Pick(pick.length, tuple(map(own.get, range(atom.aval.ndim))))
        for atom, own in zip(atoms, columns)
    ]
    taken = sum(size(atom) * own.share(atom) for atom, own in zip(atoms, found))
    return ByEntry(found[:-1], found[-1], rule) if rule and taken < sum(map(size, atoms)) else None
