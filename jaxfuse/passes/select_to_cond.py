"""The settings of `SelectToCond`."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.scheduler import ScheduleForMemory
from jaxfuse.transforms.select_to_cond import MoveIntoConds


@dataclasses.dataclass(frozen=True)
class SelectToCond(WithPolicy):
    """Skips the work whose only use is to be discarded by a scalar predicate.

    That is the unpicked side of `jnp.where(flag, ...)`, a product with a false bool, and the
    backward work that either feeds with zeros.

    Args:
        policy: `"profitable"` leaves work that is cheap or only elementwise, or whose `cond`
            would raise peak memory by more than 15%. `"always"` moves whatever may move.

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> loss = lambda w, x, keep: jnp.where(keep, x + jnp.tanh(x @ w), x).sum()
        >>> step = jaxfuse.fuse(jax.grad(loss), passes=[SelectToCond("always")])
        >>> "cond[" in str(step.trace(jnp.eye(128), jnp.ones((256, 128)), True).jaxpr)
        True

    Notes:
        All work behind one predicate shares a `cond`, unless other work must run in between. A backward
        pass recomputes its residuals, and is skipped as far as its first division by a variable. Only a zero
        that the predicate made discards work: `0 * x` doesn't.

        `"profitable"` also leaves work whose `cond`s would repeat over half of it, or whose predicate is a
        draw that holds too often. It can't know how often an argument holds, and a kept layer pays up to a
        third more work. If layers are rarely dropped, draw the flags inside the step, or use
        `conditional_block` with `residuals="save"`.

        These are declined under either policy:

        - Work with an effect, a callback or an unknown primitive, an `unreduced` or `reduced` value,
          under `auto_axes` or `explicit_axes`, or that reads a key under `jax_debug_key_reuse`.
        - Work that may communicate, or reads a shared value, unless the predicate is provably the same on
          all devices. One from a sharded input, `axis_index` or an unchecked `shard_map` may differ,
          until a `psum`, `pmax` or `all_gather`.
        - Under an outer transformation: a custom rule with an effect, a `custom_vjp` that isn't provably
          linear, a `custom_vmap`, or a draw from an `rbg` key.

        An outer `grad` stores residuals for both sides, and an outer `vmap` over the predicate runs both.
        Residuals that leave a `scan` or `shard_map` count as used: put `jax.checkpoint` on the body.
    """

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [MoveIntoConds(self.is_forced)]

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        if self.is_forced:
            return None
        # A branch gets all its operands at once, so a breadth-first scheduler starts on all of them.
        return self if action != MoveIntoConds(forced=False) else ScheduleForMemory()
