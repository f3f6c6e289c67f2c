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
    """

    is_quick = False

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return ReadEntries(self.is_forced), Reorder(self.is_forced)

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        goes_on = isinstance(action, ReadEntries) and not self.is_forced
        return OrderFinder() if goes_on else None
