"""The Mosaic GPU back end."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxfuse.kernels import blocks
from jaxfuse.kernels.backend import Backend, Launch, Ref, pallas_call
from jaxfuse.kernels.group import Shape

_THREADS = 128
_VECTOR = 4  # 16 bytes of float32 in one access.
_BLOCK = 2 * _VECTOR * _THREADS


class Mosaic(Backend):
    """Accesses have no masks and come in multiples of the 128 threads of a program.

    So a leaf is covered exactly: by full blocks, then by blocks of 128, and then by one program
    for each of the elements left, which all run at once.
    """

    title = "Mosaic GPU"
    lacks = frozenset({"cbrt", "ceil", "expm1", "floor", "log1p", "pow", "tan"})
    exportable = True

    def can_broadcast(self, shape: Shape, operand_shape: Shape) -> bool:
        innermost, _ = blocks.runs(shape, operand_shape)[0]
        return innermost % _THREADS == 0

    def widths(self, shape: Shape, broadcast_shapes: Sequence[Shape]) -> Sequence[int]:
        if broadcast_shapes:
            # No block may straddle a row of a broadcast operand.
            rows = (blocks.runs(shape, operand)[0][0] for operand in broadcast_shapes)
            return (math.gcd(_BLOCK, *rows),)
        return _BLOCK, _THREADS, 1

    def block_shape(self, width: int) -> Shape:
        return (width,) if width > 1 else ()

    def load(self, ref: Ref, start: jax.Array, width: int) -> jax.Array:
        return self._spread(ref[pl.ds(start, width)]) if width > 1 else ref[start]

    def load_broadcast(
        self, ref: Ref, start: jax.Array, width: int, shape: Shape, operand_shape: Shape
    ) -> jax.Array:
        _, varies_in_block = blocks.runs(shape, operand_shape)[0]
        offset = blocks.broadcast_offset(start, shape, operand_shape)
        return self.load(ref, offset, width if varies_in_block else 1)

    def finish_loads(self) -> None:
        """Mosaic puts a barrier before each store by itself."""

    def store(self, ref: Ref, start: jax.Array, block: jax.Array) -> None:
        ref[pl.ds(start, block.size) if block.ndim else start] = block

    def sum(self, block: jax.Array, start: jax.Array, size: int) -> jax.Array:
        return jnp.sum(self._spread(block)) if block.ndim else block

    def _spread(self, block: jax.Array) -> jax.Array:
        """One layout over the threads for every dtype, so that any two blocks can be combined."""
        if self.interpret:
            return block
        from jax.experimental.pallas import mosaic_gpu as plgpu

        vector = min(_VECTOR, block.size // _THREADS)
        return plgpu.layout_cast(block, plgpu.Layout.WG_STRIDED(block.shape, vector))

    def run(self, launch: Launch, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if self.interpret:
            # Mosaic's own interpreter calls back into Python, in order, for every access. It
            # would give a pure program effects.
            return pallas_call(launch, inputs, interpret=True)
        from jax.experimental.pallas import mosaic_gpu as plgpu

        overwritten = {i: jax.new_ref(inputs[i]) for i in launch.aliases}
        reused = {launch.aliases[i]: ref for i, ref in overwritten.items()}
        read = [i for i in range(len(inputs)) if i not in overwritten]
        fresh = [i for i in range(len(launch.outputs)) if i not in reused]

        def kernel(*refs: Ref) -> None:
            input_refs = _merged(overwritten, read, refs[: len(read)])
            output_refs = _merged(reused, fresh, refs[len(read) :])
            launch.body(lax.axis_index("program"), input_refs, output_refs)

        written = plgpu.kernel(
            kernel,
            out_type=[launch.outputs[i] for i in fresh],
            grid=(launch.programs,),
            grid_names=("program",),
            kernel_name=launch.name,
            # Layouts are stated, and inferring them takes long for a kernel of many leaves.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(*(inputs[i] for i in read))
        return _merged({i: jax.freeze(ref) for i, ref in reused.items()}, fresh, written)


def _merged(known: dict[int, Ref], positions: Sequence[int], rest: Sequence[Ref]) -> list[Ref]:
    everything = known | dict(zip(positions, rest, strict=True))
    return [everything[i] for i in range(len(everything))]
