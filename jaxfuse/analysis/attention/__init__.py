"""Finding attention by data flow: two products with a softmax between them, and their gradient.

All that comes of the scores is written as a polynomial. A product that reads the probabilities gives
the output or the values' gradient. Any other must read just what calculus says the scores' gradient is.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.attention.algebra import Polynomial, symbol
from jaxfuse.analysis.attention.scores import EXPONENTIALS, NotAttention, Scores, Step, Value
from jaxfuse.analysis.attention.views import (
    FEATURE,
    Identities,
    Labels,
    View,
    is_usual_float,
    moved_axes,
)
from jaxfuse.analysis.numbers import wider
from jaxfuse.ir import Graph, is_inexact, primitives, rule_for, size

# The scores lie within so many equations of their maximum.
_FARTHEST = 24
# A result is rounded within so many equations, if at all.
_SOONEST = 8
_NO_GRADIENT = "what follows the softmax can't be proved to be its gradient"


@dataclasses.dataclass(frozen=True)
class Attention:
    """Its axes go by their position in the scores.

    Attributes:
        first: The position of the scores' product.
        shared: The axes that queries and keys both have: the batch and the heads.
        groups: Those that only the queries have, beside their position.
        inputs: The "q", "k" and "v", and with a backward pass "out", the output's cotangent.
        results: By the same names, the products that give the output, and the inputs' gradients.
        weighing: The first product that reads the values.
        widest: The widest type of the scores and of all that comes of them.
    """

    graph: Graph
    first: int
    shape: tuple[int, ...]
    shared: tuple[int, ...]
    groups: tuple[int, ...]
    query: int
    key: int
    steps: tuple[Step, ...]
    inputs: Mapping[str, View]
    results: Mapping[str, View]
    weighing: JaxprEqn
    widest: Any

    @property
    def eqn(self) -> JaxprEqn:
        return self.graph.eqns[self.first]

    @property
    def lengths(self) -> tuple[int, int]:
        return self.shape[self.query], self.shape[self.key]

    def order(self, name: str) -> Labels:
        """The usual order of the axes of an input or a result, or else of what lies like the scores."""
        last = {"q": self.query, "out": self.query, "k": self.key, "v": self.key}.get(name)
        return (
            *self.shared,
            *self.groups,
            *((self.query, self.key) if last is None else (last, FEATURE)),
        )


def is_rounded(graph: Graph, atom: Atom, dtype: Any, depth: int = _SOONEST) -> bool:
    """Whether the step keeps no more bits of a value than this type holds."""
    if not is_inexact(atom) or not isinstance(atom, Var):
        return False
    if wider(atom.aval.dtype, dtype) == dtype:
        return True
    passes = lambda eqn: (
        rule_for(eqn).linear or eqn.primitive.name in ("mul", "div") or moved_axes(eqn)
    )
    readers = [graph.eqns[index] for index in graph.consumers(atom)]
    if not depth or atom in graph.returned or not all(map(passes, readers)):
        return False
    return all(is_rounded(graph, var, dtype, depth - 1) for eqn in readers for var in eqn.outvars)


def score_products(graph: Graph, matters: Callable[[Sequence[int]], bool]) -> Iterator[int]:
    """The products of whose result, after elementwise work, a maximum is taken."""
    for eqn in (each for each in graph.eqns if each.primitive.name == "reduce_max"):
        front, elements = [eqn.invars[0]], size(eqn.invars[0])
        for _ in range(_FARTHEST if matters(eqn.invars[0].aval.shape) else 0):
            makers = [
                i for i in graph.producers(front) if size(graph.eqns[i].outvars[0]) == elements
            ]
            if found := [i for i in makers if graph.eqns[i].primitive.name == "dot_general"]:
                yield found[0]
                break
            front = [
                atom for i in makers if _is_light(graph.eqns[i]) for atom in graph.eqns[i].invars
            ]


def _is_light(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in primitives.ELEMENTWISE or moved_axes(eqn) is not None


def attentions(
    graph: Graph, aliases: Mapping[Var, Var], matters: Callable[[Sequence[int]], bool]
) -> Iterator[Attention | NotAttention]:
    """Also why not, for a softmax between two products of the forward pass."""
    identities, claimed = Identities(graph, aliases), set[int]()
    for first in dict.fromkeys(score_products(graph, matters)):
        scores = Scores(graph, identities, first)
        if not scores.logits:
            continue
        try:
            found = _Reader(graph, identities, scores, first).attention()
            if not claimed.isdisjoint(scores.products):
                raise NotAttention("it shares a product with another attention", found.eqn)
            claimed.update(scores.products)
            yield found
        except NotAttention as reason:
            if _leads_to_a_product(graph, scores):
                yield reason


def _leads_to_a_product(graph: Graph, scores: Scores) -> bool:
    """As the probabilities of attention do in the forward pass, and those of a loss don't."""
    later = (graph.eqns[index] for index in scores.products)
    forward = (eqn for eqn in later if not _jax.is_backward(eqn))
    return any(eqn.outvars[0].aval.ndim == len(scores.shape) for eqn in forward)


