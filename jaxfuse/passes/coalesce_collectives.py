"""The settings of `CoalesceCollectives`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jaxfuse.arguments import check_count
from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import BuiltIn
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.coalesce_collectives import Coalesce

# What PyTorch's DDP packs.
_USUAL_BUCKET_BYTES = 25 << 20


@dataclasses.dataclass(frozen=True)
class CoalesceCollectives(BuiltIn):
    """Makes fewer reductions between devices.

    A `psum`, `pmean` or `psum_scatter` that is only added into a loop's carry runs once, after it.
    So does a sum over sharded rows, such as a replicated weight's gradient, without `shard_map`.
    One stays if another term, or the total's start, may cancel it.

    Args:
        bucket_bytes: Packs reductions into flat buffers of at most this size, and moves them out
            of loops even where the carry grows. `None` leaves it to XLA to combine them.
        wire_dtype: Sends wider floats in this type, and casts the results back. This is lossy.
    """

    bucket_bytes: int | None = None
    wire_dtype: Any = None

    def __post_init__(self) -> None:
        if self.bucket_bytes is not None:
            check_count("bucket_bytes", self.bucket_bytes)
        if self.wire_dtype is not None:
            _check_float("wire_dtype", self.wire_dtype)

    @property
    def is_forced(self) -> bool:
        return self.bucket_bytes is not None or self.wire_dtype is not None

    def variants(self) -> Sequence[Finder]:
        return [dataclasses.replace(self, bucket_bytes=self.bucket_bytes or _USUAL_BUCKET_BYTES)]

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        wire = None if self.wire_dtype is None else jnp.dtype(self.wire_dtype).name
        size = self.bucket_bytes and int(self.bucket_bytes)
        return [Coalesce(size is not None or not self.is_forced, size, wire)]


def _check_float(name: str, value: Any) -> None:
    problem = f"{name} must be a floating-point dtype, such as jnp.bfloat16, but got {value!r}"
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise TypeError(problem) from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(problem)
