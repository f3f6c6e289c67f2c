"""The work that need not be done in the rows that a mask drops.

Forward from the mask, some values are known in those rows: mostly zero, as the backward pass is.
Backward from there, others are never read in them. Every step keeps the rows apart.
"""

import functools
import heapq
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse.analysis import sensitivity
from jaxfuse.analysis.masks import Mask, Unlike, moves_values, picks_alike
from jaxfuse.analysis.rows import RowRule, Rows, row_rule
from jaxfuse.analysis.zeros import Constants, Filled, fold_of, value_of
from jaxfuse.ir import (
    Family,
    Graph,
    Price,
    holds,
    is_array,
    is_inexact,
    primitives,
    reachable,
    rule_for,
    size,
    with_nested,
)
from jaxfuse.ir.axis_rules import Partial

# How far back from a value that is still read it looks for work that might have been skipped.
_FARTHEST = 16
# A value is small if the largest has so many times its size.
_NARROWER = 4


class Known(NamedTuple):
    """What every entry of a value is in the dropped rows."""

    rows: Rows
    value: Any


class MaskedWork:
    """`constants` are the graph's own. It is a body of the backward pass if `in_backward`.

    Attributes:
        masks: A row is dropped only if all of these drop it. A quotient of the first is among them,
            since it may be 0 / 0.
        rules: The equations that may skip the dropped rows. There each result is known, is never
            read, or adds nothing to its sum.
    """

    def __init__(
        self,
        graph: Graph,
        mask: Mask,
        constants: Constants,
        in_backward: bool,
        no_masks: Collection[Var] = (),
    ) -> None:
        self.graph, self.masks, self._constants = graph, [mask], constants
        self._in_backward, self._no_masks = in_backward, no_masks
        self.known: dict[Var, Known] = {}
        self.rules: dict[int, RowRule] = {}
        self._discarded: dict[int, dict[Var, Rows]] = {}  # What each equation ignores there.
        self._read: list[tuple[Var, Rows, int | None]] = []
        self._follow_known(mask)
        self._follow_unread()

    @staticmethod
    def of(graph: Graph, mask: Mask, constants: Constants, in_backward: bool) -> "MaskedWork":
        """With only such masks as are there before the work begins."""
        late: set[Var] = set()
        while len((work := MaskedWork(graph, mask, constants, in_backward, late)).masks) > 1:
            after = graph.descendants(work.core)
            if not (new := {m.var for m in work.masks[1:] if graph.producer[m.var] in after}):
                break
            late = late | new
        return work

    @functools.cached_property
    def heavy(self) -> list[int]:
        """The products, or if there are none, other expensive work."""
        eqns = self.graph.eqns
        found = sorted(index for index, rule in self.rules.items() if _is_heavy(eqns[index], rule))
        return [index for index in found if _has_product(eqns[index])] or found

    @functools.cached_property
    def core(self) -> set[int]:
        """The heavy work and what follows it. Outside, only a select or a product meets a skipped row."""
        graph, heavy = self.graph, set(self.heavy)
        core = reachable(heavy, lambda at: self.rules.keys() & graph.successors[at])
        largest = max((size(var) for index in core for var in graph.eqns[index].outvars), default=0)
        is_small_zero = lambda var: var in self.known and _NARROWER * size(var) <= largest
        for index in sorted(core - heavy, reverse=True):  # Light work on those gains nothing.
            read = [var for var in graph.eqns[index].invars if graph.producer_of(var) in core]
            if core.isdisjoint(graph.successors[index]) and len(read) == 1 and is_small_zero(*read):
                core.remove(index)
        return core

    @property
    def unread_work(self) -> list[JaxprEqn]:
        """The heavy work that gives no zeros. Weights that are themselves trained leave none."""
        return [self.graph.eqns[index] for index in self.heavy if index not in self._folded]

    def obstacles(self) -> Iterator[int | None]:
        """If no product is left unread, what reads the dropped rows of one. `None` returns them."""
        tested = test.invars if (test := self.graph.maker(self.masks[0].var)) else []
        for var, rows, reader in [] if any(map(_has_product, self.unread_work)) else self._read:
            if not any(each is var for each in tested) and self._comes_of_work(var, rows):
                yield reader

    def _follow_known(self, mask: Mask) -> None:
        graph, pending, queued = self.graph, list[int](), set[int]()

        def learn(values: Iterable[tuple[Var, Known]]) -> None:
            for var, known in values:
                self.known[var] = known
                for reader in set(graph.consumers(var)) - queued:
                    queued.add(reader)
                    heapq.heappush(pending, reader)

        if mask.picker:
            learn(self._picked(mask.picker, mask))
        else:
            is_number = not isinstance(mask.off, Unlike)
            off = np.asarray(mask.off).astype(mask.var.aval.dtype) if is_number else mask.off
            learn([(mask.var, Known(mask.rows, off))])
        while pending:
            eqn = graph.eqns[index := heapq.heappop(pending)]
            for at, atom in enumerate(eqn.invars):
                known = self.known.get(atom) if isinstance(atom, Var) else None
                if (
                    known
                    and index not in self._discarded
                    and (rule := row_rule(eqn, at, known.rows))
                ):
                    learn([*self._fold(index, rule)])
        self._folded = set(self.rules)

    def _picked(self, picker: JaxprEqn, mask: Mask) -> Iterator[tuple[Var, Known]]:
        """A gather reads no other rows, and a scatter leaves them as they were."""
        for index in self.graph.consumers(mask.var):
            if picks_alike(picker, eqn := self.graph.eqns[index]):
                operand = eqn.invars[0]
                if eqn.primitive.name != "gather":
                    if (value := value_of(operand, self._constants)) is not None:
                        yield eqn.outvars[0], Known(mask.rows, value)
                elif isinstance(operand, Var) and operand is not mask.var:
                    self._discarded[index] = {operand: mask.rows}

    def _fold(self, index: int, rule: RowRule) -> Iterator[tuple[Var, Known]]:
        eqn = self.graph.eqns[index]
        held = _held(eqn, rule)
        known = (
            var for var, rows in held.items() if var in self.known and self.known[var].rows == rows
        )
        given = {var: self.known[var].value for var in known}
        results = [*zip(eqn.outvars, rule.parts[len(eqn.invars) :])]
        read, value = self._outcome(eqn, given)
        if value is None and self._is_further_mask(eqn, given):
            self.masks.append(Mask(*results[0]))
            self._discarded[index] = {}
            yield results[0][0], Known(results[0][1], np.zeros((), eqn.outvars[0].aval.dtype))
        elif value is None and read:
            self._discarded[index] = {var: held[var] for var in held if var not in (*read, *given)}
        elif value is not None and all(map(is_array, eqn.outvars)):
            runs = rule.tile and all(
                r.all_in(var) or (_sums(r) and value == 0) for var, r in results
            )
            if runs:
                self.rules[index] = rule
            elif not rule_for(eqn).bilinear:
                return
            self._discarded[index] = {var: held[var] for var in held if var not in given}
            for var, rows in (each for each in results if each[1].all_in(each[0])):
                is_number = not isinstance(value, Unlike)
                yield (
                    var,
                    Known(rows, np.asarray(value).astype(var.aval.dtype) if is_number else value),
                )

    def _outcome(self, eqn: JaxprEqn, given: dict[Var, Any]) -> tuple[list[Any], Any]:
        """The cases that a select may pick, and what fills the results."""
        numbers = {var: value for var, value in given.items() if not isinstance(value, Unlike)}
        name, first = eqn.primitive.name, eqn.invars[0]
        steering = given.get(first) if isinstance(first, Var) else None
        known = ChainMap(numbers, self._constants)  # type: ignore[arg-type]
        if name == "select_n" and steering is not None:
            cases = [*enumerate(eqn.invars[1:])]
            if isinstance(steering, Unlike):  # An index out of range may pick any.
                may_exceed = len(cases) < steering.cases
                picked = [case for at, case in cases if at != steering.number or may_exceed]
            else:
                picked = [case for at, case in cases if at == steering]
            values = [value_of(case, known) for case in picked]
            is_filled = values and all(each is not None and each == values[0] for each in values)
            return picked, values[0] if is_filled else None
        if isinstance(steering, Unlike):
            if name == "eq" and value_of(eqn.invars[1], known) == steering.number:
                return [], False
            is_copy = moves_values(eqn) and first.aval.dtype == eqn.outvars[0].aval.dtype
            return [], steering if is_copy else None
        # A known zero may be 0 * inf. That NaN may vanish, but not steer a select to a skipped row.
        hides_nan = is_inexact(first) and not is_inexact(eqn.outvars[0])
        if name == "convert_element_type" and hides_nan and first is not self.masks[0].var:
            return [], None
        # In the backward pass, a divisor belongs to the work that is thrown away.
        divisor = value_of(eqn.invars[1], known) if name == "div" else None
        divides = sensitivity.is_backward(eqn, self._in_backward) or _is_normal(divisor)
        fold = fold_of(eqn, known, numbers, divides)
        return [], fold.value if isinstance(fold, Filled) else None

    def _is_further_mask(self, eqn: JaxprEqn, given: dict[Var, Any]) -> bool:
        first = eqn.invars[0]
        is_quotient = (
            eqn.primitive.name == "div" and isinstance(first, Var) and given.get(first) == 0
        )
        return bool(is_quotient) and eqn.outvars[0] not in self._no_masks

    def _follow_unread(self) -> None:
        graph = self.graph
        queued = set(graph.producers(var for each in self._discarded.values() for var in each))
        pending = sorted(-index for index in queued)
        while pending:  # Latest first, so that each reader's fate is settled.
            eqn = graph.eqns[index := -heapq.heappop(pending)]
            if index in self.rules or not (rule := self._if_unread(eqn)):
                continue
            self.rules[index], self._discarded[index] = rule, _held(eqn, rule)
            for earlier in set(graph.producers(self._discarded[index])) - queued:
                queued.add(earlier)
                heapq.heappush(pending, -earlier)

    def _if_unread(self, eqn: JaxprEqn) -> RowRule | None:
        wanted: dict[int, Rows] = {}
        for at, var in enumerate(eqn.outvars, len(eqn.invars)):
            readers = {i: self._discarded.get(i, {}).get(var) for i in self.graph.consumers(var)}
            uses = readers | ({None: None} if var in self.graph.returned else {})
            rows = next(filter(None, uses.values()), None)
            if var in self.known or var is self.masks[0].var or (uses and not rows):
                return None
            if rows and (others := [reader for reader, own in uses.items() if own != rows]):
                self._read.append((var, rows, others[0]))
                return None
            wanted |= {at: rows} if rows else {}
        rule = row_rule(eqn, *next(iter(wanted.items())))
        agrees = rule and rule.tile and all(rule.parts[at] == rows for at, rows in wanted.items())
        return rule if agrees else None

    def _comes_of_work(self, var: Var, rows: Rows) -> bool:
        front = {var: rows}
        for _ in range(_FARTHEST):
            earlier: dict[Var, Rows] = {}
            for var, rows in front.items():
                eqn = self.graph.maker(var)
                rule = eqn and row_rule(eqn, len(eqn.invars) + eqn.outvars.index(var), rows)
                if eqn and rule and rule.tile and _has_product(eqn) and _is_heavy(eqn, rule):
                    return True
                earlier |= _held(eqn, rule) if eqn and rule else {}
            front = earlier
        return False


