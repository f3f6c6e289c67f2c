"""Planning: the products that need never exist, since all that reads them is linear and ends in a sum."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.numbers import keeps_range, wider
from jaxfuse.analysis.picks import indexed
from jaxfuse.analysis.ties import Run, Tie, Ties
from jaxfuse.cost import Target
from jaxfuse.cost.products import product_rate
from jaxfuse.cost.work import flops
from jaxfuse.ir import connected_groups, reachable, size
from jaxfuse.transforms.simplify_products.kinds import is_unsharded, is_wide_float
from jaxfuse.transforms.simplify_products.orders import INDEXING, Orders, Step
from jaxfuse.transforms.simplify_products.terms import (
    Labels,
    NoTerms,
    Term,
    filling,
    terms_of,
    volume,
)

# Among more products than these, only those that gain alone are hidden.
_MOST_TOGETHER = 24
# A scale is so many times smaller than what it scales.
_SMALLER = 2
_VIEWS = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"})
_LINEAR = frozenset({*_VIEWS, "add", "add_any", "neg", "sub"})
_MAY_HIDE = frozenset({*_LINEAR, "div", "dot_general", "gather", "mul"})


class Ordered(NamedTuple):
    term: Term
    step: Step | None
    precision: lax.Precision


@dataclasses.dataclass(frozen=True)
class Reordering:
    """Other ways to the results of the `sinks`, on which the `hidden` equations don't run.

    Attributes:
        dtype: Of all that is made on the way. It is the widest that was written.
    """

    hidden: frozenset[int]
    sinks: dict[int, tuple[list[Ordered], Labels]]
    dtype: np.dtype
    hidden_seconds: float
    saved: float

    @property
    def has_links(self) -> bool:
        return any(each.term.links for terms, _ in self.sinks.values() for each in terms)


class Chains:
    """A *root* is a product or a gather that may be hidden, with the linear work that follows it."""

    def __init__(self, ties: Ties, target: Target, least_seconds: float) -> None:
        self.graph, self._ties, self._target = ties.graph, ties, target
        self._least, self._numbers = least_seconds, dict[int, int]()
        self._ends_in_sums: dict[int, bool] = {}
        for index in reversed(range(len(self.graph.eqns))):
            eqn = self.graph.eqns[index]
            if eqn.primitive.name in _MAY_HIDE and eqn.outvars[0] not in self.graph.returned:
                readers = self.graph.consumers(var := eqn.outvars[0])
                own = bool(readers) and all(self._may_read(at, var) for at in readers)
                self._ends_in_sums[index] = own and _is_eligible(eqn)
        roots = (at for at, own in self._ends_in_sums.items() if own and self._is_root(at))
        self._members = {at: reachable([at], self._followers) for at in sorted(roots)}

    def __iter__(self) -> Iterator[Reordering]:
        near = defaultdict(list)
        for root in self._members:
            for index in self._touched([root]):
                near[index].append(root)
        neighbours = lambda root: (near[index][0] for index in self._touched([root]))
        found = (self._best(roots) for roots in connected_groups(self._members, neighbours))
        return (each for each in found if each and each.saved > self._least)

    def tie(self, plan: Reordering) -> Tie | None:
        """Each sink now rounds the hidden values in a way of its own."""
        graph, steps, yields = self.graph, list[tuple[int, list[int | None]]](), {}
        exposed = [at for at in plan.sinks if graph.eqns[at].outvars[0] in self._ties.exposure]
        for sink in exposed if len(exposed) > 1 else ():
            own = reachable([sink], lambda at: plan.hidden.intersection(graph.predecessors[at]))
            numbers = {index: len(steps) + at for at, index in enumerate(sorted(own))}
            for index in numbers:
                sources = map(graph.producer_of, graph.eqns[index].invars)
                steps.append((index, [numbers.get(each) for each in sources]))  # type: ignore[arg-type]
            yields[graph.eqns[sink].outvars[0]] = numbers[sink]
        return next(self._ties.broken_by(Run(steps, yields, {*plan.hidden, *plan.sinks})), None)

    def _best(self, roots: Sequence[int]) -> Reordering | None:
        if sum(map(self._seconds, self._touched(roots))) <= self._least:
            return None
        plan = functools.cache(self._plan)
        saved = lambda chosen: found.saved if chosen and (found := plan(chosen)) else 0
        gaining = [each for each in roots if saved(frozenset([each])) > 0]
        if not gaining and all(self.graph.eqns[at].primitive.name != "gather" for at in roots):
            return None
        if len(roots) > _MOST_TOGETHER:
            return plan(frozenset(self._apart(gaining))) if gaining else None
        starts = (frozenset(each) for each in (self._apart(gaining), gaining, roots))
        best = max(starts, key=saved)
        for root in roots:
            best = max(best, best ^ {root}, key=saved)
        return plan(best) if saved(best) > 0 else None

    def _apart(self, roots: Sequence[int]) -> list[int]:
        """Those that share no equation, the later ones first."""
        taken, chosen = set[int](), []
        for root in reversed(roots):
            if taken.isdisjoint(own := self._touched([root])):
                taken |= own
                chosen.append(root)
        return chosen

    def _plan(self, roots: frozenset[int]) -> Reordering | None:
        eqns, touched = self.graph.eqns, sorted(self._touched(roots))
        hidden = frozenset().union(*(self._members[each] for each in roots))
        atoms = (x for at in touched for x in (*eqns[at].invars, *eqns[at].outvars))
        dtype = functools.reduce(wider, (x.aval.dtype for x in atoms if is_wide_float(x)))
        products = [eqns[at] for at in touched if eqns[at].primitive.name == "dot_general"]
        # All take the slowest rate, so that a gain never comes of a change of type.
        rate = min((product_rate(each, self._target) for each in products), default=None)
        price = functools.partial(self._price, rate or self._target.product_flops["F32"], dtype)
        ends = [at for at in touched if at not in hidden]
        try:
            expanded = {at: terms_of(self.graph, eqns[at], hidden) for at in ends}
            # Of two equal orders, a sink doesn't know which the next can share. So each end starts once.
            turns = dict.fromkeys([(*ends,), (ends[0], *ends[:0:-1])])
            tries = [
                _ordered({at: expanded[at] for at in own}, products, Orders(price, self._numbers))
                for own in turns
            ]
        except NoTerms:
            return None
        after, sinks = min(tries, key=lambda each: each[0])
        spared, kept = (
            sum(price(*_work(eqns[at])) for at in own) for own in (sorted(hidden), ends)
        )
        return Reordering(hidden, sinks, dtype, spared, spared + kept - after)

    def _price(self, rate: float, dtype: np.dtype, work: float, elements: float) -> float:
        return work / rate + elements * dtype.itemsize / self._target.bandwidth

    def _seconds(self, index: int) -> float:
        eqn = self.graph.eqns[index]
        rate = self._target.product_flops["F32"]
        return self._price(rate, eqn.outvars[0].aval.dtype, *_work(eqn))

    def _touched(self, roots: Iterable[int]) -> set[int]:
        members = {index for each in roots for index in self._members[each]}
        return members.union(*(self.graph.successors[index] for index in members))

    def _followers(self, index: int) -> Iterator[int]:
        return (at for at in self.graph.successors[index] if not _is_sink(self.graph.eqns[at]))

    def _is_root(self, index: int) -> bool:
        eqn = self.graph.eqns[index]
        if (name := eqn.primitive.name) == "gather":
            view = indexed(eqn)
            return view is not None and (view.outside != "fill" or filling(eqn) is not None)
        is_outer = name == "mul" and all(self._is_smaller(x, eqn) for x in eqn.invars)
        return name == "dot_general" or is_outer

    def _is_smaller(self, atom: Atom, eqn: JaxprEqn) -> bool:
        source = self.graph.origin(atom, lambda each: each.primitive.name == "broadcast_in_dim")
        return _SMALLER * size(source) <= size(eqn.outvars[0])

    def _may_read(self, index: int, var: Var) -> bool:
        eqn = self.graph.eqns[index]
        if _is_sink(eqn):
            is_base = eqn.primitive.name == "scatter-add" and eqn.invars[0] is var
            return not is_base and _is_eligible(eqn)
        if not self._ends_in_sums.get(index) or size(var) != size(eqn.outvars[0]):
            return False
        if (name := eqn.primitive.name) in ("div", "mul"):
            others = eqn.invars[1:] if eqn.invars[0] is var or name == "div" else eqn.invars[:1]
            return others[0] is not var and self._is_smaller(others[0], eqn)
        if name == "convert_element_type":
            return keeps_range(eqn)
        return name in _LINEAR and (name != "reshape" or eqn.params["dimensions"] is None)


def _ordered(
    expanded: Mapping[int, tuple[list[Term], Labels]],
    products: Collection[JaxprEqn],
    orders: Orders,
) -> tuple[float, dict[int, tuple[list[Ordered], Labels]]]:
    sinks, seconds = {}, 0.0
    for index, (terms, labels) in expanded.items():
        own = ((term, _precision(term, products)) for term in terms)
        ordered = [Ordered(term, orders.cheapest(term, labels, p), p) for term, p in own]
        seconds += sum(each.step.seconds for each in ordered if each.step)
        seconds += orders.price(0, 2 * (len(terms) - 1) * volume(labels))
        sinks[index] = ordered, labels
    return seconds, sinks


def _is_sink(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in ("dot_general", "reduce_sum") or (name == "scatter-add" and bool(indexed(eqn)))


def _is_eligible(eqn: JaxprEqn) -> bool:
    """An algorithm says how its own two factors are rounded, which holds for no other product."""
    name, precision = eqn.primitive.name, eqn.params.get("precision")
    operands = eqn.invars[::2] if name in ("gather", "scatter-add") else eqn.invars
    if not is_unsharded(eqn) or not all(
        size(x) and is_wide_float(x) for x in (*operands, *eqn.outvars)
    ):
        return False
    return precision is None or isinstance(precision, tuple)


def _precision(term: Term, products: Collection[JaxprEqn]) -> lax.Precision:
    """The highest that was written. Elementwise products and their sums have the highest of all."""
    written: Any = (
        p for eqn in products for p in eqn.params["precision"] or [lax.Precision.DEFAULT]
    )
    return max(written, key=lambda each: each.value) if term.products else lax.Precision.HIGHEST


def _work(eqn: JaxprEqn) -> tuple[float, float]:
    """FLOPs, and elements that are read or written. Elementwise work is taken to join a neighbour."""
    name, result = eqn.primitive.name, size(eqn.outvars[0])
    if name in ("gather", "scatter-add"):
        return 0, INDEXING * (result if name == "gather" else size(eqn.invars[2])) + result
    if name in ("dot_general", "reduce_sum"):
        return flops(eqn), result + sum(map(size, eqn.invars))
    return flops(eqn), 2 * result * (name in ("add", "add_any", "sub"))
