"""What a generated function takes, and what its layers can read."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# The picks of `Scope.flag` whose predicate depends on the data, and so on the device and the row.
FROM_DATA = 5, 6
PICKS = 7


class Inputs(NamedTuple):
    params: dict
    x: Any
    flags: Any
    key: Any
    # Ones, but for a zero in the first place and a special value in the last.
    odd: Any
    # A permutation of the columns.
    order: Any
    # A sum that is yet to be reduced over the devices.
    pending: Any = None


@dataclasses.dataclass(frozen=True)
class Scope:
    """`pick` chooses a layer's weights, predicate and axis. `wrappers` explains the `variant`s."""

    params: dict
    x: Any
    flags: Any
    key: Any
    odd: Any
    order: Any
    axes: tuple = ()
    variant: str = "plain"
    record: Any = None
    # Whether an effect counts, where a `where` stands in for a block.
    live: Any = True
    pick: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def w(self):
        return self.params["wv"[self.pick % 2]]

    @property
    def b(self):
        return self.params["b"]

    @property
    def axis(self):
        return self.axes[self.pick % len(self.axes)]

    @property
    def rows(self):
        return jnp.arange(len(self.x))

    @property
    def flag(self):
        if self.pick in FROM_DATA:
            x = lax.stop_gradient(self.x)
            lean = x.max() + x.min()
            # The same along one axis, which says nothing of another.
            return (lax.pmax(lean, self.axis) if self.pick == 6 and self.axes else lean) > 0
        flag = lax.index_in_dim(self.flags, self.pick % 2, keepdims=False)
        return flag if self.pick < 3 else ~flag if self.pick == 3 else flag & self.flags[1]


def varying_like(value, other):
    """Casts `value` to vary over the mesh axes that `other` does."""
    missing = jax.typeof(other).mat.varying - jax.typeof(value).mat.varying
    return lax.pcast(value, tuple(sorted(missing)), to="varying") if missing else value