class _Reader:
    def __init__(self, graph: Graph, identities: Identities, scores: Scores, first: int) -> None:
        self._graph, self._identities, self._scores, self._first = graph, identities, scores, first
        self._inputs: dict[str, View] = {}
        self._results: dict[str, View] = {}
        self._readers: dict[str, JaxprEqn] = {}
        eqn = graph.eqns[first]
        sides = _factors(eqn, scores.values[eqn.outvars[0]].labels)
        keys, queries = sides if scores.key in sides[0].labels else sides[::-1]
        named = lambda view: [label for label in view.labels if label not in (None, FEATURE)]
        self._shared = [label for label in named(queries) if label in named(keys)]
        self._rows = [label for label in named(queries) if label not in self._shared]
        if scores.key in self._shared or not self._rows or not _jax.is_plain(eqn):
            raise NotAttention("the softmax isn't over the keys of several queries", eqn)
        self._take("q", queries, eqn)
        self._take("k", keys, eqn)

    def attention(self) -> Attention:
        graph, scores = self._graph, self._scores
        if scores.obstacle:
            read = f"{scores.obstacle.primitive.name} reads the scores, the probabilities or their gradient"
            raise NotAttention(read, scores.obstacle)
        if not graph.returned.isdisjoint(scores.values):
            raise NotAttention(
                "the scores or the probabilities are returned", graph.eqns[self._first]
            )
        for index in scores.products:
            self._classify(graph.eqns[index])
        if "v" not in self._inputs:
            raise NotAttention("no values are weighed", graph.eqns[self._first])
        self._check_gradients()
        query = max(self._rows, key=lambda label: scores.shape[label])
        assert scores.key is not None and scores.logits and scores.logits.steps is not None
        axes = (
            (*self._shared,),
            tuple(each for each in self._rows if each != query),
            query,
            scores.key,
        )
        return Attention(
            graph,
            self._first,
            scores.shape,
            *axes,
            scores.logits.steps,
            self._inputs,
            self._results,
            self._readers["v"],
            functools.reduce(wider, (var.aval.dtype for var in scores.values)),
        )

    def _check_gradients(self) -> None:
        """A product that only looks like one needn't fit what a backward pass takes and gives."""
        graph, inputs = self._graph, self._inputs
        made = {name: view.atom for name, view in self._results.items() if name != "out"}
        if not made:
            return
        awaited = graph.ancestors(graph.producers([inputs["v"].atom, inputs["out"].atom]))
        if (
            inputs["v"].features != inputs["out"].features
            or not awaited.isdisjoint(graph.producers(made.values()))
            or not all(
                is_rounded(graph, x, inputs[name].atom.aval.dtype) for name, x in made.items()
            )
        ):
            raise NotAttention(_NO_GRADIENT, self._readers["out"])

    def _classify(self, eqn: JaxprEqn) -> None:
        scores = self._scores
        first, second = map(scores.own, eqn.invars)
        if (first and second) or not (value := first or second) or not _jax.is_plain(eqn):
            raise NotAttention(_NO_GRADIENT, eqn)
        other, result = _through_product(eqn, 0 if first else 1, value.labels)
        is_over_keys = scores.key not in result.labels
        probabilities = EXPONENTIALS * scores.summed(EXPONENTIALS) ** -1
        if {*value.labels} - {None} != {*self._shared, *self._rows, scores.key}:
            raise NotAttention(_NO_GRADIENT, eqn)
        if value.formula == probabilities:
            read, made = ("v", "out") if is_over_keys else ("out", "v")
        elif self._is_gradient(value, probabilities):
            read, made = ("k", "q") if is_over_keys else ("q", "k")
        else:
            changed = "the probabilities are changed before they weigh the values, as by dropout"
            raise NotAttention(_NO_GRADIENT if self._results else changed, eqn)
        self._take(read, other, eqn)
        if made in self._results or not self._has_axes_of(made, result):
            raise NotAttention("the probabilities weigh more than one array of values", eqn)
        self._results[made] = result

    def _is_gradient(self, value: Value, probabilities: Polynomial) -> bool:
        """`p * (g - sum(p * g))` and the slope of the logits, where `g` is `out @ v.T`."""
        scores = self._scores
        assert scores.logits
        for name, view in scores.outside.items():
            eqn = self._graph.maker(view.atom)
            if not eqn or eqn.primitive.name != "dot_general" or name not in value.formula.symbols:
                continue
            weighed = probabilities * symbol(name)
            if (
                value.formula
                == (weighed - probabilities * scores.summed(weighed)) * scores.logits.slope
            ):
                for factor in _factors(eqn, view.labels):
                    self._take("v" if scores.key in factor.labels else "out", factor, eqn)
                return True
        return False

    def _has_axes_of(self, name: str, view: View) -> bool:
        own = self._rows if name in ("q", "out") else [self._scores.key]
        found = [label for label, n in zip(view.labels, view.atom.aval.shape) if n > 1]
        return len(found) == len({*found}) and {*found} == {*self._shared, *own, FEATURE}

    def _take(self, name: str, view: View, eqn: JaxprEqn) -> None:
        first = self._inputs.setdefault(name, view)
        self._readers.setdefault(name, eqn)
        is_usual = all(map(is_usual_float, (view.atom, *eqn.outvars))) and size(view.atom)
        if not is_usual or not self._has_axes_of(name, view):
            raise NotAttention("a factor has other axes or another type than attention's", eqn)
        if first is not view and self._identities.of(first) != self._identities.of(view):
            raise NotAttention(_NO_GRADIENT, eqn)


