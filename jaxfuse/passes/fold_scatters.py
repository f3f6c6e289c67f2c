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
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [Fold(self.is_forced)]
