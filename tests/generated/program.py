"""A generated program: layers and a loss, under a stack of transformations."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from generated.meshes import Mesh, unreduced_product
from generated.scope import FROM_DATA, Inputs, Scope
from generated.transformations import Fuse, Pending, Shard, Vmap
from generated.wrappers import DEPTH, Layer, apply, flattened

LOSSES = {
    "sum": lambda h, x: (h * x).sum(),
    "mean": lambda h, x: ((h - x) ** 2).mean(0).sum(),
    "root": lambda h, x: jnp.sqrt(1 + ((h - x) ** 2).sum()),
    "weighted": lambda h, x: (jnp.sin(h) * (x > 0)).sum() / (1 + (x[:, 0] > 0).sum()),
    "softest": lambda h, x: jax.nn.logsumexp(h + x),
    "tiny": lambda h, x: 1e-12 * (h * x).sum(),
}


@dataclasses.dataclass(frozen=True)
class Program:
    """`stack` starts with the innermost transformation. `key` is an implementation, or "raw"."""

    layers: tuple[Layer, ...]
    stack: tuple
    loss: str = "sum"
    mesh: Mesh | None = None
    key: str = "raw"
    checks_keys: bool = False
    special: str = "nan"
    weak_scalar: bool = False
    rows: int = 5
    width: int = 4
    dtype: str = "float32"
    compiled: bool = False

    def __repr__(self):
        fields = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Program({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in fields)})"

    def has(self, names):
        return any(layer.name in names for layer in flattened(self.layers))

    def each(self, kind):
        return [each for each in self.stack if isinstance(each, kind)]

    @property
    def may_diverge(self):
        """Whether a predicate may differ between devices."""
        from_data = any(layer.inner and layer.pick in FROM_DATA for layer in flattened(self.layers))
        return any("flags" in shard.own or from_data for shard in self.each(Shard))

    @contextlib.contextmanager
    def entered(self):
        with self.mesh.entered() if self.mesh else contextlib.nullcontext():
            yield

    def inputs(self, flags):
        """In NumPy, but for a typed key."""
        params, x = _drawn(self.rows, self.width, self.has({"stacked"}))
        odd = np.array([0, *[1] * (self.width - 2), float(self.special)], np.float32)
        params = params | {"t": 0.75} if self.weak_scalar else params
        order = np.roll(np.arange(self.width, dtype=np.int32), 1)
        key = np.array([0, 1], np.uint32) if self.key == "raw" else _key(self.key, self.mesh)
        return Inputs(params, x, np.array(flags), key, odd, order)

    def placed(self, inputs):
        """New arrays, since a call may donate them, or use up the key."""
        if self.key != "raw":
            inputs = inputs._replace(key=jax.random.clone(inputs.key))
        inputs = self.mesh.placed(inputs) if self.mesh else jax.device_put(inputs)
        if self.each(Pending):
            return inputs._replace(pending=unreduced_product(inputs.x, "d"))
        return inputs

    def step(self, variant, record):
        """What lies inside `Fuse`, or everything if there is none. `record` is the effect."""
        axes = [axis for shard in self.each(Shard) for axis in shard.axes]
        axes += [vmap.axis_name for vmap in self.each(Vmap) if vmap.axis_name]

        def loss(inputs):
            params, x, odd = floats = inputs.params, inputs.x, inputs.odd
            if self.dtype != "float32":
                params, x, odd = jax.tree.map(lambda leaf: leaf.astype(self.dtype), floats)
            own = params, x, inputs.flags, inputs.key, odd, inputs.order
            h = apply(self.layers, x, Scope(*own, tuple(axes), variant, record))
            return LOSSES[self.loss](h.astype(jnp.float32), inputs.x)

        return self._under(self.stack[: self._boundary], loss)

    def around(self, wrapped):
        """The whole program, given `step` under `fuse` or `jax.jit`."""
        outer = self.stack[self._boundary + 1 :]
        return jax.jit(self._under(outer, wrapped)) if outer else wrapped

    @property
    def _boundary(self):
        return next((i for i, each in enumerate(self.stack) if type(each) is Fuse), len(self.stack))

    def _under(self, transformations, f):
        for each in transformations:
            names_mesh = type(each) is Shard and not self.mesh.ambient
            f = functools.partial(each, f, **{"mesh": self.mesh.made()} if names_mesh else {})
        return lambda inputs: f(inputs)


@functools.cache
def _key(implementation, mesh):
    return jax.random.key(1, impl=implementation)


@functools.cache
def _drawn(rows, width, stacked):
    rng = np.random.default_rng(0)
    draw = lambda shape, scale: np.asarray(rng.normal(size=shape) * scale, np.float32)
    shapes = {"w": (width, width), "v": (width, width), "b": (width,)}
    if stacked:
        shapes |= {"ws": (DEPTH, width, width), "bs": (width, DEPTH)}
    params = {name: draw(shape, width**-0.5) for name, shape in shapes.items()}
    return params | {"t": np.array(0.75, np.float32)}, draw((rows, width), 1)
