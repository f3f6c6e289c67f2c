"""The settings of `SkipMasked`."""

import dataclasses
from collections.abc import Iterable, Sequence

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.cost import Estimate
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.skip_masked.finder import SkipFinder


@dataclasses.dataclass(frozen=True)
class SkipMasked(WithPolicy):
    """Computes only the rows that a mask keeps, forward and backward.

    The mask may be known only at run time: labels of -100, weights of zero, the experts that a
    token picked, or the predicate of a `cond` under `vmap`. One compilation serves every mask.

    Args:
        policy: `"profitable"` skips where that would cost at most 5% of the step's time if every row
            were kept. `"always"` skips wherever that is exact.

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> loss = lambda head, x, keep: jax.nn.logsumexp(x @ head, -1).mean(where=keep)
        >>> args = jnp.ones((256, 8192)), jnp.ones((2048, 256)), jnp.arange(2048) < 100
        >>> "FLOPs depend on a mask" in str(jaxfuse.fuse(jax.grad(loss)).explain(*args))
        True

    Notes:
        A mask is a `where`, `where=` on a reduction, a product with a bool or with given weights, `one_hot`
        of `top_k`, a gather of few rows, or the select that `vmap` makes of `cond` and `switch`. All work
        that treats its rows apart is skipped, as far back as nothing else reads them. Dropout keeps `jit`'s
        draws. By default a mask is taken to keep a third of the rows, unless the program says how many.

        A CPU loops over as many tiles as the mask needs. On a GPU that loop waits for the host on each
        trip, so the planner may take one branch among four capacities instead. On a mesh each device skips
        its own rows, with no collective in the loop, and the step is as slow as the busiest.

        Masked attention over at least 512 tokens runs in blocks, in any float type, without those that the
        mask hides. Causal masks and windows are read at compile time, documents and padding at run time.
        On a GPU the default needs one of the first kind. See `FuseAttention` for what counts as attention.

        - Rows that anything else reads are computed, and the report names the reader: weights that are
          themselves trained, a term on all rows, batch statistics, a metric, a straight-through gate.
        - A NaN or Inf in a dropped row vanishes only if that row isn't needed to fill a tile.
        - On a mesh the weights are gathered first, so the default declines tensor-parallel ones.
        - Layers under `scan` skip their forward pass only if each is under `jax.checkpoint`.
        - If `TileRows` is given a number, that goes first, and rows are skipped within its tiles.
        - Under an outer `jit`, `grad` or `vmap` it declines.
        - The report's FLOPs are those with every row kept.
    """

    resort = SkipFinder.resort

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return SkipFinder(self.is_forced).find(jaxpr, context, objective)

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        return SkipFinder(self.is_forced).after(action, before)

    def beside(self, later: Finder) -> Sequence[Finder]:
        turns = SkipFinder(self.is_forced).beside(later)
        return turns if len(turns) > 2 else (self, later)

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        return SkipFinder(self.is_forced).stronger(jaxpr, estimate, aim)
