"""The settings of `BatchRepeats`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.batch_repeats import Batch


@dataclasses.dataclass(frozen=True)
class BatchRepeats(WithPolicy):
    """Runs equal, independent subgraphs, such as a matrix optimizer's leaves, as one.

    Args:
        policy: `"profitable"` batches where launches cost more than stacking, as many as the
            step's peak allows. `"always"` batches all of them.
    """

    is_quick = False

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if self.is_forced or objective.target.compiler.batches_products:
            return [Batch(self.is_forced)]
        context.declined("a batch of products is no faster than each alone here", hint=Batch.hint)
        return []
