"""A value as a sum of terms, each a product of arrays whose axes have labels, as in `einsum`.

y = x @ (w + a @ b)      ->      x[r,i] w[i,o]  +  x[r,i] a[i,k] b[k,o]
y = h[send] @ w          ->      link(send)[e,n] h[n,i] w[i,o]
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jaxfuse._jax import Atom
from jaxfuse.analysis.numbers import is_exact_cast
from jaxfuse.analysis.picks import Indexed, Lookup, indexed
from jaxfuse.ir import Graph, is_inexact

_MOST_TERMS, _MOST_FACTORS, _DEEPEST = 4, 16, 100


class NoTerms(Exception):
    """The value can't be written so, or only at a loss of digits."""


@dataclasses.dataclass(eq=False)
class Label:
    """An axis, or a part of one. A reshape may split it further while terms are being found."""

    size: int
    parts: tuple["Label", ...] = ()


Labels = tuple[Label, ...]
# The labels of each axis of a value, the major one first.
Axes = Sequence[Labels]


class Factor(NamedTuple):
    atom: Atom
    labels: Labels
    divides: bool = False


class Link(NamedTuple):
    """A gather or a scatter, as an array that is 1 where the indices of a row name its `targets`.

    Attributes:
        outside: What stands for an index that is out of range: 0, NaN, or with `None` the nearest.
    """

    lookups: tuple[Lookup, ...]
    rows: Labels
    targets: Labels
    outside: str | None

    @property
    def labels(self) -> Labels:
        return *self.rows, *self.targets


@dataclasses.dataclass(frozen=True)
class Term:
    """The sum of a product over the `summed` labels.

    Attributes:
        products: The matrix products that it was written with.
        summands: If it comes of a sum, the factors that it has from there.
    """

    factors: tuple[Factor, ...] = ()
    links: tuple[Link, ...] = ()
    summed: Labels = ()
    sign: int = 1
    products: tuple[JaxprEqn, ...] = ()
    summands: tuple[Factor, ...] = ()

    def times(self, other: "Term") -> "Term":
        # The square of a difference, and its gradient, would be a difference of large squares.
        for first, second in (self, other), (other, self):
            own = {id(each.atom) for each in first.summands if each.labels}
            if own and (second.summands or any(id(f.atom) in own for f in second.factors)):
                raise NoTerms
        if len(self.factors) + len(other.factors) > _MOST_FACTORS:
            raise NoTerms
        parts = zip(vars(self).values(), vars(other).values())
        return Term(*(a * b if isinstance(a, int) else a + b for a, b in parts))


def volume(labels: Iterable[Label]) -> int:
    return math.prod(each.size for each in labels)


def terms_of(graph: Graph, sink: JaxprEqn, hidden: Collection[int]) -> tuple[list[Term], Labels]:
    """With the labels of the result. The equations in `hidden` are looked through."""
    axes = _fresh(sink.outvars[0].aval.shape)
    terms = _Expansion(graph, hidden).of_equation(sink, axes, _DEEPEST)

    def finished(term: Term) -> Term:
        factors = tuple(each._replace(labels=_finest(each.labels)) for each in term.factors)
        links = tuple(each._replace(rows=_finest(each.rows)) for each in term.links)
        return dataclasses.replace(term, factors=factors, links=links, summed=_finest(term.summed))

    return list(map(finished, terms)), _finest(_flat(axes))


@dataclasses.dataclass(frozen=True)
class _Expansion:
    graph: Graph
    hidden: Collection[int]

    def of(self, atom: Atom, axes: Axes, depth: int) -> list[Term]:
        if not depth:
            raise NoTerms
        eqn = self.graph.maker(atom)
        if eqn and (self.graph.producer[atom] in self.hidden or _is_view(eqn)):
            return self.of_equation(eqn, axes, depth - 1)
        return [Term((Factor(atom, _flat(axes)),))]

    def of_equation(self, eqn: JaxprEqn, axes: Axes, depth: int) -> list[Term]:
        name, shape = eqn.primitive.name, eqn.invars[0].aval.shape

        def of(at: int, own: Axes | None = None) -> list[Term]:
            return self.of(
                eqn.invars[at], _aligned(eqn.invars[at], axes) if own is None else own, depth
            )

        if name in ("add", "add_any", "sub"):
            return _sum(of(0), _times(of(1), [Term(sign=-1)]) if name == "sub" else of(1))
        if name == "neg":
            return _times(of(0), [Term(sign=-1)])
        if name == "mul":
            return _times(of(0), of(1))
        if name == "div":
            [divisor] = _Expansion(self.graph, ()).of(
                eqn.invars[1], _aligned(eqn.invars[1], axes), depth
            )
            return _times(of(0), [Term((divisor.factors[0]._replace(divides=True),))])
        if name == "dot_general":
            left, right, summed = _of_product(eqn, axes)
            return _times(_times(of(0, left), of(1, right)), [Term(summed=summed, products=(eqn,))])
        if name == "reduce_sum":
            own, kept = _fresh(shape), iter(axes)
            own = [each if at in eqn.params["axes"] else next(kept) for at, each in enumerate(own)]
            return _times(of(0, own), [Term(summed=_flat(own[at] for at in eqn.params["axes"]))])
        if name == "transpose":
            return of(0, [axes[at] for at in np.argsort(eqn.params["permutation"])])
        if name == "broadcast_in_dim":
            placed = zip(eqn.params["broadcast_dimensions"], shape)
            return of(0, [axes[at] if length > 1 else () for at, length in placed])
        if name in ("reshape", "squeeze"):
            return of(0, _regrouped(_flat(axes), shape))
        if view := indexed(eqn):
            return (
                _gathered(eqn, view, axes)
                if name == "gather"
                else self._scattered(eqn, view, axes, depth)
            )
        return of(0)

    def _scattered(self, eqn: JaxprEqn, view: Indexed, axes: Axes, depth: int) -> list[Term]:
        """Without what it adds to."""
        fresh = _fresh(view.rows)
        rows = [
            axes[view.batches[at]] if at in view.batches else own for at, own in enumerate(fresh)
        ]
        windows = {
            at: () if axis in view.targets else axes[axis] for at, axis in view.windows.items()
        }
        remaining = iter(rows)
        own = [
            windows[at] if at in windows else next(remaining)
            for at in range(eqn.invars[2].aval.ndim)
        ]
        targets = _flat(axes[axis] for axis in view.targets)
        link = Link(
            tuple(view.lookups), _flat(rows), targets, "0" if view.outside == "drop" else None
        )
        summed = _flat(each for at, each in enumerate(rows) if at not in view.batches)
        return _times(self.of(eqn.invars[2], own, depth), [Term(links=(link,), summed=summed)])


