"""The cheapest order for a term, given the products that earlier terms have made."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import opt_einsum

from jaxfuse.transforms.simplify_products.terms import (
    Factor,
    Label,
    Labels,
    Link,
    NoTerms,
    Term,
    volume,
)

# Every order is tried for a term with links, so it may have only so many parts.
_MOST_WITH_LINKS = 6
# So many of the products that are there already are tried as a start.
_STARTS = 3
# Scattered memory is so many times slower.
INDEXING = 3

# Seconds for FLOPs and for elements that are read or written.
Price = Callable[[float, float], float]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """The product of some of a term's parts: a `factor`, two steps, or one and `links`.

    Attributes:
        key: Equal for steps of any terms that have one value, with their labels in one order.
        masked: If it holds zeros only since no row was scattered there, the labels that tell.
    """

    members: frozenset[int]
    labels: Labels
    key: Hashable
    seconds: float = 0
    factor: Factor | None = None
    parts: tuple["Step", ...] = ()
    links: tuple[Link, ...] = ()
    masked: Labels | None = None

    def __iter__(self) -> Iterator["Step"]:
        """Those that make it, and itself."""
        return itertools.chain(*self.parts, [self])


def spreads(masked: Collection[Label], other: Labels, kept: Labels) -> bool:
    """Whether to mask the other factor, or else the result, so that no such zero meets an Inf."""
    return volume({*masked, *other}) <= volume({*masked, *kept})


def merged(*groups: Sequence[Label]) -> Labels:
    return tuple(dict.fromkeys(itertools.chain(*groups)))


class Orders:
    """Orders that share their `numbers` give equal steps equal keys."""

    def __init__(self, price: Price, numbers: dict[int, int]) -> None:
        self.price, self._numbers = price, numbers
        self.made: dict[Hashable, frozenset[int]] = {}

    def number(self, part: Factor | Link) -> int:
        """The same in each process, as an address isn't."""
        source = part.atom if isinstance(part, Factor) else part.lookups[0].source
        return self._numbers.setdefault(id(source), len(self._numbers))

    def cheapest(self, term: Term, result: Labels, precision: Hashable) -> Step | None:
        """`None` for a term of numbers alone. Those scale the result, and are no part of the order."""
        parts: list[Factor | Link] = [*(each for each in term.factors if each.labels), *term.links]
        if len(parts) == len(term.links):
            if parts:
                raise NoTerms
            return None
        search = _Search(self, parts, result, precision)
        if not (best := search.with_links() if term.links else search.of_arrays()):
            raise NoTerms
        for step in best:
            self.made.setdefault(step.key, frozenset(self.number(parts[at]) for at in step.members))
        return best


