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
    """

    is_forced = True

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [GuardWheres()]
