"""Whether a back end works on some devices, found by trying a small kernel there."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfuse.kernels import trials
from jaxfuse.kernels.backend import Backend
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


@dataclasses.dataclass(frozen=True)
class _Trial:
    backend: Backend = dataclasses.field(compare=False, repr=False)

    def __call__(self, device: jax.Device) -> None:
        _try_out(self.backend, device)


def require(backend: Backend, devices: Sequence[jax.Device]) -> None:
    """See `trials.require`."""
    if not backend.interpret:
        trials.require(backend.title, _Trial(backend), devices)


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
        if trials.can_run(device):
            expected = results(jax.jit(with_xla).lower(*types).compile())
            if not all(map(functools.partial(np.allclose, rtol=1e-4), results(kernel), expected)):
                raise ArithmeticError("its result differs from XLA's")
