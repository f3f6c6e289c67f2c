"""What becomes of an equation when some of its operands are known, zeros above all."""

import dataclasses
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph import primitives
from jaxfuse.graph.bodies import bodies
from jaxfuse.graph.costs import is_array
from jaxfuse.graph.dependencies import Graph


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

_KEEPS_VALUE = (
    primitives.IDENTITIES
    | primitives.RESHAPES
    | {"broadcast_in_dim", "convert_element_type", "rev", "sharding_constraint", "slice", "split"}
)
_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "add_any": np.add,
    "div": np.divide,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "sub": np.subtract,
}
_BILINEAR = primitives.CONTRACTIONS | {"mul", "ragged_dot_general"}

# The operands that a primitive is linear in, taken together.
_LINEAR_IN = {
    **dict.fromkeys(
        (
            *("conj", "cumsum", "div", "dynamic_slice", "fft", "gather", "imag", "psum"),
            *("psum_invariant", "real", "reduce_precision", "reduce_sum", "reduce_window_sum"),
            *("select_and_scatter_add", "tile", "unstack"),
        ),
        slice(1),
    ),
    **dict.fromkeys(("complex", "concatenate", "pad", "stack"), slice(None)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}


def value_of(atom: Atom, *known: Constants) -> Any:
    """The value that fills `atom`, or `None` if that isn't known."""
    if isinstance(atom, Var):
        return next((constants[atom] for constants in known if atom in constants), None)
    return np.asarray(atom.val, atom.aval.dtype) if is_array(atom) and not atom.aval.shape else None


def find_constants(jaxpr: ClosedJaxpr, given: Constants) -> dict[Var, Any]:
    """The variables that hold one known value throughout, if those in `given` do."""
    known = dict(given)
    for eqn in jaxpr.eqns:
        # Other devices may not hold the same zeros.
        if not eqn.effects and isinstance(fold := _fold(eqn, known), Filled):
            known.update(_results(eqn, fold))
    return known


def assume(
    graph: Graph, given: Constants, constants: Constants, may_fold: Callable[[int], bool]
) -> tuple[dict[int, Fold], dict[Var, Any]]:
    """The equations that fold if `given` holds, and the values that become known."""
    known = dict(given)
    folds: dict[int, Fold] = {}
    queued = {index for var in given for index in graph.consumers(var)}
    pending = sorted(queued)
    while pending:
        index = heapq.heappop(pending)
        eqn = graph.eqns[index]
        if not may_fold(index) or (fold := _fold(eqn, known, constants)) is None:
            continue
        folds[index] = fold
        if isinstance(fold, Filled):
            known.update(_results(eqn, fold))
            for reader in (r for var in eqn.outvars for r in graph.consumers(var)):
                if reader not in queued:
                    queued.add(reader)
                    heapq.heappush(pending, reader)
    return folds, known


def _results(eqn: JaxprEqn, fold: Filled) -> dict[Var, Any]:
    return {var: np.asarray(fold.value).astype(var.aval.dtype) for var in eqn.outvars}


def _fold(eqn: JaxprEqn, *known: Constants) -> Fold | None:
    values = [value_of(atom, *known) for atom in eqn.invars]
    if all(value is None for value in values) or not all(map(is_array, eqn.outvars)):
        return None
    name = eqn.primitive.name
    if name == "div" and not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return None
    if name in _KEEPS_VALUE:
        return Filled(values[0]) if _casts_exactly(values[0], eqn) else None
    if name in _ARITHMETIC and all(value is not None for value in values):
        if values[0].dtype != eqn.outvars[0].aval.dtype:
            return None
        with np.errstate(all="ignore"):
            return Filled(_ARITHMETIC[name](*values))
    if (position := _forwarded_operand(name, values)) is not None:
        source = eqn.invars[position]
        if values[position] is not None:
            return Filled(values[position])
        if compat.same_type(source.aval, eqn.outvars[0].aval):
            return Forwarded(source)
    zero = [value is not None and bool(value == 0) for value in values]
    return Filled(0) if any(zero) and _gives_zeros(eqn, zero) else None


def _casts_exactly(value: Any, eqn: JaxprEqn) -> bool:
    """Whether NumPy converts `value` as XLA would. They differ out of range."""
    if value is None:
        return False
    target = eqn.outvars[0].aval.dtype
    if value.dtype == target:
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


def _gives_zeros(eqn: JaxprEqn, zero: list[bool]) -> bool:
    name = eqn.primitive.name
    if name in _BILINEAR:
        return any(zero[:2])
    if name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return zero[0] and eqn.params["fill_value"] == 0
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return False  # `x.at[i].apply(f)`
    if name in _LINEAR_IN:
        return all(zero[_LINEAR_IN[name]])
    if name == "cond":
        return all(all(_zero_outputs(branch, zero[1:])) for branch in bodies(eqn))
    if name == "scan":
        consts, carried = compat.scan_counts(eqn)
        return all(zero[consts : consts + carried]) and all(_zero_outputs(bodies(eqn)[0], zero))
    # A custom derivative needn't be zero where its function is.
    if name in primitives.CALLS - primitives.CUSTOM_DERIVATIVES:
        return all(_zero_outputs(bodies(eqn)[0], zero))
    return False


def _zero_outputs(body: ClosedJaxpr, zero: list[bool]) -> list[bool]:
    inputs = zip(body.jaxpr.invars, zero, strict=True)
    known = find_constants(body, {var: np.zeros((), var.aval.dtype) for var, z in inputs if z})
    values = (value_of(atom, known) for atom in body.jaxpr.outvars)
    return [value is not None and bool(value == 0) for value in values]
