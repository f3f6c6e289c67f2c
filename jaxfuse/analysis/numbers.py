"""Which numbers a type holds, and within which bounds a value lies."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import uniform_value
from jaxfuse.ir import Graph, is_array, is_inexact, primitives, rule_for

_Bounds = tuple[float, float]
# So many equations are followed back.
_DEEPEST = 8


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
    if not depth or not (eqn := graph.maker(atom)):
        return None
    limits = jnp.finfo(dtype)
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
    if not (test := graph.maker(predicate)) or test.primitive.name != "gt":
        return {}
    value, bound = test.invars
    least = uniform_value(graph, bound)
    return {value: float(least)} if isinstance(value, Var) and least is not None else {}
