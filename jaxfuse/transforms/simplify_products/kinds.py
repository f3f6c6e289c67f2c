"""The equations and the types that this rewrite touches."""

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.numbers import has_short_range
from jaxfuse.ir import is_array


def is_unsharded(eqn: JaxprEqn) -> bool:
    """By its types. XLA may still shard it."""
    atoms = (*eqn.invars, *eqn.outvars)
    if not all(map(is_array, atoms)) or not _jax.is_plain(eqn):
        return False
    return not any(any(atom.aval.sharding.spec.partitions) for atom in atoms)


def is_wide_float(atom: Atom) -> bool:
    """In a type of short range, one term of a sum may overflow where the sum doesn't."""
    dtype = atom.aval.dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 and not has_short_range(dtype)
