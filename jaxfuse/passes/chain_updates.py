"""The settings of `ChainUpdates`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal

from jax.extend.core import ClosedJaxpr

from jaxfuse.arguments import check_choice
from jaxfuse.context import Context
from jaxfuse.cost import Estimate
from jaxfuse.ir import Form, form_of, walk
from jaxfuse.objective import BYTES_SAVED, Objective
from jaxfuse.passes.base import BuiltIn
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.chain_updates import Chain


@dataclasses.dataclass(frozen=True)
class ChainUpdates(BuiltIn):
    """Ties the optimizer's updates to the backward pass.

    Args:
        order: `"early"` runs each update as soon as its gradient is complete and its weight has no
            reader left. For stacked layers that is inside the backward `scan`, in place.
            `"after_backward"` holds all updates until the backward pass is complete, and then runs
            them one after another. `"auto"` moves updates into a backward `scan` where that pays.
    """

    order: Literal["auto", "early", "after_backward"] = "auto"

    resort = 0

    def __post_init__(self) -> None:
        check_choice("order", self.order, "auto", "early", "after_backward")

    @property
    def is_forced(self) -> bool:
        return self.order != "auto"

    def variants(self) -> Sequence[Finder]:
        return [ChainUpdates("early")]

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [Chain(self.order, 0 if self.is_forced else BYTES_SAVED)]

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        # Outside loops, XLA places updates better than barriers do.
        return self.variants() if any(form_of(e) is Form.SCAN for e, _ in walk(jaxpr)) else ()
