"""Which keys a query sees: a band around the diagonal, and whatever else the mask says at run time."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.attention import Attention
from jaxfuse.analysis.attention.scores import NotAttention, Step
from jaxfuse.analysis.attention.views import View, origin
from jaxfuse.analysis.zeros import uniform_value
from jaxfuse.ir import primitives, rule_for

# A logit that is lowered by this much has a probability of exactly zero, unless scores reach 4e8.
HIDING = -0.99e9
_DEEPEST = 24
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne")},
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "max": np.maximum},
    **{"min": np.minimum, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power},
    **{"select_n": lambda which, *cases: cases[int(which)], "convert_element_type": lambda x: x},
    "div": np.divide,
}


class Band(NamedTuple):
    """A query sees the keys that lie from `least` to `most` positions before it."""

    least: float = -math.inf
    most: float = math.inf


class Choice(NamedTuple):
    """A value that is `yes` in the band where all `factors` have the value beside them, and else `no`."""

    band: Band = Band()
    factors: tuple[tuple[View, bool], ...] = ()
    yes: Any = np.True_
    no: Any = np.False_

    def flipped(self) -> "Choice | None":
        least, most = self.band
        if self.band == Band() and len(self.factors) == 1:
            [(view, wanted)] = self.factors
            return Choice(self.band, ((view, not wanted),), self.no, self.yes)
        if self.factors or (least > -math.inf) == (most < math.inf):
            return None
        return Choice(
            Band(most=least - 1) if most == math.inf else Band(most + 1), (), self.no, self.yes
        )

    def __and__(self, other: "Choice") -> "Choice":
        least, most = zip(self.band, other.band)
        return Choice(Band(max(least), min(most)), (*self.factors, *other.factors))


class Affine(NamedTuple):
    """`number`, plus so many times the query's position and the key's."""

    number: Any
    query: int = 0
    key: int = 0


@dataclasses.dataclass(frozen=True)
class Masking:
    """The steps of the logits. Those that hide keys come last.

    Attributes:
        masks: Each step that only hides keys, with where it doesn't, and in `no` what it does elsewhere.
        biases: The other terms.
    """

    scaling: Sequence[Step]
    masks: Sequence[tuple[Step, Choice]]
    biases: Sequence[Step]

    @property
    def seen(self) -> Choice:
        return _all([own for _, own in self.masks])


def _all(choices: Sequence[Choice]) -> Choice:
    return choices[0] & _all(choices[1:]) if choices else Choice()


def masking_of(attention: Attention) -> Masking:
    steps, values = attention.steps, Values(attention)
    start = max(
        (at + 1 for at, step in enumerate(steps) if step.kind in ("mul", "div", "tanh")), default=0
    )
    capped = max((at for at, step in enumerate(steps) if step.kind == "tanh"), default=-1)
    if any(
        s.kind == "where" or (s.kind in ("add", "sub") and at > capped)
        for at, s in enumerate(steps[:start])
    ):
        raise NotAttention("the scores are scaled after they are masked", attention.eqn)
    masks, biases = [], []
    for step in (each for each in steps[start:] if each.kind != "cast"):
        if choice := values.hiding(step):
            masks.append((step, choice))
        elif step.kind == "where":
            raise NotAttention("the mask's value is too mild to hide a key", attention.eqn)
        else:
            biases.append(step)
    return Masking(steps[:start], masks, biases)


class Values:
    """Reads what is made of positions, numbers and bools, without building it."""

    def __init__(self, attention: Attention) -> None:
        self._attention, self._graph = attention, attention.graph
        self._constants = dict(zip(self._graph.jaxpr.jaxpr.constvars, self._graph.jaxpr.consts))

    def number(self, view: View | None) -> float | None:
        found = view and self.of(view)
        return float(found.number) if isinstance(found, Affine) and found[1:] == (0, 0) else None

    def largest(self, atom: Atom, depth: int = _DEEPEST // 2) -> float:
        """A bound on the magnitude of what is made of positions, numbers and bools."""
        if (value := uniform_value(self._graph, atom)) is not None or atom.aval.dtype == bool:
            return 1 if value is None else float(abs(value))
        if not (eqn := self._graph.maker(atom)):
            value = self._constant(atom)
            return (
                math.inf
                if value is None
                else float(np.abs(np.asarray(value, float)).max(initial=0))
            )
        name, bounds = eqn.primitive.name, (self.largest(x, depth - 1) for x in eqn.invars)
        if not depth or atom.aval.dtype.kind == "u":  # It wraps round below zero.
            return math.inf
        if name == "iota":
            return atom.aval.shape[eqn.params["dimension"]]
        if rule_for(eqn).keeps_values or name in (
            "add",
            "sub",
            "neg",
            "abs",
            "min",
            "max",
            "select_n",
        ):
            return sum(bounds)
        if name == "div" and (divisor := uniform_value(self._graph, eqn.invars[1])):
            return next(bounds) / float(abs(divisor))
        if name == "pow" and (base := uniform_value(self._graph, eqn.invars[0])) and base > 0:
            power = abs(math.log(base)) * self.largest(eqn.invars[1], depth - 1)
            return math.exp(power) if power < 100 else math.inf
        return math.prod(bounds) if name == "mul" else math.inf

    def hiding(self, step: Step) -> Choice | None:
        assert step.operand
        found = self.of(step.operand)
        ways = [*filter(None, [found, found.flipped()])] if isinstance(found, Choice) else []
        if step.kind == "where":
            fill = self.number(step.fill)
            if fill is None or not fill <= max(HIDING, float(jnp.finfo(step.dtype).min) / 2):
                return None
            whole = Choice(factors=((step.operand, step.keeps),))
            return next((each for each in ways if each.yes == step.keeps), whole)._replace(no=fill)
        sign = 1 if step.kind == "add" else -1
        hides = (each for each in ways if each.yes == 0 and sign * float(each.no) <= HIDING)
        return next((each._replace(no=sign * float(each.no)) for each in hides), None)

    def of(self, view: View, depth: int = _DEEPEST) -> Affine | Choice | None:
        atom = (view := origin(self._graph, view, casts=False)).atom
        if (value := uniform_value(self._graph, atom)) is not None:
            return Affine(value)
        eqn = self._graph.maker(atom)
        found = self._computed(eqn, view, depth - 1) if eqn and depth else self._given(view)
        return (
            Choice(factors=((view, True),)) if found is None and atom.aval.dtype == bool else found
        )

    def _position(self, atom: Atom, label: int | None) -> Affine | None:
        """Only in a type that holds each exactly, and their differences too."""
        axes = self._attention.query, self._attention.key
        is_exact = (
            atom.aval.dtype in (np.int32, np.int64, np.float32)
            and max(self._attention.shape) < 2**23
        )
        return (
            Affine(0, *(int(label == axis) for axis in axes))
            if is_exact and label in axes
            else None
        )

    def _constant(self, atom: Atom) -> Any:
        """An array that the step closes over."""
        value = self._constants.get(atom) if isinstance(atom, Var) else atom.val
        is_here = getattr(value, "is_fully_addressable", True) and not hasattr(value, "_trace")
        return value if is_here else None

    def _given(self, view: View) -> Affine | Choice | None:
        atom, named = view.atom, [label for label in view.labels if label is not None]
        if (value := self._constant(atom)) is None or len(named) != sum(
            n > 1 for n in atom.aval.shape
        ):
            return None
        if len(named) == 1 and np.array_equal(np.ravel(value), np.arange(np.size(value))):
            return self._position(atom, named[0])
        axes = [self._attention.query, self._attention.key]
        if sorted(named) != sorted(axes):
            return None
        table = np.squeeze(np.asarray(value)) if named == axes else np.squeeze(np.asarray(value)).T
        yes, seen = table[0, 0], table == table[0, 0]
        rows, keys = np.arange(len(table))[:, None], np.arange(table.shape[1])
        least, most = 1 - int(seen[0].sum()), int(seen[:, 0].sum()) - 1
        others = np.unique(table[~seen])
        if len(others) != 1 or not np.array_equal(
            seen, (keys <= rows - least) & (keys >= rows - most)
        ):
            return None
        band = Band(least if not seen[0, -1] else -math.inf, most if not seen[-1, 0] else math.inf)
        return Choice(band, (), yes, others[0])

    def _computed(self, eqn: JaxprEqn, view: View, depth: int) -> Affine | Choice | None:
        name = eqn.primitive.name
        if name == "iota":
            return self._position(view.atom, view.labels[eqn.params["dimension"]])
        if name == "slice" and {*(eqn.params["strides"] or ())} <= {1}:
            return self._sliced(eqn, view, depth)
        if name not in _FUNCTIONS or name not in primitives.ELEMENTWISE:
            return None
        operands: list[Any] = [
            self.of(View.beside(atom, view.labels), depth) for atom in eqn.invars
        ]
        if None in operands or (
            name == "div" and not jnp.issubdtype(view.atom.aval.dtype, jnp.floating)
        ):
            return None
        if any(isinstance(each, Affine) and each[1:] != (0, 0) for each in operands):
            is_plain = all(isinstance(each, Affine) for each in operands)
            found = _on_positions(name, *operands) if is_plain else None
            holds = not isinstance(found, Affine) or self._position(view.atom, self._attention.key)
            return found if holds else None
        return _on_choices(eqn, operands)

    def _sliced(self, eqn: JaxprEqn, view: View, depth: int) -> Affine | Choice | None:
        starts = dict(zip(view.labels, eqn.params["start_indices"]))
        query, key = (starts.get(axis, 0) for axis in (self._attention.query, self._attention.key))
        found = self.of(View(eqn.invars[0], view.labels), depth)
        if isinstance(found, Affine):
            shift = found.query * query + found.key * key  # Adding even zero makes a bool an int.
            return found._replace(number=found.number + shift) if shift else found
        if not found or found.factors:
            return None
        return found._replace(band=Band(*(each - query + key for each in found.band)))


def _on_positions(name: str, first: Affine, *others: Affine) -> Affine | Choice | None:
    second = others[0] if others else Affine(0)
    if not all(
        abs(float(each.number)) < 2**23 and float(each.number).is_integer()
        for each in (first, second)
    ):
        return None
    if name in ("add", "sub"):
        return Affine(*map(_FUNCTIONS[name], map(int, first), map(int, second)))
    if name == "convert_element_type":
        return first
    number, query, key = map(operator.sub, map(int, first), map(int, second))
    if name not in ("ge", "gt", "le", "lt") or (query, key) not in ((1, -1), (-1, 1)):
        return None
    sign = (
        1 if name in ("ge", "gt") else -1
    )  # It holds if `sign * (query * distance + number)` isn't too low.
    bound = (name in ("gt", "lt")) - sign * number
    return Choice(Band(least=bound) if sign * query > 0 else Band(most=-bound))


def _on_choices(eqn: JaxprEqn, operands: Sequence[Affine | Choice]) -> Affine | Choice | None:
    """A choice, if the result is one number wherever any of the operands says no."""

    def result(values: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(_FUNCTIONS[eqn.primitive.name](*values)).astype(
                eqn.outvars[0].aval.dtype
            )[()]

    ways: Iterable[list[Any]] = (
        [each] if isinstance(each, Affine) else [*filter(None, [each, each.flipped()])]
        for each in operands
    )
    for way in itertools.product(*ways):
        levels = (
            [each.number] if isinstance(each, Affine) else [each.yes, each.no] for each in way
        )
        yes, *others = map(result, itertools.product(*levels))
        if all(each == yes for each in others):
            return Affine(yes)
        if all(each == others[0] for each in others):
            return _all([each for each in way if isinstance(each, Choice)])._replace(
                yes=yes, no=others[0]
            )
    return None
