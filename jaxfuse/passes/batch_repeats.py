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

    Example:
        >>> import jax.numpy as jnp, jaxfuse
        >>> update = lambda leaves: [1.5 * x - 0.5 * x @ x.T @ x for x in leaves]
        >>> step = jaxfuse.fuse(update, passes=[BatchRepeats("always")])
        >>> "run 6 at a time" in str(step.explain([jnp.eye(16)] * 6))
        True

    Notes:
        - Pieces are equal if their equations, shapes and shardings are. Their constants may differ.
        - Stacks are copies, so by default a batch must fit under the step's peak, plus a thousandth of
          the card where that buys a tenth of the time. On a CPU a batch is no faster.
        - Factorizations stay apart, since a batch may take another algorithm and give other signs. So do
          random draws, effects, collectives, `cond`s on different predicates, and nested `while`s.
    """

    is_quick = False

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if self.is_forced or objective.target.compiler.batches_products:
            return [Batch(self.is_forced)]
        context.declined("a batch of products is no faster than each alone here", hint=Batch.hint)
        return []
