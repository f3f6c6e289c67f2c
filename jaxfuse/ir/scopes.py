"""The one descent into sub-jaxprs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse._jax import AxisName
from jaxfuse.ir.control_flow import bodies, control, form_of
from jaxfuse.ir.inlining import inline_calls, map_bodies
from jaxfuse.ir.rules import Form

# Where an equation is, alike in every process: for each equation around it, its position and the
# number of the body, and then its own position.
Site = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where a jaxpr sits: the equations around it, outermost first."""

    parents: tuple[JaxprEqn, ...] = ()
    path: Site = ()

    def enter(self, eqn: JaxprEqn, position: int, body: int) -> "Scope":
        return Scope((*self.parents, eqn), (*self.path, position, body))

    def site(self, position: int) -> Site:
        return *self.path, position

    def within(self, *forms: Form) -> bool:
        return any(form_of(eqn) in forms for eqn in self.parents)

    @property
    def shard_maps(self) -> list[JaxprEqn]:
        return [eqn for eqn in self.parents if form_of(eqn) is Form.SHARD_MAP]

    @property
    def manual_axes(self) -> dict[AxisName, int]:
        """The size of each mesh axis that an enclosing `shard_map` maps over."""
        return {
            axis: length
            for eqn in self.shard_maps
            for axis, length in eqn.params["mesh"].shape.items()
            if axis in eqn.params["newly_manual_axes"]
        }

    @property
    def trips(self) -> int:
        """How often the enclosing `scan`s run the jaxpr."""
        return math.prod(n for eqn in self.parents if (n := control(eqn).trips) is not None)


def walk(jaxpr: ClosedJaxpr) -> Iterator[tuple[JaxprEqn, Scope]]:
    """Every equation at every depth, with its scope."""
    pending = [(jaxpr, Scope())]
    while pending:
        body, scope = pending.pop()
        for at, eqn in enumerate(body.eqns):
            yield eqn, scope
            pending += [(inner, scope.enter(eqn, at, n)) for n, inner in enumerate(bodies(eqn))]


def with_nested(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equation, and every one inside it."""
    return [eqn, *(inner for body in bodies(eqn) for inner, _ in walk(body))]


def holds(eqn: JaxprEqn, names: Collection[str]) -> bool:
    """Whether the equation is one of these primitives, or has one inside."""
    return any(each.primitive.name in names for each in with_nested(eqn))


def descend(
    jaxpr: ClosedJaxpr, rewrite: Callable[[ClosedJaxpr, Scope], ClosedJaxpr]
) -> ClosedJaxpr:
    """Applies `rewrite` to each sub-jaxpr, innermost first, and then to `jaxpr`.

    Plain nested calls are inlined first. `rewrite` runs in the context that its jaxpr was traced
    in, so inside a `shard_map` it can trace collectives. It returns its argument for "no change",
    and so does `descend`.
    """

    flat = inline_calls(jaxpr)
    rewritten = _visit(rewrite, flat, Scope())
    return jaxpr if rewritten is flat else rewritten


def _visit(
    rewrite: Callable[[ClosedJaxpr, Scope], ClosedJaxpr], body: ClosedJaxpr, scope: Scope
) -> ClosedJaxpr:
    return rewrite(rewrite_bodies(body, scope, functools.partial(_visit, rewrite)), scope)


def rewrite_bodies(
    jaxpr: ClosedJaxpr, scope: Scope, rewrite: Callable[[ClosedJaxpr, Scope], ClosedJaxpr]
) -> ClosedJaxpr:
    """One level of `descend`, for a pass that works from the outside in."""
    places = {id(eqn): (at, itertools.count()) for at, eqn in enumerate(jaxpr.eqns) if form_of(eqn)}

    def rewrite_inside(body: ClosedJaxpr, eqn: JaxprEqn) -> ClosedJaxpr:
        position, numbers = places[id(eqn)]
        with _jax.inside(eqn):
            return rewrite(body, scope.enter(eqn, position, next(numbers)))

    return map_bodies(jaxpr, rewrite_inside)
