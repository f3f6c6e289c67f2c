"""Whether a back end works on some devices, found by trying a small kernel there."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfuse.kernels.agreement import agreed
from jaxfuse.kernels.backend import Backend
from jaxfuse.kernels.build import first_line
from jaxfuse.kernels.generate import run_group
from jaxfuse.kernels.group import Apply, Formula, Group, Leaf, Load, Operand
from jaxfuse.kernels.primitive import kernel_scope

_F32, _BF16 = np.dtype("float32"), np.dtype(jnp.bfloat16)
_FORMULA = Formula(
    steps=(
        Load(0, _F32),
        Load(1, _BF16),
        Load(2, _F32),
        Apply("convert_element_type", (1,), (), _F32),
        Apply("mul", (3, 2), (), _F32),
        Apply("tanh", (0,), (), _F32),  # From the CUDA toolkit's libdevice.
        Apply("add", (5, 4), (), _F32),
    ),
    results=(6,),
    sums=(6,),
)
# A block of each width, updated in place.
_SHAPE = (1024 + 128 + 2,)
_OPERANDS = Operand(0, _SHAPE), Operand(1, _SHAPE), Operand(2, (1,))
_GROUP = Group(_FORMULA, (Leaf(_SHAPE, _OPERANDS, overwrites=(0,)),))


class Unusable(Exception):
    """A back end doesn't work on these devices. The message says why."""


def require(backend: Backend, devices: Sequence[jax.Device]) -> None:
    """Raises `Unusable`, in all the processes that own `devices` or in none of them.

    Raises:
        NoAnswer: If one of those processes didn't get here in time.
    """
    if backend.interpret:
        return
    owners = frozenset(device.process_index for device in devices if _can_run(device))
    is_own = lambda device: not _can_run(device) or device.process_index == jax.process_index()
    own = [device for device in devices if is_own(device)] or jax.local_devices()
    kinds = {(device.device_kind, _can_run(device)): device for device in own}
    fault = next(filter(None, (_fault(backend, device) for device in kinds.values())), None)
    if len(owners) > 1 and jax.process_index() in owners:
        all_kinds = sorted({device.device_kind for device in devices})
        fault = agreed(f"{backend.title} on {all_kinds}", owners, fault)
    if fault:
        raise Unusable(fault)


def _can_run(device: jax.Device) -> bool:
    return device.client.runtime_type != "compile_only_runtime"


# For each back end and kind of device, what went wrong, or `None`.
_faults: dict[tuple[Any, ...], str | None] = {}


def _fault(backend: Backend, device: jax.Device) -> str | None:
    key = backend.title, device.device_kind, _can_run(device)
    if key not in _faults:
        # A new thread is outside the caller's trace, mesh and other settings.
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(_try_out, backend, device).exception()
        failed = f"{backend.title} failed a test kernel on {device.device_kind}"
        _faults[key] = None if error is None else f"{failed} ({first_line(error)})"
    return _faults[key]


def _try_out(backend: Backend, device: jax.Device) -> None:
    ramp = np.linspace(0.5, 2, _SHAPE[0], dtype=_F32)
    arguments = ramp, ramp[::-1].astype(_BF16), np.array([0.25], _F32)
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("probe",)), jax.P())
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments]

    def with_kernel(*arguments: jax.Array) -> list[jax.Array]:
        with kernel_scope(backend):
            return run_group(_GROUP, backend, *arguments)

    def with_xla(x: jax.Array, y: jax.Array, rate: jax.Array) -> list[jax.Array]:
        result = jnp.tanh(x) + y.astype(_F32) * rate
        return [result, result.sum()]

    def results(compiled: jax.stages.Compiled) -> list[np.ndarray]:
        return jax.device_get(compiled(*jax.device_put(arguments, sharding)))

    with jax.disable_jit(False):
        traced = jax.jit(with_kernel).trace(*types)
        with kernel_scope(backend):
            kernel = traced.lower().compile()
        if _can_run(device):
            expected = results(jax.jit(with_xla).lower(*types).compile())
            if not all(map(functools.partial(np.allclose, rtol=1e-4), results(kernel), expected)):
                raise ArithmeticError("its result differs from XLA's")
