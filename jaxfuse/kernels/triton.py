"""The Triton back end, for where in-place Mosaic GPU kernels don't work."""

import importlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxfuse import _jax
from jaxfuse.kernels import blocks
from jaxfuse.kernels.backend import Backend, Launch, Ref, pallas_call
from jaxfuse.kernels.group import Shape

if _jax.HAS_TRITON:
    pltriton = importlib.import_module("jax.experimental.pallas.triton")

_WARPS = 4
_BLOCK = 1024


def _indices(start: jax.Array, width: int) -> jax.Array:
    return start + jnp.arange(width, dtype=jnp.int32)


def _mask(start: jax.Array, width: int, size: int) -> jax.Array | None:
    return _indices(start, width) < size if size % width else None


class Triton(Backend):
    """Every block has the same size, a power of two, and a leaf's last one is masked."""

    title = "Triton"
    lacks = frozenset({"erf"})
    exportable = False

    def can_broadcast(self, shape: Shape, operand_shape: Shape) -> bool:
        return True

    def widths(self, shape: Shape, broadcast_shapes: Sequence[Shape]) -> Sequence[int]:
        return (_BLOCK,)

    def block_shape(self, width: int) -> Shape:
        return (width,)

    def load(self, ref: Ref, start: jax.Array, width: int) -> jax.Array:
        return pltriton.load(ref.at[pl.ds(start, width)], mask=_mask(start, width, ref.size))

    def load_broadcast(
        self, ref: Ref, start: jax.Array, width: int, shape: Shape, operand_shape: Shape
    ) -> jax.Array:
        # Offsets wrap around, so those past the leaf's end need no mask.
        return ref[blocks.broadcast_offset(_indices(start, width), shape, operand_shape)]

    def finish_loads(self) -> None:
        if not self.interpret:
            pltriton.debug_barrier()

    def store(self, ref: Ref, start: jax.Array, block: jax.Array) -> None:
        mask = _mask(start, block.size, ref.size)
        pltriton.store(ref.at[pl.ds(start, block.size)], block, mask=mask)

    def sum(self, block: jax.Array, start: jax.Array, size: int) -> jax.Array:
        mask = _mask(start, block.size, size)
        return jnp.sum(block if mask is None else jnp.where(mask, block, 0))

    def run(self, launch: Launch, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        params = pltriton.CompilerParams(num_warps=_WARPS, num_stages=1)
        return pallas_call(launch, inputs, interpret=self.interpret, compiler_params=params)
