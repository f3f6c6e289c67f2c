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

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> loss = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True).sum()
        >>> testing = [FuseAttention(backend="cudnn", interpret=True)]
        >>> step = jaxfuse.fuse(jax.value_and_grad(loss), passes=testing)
        >>> "kernel, with causal" in str(step.explain(*[jnp.ones((1, 128, 4, 64))] * 3))
        True

    Notes:
        No kernel has been run. Tokamax's are compiled for an H100, and cuDNN's doesn't compile without a
        GPU. The tests run each call through the back end's plain reference.

        Attention is found by data flow, under `scan`, `checkpoint` and `vmap` too. It may have a scale, a
        `tanh` cap, a bias, grouped heads, and a mask as a `where` or as an added constant of -1e9 or
        less. cuDNN takes no cap, no bias and no window to the right. The equations that follow the softmax
        must reduce to just what calculus says the gradient is. Scores are taken to stay below 4e8.

        Kernels take 16-bit floats, or what was widened from them: no type is lowered. The trial is at
        your head size, type and kind of mask, forward and backward. On a mesh each device runs its own
        sequences and heads. A query that sees no key gets what `jit` gives it.

        The report says why attention stays as it is:

        - It has dropout, its probabilities are read elsewhere, or its bias or scale is trained.
        - The mask's value is too mild to hide a key, or scores are scaled after they are masked.
        - A query may see no key, and what it then gets can't be kept: padding is an added -1e9 (use
          `where`, or `finfo.min`), or meets a bias that is only known at run time.
        - The softmax's maximum has a gradient. Use `jax.nn.softmax`, or `stop_gradient`.
        - Its gradient is taken through a `cond`, one sequence lies on several devices, or the step is
          under an outer `jit`, `grad` or `vmap`.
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
