"""Calls of other projects' attention kernels, and the trial that admits one on a device."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfuse.kernels.trials import can_run
from jaxfuse.tolerance import first_difference

TITLES = {"mosaic": "Tokamax's Mosaic kernel", "cudnn": "cuDNN's kernel"}
_TRIAL_LENGTH = 512


def installed(backend: str) -> list[str]:
    names = TITLES if backend == "auto" else [backend]
    return [name for name in names if name != "mosaic" or importlib.util.find_spec("tokamax")]


def import_early(backend: str) -> None:
    """Tokamax changes the key of JAX's caches. Imported in a first call, it has the second compile again."""
    if jax.config.jax_platforms != "cpu" and "mosaic" in installed(backend):
        with contextlib.suppress(Exception):  # The trial reports it.
            importlib.import_module("tokamax")


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """On arrays as `jax.nn.dot_product_attention` takes them. It is all of a call but its sizes.

    Attributes:
        window: How many keys before and after its own a query sees.
        extras: The names of the arrays that follow the values: "bias", "mask" or "lengths".
    """

    backend: str
    interpret: bool
    scale: float
    cap: float | None
    is_causal: bool
    window: tuple[int, int] | None
    extras: tuple[str, ...]

    def __call__(self, q: Any, k: Any, v: Any, *extras: Any) -> Any:
        """What a query gets that sees no key is up to the kernel."""
        given = dict(zip(self.extras, extras))
        options: dict[str, Any] = {
            "scale": self.scale,
            "is_causal": self.is_causal,
            "local_window_size": self.window,
        }
        options |= {"key_value_seq_lengths": given.pop("lengths", None), **given}
        options["implementation"] = "xla" if self.interpret else self.backend
        if "mask" in given:  # Without both lengths cuDNN refuses it, and Tokamax's gradient fails.
            shape = *given["mask"].shape[:2], q.shape[1], k.shape[1]
            options["mask"] = jnp.broadcast_to(given["mask"], shape)
        if self.backend == "mosaic":
            import tokamax

            return tokamax.dot_product_attention(q, k, v, logits_soft_cap=self.cap, **options)
        if self.cap is not None or "bias" in given:
            raise NotImplementedError("it has no cap, and rounds a bias")
        return jax.nn.dot_product_attention(q, k, v, **options)

    def seen(self, rows: int, keys: int, *extras: Any) -> Any:
        given = dict(zip(self.extras, extras))
        at = jnp.arange(keys).reshape(1, 1, 1, keys)
        behind = jnp.arange(rows).reshape(1, 1, rows, 1) - at
        tests: list[Any] = [
            at >= 0,
            *[behind >= 0] * self.is_causal,
            *[given.get("mask")] * ("mask" in given),
        ]
        tests += [behind <= self.window[0], behind >= -self.window[1]] if self.window else []
        tests += [at < given["lengths"].reshape(-1, 1, 1, 1)] if "lengths" in given else []
        return functools.reduce(jnp.logical_and, tests)

    def plain(self, q: Any, k: Any, v: Any, *extras: Any) -> Any:
        """In float32."""
        q, k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2).astype(np.float32) for x in (q, k, v))
        logits = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest") * self.scale
        logits = logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)
        logits += dict(zip(self.extras, extras)).get("bias", 0)
        weights = jax.nn.softmax(
            jnp.where(self.seen(q.shape[1], k.shape[1], *extras), logits, -1e30)
        )
        return jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")


@contextlib.contextmanager
def tracing_for(device: jax.Device) -> Iterator[None]:
    """Tokamax asks the default device for its kind, and logs each shape that it has no tuning for."""
    is_wanted = lambda record: not str(record.msg).startswith("Autotuning cache miss")
    logging.getLogger("absl").addFilter(is_wanted)
    try:
        with jax.default_device(device):
            yield
    finally:
        logging.getLogger("absl").removeFilter(is_wanted)


@dataclasses.dataclass(frozen=True)
class Trial:
    """A call at its own head sizes and type, on short sequences, forward and backward."""

    call: KernelCall
    dtype: np.dtype
    lengths: tuple[int, int]
    group: int
    features: tuple[int, int]

    @staticmethod
    def of(call: KernelCall, q: Any, k: Any, v: Any) -> "Trial":
        rows, keys = (min(x.shape[1], _TRIAL_LENGTH + x.shape[1] % 128) for x in (q, k))
        return Trial(
            call, q.dtype, (rows, keys), q.shape[2] // k.shape[2], (q.shape[3], v.shape[3])
        )

    def __call__(self, device: jax.Device) -> None:
        sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("trial",)), jax.P())
        arguments = self._arguments()
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments]

        def with_gradients(attend: Any, cotangent: Any, *args: Any) -> Any:
            sees = self.call.seen(*self.lengths, *args[3:]).any(-1)[..., None].swapaxes(1, 2)
            own = lambda *varied: jnp.where(sees, attend(*varied, *args[3:]), 0).astype(self.dtype)
            out, pull_back = jax.vjp(own, *args[:3])
            return out, pull_back(cotangent)

        def compiled(attend: Any) -> Any:
            with tracing_for(device):
                traced = jax.jit(functools.partial(with_gradients, attend)).trace(*types)
            return traced.lower().compile()

        with jax.disable_jit(False):
            kernel = compiled(self.call)
            if can_run(device):
                results = (
                    each(*jax.device_put(arguments, sharding))
                    for each in (kernel, compiled(self.call.plain))
                )
                if difference := first_difference(*results):
                    raise ArithmeticError(f"it differs from the plain equations: {difference}")

    def _arguments(self) -> list[np.ndarray]:
        """The second sequence has padding in front, so that a causal query may see no key."""
        rng, (rows, keys) = np.random.default_rng(0), self.lengths
        spread = (abs(self.call.scale) * self.features[0] ** 0.5) ** -0.5  # For logits near 1.
        shapes = [
            (rows, 2 * self.group, self.features[1]),
            (rows, 2 * self.group, self.features[0]),
        ]
        shapes += [(keys, 2, each) for each in self.features]
        scales = 1, spread, spread, 1
        arrays = [
            (scale * rng.normal(size=(2, *each))).astype(self.dtype)
            for scale, each in zip(scales, shapes)
        ]
        mask = rng.random((2, 1, rows, keys)) < 0.7
        mask[1, ..., : keys // 3] = False
        extras = {"mask": mask, "lengths": np.array([keys, 1 + keys // 2], np.int32)}
        extras["bias"] = rng.normal(size=(1, 2 * self.group, rows, keys)).astype(np.float32)
        return arrays + [extras[name] for name in self.call.extras]
