"""The settings of `FuseElementwise`."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from jax.extend.core import ClosedJaxpr

from jaxfuse.arguments import check_choice, check_count
from jaxfuse.context import Context
from jaxfuse.ir import nbytes
from jaxfuse.objective import GROWTH, Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.fuse_elementwise import MakeKernels


@dataclasses.dataclass(frozen=True)
class FuseElementwise(WithPolicy):
    """Turns elementwise chains into Pallas GPU kernels.

    XLA launches one kernel for each leaf of an optimizer's state. Here independent chains that
    compute the same formula share a launch, whatever their shapes, and write in place.

    Attributes:
        policy: `"profitable"` takes only the updates of many small leaves, on a GPU. `"always"`
            takes every chain that it can.
        backend: `"mosaic"`, `"triton"`, or `"auto"` for the first of them that passes a test
            kernel on the GPU. If none does, kernels are left out with a warning.
        interpret: Whether kernels run as plain JAX, which a CPU can do. It is for testing.
        min_ops: The fewest elementwise operations that make a chain.

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> update = lambda state, grads: jax.tree.map(lambda w, g: 0.9 * w - 0.1 * g, state, grads)
        >>> step = jaxfuse.fuse(update, passes=[FuseElementwise("always", interpret=True)])
        >>> leaves = {"kernel": jnp.ones((16, 128)), "bias": jnp.ones(128)}
        >>> "2 chains" in str(step.explain(leaves, leaves))
        True

    Notes:
        The kernels are compiled for an H100 and interpreted. They have not run on a GPU, and their block
        sizes are not tuned. Mosaic needs JAX 0.11.2 or later, and Triton 0.12.1 or earlier.

        A kernel takes up to 16 leaves, shard by shard, and never concatenates them. XLA computes its
        scalars. `"profitable"` takes a chain if all of these hold:

        - It reads an input of the step, and all that it writes is returned, in place of donated or
          loop-carried state or as a new result. Under an outer `jit` that can't be seen.
        - Its arrays have at most 65,536 elements, none is a mask or a broadcast, and they are in memory
          under `jit` too.
        - At least 8 chains share launches, and the gradients that wait for them are at most 1% of the peak.

        The processes that share a step's devices all get kernels, or none does. A call waits 30 seconds
        for the others' trials, and `trace`, `lower` and `explain` don't wait.

        - `"always"` can be slower than `jit` and take more memory, since XLA can't fuse a kernel with
          its neighbours. Each distinct kernel adds to the first call's time.
        - An outer `grad`, `jvp`, `vmap` or `checkify`, and other platforms under `jax.export`, get the
          original equations. An export keeps Mosaic's kernels for CUDA, and has no place for Triton's.
        - A compiler that aborts the process does so on the trial too. Leave the pass out of `passes`.
        - An operation that a back end lacks splits its chain. Mosaic lacks `pow`, `log1p`, `expm1`,
          `floor`, `ceil`, `tan` and `cbrt`, and Triton `erf`. Both leave integer division, shifts, rarer
          functions, and complex, 8-bit float and `uint64` values to XLA. Mosaic follows a broadcast
          only along rows of a multiple of 128 elements.
        - On several devices a chain's operands must have one known sharding. Arrays of over 2**31
          elements on one device are declined.
    """

    backend: Literal["auto", "mosaic", "triton"] = "auto"
    interpret: bool = False
    min_ops: int = 2

    is_quick = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("backend", self.backend, "auto", "mosaic", "triton")
        check_choice("interpret", self.interpret, False, True)
        check_count("min_ops", self.min_ops)

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        target, spare = objective.target, None
        if not target.compiler.runs_kernels and not (self.is_forced and self.interpret):
            testing = "interpret=True runs them here, for testing" if self.is_forced else None
            context.declined(
                f"kernels are for GPUs, not for a {target.platform.upper()}", hint=testing
            )
            return []
        if not self.is_forced:
            temporaries = objective.estimate(jaxpr).timeline.gross_peak
            spare = int(GROWTH / 2 * (sum(map(nbytes, jaxpr.jaxpr.invars)) + temporaries))
        return [MakeKernels(self.backend, self.interpret, int(self.min_ops), spare)]
