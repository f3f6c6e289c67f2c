"""The settings of `SafeWhere`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import BuiltIn
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.safe_where import GuardWheres


@dataclasses.dataclass(frozen=True)
class SafeWhere(BuiltIn):
    """Keeps the side that a `where` did not pick out of the gradient.

    The gradient of `jnp.where(x > 0, jnp.sqrt(x), 0)` is then 0 for `x <= 0`, not NaN, whether it
    is taken inside the fused function or outside it. Values and finite gradients don't change.

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> total = lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()
        >>> step = jaxfuse.fuse(jax.grad(total), passes=[SafeWhere(), *jaxfuse.default_passes()])
        >>> step(jnp.array([4.0, 0.0, -1.0])).tolist() == [0.25, 0, 0]
        True

    Notes:
        - Put it first, before other passes move or fuse the selects.
        - It follows elementwise work within one loop body, branch or checkpoint. A singularity before a
          product, a gather or a loop, as in `where(mask, log(x) @ w, 0)`, needs a `where` on its input.
        - A NaN from the side that was picked stays, and so does one from a use outside any `where`.
        - For a gradient taken outside, it covers the last 64 equations before each `where`, and stops at
          a reduction, a `custom_vjp`, or a `custom_jvp` whose rule mixes elements.
    """

    is_forced = True

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [GuardWheres()]
