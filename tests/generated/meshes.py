"""Meshes of CPU devices, and where the arguments lie on them."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType

DEVICES = 4


class Mesh(NamedTuple):
    """The axes are "d" and "m". `x` and `w` are the partition specs of the data and the weights."""

    sizes: tuple[int, ...]
    explicit: tuple[str, ...] = ()
    x: tuple = ()
    w: tuple = ()
    # Whether it is set with `jax.set_mesh`, or only given to `shard_map`.
    ambient: bool = True

    @property
    def names(self):
        return ("d", "m")[: len(self.sizes)]

    def made(self):
        kinds = (AxisType.Explicit if n in self.explicit else AxisType.Auto for n in self.names)
        return jax.make_mesh(self.sizes, self.names, tuple(kinds))

    def entered(self):
        return jax.set_mesh(self.made()) if self.ambient else contextlib.nullcontext()

    def placed(self, inputs):
        on_mesh = lambda *spec: jax.NamedSharding(self.made(), P(*spec))
        shardings = jax.tree.map(lambda _: on_mesh(), inputs)
        params = shardings.params | dict.fromkeys("wv", on_mesh(*self.w))
        return jax.device_put(inputs, shardings._replace(params=params, x=on_mesh(*self.x)))


@functools.partial(jax.jit, static_argnums=1)
def unreduced_product(x, axis):
    x = jax.reshard(x, P(axis))
    return jnp.dot(x.T, x, out_sharding=P(unreduced={axis}))
