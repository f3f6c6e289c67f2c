"""Choosing a back end, and tracing a group's kernel with it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxfuse import compat
from jaxfuse.kernels.backend import Backend
from jaxfuse.kernels.generate import run_group
from jaxfuse.kernels.group import Group
from jaxfuse.kernels.mosaic import Mosaic
from jaxfuse.kernels.primitive import without_deprecation_of_triton
from jaxfuse.kernels.triton import Triton

_AMPERE, _HOPPER = 8, 9


class Unsupported(Exception):
    """There is no kernel for this device or this group. The message says why."""


def choose_backend(name: str, interpret: bool, device: Any) -> Backend:
    """The back end called `name`, or for `"auto"` the best for this device and this JAX."""
    # AMD's GPUs have a name in this place.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    generation = int(major) if major.isdigit() else None
    runs_mosaic = compat.HAS_MOSAIC_GPU and (generation is None or generation >= _HOPPER)
    chosen = Mosaic if name == "mosaic" or (name == "auto" and runs_mosaic) else Triton
    if chosen is Triton and not compat.HAS_TRITON:
        raise Unsupported("Triton kernels, which GPUs before Hopper need, ended with JAX 0.12.1")
    if interpret:
        return chosen(interpret=True)
    if generation is None or generation < _AMPERE:
        raise Unsupported(f"kernels need an NVIDIA GPU from Ampere on, not {device.device_kind}")
    if chosen is Mosaic and not runs_mosaic:
        raise Unsupported("Mosaic GPU kernels need JAX 0.11.2 or later and a GPU from Hopper on")
    return chosen(interpret=False, device_kind=device.device_kind)


@functools.lru_cache(maxsize=256)
def build(group: Group, backend: Backend, *arguments: jax.ShapeDtypeStruct) -> ClosedJaxpr:
    """The jaxpr that launches a group's kernel. Equal groups get the same one, lowered once.

    Raises:
        Unsupported: If the kernel can't be lowered. Found later, that would fail the whole step.
    """

    def launch(*arguments: jax.Array) -> list[jax.Array]:
        return run_group(group, backend, *arguments)

    launch.__name__ = launch.__qualname__ = group.name
    try:
        with compat.kernel_context(backend.device_kind):
            if not backend.interpret:
                _try_lowering(group, backend, arguments)
            return jax.make_jaxpr(jax.jit(launch))(*arguments)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Unsupported(f"{backend.title} could not lower the kernel: {cause}") from error


def _try_lowering(group: Group, backend: Backend, arguments: Sequence[Any]) -> None:
    """Leaves of the same shapes get the same code, so one of each kind is enough."""
    kinds = {(leaf.shape, *(o.shape for o in leaf.operands)): leaf for leaf in group.leaves}
    leaves = tuple(dataclasses.replace(leaf, pooled=()) for leaf in kinds.values())
    sample = jax.jit(functools.partial(run_group, Group(group.formula, leaves), backend))
    with without_deprecation_of_triton():
        sample.trace(*arguments).lower(lowering_platforms=("cuda",))
