"""The kinds and sizes of a jaxpr's values."""

import math

import jax
import jax.numpy as jnp

from jaxfuse import _jax
from jaxfuse._jax import Atom


def is_array(atom: Atom) -> bool:
    """Numbers and bools are. PRNG keys, refs, tokens and `float0` tangents are not."""
    aval = atom.aval
    return (
        isinstance(aval, _jax.ShapedArray)
        and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        and aval.dtype != jax.dtypes.float0
    )


def is_inexact(atom: Atom) -> bool:
    return is_array(atom) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def size(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", (0,)))


def nbytes(atom: Atom) -> int:
    if not isinstance(aval := atom.aval, _jax.ShapedArray):
        return 0
    if not hasattr(aval.dtype, "itemsize"):  # As a quantized type.
        aval = _jax.physical_aval(aval)
    return math.prod(aval.shape) * aval.dtype.itemsize
