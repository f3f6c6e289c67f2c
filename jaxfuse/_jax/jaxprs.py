"""Making and transforming jaxprs. From 0.11 on, `ClosedJaxpr` and `Jaxpr` are one class."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.state.types import ReadEffect
from jax._src.util import weakref_lru_cache
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Var,
    check_jaxpr,
    new_jaxpr_eqn,
    no_effects,
    primitives,
)
from jax.interpreters.partial_eval import dce_jaxpr

from jaxfuse._jax.avals import Atom, Aval

jvp_jaxpr = ad.jvp_jaxpr
# `batch_jaxpr` itself, and so `lax.cond`, loses the axes of an `spmd_axis_name`.
batch_jaxpr = batching.batch_jaxpr2
move_rows = batching.matchaxis
without_hijax = pe.lower_jaxpr2
cache_by_jaxpr = weakref_lru_cache


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def closed_like(jaxpr: ClosedJaxpr, original: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
    """`jaxpr` as the class that a primitive held `original` in."""
    return jaxpr if isinstance(original, ClosedJaxpr) else jaxpr.jaxpr


def rebuild(
    jaxpr: ClosedJaxpr,
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Atom] | None = None,
    invars: Sequence[Var] | None = None,
) -> ClosedJaxpr:
    """`jaxpr` with other equations, and the effects that follow from them."""
    inner = jaxpr.jaxpr
    invars = list(inner.invars if invars is None else invars)
    outvars = list(inner.outvars if outvars is None else outvars)
    names = inner.debug_info
    if (len(invars), len(outvars)) != (len(inner.invars), len(inner.outvars)):
        names = names.with_unknown_names()
    rebuilt = inner.replace(
        invars=invars,
        outvars=outvars,
        eqns=list(eqns),
        effects=pe.make_jaxpr_effects(inner.constvars, invars, outvars, eqns),
        debug_info=names,
    )
    return ClosedJaxpr(rebuilt, jaxpr.consts)


def detached(
    parent: ClosedJaxpr, eqns: Sequence[JaxprEqn], invars: Sequence[Var], outvars: Sequence[Atom]
) -> ClosedJaxpr:
    """Some equations of `parent` as a jaxpr of their own, with no constants."""
    found = pe.make_jaxpr_effects([], invars, outvars, eqns)
    names = parent.jaxpr.debug_info.with_unknown_names()
    return close(Jaxpr([], invars, outvars, eqns, found, names, parent.jaxpr.is_high))


def without_dead_code(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Drops unused work, in sub-jaxprs too. The inputs and outputs stay."""
    pruned, _ = dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.jaxpr.outvars), instantiate=True)
    return jaxpr if pruned is jaxpr.jaxpr else ClosedJaxpr(pruned, jaxpr.consts)


def check_types(jaxpr: ClosedJaxpr) -> None:
    check_jaxpr(jaxpr.jaxpr)


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> ClosedJaxpr:
    """The jaxpr of a function from flat arguments to a flat list."""
    with jax.disable_jit(False), source_info_util.reset_name_stack():
        return jax.make_jaxpr(lambda *args: list(fun(*args)))(*avals)


def visible_effects(jaxpr: ClosedJaxpr) -> set[Any]:
    """The effects that a caller can observe: callbacks, prints, and writes to its refs."""
    hidden = (core.NamedAxisEffect, core.InternalMutableArrayEffect, ReadEffect)
    return {e for e in core.positional_effects(jaxpr) if not isinstance(e, hidden)}


def closed_over(jaxpr: ClosedJaxpr) -> list[jax.Array]:
    """The arrays that a traced function closes over. From 0.12 on they are passed as arguments."""
    hoisted = [value for value, _ in core.jaxpr_const_args(jaxpr.jaxpr)]
    return [value for value in (*jaxpr.consts, *hoisted) if isinstance(value, jax.Array)]


def constants_eqn(jaxpr: ClosedJaxpr, outvars: Sequence[Var]) -> JaxprEqn:
    """An equation that yields the constants of `jaxpr`, for bodies that can hold none."""
    holder = rebuild(jaxpr, [], outvars=jaxpr.jaxpr.constvars, invars=[])
    params = {"call_jaxpr": holder}
    return new_jaxpr_eqn([], list(outvars), primitives.closed_call_p, params, no_effects)
