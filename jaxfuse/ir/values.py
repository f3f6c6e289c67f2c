"""The kinds and sizes of a jaxpr's values."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxfuse import _jax
from jaxfuse._jax import Atom


def is_array(atom: Atom) -> bool:
    """Numbers and bools are. PRNG keys, refs, tokens and `float0` tangents are not."""
    return isinstance(aval := atom.aval, _jax.ShapedArray) and _is_plain(aval.dtype)


def is_inexact(atom: Atom) -> bool:
    return isinstance(aval := atom.aval, _jax.ShapedArray) and _is_inexact(aval.dtype)


# Every analysis asks these of every value.
@functools.cache
def _is_plain(dtype: Any) -> bool:
    return not jax.dtypes.issubdtype(dtype, jax.dtypes.extended) and dtype != jax.dtypes.float0


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return _is_plain(dtype) and jnp.issubdtype(dtype, jnp.inexact)


def size(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", (0,)))


def nbytes(atom: Atom) -> int:
    if not isinstance(aval := atom.aval, _jax.ShapedArray):
        return 0
    if not hasattr(aval.dtype, "itemsize"):  # As a quantized type.
        aval = _jax.physical_aval(aval)
    return math.prod(aval.shape) * aval.dtype.itemsize
