"""Which values hold one known number, how zeros pass through equations, and what is then unread.

Floats don't obey `0 * x == 0`: programs test for NaN that way, and a custom derivative of `x` still
runs. So a zero discards the other factor only if it is *assumed*, which is to say that a predicate
made it. A zero that is there either way discards nothing, and `0 / x` is known only to a caller
for whom `x` is discarded work, and who says that a zero `divides`.
"""

import dataclasses
import enum
import heapq
import operator
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis import purity
from jaxfuse.ir import Form, Graph, bodies, control, is_array, is_inexact, primitives, rule_for


@dataclasses.dataclass(frozen=True)
class Filled:
    """Every element of every result is `value`."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Forwarded:
    """The result is one of the operands."""

    source: Atom


class Zeros(enum.Enum):
    """What an equation makes of zeros."""

    # Zeros, and so does its derivative.
    LINEAR = enum.auto()
    # Zeros, but its slope there may be anything, as that of `sqrt` is infinite.
    KEPT = enum.auto()
    # Zeros, or NaN where the other factor isn't finite, or the divisor is zero or NaN.
    OR_NAN = enum.auto()


Fold = Filled | Forwarded
Constants = Mapping[Var, Any]
_Outcome = tuple[dict[int, Fold], dict[Var, Any]]

_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "mul", "neg", "sub")}
_ARITHMETIC |= {"add_any": np.add, "div": np.divide, "not": np.invert}
# Folded only where no predicate has a say, so that what a zero discards doesn't spread through them.
_OF_CONSTANTS = {name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")}
_OF_CONSTANTS |= {"and": np.bitwise_and, "or": np.bitwise_or, "max": np.maximum, "min": np.minimum}


def zeros_through(eqn: JaxprEqn, zero: Sequence[bool]) -> Zeros | None:
    """Of a primitive whose operands are `zero` as given, and for a collective on every device."""
    rule = rule_for(eqn)
    if rule.bilinear and any(zero[:2]):
        return Zeros.LINEAR if all(zero[:2]) else Zeros.OR_NAN
    if rule.divides and zero[0] and not zero[1]:
        return Zeros.OR_NAN
    if not (rule.keeps_zero(eqn) if rule.keeps_zero else rule.linear):
        return None
    if rule.linear:
        return Zeros.LINEAR if all(zero[rule.linear]) else None
    return Zeros.KEPT if zero[0] else None


def keeps_values(eqn: JaxprEqn) -> bool:
    """A `reshard` does unless it adds up the devices' shares, or makes some."""
    atoms = (*eqn.invars, *eqn.outvars)
    only_moves = eqn.primitive.name == "reshard" and all(_jax.is_plain_value(x.aval) for x in atoms)
    return rule_for(eqn).keeps_values or only_moves


def uniform_value(graph: Graph, atom: Atom) -> Any:
    """The number in every element of a literal that is only moved and cast, or `None`."""
    casts = []
    while (eqn := graph.maker(atom)) and rule_for(eqn).keeps_values and is_array(atom):
        casts.append(atom.aval.dtype)
        atom = eqn.invars[0]
    if not isinstance(atom, Literal) or not is_array(atom) or np.size(atom.val) != 1:
        return None
    value = np.asarray(atom.val).reshape(())
    with np.errstate(all="ignore"):
        for dtype in (atom.aval.dtype, *reversed(casts)):
            value = value if jnp.issubdtype(dtype, jnp.complexfloating) else value.real
            cuts = jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(value.dtype, jnp.inexact)
            if cuts and not jnp.iinfo(dtype).min <= float(value) <= jnp.iinfo(dtype).max:
                return None  # XLA saturates where NumPy wraps.
            value = value.astype(dtype)
    return value[()]


def is_zero(graph: Graph, atom: Atom) -> bool:
    """A norm squares the imaginary part of a real array, which is such a value."""

    def keeps_zero(eqn: JaxprEqn) -> bool:
        is_function = eqn.primitive.name in primitives.ELEMENTWISE and len(eqn.invars) == 1
        return is_function and not rule_for(eqn).rounds and bool(zeros_through(eqn, [True]))

    return bool(uniform_value(graph, graph.origin(atom, keeps_zero)) == 0)


def is_nonzero(graph: Graph, atom: Atom) -> bool:
    """A subnormal number doesn't count: devices may take it for zero."""
    least = jnp.finfo(atom.aval.dtype).tiny if is_inexact(atom) else 1
    return (value := uniform_value(graph, atom)) is not None and bool(abs(value) >= least)


