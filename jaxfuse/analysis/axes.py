"""Following one dimension through a jaxpr, and through its calls, loops and conditionals."""

import dataclasses
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis import purity
from jaxfuse.analysis.dimensions import axis_rules_of, can_cut, linear_rule
from jaxfuse.analysis.numbers import has_short_range
from jaxfuse.ir import Graph, bodies, control, is_inexact, primitives, size
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial

Axis = tuple[Var, int]


@dataclasses.dataclass(frozen=True)
class Spread:
    """Everywhere that a dimension reaches: the axes that hold it and the equations that pass it."""

    axes: dict[Axis, None]
    rules: dict[int, AxisRule]


class AxisWalk:
    """A dimension of `count` rows. An axis that holds it may have more merged in behind each row.

    With `indexed`, it is also followed through what counts or indexes along it.
    """

    def __init__(self, count: int, indexed: bool = False) -> None:
        self.count, self._indexed = count, indexed
        self._graphs: dict[JaxprEqn, list[Graph]] = {}
        self._blocked: set[tuple[JaxprEqn, int, int]] = set()

    def spread(self, graph: Graph, seeds: Iterable[Axis]) -> Spread:
        """Follows the dimension from `seeds`, forwards and backwards."""
        axes, rules = dict.fromkeys(seeds), dict[int, AxisRule]()
        first_axis = dict(reversed(axes))
        pending = deque(axes)
        while pending:
            var, axis = pending.popleft()
            for index in (*graph.producers([var]), *graph.consumers(var)):
                eqn, known = graph.eqns[index], rules.get(index)
                if known and not known.inner:
                    continue
                atoms = (*eqn.invars, *eqn.outvars)
                position = next(at for at, atom in enumerate(atoms) if atom is var)
                if not _is_transparent(eqn):
                    rule = self._primitive_rule(eqn, position, axis)
                elif known and (*known.operands, *known.results)[position] is not None:
                    continue
                else:
                    # A call may treat several arrays apart, each of which holds the rows.
                    reached = ((at, x) for at, x in enumerate(atoms) if isinstance(x, Var))
                    found = {at: first_axis[x] for at, x in reached if x in first_axis}
                    rule = self._discover(eqn, found, position, axis)
                if not rule:
                    continue
                rules[index] = rule
                for each in tiled_axes(eqn, rule):
                    if each not in axes:
                        axes[each] = None
                        first_axis.setdefault(*each)
                        pending.append(each)
        return Spread(axes, rules)

    def rule_at(self, eqn: JaxprEqn, position: int, axis: int) -> AxisRule | None:
        """The rule in which one of the operands and results, taken together, has the rows on `axis`."""
        if _is_transparent(eqn):
            return self._discover(eqn, {}, position, axis)
        return self._primitive_rule(eqn, position, axis)

    def _primitive_rule(self, eqn: JaxprEqn, position: int, axis: int) -> AxisRule | None:
        for rule in axis_rules_of(eqn, self._indexed):
            if (*rule.operands, *rule.results)[position] == axis and self._divides(eqn, rule):
                return rule
        return None

    def _divides(self, eqn: JaxprEqn, rule: AxisRule) -> bool:
        pairs = zip((*eqn.invars, *eqn.outvars), (*rule.operands, *rule.results))
        sizes = [atom.aval.shape[part] for atom, part in pairs if isinstance(part, int)]
        return all(length and length % self.count == 0 for length in sizes)

    def _inner_graphs(self, eqn: JaxprEqn) -> list[Graph]:
        if eqn not in self._graphs:
            self._graphs[eqn] = [Graph(body) for body in bodies(eqn)]
        return self._graphs[eqn]

    def _discover(
        self, eqn: JaxprEqn, found: dict[int, int], position: int, axis: int
    ) -> AxisRule | None:
        """Spreads inside the bodies to learn which operands hold the rows, then checks that."""
        if (eqn, position, axis) in self._blocked:
            return None
        found, shifts = found | {position: axis}, _stacked(eqn)
        known = 0
        while known < len(found):
            known = len(found)
            for graph in self._inner_graphs(eqn):
                border = _border(eqn, graph)
                seeds = [(border[at], outer - shifts[at]) for at, outer in found.items()]
                usable = [(var, own) for var, own in seeds if isinstance(var, Var) and own >= 0]
                reached = dict(reversed(self.spread(graph, usable).axes))
                for at, atom in enumerate(border):
                    if isinstance(atom, Var) and atom in reached:
                        found.setdefault(at, reached[atom] + shifts[at])
            for start, end in _carries(eqn):
                if start in found or end in found:
                    found.setdefault(start, found.setdefault(end, found.get(start, 0)))
        parts: list[Part] = list(map(found.get, range(len(shifts))))
        rule = self._enter(eqn, parts[: len(eqn.invars)], parts[len(eqn.invars) :])
        if rule and (*rule.operands, *rule.results)[position] == axis:
            return rule
        self._blocked.update((eqn, *each) for each in found.items() if not rule)
        return None

    def _enter(
        self, eqn: JaxprEqn, operands: list[Part], wanted: Sequence[Part] = ()
    ) -> AxisRule | None:
        """The rule of a call, loop or conditional whose operands come in these parts.

        Outside a loop, a result that needs no rows from them is made in the `wanted` part. With
        `indexed`, so is one that a loop stacks, such as a dropout mask.
        """
        graphs, shifts = self._inner_graphs(eqn), _stacked(eqn)
        steering = control(eqn).steering
        if any(part == 0 and shift for part, shift in zip(operands, shifts)):
            return None  # The loop runs over the rows themselves.
        if steering and operands[0] is not None:
            return None
        while True:
            given = [shifted(part, -shift) for part, shift in zip(operands, shifts)][steering:]
            passes = [each for graph in graphs if (each := self._forward(graph, given))]
            if len(passes) < len(graphs):
                return None
            options = [{*parts} for parts in zip(*(results for _, results in passes))]
            for start, end in _carries(eqn):
                options[end - len(operands)].add(operands[start])
            if not all(map(_can_agree, options)):
                return None
            results = [next(iter(parts - {None}), None) for parts in options]
            if self._indexed or (wanted and not control(eqn).is_loop):
                for at, want in _free_results(eqn, wanted):
                    results[at] = want if results[at] is None else results[at]
                for graph, (rules, _) in zip(graphs, passes):
                    self._narrow(graph, rules, results)
            carried = {start: results[end - len(operands)] for start, end in _carries(eqn)}
            if all(operands[start] == part for start, part in carried.items()):
                stacked = map(shifted, results, shifts[len(operands) :])
                return AxisRule(
                    tuple(operands), tuple(stacked), tuple(rules for rules, _ in passes)
                )
            operands = [carried.get(at, part) for at, part in enumerate(operands)]

    def _forward(
        self, graph: Graph, given: Sequence[Part]
    ) -> tuple[dict[int, AxisRule], list[Part]] | None:
        """Takes the parts through a whole body, unless something mixes the rows."""
        parts: dict[Var, Part] = dict(zip(graph.invars, given, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Part]:
            return [parts.get(atom) if isinstance(atom, Var) else None for atom in atoms]

        rules = {}
        for index, eqn in enumerate(graph.eqns):
            # Every tile runs the whole body, even what doesn't depend on the rows.
            if not purity.may_run_in_each_tile(eqn) or not can_cut(eqn):
                return None
            held = read(eqn.invars)
            if all(part is None for part in held):
                continue
            options: Sequence[AxisRule | None] = axis_rules_of(eqn, self._indexed)
            if _is_transparent(eqn):
                options = [self._enter(eqn, held)]
            for rule in (*options, linear_rule(eqn), _scaled_share(eqn) if self._indexed else None):
                if rule and all(map(supplies, held, rule.operands)) and self._divides(eqn, rule):
                    rules[index] = rule
                    parts.update(zip(eqn.outvars, rule.results))
                    break
            else:
                return None
            if any(_may_overflow(var, parts[var]) for var in eqn.outvars):
                return None
        return rules, read(graph.outvars)

    def _narrow(self, graph: Graph, rules: dict[int, AxisRule], results: Sequence[Part]) -> None:
        """Adds rules for what needs no rows, such as a mask, if only a tile of it is ever read."""
        read: dict[Var, set[Part]] = defaultdict(set)

        def note(atoms: Sequence[Atom], parts: Iterable[Part]) -> None:
            for atom, part in zip(atoms, parts):
                if isinstance(atom, Var):
                    read[atom].add(part)

        note(graph.outvars, results)
        for index, eqn in reversed(list(enumerate(graph.eqns))):
            parts = {part for var in eqn.outvars for part in read[var]}
            axis = parts.pop() if len(parts) == 1 and index not in rules else None
            if isinstance(axis, int) and (rule := self._primitive_rule(eqn, len(eqn.invars), axis)):
                rules[index] = rule
            note(eqn.invars, rules[index].operands if index in rules else itertools.repeat(None))


def supplies(held: Part, wanted: Part) -> bool:
    """Whether a tile that holds one part of a value can make the other."""
    return held is None or held == wanted


def shifted(part: Part, by: int) -> Part:
    return part + by if isinstance(part, int) else part


def tiled_axes(eqn: JaxprEqn, rule: AxisRule) -> list[Axis]:
    pairs = zip((*eqn.invars, *eqn.outvars), (*rule.operands, *rule.results))
    return [(var, part) for var, part in pairs if isinstance(var, Var) and isinstance(part, int)]


def _scaled_share(eqn: JaxprEqn) -> AxisRule | None:
    """A share of a sum times, or over, a number that is written out, as in a mean."""
    if eqn.primitive.name not in ("div", "mul") or not is_inexact(eqn.outvars[0]):
        return None
    for at in (0, 1) if eqn.primitive.name == "mul" else (1,):
        factor = eqn.invars[at]
        if isinstance(factor, Literal) and size(factor) == 1 and 0 < abs(factor.val) < math.inf:
            return AxisRule((Partial.SUM, None) if at else (None, Partial.SUM), (Partial.SUM,))
    return None


def _may_overflow(var: Var, part: Part) -> bool:
    """Whether this is a share in a type of small range. It may be infinite where the sum isn't."""
    return part is Partial.SUM and has_short_range(var.aval.dtype)


def _can_agree(parts: set[Part]) -> bool:
    """Whether all can be brought to one part. A whole value yields rows, or a share of a sum."""
    return len(parts) == 1 or (
        len(parts) == 2
        and None in parts
        and all(part is Partial.SUM or not isinstance(part, Partial) for part in parts)
    )


def _is_transparent(eqn: JaxprEqn) -> bool:
    return not eqn.effects and eqn.primitive.name in primitives.RESIZABLE


# The helpers below number an equation's operands and then its results.


def _border(eqn: JaxprEqn, graph: Graph) -> list[Atom | None]:
    """What each operand and result is inside the body."""
    return [*[None] * (len(eqn.invars) - len(graph.invars)), *graph.invars, *graph.outvars]


def _carries(eqn: JaxprEqn) -> list[tuple[int, int]]:
    return [(start, len(eqn.invars) + end) for start, end in control(eqn).threaded.items()]


def _free_results(eqn: JaxprEqn, wanted: Sequence[Part]) -> list[tuple[int, Part]]:
    """The results that no later trip reads, each with the wanted part as a body sees it."""
    if not (view := control(eqn)).is_loop:
        return list(enumerate(wanted))
    stacked = ((at, part) for at, part in enumerate(wanted) if view.is_stacked_result(at))
    return [(at, shifted(part, -1)) for at, part in stacked if part != 0]


def _stacked(eqn: JaxprEqn) -> list[int]:
    """1 for each operand and result that has a leading axis which the body doesn't see."""
    view = control(eqn)
    operands = [view.is_stacked_input(at - view.steering) for at in range(len(eqn.invars))]
    return list(map(int, [*operands, *map(view.is_stacked_result, range(len(eqn.outvars)))]))
