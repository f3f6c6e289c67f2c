"""The settings of `FoldScatters`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.fold_scatters import Fold


@dataclasses.dataclass(frozen=True)
class FoldScatters(WithPolicy):
    """Turns a scatter into zeros into a mask, or into an update of only the rows that it touches.

    Args:
        policy: `"profitable"` folds where that is estimated to save time. `"always"` folds
            wherever that is legal.

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> sgd = lambda table, ids: table - 0.1 * jax.grad(lambda t: jnp.tanh(t[ids]).sum())(table)
        >>> report = jaxfuse.fuse(sgd, donate=True).explain(jnp.ones((100_000, 64)), jnp.arange(32))
        >>> "at most 32 of 100,000 rows are updated, in place" in str(report)
        True

    Notes:
        - A scatter that gives each row one entry, as for a label's logit, becomes a mask. By default that
          is on a GPU, where a cast to a narrower type follows.
        - Rows are updated in place where a zero gradient leaves a row as it is: under SGD, Adagrad,
          schedules and clipping, but not momentum, Adam or weight decay. By default at most a quarter of
          the rows may be touched, and the table isn't sharded.
        - Repeated, negative and out-of-range indices give `jit`'s results in every mode. A NaN or Inf
          scale spoils the untouched rows too, as under `jit`.
        - Only masks are made under an outer transformation, on explicit mesh axes, and where the rows
          differ between a `shard_map`'s devices.
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [Fold(self.is_forced)]