def value_of(atom: Atom, *known: Constants) -> Any:
    """The value that fills `atom`, or `None` if that isn't known."""
    if isinstance(atom, Var):
        return next((constants[atom] for constants in known if atom in constants), None)
    return np.asarray(atom.val, atom.aval.dtype) if is_array(atom) and not atom.aval.shape else None


def known_choice(eqn: JaxprEqn, *known: Constants) -> int | None:
    """The branch that a `cond` takes, or the case that a `select_n` picks."""
    count = len(bodies(eqn)) or len(eqn.invars) - 1
    chosen = value_of(eqn.invars[0], *known)
    return int(chosen) if chosen is not None and 0 <= int(chosen) < count else None


def find_constants(
    jaxpr: ClosedJaxpr, assumed: Constants, given: Constants | None = None, divides: bool = False
) -> dict[Var, Any]:
    """The variables that hold one known value throughout, if the `assumed` and `given` ones do."""
    constants, known = dict(given or {}), dict(assumed)
    for eqn in jaxpr.eqns:
        fold = fold_of(eqn, constants, known, divides)
        # Other devices may not hold the same zeros.
        if isinstance(fold, Filled) and purity.is_pure_and_local(eqn):
            regardless = not known or isinstance(fold_of(eqn, constants, {}), Filled)
            (constants if regardless else known).update(_results(eqn, fold))
    return constants | known


def if_false_and_true(
    graph: Graph, copies: Sequence[Var], constants: Constants, may_fold: Callable[[int], bool]
) -> list[_Outcome]:
    """For each value of some equal bools: the equations that fold, and what becomes known."""
    cases = [dict.fromkeys(copies, np.asarray(each)) for each in (False, True)]
    (_, no), (_, yes) = (_assume(graph, given, constants, may_fold, None) for given in cases)
    # They didn't make a zero that is there either way, as in `flag * (1 - flag)`.
    inert = {var for var, value in no.items() if value == yes.get(var)}
    return [_assume(graph, given, constants, may_fold, inert) for given in cases]


class Unread:
    """The work that loses all its readers if `folds` are made.

    Args:
        may_go: Whether the equation at a position may be left out.
        stays: Whether an equation is wanted even so.

    Attributes:
        dropped: The equations that go.
        stuck: Those that have no reader, but may not go.
        held: Those that lose a reader, and still have one.
    """

    def __init__(
        self,
        graph: Graph,
        folds: Mapping[int, Fold],
        may_go: Callable[[int], bool],
        stays: Callable[[JaxprEqn], bool] = lambda eqn: False,
    ) -> None:
        self._graph, self._folds = graph, folds
        self.dropped, self.stuck, self.held = set[int](), set[int](), set[int]()
        queued = set(graph.producers(atom for index in folds for atom in graph.eqns[index].invars))
        pending = sorted(-index for index in queued)
        while pending:  # Latest first, so that each reader's fate is settled.
            eqn = graph.eqns[index := -heapq.heappop(pending)]
            if stays(eqn) or not graph.returned.isdisjoint(eqn.outvars):
                continue
            if next(self.readers(index), None) is not None:
                self.held.add(index)
            elif not may_go(index):
                self.stuck.add(index)
            else:
                self.dropped.add(index)
                for earlier in set(graph.producers(eqn.invars)) - queued:
                    queued.add(earlier)
                    heapq.heappush(pending, -earlier)

    def readers(self, index: int) -> Iterator[int]:
        """The equations that still read this one's results."""
        for var in self._graph.eqns[index].outvars:
            for reader in self._graph.consumers(var):
                if reader not in self.dropped and self._folds.get(reader) in (None, Forwarded(var)):
                    yield reader


def _assume(
    graph: Graph,
    given: Constants,
    constants: Constants,
    may_fold: Callable[[int], bool],
    inert: Collection[Var] | None,
) -> _Outcome:
    """The `inert` variables discard nothing even if they are zero. With `None`, no variable does."""
    assumed: dict[Var, Any] = {}
    harmless: ChainMap[Var, Any] = ChainMap({}, constants)  # type: ignore[arg-type]
    folds: dict[int, Fold] = {}
    queued: set[int] = set()
    pending: list[int] = []

    def learn(values: Constants) -> None:
        for var, value in values.items():
            (harmless if inert is None or var in inert else assumed)[var] = value
            for reader in set(graph.consumers(var)) - queued:
                queued.add(reader)
                heapq.heappush(pending, reader)

    learn(given)
    while pending:
        eqn = graph.eqns[index := heapq.heappop(pending)]
        if may_fold(index) and (fold := fold_of(eqn, harmless, assumed)) is not None:
            folds[index] = fold
            learn(_results(eqn, fold) if isinstance(fold, Filled) else {})
    return folds, {**harmless.maps[0], **assumed}


