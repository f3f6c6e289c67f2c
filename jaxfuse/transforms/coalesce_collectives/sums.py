"""Planning: which reductions in a loop's body are only added into its carry."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom, Aval, Axes
from jaxfuse.analysis import purity
from jaxfuse.analysis.numbers import at_least_float32, has_short_range, wider
from jaxfuse.analysis.uniformity import Uniformity
from jaxfuse.ir import is_inexact, nbytes
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.coalesce_collectives import digits, reductions
from jaxfuse.transforms.coalesce_collectives.compensation import needs_compensation
from jaxfuse.transforms.coalesce_collectives.routes import (
    TOTAL_IS_READ,
    USED_OTHERWISE,
    Route,
    find_routes,
)
from jaxfuse.transforms.coalesce_collectives.terms import Term, in_one_total

_MAY_OVERFLOW = "it may overflow before it is widened, and loss scaling relies on seeing that"
_UNEVEN_TRIPS = "nothing proves that the loop makes as many trips on every device"


@dataclasses.dataclass(frozen=True)
class Sum:
    """Terms that each device adds up by itself, and the route of their total once it is reduced."""

    terms: Sequence[Term]
    route: Route
    dtype: Any
    is_compensated: bool
    # How much larger a device's own total is than the carry that it stands for.
    extra_bytes: int

    @property
    def members(self) -> list[int]:
        """The reductions."""
        return [term.eqn for term in self.terms if not term.is_whole]


@dataclasses.dataclass(frozen=True)
class LoopSums:
    loop: Loop
    sums: list[Sum]
    blockers: list[tuple[str, JaxprEqn]]


def plan_sums(loop: Loop, uniformity: Uniformity, is_harmless: Callable[[Atom], bool]) -> LoopSums:
    """`is_harmless` says of a total's start that no term can cancel it."""
    routes = find_routes(loop)
    found: dict[int, dict[int, Route]] = {}
    blockers = []
    for index, eqn in enumerate(loop.body.eqns):
        if not reductions.is_reduction(eqn):
            continue
        route, operand = routes.get(eqn.outvars[0], USED_OTHERWISE), eqn.invars[0].aval
        axes = frozenset(purity.axes_of(eqn))
        if eqn.primitive.name not in reductions.SUMS:
            blockers.append(("it is not a sum", eqn))
        elif not _jax.is_plain(eqn):
            blockers.append((reductions.NOT_PLAIN, eqn))
        elif isinstance(route, str):
            blockers.append((route, eqn))
        elif not _only_grows(loop, route.carry, routes):
            blockers.append((TOTAL_IS_READ, eqn))
        elif not _same_trips(loop, axes, operand, uniformity):
            blockers.append((_UNEVEN_TRIPS, eqn))
        elif has_short_range(operand.dtype) and operand.dtype != loop.carry[route.carry].aval.dtype:
            blockers.append((_MAY_OVERFLOW, eqn))
        elif not is_harmless(loop.init[route.carry]):
            blockers.append((digits.LARGE_START, eqn))
        else:
            found.setdefault(route.carry, {})[index] = route
    sums = []
    for position, members in found.items():
        if not is_inexact(loop.carry[position]):
            sums += _exact_sums(loop, members)
        elif isinstance(total := in_one_total(loop, position, members, routes), str):
            blockers += [(total, loop.body.eqns[index]) for index in members]
        else:
            sums.append(_sum(loop, *total))
    return LoopSums(loop, sums, blockers)


def _exact_sums(loop: Loop, members: Mapping[int, Route]) -> list[Sum]:
    """Integers lose nothing, however they are grouped."""
    groups: dict[tuple[Route, Hashable], list[Term]] = {}
    for index, route in members.items():
        eqn = loop.body.eqns[index]
        kind = reductions.kind_of(eqn), eqn.invars[0].aval, reductions.layout_of(eqn)
        groups.setdefault((route, kind), []).append(Term(index))
    return [_sum(loop, terms, route) for (route, _), terms in groups.items()]


def _same_trips(loop: Loop, axes: Axes, operand: Aval, uniformity: Uniformity) -> bool:
    if loop.test is None:
        return True
    [predicate] = loop.test.outvars
    if predicate.aval.shape or _jax.has_side_effects(loop.test.jaxpr):
        return False
    # Under `check_vma` a sum that left a loop of uneven trips would have another type.
    if axes <= _jax.varying_axes(operand):
        return not _jax.varying_axes(predicate.aval)
    return axes.isdisjoint(uniformity.of(predicate, loop.test.jaxpr))


def _sum(loop: Loop, terms: Sequence[Term], route: Route) -> Sum:
    carry = loop.carry[route.carry]
    dtype = carry.aval.dtype
    for term in terms:
        dtype = wider(dtype, term.atom(loop).aval.dtype)
    # A device's own total may be far larger than the sum, so it needs more digits and more range.
    dtype = at_least_float32(dtype)
    is_compensated = needs_compensation(loop, route.carry)
    own_bytes = terms[0].aval(loop).size * dtype.itemsize * (1 + is_compensated)
    return Sum(terms, route, dtype, is_compensated, max(own_bytes - nbytes(carry), 0))


def _only_grows(loop: Loop, position: int, routes: dict[Var, Route | str]) -> bool:
    """Whether the old total goes into the new one unchanged, and nowhere else."""
    return not loop.is_tested(position) and routes.get(loop.carry[position]) == Route(position)
