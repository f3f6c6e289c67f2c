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

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> layer = lambda x, w: (jnp.tanh(x @ w), None)
        >>> loss = lambda p, x: jax.lax.scan(layer, x, p["w"])[0].sum()
        >>> sgd = lambda p, x: {"w": p["w"] - 0.1 * jax.grad(loss)(p, x)["w"]}
        >>> step = jaxfuse.fuse(sgd, donate=True, passes=[ChainUpdates("early")])
        >>> report = step.explain({"w": jnp.ones((8, 64, 64))}, jnp.ones((4, 64)))
        >>> "run inside the backward loop" in str(report)
        True

    Notes:
        - It works for `lax.scan`, `nn.scan` and `nnx.scan`, with or without `remat`, on any stacking
          axis, and for any optimizer that treats each layer on its own. `"auto"` needs donated state.
        - A norm that is only logged is summed as the loop goes. Residuals that are cheap functions of
          others are recomputed in the loop. Updates that depend on each other move as one unit.
        - It is blocked by clipping by the global norm, a check that all gradients are finite, an update
          that mixes layers (a trust ratio, Adafactor's clipping), a collective on the stacked gradient,
          layers split over devices, an `unreduced` gradient, an update under `auto_axes` or
          `explicit_axes`, and a stack that is also read outside the loop. The report names the blocker.
        - For separate leaves both forced orders can raise memory over XLA's own, and XLA:CPU drops
          barriers before it schedules. Check with `explain`.
        - Before JAX 0.12, XLA:CPU copies the stacks on every trip, so there `"auto"` declines.
        - The backward pass is recognised by the names that `jax.grad` leaves. A hand-written one isn't.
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
