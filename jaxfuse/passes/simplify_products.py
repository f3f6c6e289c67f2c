"""The settings of `SimplifyProducts`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.simplify_products import OrderFinder, ReadEntries, Reorder


@dataclasses.dataclass(frozen=True)
class SimplifyProducts(WithPolicy):
    """Takes products in the cheapest order, and only for the entries that are read.

    A diagonal, a trace, a slice or a few rows of a result is computed without the result.
    `x @ (w + a @ b)` builds no second weight, and weights that each row looks up aren't copied.

    Args:
        policy: `"profitable"` acts where that is estimated to save time. `"always"` acts wherever
            it is exact and saves any work.

    Example:
        >>> import jax.numpy as jnp, jaxfuse
        >>> step = jaxfuse.fuse(lambda a, b: jnp.diag(a @ b))
        >>> figures = step.explain(jnp.ones((2048, 64)), jnp.ones((64, 2048))).to_dict()
        >>> figures["fuse"]["flops"] < figures["jit"]["flops"] / 100
        True

    Notes:
        - It uses linear identities alone, at no lower precision than was written, and never expands a
          square. Chains in `float16` stay as they are, since another order may overflow.
        - Scalar factors are applied last, so a product within that factor of the type's largest value can
          overflow.
        - Rows picked by indices that are only known at run time are left under an outer transformation.
    """

    is_quick = False

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return ReadEntries(self.is_forced), Reorder(self.is_forced)

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        goes_on = isinstance(action, ReadEntries) and not self.is_forced
        return OrderFinder() if goes_on else None
