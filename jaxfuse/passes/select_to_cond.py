"""The settings of `SelectToCond`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.scheduler import ScheduleForMemory
from jaxfuse.transforms.select_to_cond import MoveIntoConds


@dataclasses.dataclass(frozen=True)
class SelectToCond(WithPolicy):
    """Skips the work whose only use is to be discarded by a scalar predicate.

    That is the unpicked side of `jnp.where(flag, ...)`, a product with a false bool, and the
    backward work that either feeds with zeros.

    Args:
        policy: `"profitable"` leaves work that is cheap or only elementwise, or whose `cond`
            would raise peak memory by more than 15%. `"always"` moves whatever may move.
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [MoveIntoConds(self.is_forced)]

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        if self.is_forced:
            return None
        # A branch gets all its operands at once, so a breadth-first scheduler starts on all of them.
        return self if action != MoveIntoConds(forced=False) else ScheduleForMemory()
