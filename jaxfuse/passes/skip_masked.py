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
