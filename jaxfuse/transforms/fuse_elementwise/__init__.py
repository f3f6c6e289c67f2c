"""`FuseElementwise`: elementwise chains become Pallas kernels, many leaves to a launch.

a = sub w1 (mul rate g1)
b = sub w2 (mul rate g2)      ->    a, b = elementwise_kernel rate w1 g1 w2 g2
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, on_one_device, target_of
from jaxfuse.errors import JaxfuseWarning
from jaxfuse.ir import Graph, Scope, descend, inline_calls
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.fuse_elementwise.buffers import boundary_within, outermost_boundary
from jaxfuse.transforms.fuse_elementwise.equations import is_elementwise
from jaxfuse.transforms.fuse_elementwise.planning import Kernel, plan
from jaxfuse.transforms.splicing import Edit

if TYPE_CHECKING:
    from jaxfuse.kernels.backend import Backend

_TO_GET_KERNELS = (
    "kernels need the ptxas and libdevice of a CUDA toolkit that supports this GPU: "
    'pip install "jax[cuda13]", or set CUDA_ROOT to a toolkit'
)
_TO_AGREE = "compile the first step in every process at about the same time"
_warned: set[str] = set()


@dataclasses.dataclass(frozen=True)
class MakeKernels(Action):
    """Kernels may add `spare_bytes` to the peak. With `None` it makes all that are legal."""

    backend: str
    interpret: bool
    min_ops: int
    spare_bytes: int | None

    name, hint, needs_tools = "the kernels", 'policy="always" makes them anyway', True

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        # These load Pallas.
        from jaxfuse.kernels.agreement import NoAnswer
        from jaxfuse.kernels.build import Unsupported, backends
        from jaxfuse.kernels.trials import Unusable

        devices = context.devices or jax.devices()
        try:
            candidates = backends(self.backend, self.interpret, devices[0])
        except Unsupported as reason:
            context.declined(str(reason))
            return jaxpr

        faults, hint = [], _TO_GET_KERNELS
        for backend in candidates:
            attempt = dataclasses.replace(context, findings=[])
            try:
                fused = self._run_with(backend, devices, jaxpr, attempt)
            except Unusable as fault:
                faults.append(str(fault))
            except NoAnswer as silence:
                faults, hint = [str(silence)], _TO_AGREE
                break
            else:
                context.findings += attempt.findings
                return fused
        _leave_out("; ".join(faults), hint, context)
        return jaxpr

    def _run_with(
        self,
        backend: "Backend",
        devices: Sequence[jax.Device],
        jaxpr: ClosedJaxpr,
        context: Context,
    ) -> ClosedJaxpr:
        from jaxfuse.kernels.build import Unsupported
        from jaxfuse.kernels.probe import require
        from jaxfuse.transforms.fuse_elementwise.rewriting import rewrite

        flat = inline_calls(jaxpr)
        boundary = outermost_boundary(flat, context.aliases, context.nested)
        shardings = dict(zip(flat.jaxpr.invars, context.in_shardings))

        def fuse_body(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if scope.parents and is_elementwise(scope.parents[-1], backend.lacks):
                return body  # The whole call joins a chain further out.
            whole = on_one_device(context, scope)
            if not whole and (context.devices is None or scope.manual_axes):
                reason = "how the arrays lie across devices can't be seen from here"
                context.declined(reason, hint="fuse the outermost function, or map over every axis")
                return body
            graph = Graph(body)
            planned = plan(
                graph,
                spare_bytes=self.spare_bytes,
                target=target_of(context),
                min_ops=self.min_ops,
                lacking=backend.lacks,
                boundary=boundary_within(scope, boundary),
                shardings=None if whole else shardings,
            )
            for position, reason in planned.declined:
                context.declined(reason, graph.eqns[position])
            if planned.kernels:  # A step that gets none is not held up, or warned about.
                require(backend, devices)
            edit = Edit(graph)
            for kernel in planned.kernels:
                last = graph.eqns[kernel.chains[0].positions[-1]]
                try:
                    rewrite(edit, kernel, backend)
                except Unsupported as reason:
                    context.declined(str(reason), last)
                else:
                    context.applied(_describe(kernel, backend.title), last)
            return edit.finish()

        fused = descend(flat, fuse_body)
        return jaxpr if fused is flat else fused


def _leave_out(reason: str, hint: str, context: Context) -> None:
    context.declined(reason, hint=hint)
    if reason not in _warned:
        _warned.add(reason)
        message = f"FuseElementwise leaves its kernels out, and XLA does their work: {reason}"
        warnings.warn(f"{message}. Hint: {hint}.", JaxfuseWarning, stacklevel=2)


def _describe(kernel: Kernel, backend: str) -> str:
    count, operations = len(kernel.chains), kernel.chains[0].operations
    chains = "a chain" if count == 1 else f"{count} chains"
    return f"{chains} of {operations} operations in one {backend} launch, {kernel.group.name}"
