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
