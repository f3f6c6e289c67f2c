"""What is known of all the elements of a value, from the equations that make it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxfuse._jax import Atom
from jaxfuse.ir import Graph, is_array, is_inexact, primitives, rule_for

_Bounds = tuple[float, float]
# So many equations are followed back.
_DEEPEST = 8
_KEEP_ZERO = frozenset({"abs", "copy", "name", "neg", "sign", "sqrt", "square", "tanh"})


def uniform_value(graph: Graph, atom: Atom) -> Any:
    """The number in every element, as a NumPy scalar of the value's type, or `None`."""
    casts = []
    while not isinstance(atom, Literal):
        index = graph.producer_of(atom)
        if index is None or not rule_for(graph.eqns[index]).keeps_values or not is_array(atom):
            return None
        casts.append(atom.aval.dtype)
        atom = graph.eqns[index].invars[0]
    if not is_array(atom) or np.size(atom.val) != 1:
        return None
    value = np.asarray(atom.val).reshape(())
    with np.errstate(all="ignore"):
        for dtype in (atom.aval.dtype, *reversed(casts)):
            value = value if jnp.issubdtype(dtype, jnp.complexfloating) else value.real
            to_integer = jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(
                value.dtype, jnp.inexact
            )
            if to_integer and not jnp.iinfo(dtype).min <= float(value) <= jnp.iinfo(dtype).max:
                return None  # XLA saturates where NumPy wraps.
            value = value.astype(dtype)
    return value[()]


def scalar_behind(graph: Graph, atom: Atom) -> Atom | None:
    """The scalar that the value is a broadcast of."""
    while atom.aval.shape:
        index = graph.producer_of(atom)
        if index is None or graph.eqns[index].primitive.name != "broadcast_in_dim":
            return None
        atom = graph.eqns[index].invars[0]
    return atom


def _is(graph: Graph, atom: Atom, holds: Callable[[Any], Any]) -> bool:
    return (value := uniform_value(graph, atom)) is not None and bool(holds(value))


def keeps_zero(eqn: JaxprEqn) -> bool:
    """Whether this is an elementwise function of one value that takes 0 to 0."""
    name = eqn.primitive.name
    return name in _KEEP_ZERO or (name == "integer_pow" and eqn.params["y"] > 0)


def is_zero(graph: Graph, atom: Atom) -> bool:
    """A norm squares the imaginary part of a real array, which is such a value."""
    while (index := graph.producer_of(atom)) is not None and keeps_zero(graph.eqns[index]):
        atom = graph.eqns[index].invars[0]
    return _is(graph, atom, lambda value: value == 0)


def is_nonzero(graph: Graph, atom: Atom) -> bool:
    """A subnormal number doesn't count: devices may take it for zero."""
    least = jnp.finfo(atom.aval.dtype).tiny if is_inexact(atom) else 1
    return _is(graph, atom, lambda value: abs(value) >= least)


def wider(first: Any, second: Any) -> Any:
    """A dtype that holds both. Two that differ are floats."""
    if first == second:
        return first
    return jnp.dtype("float64" if 8 in (first.itemsize, second.itemsize) else "float32")


def at_least_float32(dtype: Any) -> Any:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype("float32") if is_narrow else dtype


def is_exact_cast(eqn: JaxprEqn) -> bool:
    """Whether a cast between floats keeps every value. Any other rounds, and so is not linear."""
    before, after = (jnp.finfo(atom.aval.dtype) for atom in (*eqn.invars, *eqn.outvars))
    return keeps_range(eqn) and bool(after.nmant >= before.nmant)


def has_short_range(dtype: Any) -> bool:
    """Whether it is a float that overflows long before float32 does."""
    return (
        jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).maxexp < jnp.finfo("float32").maxexp
    )


def keeps_range(eqn: JaxprEqn) -> bool:
    """Whether a cast between floats keeps the range. Leaving it out then only adds precision."""
    before, after = (jnp.finfo(atom.aval.dtype) for atom in (*eqn.invars, *eqn.outvars))
    return bool(after.maxexp >= before.maxexp and after.minexp <= before.minexp)


def is_finite(graph: Graph, atom: Atom) -> bool:
    if is_array(atom) and not is_inexact(atom):
        return True
    bounds = _bounds(graph, atom, {}, _DEEPEST)
    return bounds is not None and max(map(abs, bounds)) <= float(jnp.finfo(atom.aval.dtype).max)


def _bounds(graph: Graph, atom: Atom, above: Mapping[Var, float], depth: int) -> _Bounds | None:
    """`None` if the value may be NaN. Each variable in `above` is known to exceed that number."""
    if not is_array(atom) or jnp.issubdtype(dtype := atom.aval.dtype, jnp.complexfloating):
        return None
    if (value := uniform_value(graph, atom)) is not None:
        return None if math.isnan(value) else (float(value), float(value))
    if not is_inexact(atom):
        return (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    if atom in above:
        return above[atom], math.inf
    if not depth or (index := graph.producer_of(atom)) is None:
        return None
    eqn, limits = graph.eqns[index], jnp.finfo(dtype)
    of = lambda at, known=above: _bounds(graph, eqn.invars[at], known, depth - 1)
    found = None
    if eqn.primitive.name == "select_n" and len(eqn.invars) == 3:
        if (no := of(1)) and (yes := of(2, {**above, **_implied(graph, eqn.invars[0])})):
            found = min(no[0], yes[0]), max(no[1], yes[1])
    elif eqn.primitive.name == "add":
        if (left := of(0)) and (right := of(1)) and min(left[0], right[0]) >= 0:
            found = max(left[0], right[0]), 2 * max(left[1], right[1])
    elif eqn.primitive.name == "rsqrt":
        if (own := of(0)) and own[0] >= float(limits.tiny):
            found = 0, 2 / math.sqrt(own[0])
    elif rule_for(eqn).keeps_values:
        found = of(0, above if eqn.primitive.name in primitives.ELEMENTWISE else {})
    if found and 0 < found[0] < float(limits.tiny):
        found = 0, found[1]
    # What overflows on the way stays infinite, or in some types is NaN.
    if found and (found[0] < float(limits.min) or found[1] > float(limits.max)):
        return (found[0], math.inf) if found[0] >= 0 and dtype.itemsize > 1 else None
    return found


def _implied(graph: Graph, predicate: Atom) -> dict[Var, float]:
    """Where `x > c` holds, `x` is no NaN."""
    if (index := graph.producer_of(predicate)) is None or graph.eqns[index].primitive.name != "gt":
        return {}
    value, bound = graph.eqns[index].invars
    least = uniform_value(graph, bound)
    return {value: float(least)} if isinstance(value, Var) and least is not None else {}
