"""Which elements each program of a kernel's grid works on."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfuse.kernels.group import Shape


@dataclasses.dataclass(frozen=True)
class Span:
    """Consecutive programs that each take `width` consecutive elements of one flattened leaf."""

    leaf: int
    programs: range
    start: int
    width: int


def spans(sizes: Sequence[int], widths: Sequence[Sequence[int]]) -> list[Span]:
    """Covers each leaf with blocks of its widths, widest first. The last width may overhang."""
    found: list[Span] = []
    programs = 0
    for leaf, (size, choices) in enumerate(zip(sizes, widths, strict=True)):
        start = 0
        for width in choices:
            overhang = width - 1 if width == choices[-1] else 0
            if count := (size - start + overhang) // width:
                found.append(Span(leaf, range(programs, programs + count), start, width))
                programs += count
                start += count * width
    return found


def dispatch(program: jax.Array, among: Sequence[Span], run: Callable[[Span], None]) -> None:
    """Runs the span that holds `program`, found by bisection."""
    if len(among) == 1:
        return run(among[0])
    before, after = among[: len(among) // 2], among[len(among) // 2 :]
    return lax.cond(
        program < after[0].programs.start,
        lambda: dispatch(program, before, run),
        lambda: dispatch(program, after, run),
    )


def runs(shape: Shape, operand_shape: Shape) -> list[tuple[int, bool]]:
    """Runs of dimensions, innermost first: each one's size, and whether the operand has it."""
    dims = [(n, m == n) for n, m in zip(shape, operand_shape, strict=True) if n > 1]
    merged = itertools.groupby(reversed(dims), key=lambda dim: dim[1])
    return [(math.prod(n for n, _ in run), present) for present, run in merged]


def broadcast_offset(index: jax.Array, shape: Shape, operand_shape: Shape) -> jax.Array:
    """Where a flattened operand keeps the element that lands at `index` of the flattened leaf."""
    offset, stride = jnp.zeros_like(index), 1
    for size, present in runs(shape, operand_shape):
        divisor = jnp.full_like(index, size)
        if present:
            offset += lax.rem(index, divisor) * stride
            stride *= size
        index = lax.div(index, divisor)
    return offset
