"""The back ends on offer, and tracing a group's kernel with one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.kernels.backend import Backend
from jaxfuse.kernels.generate import run_group
from jaxfuse.kernels.group import Group
from jaxfuse.kernels.mosaic import Mosaic
from jaxfuse.kernels.primitive import kernel_scope
from jaxfuse.kernels.trials import first_line
from jaxfuse.kernels.triton import Triton

_BACKENDS: dict[str, type[Mosaic | Triton]] = {"mosaic": Mosaic, "triton": Triton}


class Unsupported(Exception):
    """There is no kernel for this device or this group. The message says why."""


def backends(name: str, interpret: bool, device: jax.Device) -> list[Backend]:
    """The back ends that `name` allows and this JAX has, best first. `probe` tells which work."""
    present = {"mosaic": _jax.HAS_MOSAIC_GPU, "triton": _jax.HAS_TRITON}
    if interpret and name == "mosaic":
        return [Mosaic(interpret=True)]  # Only its launch needs a newer JAX.
    if name != "auto" and not present[name]:
        needs = {"mosaic": "0.11.2 or later", "triton": "0.12.1 or earlier"}[name]
        raise Unsupported(f"{_BACKENDS[name].title} kernels need JAX {needs}")
    allowed = [_BACKENDS[each] for each in _BACKENDS if present[each] and name in (each, "auto")]
    if interpret:
        return [each(interpret=True) for each in allowed]
    capability = getattr(device, "compute_capability", Backend.capability)
    if not capability[:1].isdigit():  # AMD's GPUs have a name in this place.
        raise Unsupported(f"kernels need an NVIDIA GPU, not {device.device_kind}")
    return [each(False, device.device_kind, capability) for each in allowed]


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
        with kernel_scope(backend):
            if not backend.interpret:
                _try_lowering(group, backend, arguments)
            return jax.make_jaxpr(jax.jit(launch))(*arguments)
    except Exception as error:
        cause = first_line(error)
        raise Unsupported(f"{backend.title} could not lower the kernel: {cause}") from error


def _try_lowering(group: Group, backend: Backend, arguments: Sequence[Any]) -> None:
    """Leaves of the same shapes get the same code, so one of each kind is enough."""
    kinds = {(leaf.shape, *(o.shape for o in leaf.operands)): leaf for leaf in group.leaves}
    leaves = tuple(dataclasses.replace(leaf, pooled=()) for leaf in kinds.values())
    sample = jax.jit(functools.partial(run_group, Group(group.formula, leaves), backend))
    sample.trace(*arguments).lower(lowering_platforms=("cuda",))
