"""The settings of `FuseAttention`."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from jax.extend.core import ClosedJaxpr

from jaxfuse.arguments import check_choice
from jaxfuse.context import Context
from jaxfuse.objective import Objective
from jaxfuse.passes.base import WithPolicy
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.fuse_attention import CallKernels


@dataclasses.dataclass(frozen=True)
class FuseAttention(WithPolicy):
    """Runs plainly written attention, and its gradient, as a FlashAttention kernel on a GPU.

    Attributes:
        policy: `"profitable"` takes attention over at least 64 keys, if the step's peak allows.
            `"always"` takes all that a kernel can run.
        backend: `"mosaic"` (Tokamax, from the extra `attention`), `"cudnn"`, or `"auto"` for the first
            of them that passes a trial on the GPU.
        interpret: Whether the back end's plain reference runs in place of its kernel, wherever that is
            legal. A CPU can do that, in float32 too. It is for testing.
    """

    backend: Literal["auto", "mosaic", "cudnn"] = "auto"
    interpret: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("backend", self.backend, "auto", "mosaic", "cudnn")
        check_choice("interpret", self.interpret, False, True)

    @property
    def is_forced(self) -> bool:
        return super().is_forced or self.interpret

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if objective.target.compiler.runs_kernels or self.interpret:
            return [CallKernels(self.backend, self.interpret, self.is_forced)]
        testing = (
            "interpret=True runs their reference here, for testing" if self.is_forced else None
        )
        context.declined(
            f"kernels are for GPUs, not for a {objective.target.platform.upper()}", hint=testing
        )
        return []
