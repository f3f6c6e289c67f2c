"""Sizes of values and work of equations."""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph import primitives
from jaxfuse.graph.bodies import bodies


def is_array(atom: Atom) -> bool:
    """Numbers and bools are. PRNG keys, refs, tokens and `float0` tangents are not."""
    aval = atom.aval
    return (
        isinstance(aval, compat.ShapedArray)
        and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        and aval.dtype != jax.dtypes.float0
    )


def is_inexact(atom: Atom) -> bool:
    return is_array(atom) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def size(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", (0,)))


def nbytes(atom: Atom) -> int:
    if not isinstance(aval := atom.aval, compat.ShapedArray):
        return 0
    if not hasattr(aval.dtype, "itemsize"):  # As a quantized type.
        aval = compat.physical_aval(aval)
    return math.prod(aval.shape) * aval.dtype.itemsize


def flops(eqn: JaxprEqn) -> int:
    """A `scan` counts each trip, a `while` one trip, and a `cond` its dearest branch."""
    name = eqn.primitive.name
    if inner := [total_flops(body) for body in bodies(eqn)]:
        return max(inner) if name == "cond" else sum(inner) * eqn.params.get("length", 1)
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * size(eqn.outvars[0]) * math.prod(eqn.invars[0].aval.shape[d] for d in contracted)
    if name == "conv_general_dilated":
        kernel = eqn.invars[1]
        features = kernel.aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * size(eqn.outvars[0]) * size(kernel) // max(features, 1)
    if name in primitives.ARITHMETIC or name in primitives.TRANSCENDENTAL:
        return size(eqn.outvars[0])
    if name in primitives.REDUCTIONS or name.startswith(("cum", "reduce_window")):
        return size(eqn.invars[0])
    # A kernel does the work of the equations that it stands for.
    return getattr(eqn.params.get("reference"), "flops", 0)


def total_flops(jaxpr: ClosedJaxpr) -> int:
    return sum(flops(eqn) for eqn in jaxpr.eqns)
