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

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> from jax import P, lax
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        >>> @jax.shard_map(mesh=mesh, in_specs=P(None, "data"), out_specs=P())
        ... def total(microbatches):
        ...     add = lambda total, x: (total + lax.pmean(x.T @ x, "data"), None)
        ...     return lax.scan(add, jnp.zeros((16, 16)), microbatches)[0]
        >>> "moved out of the loop" in str(jaxfuse.fuse(total).explain(jnp.ones((4, 64, 16))))
        True

    Notes:
        What leaves a loop:

        - A reduction that is only added into a carry that the loop doesn't otherwise read. Widening
          casts, linear functions of it, and scales that are the same on every trip may lie in between.
        - Without `shard_map`, the carry gets a row for each device. The weights must be replicated, the
          arguments on one mesh whose axes are all automatic or all explicit, and the sum not `float16`
          or scaled by what may be infinite. Nothing is packed there, and `wire_dtype` has no effect.
        - A `psum_scatter` needs a carry as large as its operand, and a narrower sum one of `float32`. By
          default these move only if the estimated peak grows by at most 2%.

        Added up apart, floats that cancel on each trip would leave the small difference of large totals:

        | Stays                                    | Moves                                       |
        | `total + (pmean(x) - shift)`             | `total + pmean(x - shift)`                  |
        | `total + (pmean(grad) + decay * w)`      | The decay in the loss, or in the optimizer  |
        | `total + (pmean(a) - pmean(b))`          | `total + pmean(a - b)`                      |
        | A start that isn't known to be zero      | Zeros, with the old total added afterwards  |
        | `total + pmean(x).astype(jnp.bfloat16)`  | A `float32` total, cast after the loop      |

        The devices' terms may also cancel each other. In a loop of over 16 trips, or of unknown length,
        each device keeps what its total lost to rounding in a second array. A gradient gets none, since it
        would seldom fit, so its rounding error can grow by a factor of the number of trips. A device's
        total can overflow where terms lie within that factor of `float32`'s largest value.

        What stays:

        - A reduction that a `cond`, a custom derivative or a `shard_map` in the body parts from the
          carry, one whose scale comes from a callback or a `custom_vjp` in the body, and those of
          `unreduced` values or with XLA metadata.
        - One in a loop that doesn't provably make as many trips on every device. Under
          `check_vma=False` its bounds must come from constants, unsplit inputs, or a reduction.
        - Accumulation across calls, as in `optax.MultiSteps`. Use `make_train_step(accumulate=...)`.

        Reductions share a bucket if they have the same operation, axes, groups and dtype, lie in the same
        loop body or branch, and wait for equally long chains of collectives. The first bucket holds at most
        1 MiB, so that communication starts early. A `wire_dtype` of `float16` can overflow.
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
