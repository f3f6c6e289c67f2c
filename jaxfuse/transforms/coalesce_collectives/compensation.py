"""Totals with twice the digits, for loops so long that the devices' own could dwarf their sum."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxfuse import _jax
from jaxfuse.ir import LOOPS, control, form_of
from jaxfuse.ir.loops import Loop

# A device's total is at most so many of its terms, and loses only a few bits more than they do.
_FEW_TRIPS = 16


def is_short(loop: Loop) -> bool:
    return loop.view.trips is not None and loop.view.trips <= _FEW_TRIPS


def needs_compensation(loop: Loop, position: int, is_continued: bool = False) -> bool:
    """A gradient gets none: it is as large as the model, and a second copy would seldom fit.

    A total `is_continued` if an outer loop hands it on, so that it has more terms than trips.
    """
    body, total = loop.body, loop.body.outvars[position]
    sources = [loop.eqn, *(body.eqns[index] for index in body.ancestors(body.producers([total])))]
    if not jnp.issubdtype(total.aval.dtype, jnp.floating) or any(map(_jax.is_backward, sources)):
        return False
    # A term may itself be an inner loop's total.
    trips = [control(eqn).trips for eqn in sources if form_of(eqn) in LOOPS]
    return is_continued or math.prod(math.inf if n is None else n for n in trips) > _FEW_TRIPS


def compensated_add(total: tuple[Any, Any], term: Any) -> tuple[Any, Any]:
    """Knuth's two-sum. The second of the pair collects what rounding takes from the first."""
    old, lost = total
    new = old + term
    taken = new - old
    error = lax.stop_gradient((old - (new - taken)) + (term - taken))
    return new, lost + jnp.where(jnp.isfinite(error), error, jnp.zeros_like(error))


def coarse_and_fine(total: tuple[Any, Any]) -> Any:
    """The total in two parts along a new last axis. Coarse parts that cancel do so exactly."""
    value, lost = total
    info = jnp.finfo(value.dtype)
    coarse = lax.reduce_precision(lax.stop_gradient(value), info.nexp, info.nmant // 2)
    coarse = jnp.where(jnp.isfinite(coarse), coarse, jnp.zeros_like(coarse))
    return jnp.stack([coarse, (value - coarse) + lost], -1)


def joined(parts: Any) -> Any:
    """This reads the parts twice, so no outer loop can join them before their reduction."""
    coarse, fine = (lax.index_in_dim(parts, at, parts.ndim - 1, keepdims=False) for at in (0, 1))
    return coarse + fine
