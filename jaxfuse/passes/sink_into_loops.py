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

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> layer = lambda x, w: (jnp.tanh(x @ w), None)
        >>> loss = lambda stack, x: jax.lax.scan(layer, x, stack.astype(jnp.bfloat16))[0].sum()
        >>> step = jaxfuse.fuse(jax.grad(loss), passes=[SinkIntoLoops("always")])
        >>> report = step.explain(jnp.ones((8, 64, 64)), jnp.ones((4, 64), jnp.bfloat16))
        >>> "a slice at a time" in str(report)
        True

    Notes:
        - Mixed precision casts a whole stack of layers, `nnx.scan` with `nnx.remat` stacks the weights a
          second time, and shuffling copies a rollout. None of those copies is made.
        - Work stays outside if anything but such loops reads its result.
        - A `reduce_precision` that rounds nothing keeps XLA from hoisting a cast back out and, unlike a
          barrier, still fuses. XLA may still hoist the cast of an integer or 8-bit stack.
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if not has_stacks(jaxpr, 0 if self.is_forced else objective.target.cache_bytes):
            return []
        return [Sink(widens=True)] if self.is_forced else [Sink(), Sink(only_copies=True)]