class _Search:
    def __init__(
        self, orders: Orders, parts: Sequence[Factor | Link], result: Labels, precision: Hashable
    ) -> None:
        self._orders, self._parts, self._result, self._precision = orders, parts, result, precision
        self._numbers = list(map(orders.number, parts))
        self._arrays = frozenset(at for at, each in enumerate(parts) if isinstance(each, Factor))

    def of_arrays(self) -> Step:
        single = [self._leaf(at) for at in sorted(self._arrays)]
        starts = [single]
        for numbers in sorted(dict.fromkeys(self._orders.made.values()), key=len, reverse=True):
            members = frozenset(at for at, each in enumerate(self._numbers) if each in numbers)
            is_wanted = len(members) > 1 and len(starts) <= _STARTS
            if is_wanted and (known := self._step(members, 0)).key in self._orders.made:
                starts.append([known, *(s for s in single if s.members.isdisjoint(members))])
        return min(map(self._contracted, starts), key=lambda step: step.seconds)

    def with_links(self) -> Step | None:
        @functools.cache
        def best(members: frozenset[int]) -> Step | None:
            if len(members) == 1:
                return self._leaf(*members)
            first, found = min(members & self._arrays), []
            others = sorted(members - {first})
            for count in range(1, len(members)):
                for rest in map(frozenset, itertools.combinations(others, count)):
                    if not (left := best(members - rest)):
                        continue
                    if rest.isdisjoint(self._arrays):
                        found.append(self._linked(left, rest))
                    elif right := best(rest):
                        found.append(self._product(left, right))
            return min(filter(None, found), key=lambda step: step.seconds, default=None)

        count = len(self._parts)
        return best(frozenset(range(count))) if count <= _MOST_WITH_LINKS else None

    def _contracted(self, steps: Sequence[Step]) -> Step:
        pending, labels = list(steps), merged(*(each.labels for each in steps))
        letters = lambda own: "".join(
            opt_einsum.get_symbol(labels.index(x)) for x in own if x in labels
        )
        path: Sequence[Sequence[int]] = [(0, 1)] * (len(steps) - 1)
        if len(steps) > 2:
            formula = f"{','.join(letters(each.labels) for each in steps)}->{letters(self._result)}"
            shapes = (tuple(label.size for label in each.labels) for each in steps)
            way = "optimal" if len(steps) <= 4 else "dp"
            path = opt_einsum.contract_path(formula, *shapes, shapes=True, optimize=way)[0]
        for places in path:
            taken = [pending.pop(at) for at in sorted(places, reverse=True)]
            pending.append(functools.reduce(self._product, reversed(taken)))  # type: ignore[arg-type]
        return pending[0]

    def _leaf(self, at: int) -> Step:
        factor = self._parts[at]
        assert isinstance(factor, Factor)
        return Step(frozenset([at]), factor.labels, None, factor=factor)

    def _product(self, left: Step, right: Step) -> Step | None:
        if right.masked is not None:
            left, right = right, left
        if right.masked is not None:
            return None
        members = left.members | right.members
        kept = self._kept(members)
        sides = [
            [x for x in own.labels if x in kept or x in other.labels or x in (own.masked or ())]
            for own, other in ((left, right), (right, left))
        ]
        elements = volume(left.labels) + volume(right.labels) + volume(kept)
        masked = None
        if left.masked is not None:
            widened = right.labels if spreads(left.masked, right.labels, kept) else kept
            elements += 2 * volume(merged(left.masked, widened))
            masked = tuple(x for x in kept if x in left.masked)
        seconds = self._orders.price(2 * volume(merged(*sides)), elements)
        return self._step(members, seconds, (left, right), (), masked)

    def _linked(self, step: Step, places: frozenset[int]) -> Step | None:
        links = tuple(each for at in sorted(places) if isinstance(each := self._parts[at], Link))
        rows, targets = (merged(*own) for own in zip(*((x.rows, x.targets) for x in links)))
        kept, masked = self._kept(step.members | places), None
        if {*targets}.isdisjoint(step.labels):
            masked = tuple(x for x in kept if x in rows or x in targets)
        elif not {*targets} <= {*step.labels} - {*kept}:
            return None
        if step.masked is not None or max(volume(rows), volume(masked or ())) >= 2**31:
            return None
        moved = volume(x for x in merged(rows, step.labels) if x not in targets)
        seconds = self._orders.price(0, INDEXING * moved + volume(kept))
        return self._step(step.members | places, seconds, (step,), links, masked)

    def _kept(self, members: frozenset[int]) -> Labels:
        """The labels that the result or another part has, in the order of the key."""
        others = (each.labels for at, each in enumerate(self._parts) if at not in members)
        wanted = {*self._result, *itertools.chain(*others)}
        return tuple(each for each in self._labels(members) if each in wanted)

    def _in_order(self, members: frozenset[int]) -> list[int]:
        return sorted(members, key=lambda at: (self._numbers[at], at))

    def _labels(self, members: frozenset[int]) -> Labels:
        return merged(*(self._parts[at].labels for at in self._in_order(members)))

    def _step(
        self,
        members: frozenset[int],
        seconds: float,
        parts: tuple[Step, ...] = (),
        links: tuple[Link, ...] = (),
        masked: Labels | None = None,
    ) -> Step:
        places = {label: at for at, label in enumerate(self._labels(members))}
        named = lambda labels: tuple((places[each], each.size) for each in labels)

        def described(at: int) -> Hashable:
            part = self._parts[at]
            how = part.divides if isinstance(part, Factor) else (part.lookups, part.outside)
            return self._numbers[at], named(part.labels), how

        kept, own = self._kept(members), tuple(map(described, self._in_order(members)))
        key = own, named(kept), masked and named(masked), self._precision
        if key in self._orders.made:
            return Step(members, kept, key, masked=masked)
        seconds += sum(each.seconds for each in parts)
        return Step(members, kept, key, seconds, None, parts, links, masked)
