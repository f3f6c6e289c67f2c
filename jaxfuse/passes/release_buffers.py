"""The settings of `ReleaseBuffers`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.cost import Estimate
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.release_buffers import FenceBranches
from jaxfuse.transforms.scheduler import ScheduleForMemory


@dataclasses.dataclass(frozen=True)
class ReleaseBuffers(WithPolicy):
    """Orders work so that dead buffers go early.

    Args:
        policy: `"profitable"` asks XLA:CPU for its memory-saving scheduler where that is
            estimated to pay. `"always"` asks for it regardless. On any platform it
            also finishes one branch of the program before the next, and holds XLA to that with
            barriers.

    Example:
        >>> import jax.numpy as jnp, jaxfuse
        >>> def total(x, weights):
        ...     wide = [jnp.tanh(x @ w) for w in weights]
        ...     return sum((h @ h.T @ x).sum() for h in wide)
        >>> step = jaxfuse.fuse(total, passes=[ReleaseBuffers("always")])
        >>> "2 barriers" in str(step.explain(jnp.ones((256, 4)), [jnp.ones((4, 256))] * 3))
        True

    Notes:
        - That scheduler finishes one output at a time. Gradients die early, but residuals live long, so
          with `remat` it can need twice the usual memory. `"always"` doesn't check.
        - Barriers split fusions and add launches.
        - Your own `compiler_options` win. Under another transformation, the outermost `jit` chooses.
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        target, fences = objective.target, [FenceBranches()] * self.is_forced
        if not target.compiler.frugal_options:
            context.declined("XLA already schedules for memory on this platform")
        elif context.nested:
            context.declined("the scheduler is the outermost jit's to choose")
        elif self.is_forced or target.seconds_to_hold(objective.estimate(jaxpr).temporary_bytes):
            return [ScheduleForMemory(), *fences]
        else:  # That scheduler overlaps less work, which only steps of large operations don't feel.
            reason = "the temporaries are too small to gain time (estimated)"
            context.declined(reason, hint=ScheduleForMemory.hint)
        return fences

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        return self.variants()
