"""All that a jaxpr makes of one product's scores, as polynomials, up to the next products."""

import heapq
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.attention.algebra import Polynomial, number, symbol
from jaxfuse.analysis.attention.views import Identities, Labels, View, moved_axes, origin
from jaxfuse.analysis.numbers import is_exact_cast
from jaxfuse.analysis.zeros import uniform_value
from jaxfuse.ir import Graph, primitives

ONE = number(1)
EXPONENTIALS = symbol(("exp",))
# Larger polynomials are no softmax's.
_MOST_TERMS = 64


class Step(NamedTuple):
    """One thing that is done to the scores before the softmax, in `dtype`.

    Attributes:
        operand: The factor, the divisor, the term or the predicate.
        fill: What a `where` puts in the place of a score.
        keeps: The value of the predicate with which it doesn't.
    """

    kind: Literal["mul", "div", "add", "sub", "tanh", "where", "cast"]
    dtype: Any
    operand: View | None = None
    fill: View | None = None
    keeps: bool = True


class Value(NamedTuple):
    """If the scores lead to it step by step, `slope` is its derivative by them."""

    labels: Labels
    formula: Polynomial
    steps: tuple[Step, ...] | None = None
    slope: Polynomial = ONE


class NotAttention(Exception):
    def __init__(self, reason: str, eqn: JaxprEqn) -> None:
        super().__init__(reason)
        self.eqn = eqn