def _held(eqn: JaxprEqn, rule: RowRule) -> dict[Var, Rows]:
    """The operands that hold all of the rows, and are read in no other way."""
    pairs = [(atom, rows) for atom, rows in zip(eqn.invars, rule.parts) if isinstance(atom, Var)]
    held = dict(pairs)
    apart = {var for var, rows in pairs if rows != held[var] or not rows.all_in(var)}
    return {var: rows for var, rows in held.items() if var not in apart}


def _sums(rows: Rows) -> bool:
    parts = [*rows.axes, *[rows.group] * bool(rows.groups)]
    return Partial.SUM in parts and all(p is Partial.SUM or type(p) is int for p in parts)


def _is_normal(number: Any) -> bool:
    return number is not None and bool(abs(number) > 1e-30)


def _is_heavy(eqn: JaxprEqn, rule: RowRule) -> bool:
    """Whether each row takes expensive work on many numbers. A mask on single numbers has none."""
    held = zip((*eqn.invars, *eqn.outvars), rule.parts)
    widths = [size(atom) // rows.total for atom, rows in held if rows.all_in(atom)]
    if eqn.primitive.name == "dot_general":  # Further batch axes are only more such products.
        (_, (batch, _)), left = eqn.params["dimension_numbers"], eqn.invars[0]
        others = [left.aval.shape[axis] for axis in batch if axis not in rule.parts[0].held]
        return max(widths) > np.prod(others)
    if rule_for(eqn).form:
        return any(map(_is_expensive, with_nested(eqn)))
    return _is_expensive(eqn) and max(widths) > 1


def _has_product(eqn: JaxprEqn) -> bool:
    return holds(eqn, primitives.CONTRACTIONS)


def _is_expensive(eqn: JaxprEqn) -> bool:
    return rule_for(eqn).family is Family.CONTRACTION or rule_for(eqn).price is not Price.PLAIN