def _result_axes(eqn: JaxprEqn) -> list[list[tuple[int, int]]]:
    """For each axis of a product, the side and the axis of each factor that has it."""
    contracted, batch = eqn.params["dimension_numbers"]
    axes = [[(0, int(left)), (1, int(right))] for left, right in zip(*batch)]
    for side, atom in enumerate(eqn.invars):
        axes += [
            [(side, at)]
            for at in range(atom.aval.ndim)
            if at not in (*contracted[side], *batch[side])
        ]
    return axes


def _factors(eqn: JaxprEqn, labels: Labels) -> list[View]:
    """Of a product whose result has these labels. It sums over the features."""
    known = {place: label for places, label in zip(_result_axes(eqn), labels) for place in places}
    return [
        View.beside(atom, tuple(known.get((side, at), FEATURE) for at in range(atom.aval.ndim)))
        for side, atom in enumerate(eqn.invars)
    ]


def _through_product(eqn: JaxprEqn, side: int, labels: Labels) -> tuple[View, View]:
    """The other factor and the result. What only the other has are the features."""
    pairs = (zip(each[side], each[1 - side]) for each in eqn.params["dimension_numbers"])
    known = {int(other): labels[own] for pair in pairs for own, other in pair}
    other = eqn.invars[1 - side]
    own = (dict(places).get(side) for places in _result_axes(eqn))
    return (
        View.beside(other, tuple(known.get(at, FEATURE) for at in range(other.aval.ndim))),
        View.beside(eqn.outvars[0], tuple(FEATURE if at is None else labels[at] for at in own)),
    )