def filling(eqn: JaxprEqn) -> str | None:
    """What a gather yields for an index that is out of range, if that is linear."""
    value = eqn.params["fill_value"]
    return "nan" if value != value else "0" if value == 0 else None


def _gathered(eqn: JaxprEqn, view: Indexed, axes: Axes) -> list[Term]:
    rows = [each for at, each in enumerate(axes) if at not in view.windows]
    own = _fresh(view.operand.aval.shape)
    shared = {axis: axes[at] for at, axis in view.windows.items() if axis not in view.targets}
    shared |= {axis: rows[at] for at, axis in view.batches.items()}
    targets = _flat(own[axis] for axis in view.targets)
    table = Factor(view.operand, _flat(shared.get(axis, each) for axis, each in enumerate(own)))
    outside = filling(eqn) if view.outside == "fill" else None
    return [Term((table,), (Link(tuple(view.lookups), _flat(rows), targets, outside),), targets)]


def _of_product(eqn: JaxprEqn, axes: Axes) -> tuple[Axes, Axes, Labels]:
    contracted, batch = eqn.params["dimension_numbers"]
    summed = _fresh([eqn.invars[0].aval.shape[at] for at in contracted[0]])
    free, sides = iter(axes[len(batch[0]) :]), []
    for side, atom in enumerate(eqn.invars):
        known = dict(zip(contracted[side], summed)) | dict(zip(batch[side], axes))
        sides.append([known[at] if at in known else next(free) for at in range(atom.aval.ndim)])
    return sides[0], sides[1], _flat(summed)


def _sum(first: list[Term], second: list[Term]) -> list[Term]:
    """Two plain arrays may cancel exactly, and their products wouldn't."""
    terms = [*first, *second]
    arrays = ([factor for factor in each.factors if factor.labels] for each in terms)
    if len(terms) > _MOST_TERMS or sum(len(each) == 1 for each in arrays) > 1:
        raise NoTerms
    summands = tuple(factor for each in terms for factor in each.factors)
    return [dataclasses.replace(each, summands=summands) for each in terms]


def _times(first: list[Term], second: list[Term]) -> list[Term]:
    return [left.times(right) for left in first for right in second]


def _is_view(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return (
            is_inexact(eqn.invars[0])
            and eqn.invars[0].aval.dtype.kind != "c"
            and is_exact_cast(eqn)
        )
    return eqn.primitive.name in ("broadcast_in_dim", "squeeze", "transpose")


def _fresh(shape: Iterable[int]) -> list[Labels]:
    return [(Label(length),) if length > 1 else () for length in shape]


def _flat(axes: Iterable[Labels]) -> Labels:
    return tuple(label for each in axes for label in each)


def _finest(labels: Labels) -> Labels:
    return _flat(_finest(each.parts) if each.parts else (each,) for each in labels)


def _aligned(atom: Atom, axes: Axes) -> Axes:
    """Of an operand of elementwise work."""
    return [each if length > 1 else () for each, length in zip(axes, atom.aval.shape)]


def _regrouped(labels: Labels, shape: Sequence[int]) -> Axes:
    pending = list(reversed(_finest(labels)))

    def axis(length: int) -> Iterator[Any]:
        while length > 1:
            if (label := pending.pop()).size > length and label.size % length == 0:
                label.parts = Label(length), Label(label.size // length)
                pending.extend(reversed(label.parts))
            elif length % label.size:
                raise NoTerms
            else:
                length //= label.size
                yield label

    return [tuple(axis(length)) for length in shape]
