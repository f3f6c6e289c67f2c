"""The weighted mean of gradients and metrics over microbatches and devices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh


@dataclasses.dataclass(frozen=True)
class Average:
    """Maps `(params, batch, key)` to the mean of what `gradient` makes of each microbatch.

    `gradient` takes those three too, and returns the gradient and the metrics.
    """

    gradient: Callable[[Any, Any, Any], tuple[Any, dict[str, Any]]]
    weight_fn: Callable[[Any], Any]
    accumulate: int
    mesh: Mesh | None

    def __call__(self, params: Any, batch: Any, key: Any) -> tuple[Any, dict[str, Any]]:
        if self.mesh is None:
            sums, weight = self._sum_microbatches(params, batch, key, device=0)
        else:
            sums, weight = self._sum_devices(self.mesh, params, batch, key)
        divisor = jnp.where(weight == 0, 1, weight)
        grads, metrics = jax.tree.map(lambda total: total / divisor, sums)
        return jax.tree.map(lambda g, p: g.astype(jnp.result_type(p)), grads, params), metrics

    def _sum_devices(self, mesh: Mesh, params: Any, batch: Any, key: Any) -> Any:
        axes = mesh.axis_names

        def on_device(params: Any, batch: Any, key: Any) -> Any:
            return lax.psum(self._sum_microbatches(params, batch, key, lax.axis_index(axes)), axes)

        # With `check_vma`, `grad` would reduce each microbatch's gradient before it is weighted.
        specs = (jax.P(), jax.P(axes), jax.P())
        return jax.shard_map(on_device, in_specs=specs, out_specs=jax.P(), check_vma=False)(
            params, batch, key
        )

    def _sum_microbatches(self, params: Any, batch: Any, key: Any, device: Any) -> Any:
        def weighted(index: Any, microbatch: Any) -> Any:
            if key is None or (self.mesh is None and self.accumulate == 1):
                return self._weighted(params, microbatch, key)
            number = device * self.accumulate + index
            own_key = jax.tree.map(lambda each: jax.random.fold_in(each, number), key)
            return self._weighted(params, microbatch, own_key)

        if self.accumulate == 1:
            return weighted(0, batch)
        steps = jnp.arange(self.accumulate), jax.tree.map(self._split, batch)
        traced_once = jax.jit(weighted, inline=True)
        shapes = traced_once.eval_shape(*jax.tree.map(lambda x: x[0], steps))
        add = lambda total, step: (jax.tree.map(jnp.add, total, traced_once(*step)), None)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), steps)[0]

    def _split(self, leaf: jax.Array) -> jax.Array:
        """Microbatches along a new axis 0. A loop can't run over a sharded one."""
        shape = self.accumulate, len(leaf) // self.accumulate, *leaf.shape[1:]
        sharding = jax.typeof(leaf).sharding
        if sharding.spec[0] is None:
            return leaf.reshape(shape)
        return leaf.reshape(shape, out_sharding=sharding.update(spec=jax.P(None, *sharding.spec)))

    def _weighted(self, params: Any, microbatch: Any, key: Any) -> Any:
        """One microbatch's gradient and metrics times its weight, and that weight."""
        weight = jnp.asarray(self.weight_fn(microbatch), "float32")
        if weight.ndim:
            raise ValueError(f"weight_fn must return a scalar, but returned shape {weight.shape}")

        def weigh(term: Any) -> jax.Array:
            dtype = jnp.result_type(term)
            is_wide = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32
            term = jnp.asarray(term, dtype if is_wide else jnp.float32)
            # A mean over no tokens is NaN, and stays so when it is multiplied by zero.
            return jnp.where(weight == 0, 0, weight.astype(term.dtype) * term)

        return jax.tree.map(weigh, self.gradient(params, microbatch, key)), weight
