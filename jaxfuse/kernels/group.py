"""The description of a kernel: one elementwise formula, and the leaves that it is applied to.

It is plain, hashable data that names no variable and no back end, so equal groups share a kernel.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxfuse.kernels import operations

Shape = tuple[int, ...]

# Offsets are 32-bit.
MAX_ELEMENTS = 2**31


@dataclasses.dataclass(frozen=True)
class Load:
    """The leaf's operand at `position`."""

    position: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Constant:
    """A scalar, kept as bytes so that NaN equals NaN and the two zeros differ."""

    data: bytes
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Apply:
    """An operation on the values of earlier steps."""

    operation: str
    inputs: tuple[int, ...]
    params: tuple[int, ...]
    dtype: np.dtype


Step = Load | Constant | Apply


@dataclasses.dataclass(frozen=True)
class Formula:
    """What is computed for each element, whatever the shape.

    Attributes:
        steps: The computation, in order.
        results: The steps whose values are written out.
        sums: The steps whose values are summed over the whole leaf.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    sums: tuple[int, ...] = ()

    # Under `jit` it is traced once for all the leaves.
    @functools.partial(jax.jit, static_argnums=(0, 2))
    def evaluate(
        self, operands: Sequence[jax.Array], shape: Shape
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The results and the values to sum, on blocks of this shape."""
        values: list[jax.Array] = []
        for step in self.steps:
            match step:
                case Load(position):
                    values.append(operands[position])
                case Constant(data, dtype):
                    values.append(lax.full(shape, np.frombuffer(data, dtype)[0], dtype))
                case Apply(operation, inputs, params, dtype):
                    blocks = [values[i] for i in inputs]
                    values.append(operations.apply(operation, blocks, params, dtype))
        return [values[i] for i in self.results], [values[i] for i in self.sums]


@dataclasses.dataclass(frozen=True)
class Operand:
    """One of the kernel's arguments, seen with a shape that broadcasts to its leaf's."""

    argument: int
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One application of the formula.

    Attributes:
        shape: The shape of the results. It is not empty of elements.
        operands: What the formula loads.
        overwrites: For each result, the argument whose buffer it takes, if any. No other leaf may
            read that argument.
        pooled: The positions of the sums that are only ever added to the previous leaf's. They
            are counted there, and come back as zero here, which saves a reduction.
    """

    shape: Shape
    operands: tuple[Operand, ...]
    overwrites: tuple[int | None, ...]
    pooled: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Group:
    """One launch. Its outputs are each leaf's results and then its sums, leaf after leaf."""

    formula: Formula
    leaves: tuple[Leaf, ...]

    @property
    def name(self) -> str:
        """A name for profiles that is the same in every process."""
        applied = [step.operation for step in self.formula.steps if isinstance(step, Apply)]
        summary = "_".join(list(dict.fromkeys(applied))[:4])
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return f"jaxfuse_{summary}_x{len(self.leaves)}_{digest}"