class Scores:
    """Follows the product at `first`, and stops at what it can't read.

    Attributes:
        key: The axis of the softmax.
        logits: What the softmax is taken of.
        products: The positions of those that read one of the `values`.
        outside: For each symbol of a value from elsewhere, that value.
        obstacle: The first equation that reads one of the values, and is of no known kind.
    """

    def __init__(self, graph: Graph, identities: Identities, first: int) -> None:
        self._graph, self._identities = graph, identities
        [scores] = graph.eqns[first].outvars
        self.shape = scores.aval.shape
        own = View.beside(scores, tuple(range(len(self.shape)))).labels
        self.values = {scores: Value(own, symbol(("scores",)), ())}
        self.key: int | None = None
        self.logits: Value | None = None
        self.members, self.products = [first], list[int]()
        self.outside: dict[Hashable, View] = {}
        self.obstacle: JaxprEqn | None = None
        self._maxima: dict[Polynomial, Value] = {}
        pending, queued = sorted(graph.consumers(scores)), set(graph.consumers(scores))
        while pending:
            eqn = graph.eqns[index := heapq.heappop(pending)]
            if eqn.primitive.name == "dot_general":
                self.products.append(index)
            elif _jax.is_plain(eqn) and len(eqn.outvars) == 1 and (value := self._read(eqn)):
                self.values[eqn.outvars[0]] = value
                self.members.append(index)
                for reader in set(graph.consumers(eqn.outvars[0])) - queued:
                    queued.add(reader)
                    heapq.heappush(pending, reader)
            else:
                self.obstacle = self.obstacle or eqn

    def own(self, atom: Atom) -> Value | None:
        return self.values.get(atom) if isinstance(atom, Var) else None

    def summed(self, formula: Polynomial) -> Polynomial:
        """Over the keys."""

        def varies(name: Any) -> bool:
            return (
                self.key in self.outside[name].labels if name in self.outside else name[0] != "sum"
            )

        return formula.summed(varies)

    def _read(self, eqn: JaxprEqn) -> Value | None:
        name, first = eqn.primitive.name, self.own(eqn.invars[0])
        if first and (axes := moved_axes(eqn)) is not None:
            if (
                name == "convert_element_type"
                and first.steps is not None
                and not is_exact_cast(eqn)
            ):
                # It may overflow, as a mask's value does in float16.
                first = first._replace(
                    steps=(*first.steps, Step("cast", eqn.outvars[0].aval.dtype))
                )
            return first._replace(
                labels=tuple(None if at is None else first.labels[at] for at in axes)
            )
        if first and name in ("reduce_max", "reduce_sum"):
            return self._reduced(eqn, first)
        if name not in primitives.ELEMENTWISE or (labels := self._labels(eqn)) is None:
            return None
        views = [View.beside(atom, labels) for atom in eqn.invars]
        operands = [
            self.own(view.atom) or Value(view.labels, self._formula(view)) for view in views
        ]
        formula = self._apply(eqn, operands)
        if formula is None or len(formula.terms) > _MOST_TERMS:
            return None
        return self._stepped(eqn, Value(labels, formula), operands, views)

    def _labels(self, eqn: JaxprEqn) -> Labels | None:
        """A row's value that was broadcast has lost the name of the keys' axis, which is the one left."""
        known = [value.labels for value in map(self.own, eqn.invars) if value and value.labels]
        shape, found = eqn.outvars[0].aval.shape, [set(each) - {None} for each in zip(*known)]
        if len(found) != len(shape) or any(len(each) > 1 for each in found):
            return None
        labels = [next(iter(each), self.key) if n > 1 else None for each, n in zip(found, shape)]
        named = [(label, n) for label, n in zip(labels, shape) if n > 1]
        fits = all(label is not None and self.shape[label] == n for label, n in named)
        return tuple(labels) if fits and len(dict(named)) == len(named) else None

    def _formula(self, view: View) -> Polynomial:
        value = uniform_value(self._graph, view.atom)
        if value is not None and value.dtype.kind != "c" and math.isfinite(value):
            return number(float(value))
        name = "outside", *self._identities.of(view)
        self.outside.setdefault(name, origin(self._graph, view))
        return symbol(name)

    def _reduced(self, eqn: JaxprEqn, value: Value) -> Value | None:
        shape, axes = eqn.invars[0].aval.shape, eqn.params["axes"]
        labels = tuple(label for at, label in enumerate(value.labels) if at not in axes)
        if not (gone := [value.labels[at] for at in axes if shape[at] > 1]):
            return value._replace(labels=labels, steps=None)
        if eqn.primitive.name == "reduce_sum":
            is_over_keys = self.key is not None and gone == [self.key]
            return Value(labels, self.summed(value.formula)) if is_over_keys else None
        if value.steps is None or len(gone) > 1 or self.key is not None:
            return None
        self.key, maximum = gone[0], symbol(("max",))
        self._maxima[value.formula - maximum] = value
        return Value(labels, maximum)

    def _apply(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Polynomial | None:
        x, *others = formulas = [each.formula for each in operands]
        match eqn.primitive.name:
            case "add" | "add_any":
                return x + others[0]
            case "sub":
                return x - others[0]
            case "mul":
                return x * others[0]
            case "div":
                return x * others[0] ** -1
            case "neg":
                return number(0) - x
            case "integer_pow" | "square":
                return x ** eqn.params.get("y", 2)
            case "one_minus_square":
                return ONE - x * x
            case "tanh":
                return symbol(("tanh", x))
            case "select_n" if eqn.invars[0].aval.dtype == bool and len(others) == 2:
                return (ONE - x) * others[0] + x * others[1]
            case "max" if symbol(("max",)) in formulas:  # It starts from the least number.
                is_start = any(uniform_value(self._graph, each) == -math.inf for each in eqn.invars)
                return symbol(("max",)) if is_start else None
            case "exp" if x in self._maxima:
                self.logits = self._maxima[x]
                return EXPONENTIALS
        return None

    def _stepped(
        self, eqn: JaxprEqn, value: Value, operands: Sequence[Value], views: Sequence[View]
    ) -> Value:
        inside = [at for at, atom in enumerate(eqn.invars) if self.own(atom)]
        before, dtype, name = operands[inside[0]], eqn.outvars[0].aval.dtype, eqn.primitive.name
        if len(inside) > 1 or before.steps is None:
            return value
        [at] = inside
        if name == "tanh":
            step, slope = Step(name, dtype), ONE - value.formula**2
        elif name == "select_n" and at:
            step = Step("where", dtype, views[0], views[3 - at], keeps=at == 2)
            slope = operands[0].formula if step.keeps else ONE - operands[0].formula
        elif name in ("add", "mul") or (name in ("sub", "div") and not at):
            step, power = Step(name, dtype, views[1 - at]), {"mul": 1, "div": -1}.get(name)
            slope = operands[1 - at].formula ** power if power else ONE
        else:
            return value
        return value._replace(steps=(*before.steps, step), slope=before.slope * slope)
