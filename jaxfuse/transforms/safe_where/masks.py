"""What a `where` is, and the masks that say which elements it uses."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxfuse._jax import Aval
from jaxfuse._jax.casts import cast_like
from jaxfuse.ir import is_inexact


def is_where(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "select_n" or len(eqn.invars) != 3:
        return False
    return eqn.invars[0].aval.dtype == bool and is_inexact(eqn.outvars[0])


def spread(value: Any, aval: Aval) -> Any:
    """`value` with the shape and placement of `aval`, and its own dtype."""
    return cast_like(jnp.broadcast_to(value, aval.shape), aval.update(weak_type=False))


def narrowed(picked_if: bool, which: Any, *outer: Any) -> list[Any]:
    mask = jnp.asarray(which if picked_if else ~which)
    return [mask & outer[0] if outer else mask]
