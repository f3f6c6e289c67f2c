"""The interface between a pass and whatever runs it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Protocol, runtime_checkable

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import Sharding

from jaxfuse._jax import without_dead_code
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.cost import Estimate, Target, estimate, target_for
from jaxfuse.cost.partitioning import device_flops
from jaxfuse.ir import Scope, user_line


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that a pass did or left."""

    kind: Literal["applied", "declined", "failed"]
    message: str
    line: tuple[str, int] | None = None
    hint: str | None = None


@dataclasses.dataclass
class Context:
    """What a pass may know of the call, and where it says what it did.

    Attributes:
        platform: `"cpu"`, `"gpu"` or `"tpu"`.
        devices: Where the call runs. `None` if they can't be seen, as under an outer `jit`.
        in_shardings: For each input of the jaxpr, its sharding if it spans several devices.
        donated: For each input of the jaxpr, whether it is donated.
        aliases: For each donated input, the position of the output that takes its buffer.
        nested: Whether another transformation surrounds the call. Then no option takes effect.
        compiler_options: The XLA options that the pass asks for. Add to it. The user's own win.
        findings: What `applied` and `declined` recorded.
    """

    platform: str = dataclasses.field(default_factory=jax.default_backend)
    devices: tuple[jax.Device, ...] | None = None
    in_shardings: tuple[Sharding | None, ...] = ()
    donated: tuple[bool, ...] = ()
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    nested: bool = False
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def applied(self, message: str, eqn: JaxprEqn | None = None) -> None:
        """Reports a rewrite, at the user's line for `eqn`. Equal messages become one entry."""
        self.findings.append(Finding("applied", message, eqn and user_line(eqn)))

    def declined(self, reason: str, eqn: JaxprEqn | None = None, hint: str | None = None) -> None:
        """Reports a rewrite that was left out. `hint` says what would unblock it."""
        self.findings.append(Finding("declined", reason, eqn and user_line(eqn), hint))


def target_of(context: Context) -> Target:
    return target_for(context.platform, context.devices[0] if context.devices else None)


def estimate_in(context: Context, jaxpr: ClosedJaxpr, options: Mapping[str, Any]) -> Estimate:
    """The cost of the call if it ran `jaxpr`, compiled with these options and the context's own."""
    target = target_of(context)
    return estimate(
        jaxpr,
        target,
        devices=len(context.devices or ()) or 1,
        in_shardings=context.in_shardings,
        aliases=context.aliases,
        frugal=target.compiler.is_frugal({**options, **context.compiler_options}),
    )


def shardings_in(context: Context, jaxpr: ClosedJaxpr) -> Shardings:
    return Shardings(jaxpr, context.in_shardings, len(context.devices or ()))


def on_one_device(context: Context, scope: Scope) -> bool:
    """Whether each value in `scope` is known to lie whole on one device."""
    meshes = [eqn.params["mesh"] for eqn in scope.shard_maps]
    mesh = meshes[-1] if meshes else jax.sharding.get_abstract_mesh()
    manual = {*scope.manual_axes, *mesh.manual_axes}
    if manual:
        return all(axis in manual or length == 1 for axis, length in mesh.shape.items())
    return context.devices is not None and len(context.devices) == 1


@runtime_checkable
class Pass(Protocol):
    """A rewrite of a closed jaxpr. Write one as a frozen dataclass."""

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        """Returns a jaxpr with the same types and results, or `jaxpr` itself for no change."""


def live_flops(context: Context, jaxpr: ClosedJaxpr) -> int:
    """For each device, without dead code."""
    live = without_dead_code(jaxpr)
    return device_flops(live, shardings_in(context, live))