def _results(eqn: JaxprEqn, fold: Filled) -> dict[Var, Any]:
    return {var: np.asarray(fold.value).astype(var.aval.dtype) for var in eqn.outvars}


def fold_of(
    eqn: JaxprEqn, constants: Constants, assumed: Constants, divides: bool = False
) -> Fold | None:
    values = [value_of(atom, assumed, constants) for atom in eqn.invars]
    if all(value is None for value in values) or not all(map(is_array, eqn.outvars)):
        return None
    name = eqn.primitive.name
    if name == "div" and not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return None
    if keeps_values(eqn):
        return Filled(values[0]) if _casts_exactly(values[0], eqn) else None
    if name in _ARITHMETIC and all(value is not None for value in values):
        if values[0].dtype != eqn.outvars[0].aval.dtype:
            return None
        with np.errstate(all="ignore"):
            return Filled(_ARITHMETIC[name](*values))
    if name in _OF_CONSTANTS and all(_is_real(value_of(x, constants)) for x in eqn.invars):
        return Filled(_OF_CONSTANTS[name](*values))
    chosen = known_choice(eqn, assumed, constants) if name == "select_n" else None
    if (position := _beside_neutral(name, values) if chosen is None else 1 + chosen) is not None:
        source = eqn.invars[position]
        if values[position] is not None:
            return Filled(values[position])
        if _jax.same_type(source.aval, eqn.outvars[0].aval):
            return Forwarded(source)
    zero = [bool(value == 0) for value in values]
    discards = [
        z and isinstance(atom, Var) and atom in assumed for z, atom in zip(zero, eqn.invars)
    ]
    return Filled(0) if any(zero) and _gives_zeros(eqn, zero, discards, divides) else None


def _is_real(value: Any) -> bool:
    """Whether it is known, and compares alike everywhere. Devices may take a subnormal for zero."""
    if value is None or np.iscomplexobj(value):
        return False
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    return not (is_float and value != 0 and not abs(value) >= jnp.finfo(value.dtype).tiny)


def _casts_exactly(value: Any, eqn: JaxprEqn) -> bool:
    """Whether NumPy converts `value` as XLA would. They differ out of range."""
    if value is None:
        return False
    target = eqn.outvars[0].aval.dtype
    if value.dtype == target or (value.dtype.kind in "iu" and target in (np.float32, np.float64)):
        return True
    if np.iscomplexobj(value):
        return False
    with np.errstate(all="ignore"):
        return bool(value.astype(target).astype(np.complex128) == value.astype(np.complex128))


def _beside_neutral(name: str, values: Sequence[Any]) -> int | None:
    """The position of `x` in `x + 0`, `x - 0` or `x * 1`."""
    neutral = {"add": 0, "add_any": 0, "sub": 0, "mul": 1}.get(name)
    sides = () if neutral is None else (0,) if name == "sub" else (0, 1)
    return next((at for at in sides if values[1 - at] == neutral), None)


def _gives_zeros(eqn: JaxprEqn, zero: list[bool], discards: list[bool], divides: bool) -> bool:
    if not (rule := rule_for(eqn)).form:
        factors = 2 if rule.bilinear else int(rule.divides and divides)
        return zeros_through(eqn, zero) is Zeros.LINEAR or any(discards[:factors])
    # A custom derivative needn't be zero where its function is.
    if rule.form not in (Form.CALL, Form.CHECKPOINT, Form.COND, Form.SCAN):
        return False
    view = control(eqn)
    zero, discards = view.inputs(zero), view.inputs(discards)
    return all(zero[view.carry]) and all(
        returns_zeros(branch, zero, discards, divides) for branch in view.branches
    )


def returns_zeros(
    body: ClosedJaxpr, zero: Sequence[bool], discards: Sequence[bool], divides: bool = False
) -> bool:
    """Whether it does if these inputs are `zero`, of which those that `discards` marks are assumed."""

    def zeros(chosen: Iterable[bool]) -> Constants:
        pairs = zip(body.jaxpr.invars, chosen, strict=True)
        return {var: np.zeros((), var.aval.dtype) for var, is_chosen in pairs if is_chosen}

    plain = (each and not discarding for each, discarding in zip(zero, discards))
    known = find_constants(body, zeros(discards), zeros(plain), divides)
    return all(value_of(atom, known) == 0 for atom in body.jaxpr.outvars)
