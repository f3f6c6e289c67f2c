"""The gradient and the metrics of a built step, and which way they are computed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core.meta import Partitioned
from jax.sharding import Mesh

from jaxfuse.context import Finding
from jaxfuse.flax.averaging import Average
from jaxfuse.flax.microbatches import in_microbatches

Note = Callable[[Finding], None]

_ON_THE_WHOLE_BATCH = (
    "make_train_step traces loss_fn on the whole batch. If it is written for one microbatch, pass "
    "weight_fn: then it is called on each."
)
_FOR_EACH_DEVICE = Finding(
    "declined",
    "loss_fn names an axis of the mesh, so it gets one device's share of the batch, and the "
    "devices' results are averaged with equal weights",
    hint="leave the collectives out to get the whole batch's loss, or pass weight_fn",
)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """Maps `(params, batch, key)` to the gradient and the metrics. `note` is told how."""

    loss_fn: Callable[..., Any]
    weight_fn: Callable[[Any], Any] | None
    has_aux: bool
    accumulate: int
    mesh: Mesh | None

    def __call__(self, params: Any, batch: Any, key: Any, note: Note) -> tuple[Any, Any]:
        if self.weight_fn is not None:
            average = Average(self._plain, self.weight_fn, self.accumulate, self.mesh)
            return average(params, batch, key)
        try:
            return self._split(params, batch, key, note, over_devices=self.mesh is not None)
        except NameError as error:
            if self.mesh is None or "unbound axis name" not in str(error):
                raise
        note(_FOR_EACH_DEVICE)
        on_device = functools.partial(self._split, note=note, over_devices=False)
        return Average(on_device, lambda _: 1, 1, self.mesh)(params, batch, key)

    def _split(self, params: Any, batch: Any, key: Any, note: Note, over_devices: bool) -> Any:
        devices = self.mesh.size if self.mesh is not None and over_devices else 1
        if devices * self.accumulate == 1:
            return self._plain(params, batch, key)

        def gradient(*arguments: Any) -> Any:
            try:
                return self._plain(*arguments)
            except (TypeError, ValueError) as error:
                error.add_note(_ON_THE_WHOLE_BATCH)
                raise

        result, findings = in_microbatches(gradient, params, batch, key, self.accumulate, devices)
        for finding in findings:
            note(finding)
        return result

    def _plain(self, params: Any, batch: Any, key: Any, seed: Any = np.True_) -> tuple[Any, Any]:
        """`seed` is one. What depends on it is the backward pass."""

        def scaled(params: Any) -> tuple[Any, dict[str, Any]]:
            result = self.loss_fn(self._unboxed(params), batch, *([] if key is None else [key]))
            metrics = self._metrics(result)
            return metrics["loss"] * seed, metrics

        return jax.grad(scaled, has_aux=True)(params)

    def _unboxed(self, params: Any) -> Any:
        """Linen would impose a box's sharding, but on a mesh the parameters are replicated."""
        if self.mesh is None:
            return params
        is_box = lambda node: isinstance(node, Partitioned)
        return jax.tree.map(lambda p: p.value if is_box(p) else p, params, is_leaf=is_box)

    def _metrics(self, result: Any) -> dict[str, Any]:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        loss = result[0] if self.has_aux and is_pair else result
        if self.has_aux != is_pair or not jnp.isscalar(loss):
            wanted = "a pair (scalar, aux)" if self.has_aux else "a scalar"
            raise TypeError(
                f"with has_aux={self.has_aux}, loss_fn must return {wanted}, but returned "
                f"shapes {jax.tree.map(np.shape, result)}"
            )
        return {"loss": loss, "aux": result[1]} if self.has_aux else {"loss": loss}
