"""The settings of `SinkIntoLoops`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.sink_into_loops import Sink, has_stacks


@dataclasses.dataclass(frozen=True)
class SinkIntoLoops(WithPolicy):
    """Moves casts and gathers of stacked operands into the `scan`s that read them, and drops copies.

    Args:
        policy: `"profitable"` moves work where that is estimated to save time or memory. `"always"`
            moves it wherever that is legal.
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if not has_stacks(jaxpr, 0 if self.is_forced else objective.target.cache_bytes):
            return []
        return [Sink(widens=True)] if self.is_forced else [Sink(), Sink(only_copies=True)]
