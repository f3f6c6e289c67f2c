"""What becomes of an equation when some of its operands are known, zeros above all.

Floats don't obey `0 * x == 0`: programs test for NaN that way, and a custom derivative of `x` still
runs. So a zero discards the other factor only if it is *assumed*, which is to say that a predicate
made it. A zero that is there either way discards nothing, and `0 / x` is never known.
"""

import dataclasses
import heapq
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis import purity
from jaxfuse.ir import Form, Graph, control, is_array, rule_for


@dataclasses.dataclass(frozen=True)
class Filled:
    """Every element of every result is `value`."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Forwarded:
    """The result is one of the operands."""

    source: Atom


Fold = Filled | Forwarded
Constants = Mapping[Var, Any]

_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "add_any": np.add,
    "div": np.divide,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "sub": np.subtract,
}
_COMPARISONS: dict[str, Any] = {
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "ne": np.not_equal,
}
# Folded only where no predicate has a say, so that what a zero discards doesn't spread through them.
_OF_CONSTANTS = _COMPARISONS | {"and": np.bitwise_and, "or": np.bitwise_or}
_OF_CONSTANTS |= {"max": np.maximum, "min": np.minimum}


def value_of(atom: Atom, *known: Constants) -> Any:
    """The value that fills `atom`, or `None` if that isn't known."""
    if isinstance(atom, Var):
        return next((constants[atom] for constants in known if atom in constants), None)
    return np.asarray(atom.val, atom.aval.dtype) if is_array(atom) and not atom.aval.shape else None


def find_constants(
    jaxpr: ClosedJaxpr, assumed: Constants, given: Constants | None = None
) -> dict[Var, Any]:
    """The variables that hold one known value throughout, if the `assumed` and `given` ones do."""
    constants, known = dict(given or {}), dict(assumed)
    for eqn in jaxpr.eqns:
        fold = _fold(eqn, constants, known)
        # Other devices may not hold the same zeros.
        if isinstance(fold, Filled) and purity.is_pure_and_local(eqn):
            regardless = not known or isinstance(_fold(eqn, constants, {}), Filled)
            (constants if regardless else known).update(_results(eqn, fold))
    return constants | known


def assume(
    graph: Graph,
    given: Constants,
    constants: Constants,
    may_fold: Callable[[int], bool],
    inert: Collection[Var] | None,
) -> tuple[dict[int, Fold], dict[Var, Any]]:
    """The equations that fold if `given` holds, and the values that become known.

    The `inert` variables discard nothing even if they are zero. With `None`, no variable does.
    """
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
        if may_fold(index) and (fold := _fold(eqn, harmless, assumed)) is not None:
            folds[index] = fold
            learn(_results(eqn, fold) if isinstance(fold, Filled) else {})
    return folds, {**harmless.maps[0], **assumed}


def _results(eqn: JaxprEqn, fold: Filled) -> dict[Var, Any]:
    return {var: np.asarray(fold.value).astype(var.aval.dtype) for var in eqn.outvars}


def _fold(eqn: JaxprEqn, constants: Constants, assumed: Constants) -> Fold | None:
    values = [value_of(atom, assumed, constants) for atom in eqn.invars]
    if all(value is None for value in values) or not all(map(is_array, eqn.outvars)):
        return None
    name = eqn.primitive.name
    if name == "div" and not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return None
    if rule_for(eqn).keeps_values:
        return Filled(values[0]) if _casts_exactly(values[0], eqn) else None
    if name in _ARITHMETIC and all(value is not None for value in values):
        if values[0].dtype != eqn.outvars[0].aval.dtype:
            return None
        with np.errstate(all="ignore"):
            return Filled(_ARITHMETIC[name](*values))
    if name in _OF_CONSTANTS and all(_is_real(value_of(x, constants)) for x in eqn.invars):
        return Filled(_OF_CONSTANTS[name](*values))
    if (position := _forwarded_operand(name, values)) is not None:
        source = eqn.invars[position]
        if values[position] is not None:
            return Filled(values[position])
        if _jax.same_type(source.aval, eqn.outvars[0].aval):
            return Forwarded(source)
    zero = [value is not None and bool(value == 0) for value in values]
    discards = [
        z and isinstance(atom, Var) and atom in assumed for z, atom in zip(zero, eqn.invars)
    ]
    return Filled(0) if any(zero) and _gives_zeros(eqn, zero, discards) else None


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


def _forwarded_operand(name: str, values: Sequence[Any]) -> int | None:
    if name == "select_n" and values[0] is not None and 0 <= int(values[0]) < len(values) - 1:
        return 1 + int(values[0])
    neutral = {"add": 0, "add_any": 0, "sub": 0, "mul": 1}.get(name)
    if neutral is not None:
        if values[1] is not None and values[1] == neutral:
            return 0
        if values[0] is not None and values[0] == neutral and name != "sub":
            return 1
    return None


def _gives_zeros(eqn: JaxprEqn, zero: list[bool], discards: list[bool]) -> bool:
    name, rule = eqn.primitive.name, rule_for(eqn)
    if rule.bilinear:
        return any(discards[:2]) or all(zero[:2])
    if name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return zero[0] and eqn.params["fill_value"] == 0
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return False  # `x.at[i].apply(f)`
    if rule.linear:
        return all(zero[rule.linear])
    # A custom derivative needn't be zero where its function is.
    if rule.form not in (Form.CALL, Form.CHECKPOINT, Form.COND, Form.SCAN):
        return False
    view = control(eqn)
    zero, discards = view.inputs(zero), view.inputs(discards)
    return all(zero[view.carry]) and all(
        all(_zero_outputs(branch, zero, discards)) for branch in view.branches
    )


def _zero_outputs(body: ClosedJaxpr, zero: list[bool], discards: list[bool]) -> list[bool]:
    def zeros(chosen: Iterable[bool]) -> Constants:
        pairs = zip(body.jaxpr.invars, chosen, strict=True)
        return {var: np.zeros((), var.aval.dtype) for var, is_chosen in pairs if is_chosen}

    plain = (each and not discarding for each, discarding in zip(zero, discards))
    known = find_constants(body, zeros(discards), zeros(plain))
    values = (value_of(atom, known) for atom in body.jaxpr.outvars)
    return [value is not None and bool(value == 0) for value in values]
