"""Planning: which reductions in a loop's body are only added into its carry."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom, Aval, Axes
from jaxfuse.analysis import purity
from jaxfuse.analysis.uniformity import Uniformity
from jaxfuse.ir import (
    Graph,
    holds,
    is_linear,
    nbytes,
    primitives,
    size,
    variables,
)
from jaxfuse.ir.loops import Loop
from jaxfuse.passes.coalesce_collectives import reductions

ADDITIONS = frozenset({"add", "add_any", "sub"})
CASTS = frozenset({"convert_element_type", "copy", "pvary"})
_FLOATS = frozenset(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))

_USED_OTHERWISE = "its result is not only added into the carry"
_CHANGING_SCALE = "its result is scaled by a value that may change from trip to trip"
_TOTAL_IS_READ = "the loop reads, rescales or overwrites the running total"
_MAY_CANCEL = "it meets another term in a float type too narrow to add them up apart"
_UNEVEN_TRIPS = "nothing proves that the loop makes as many trips on every device"


class Step(NamedTuple):
    """An equation of the body that is linear in one operand. A `sub` stands for its sign."""

    eqn: int
    operand: int


class Route(NamedTuple):
    """How a value reaches a position of the carry, additions and casts aside."""

    carry: int
    steps: tuple[Step, ...] = ()


@dataclasses.dataclass(frozen=True)
class Sum:
    """Reductions of one kind on one route. Each device can add up their operands by itself."""

    members: list[int]
    route: Route
    dtype: Any
    # How much larger a device's own total is than the carry that it stands for.
    extra_bytes: int


@dataclasses.dataclass(frozen=True)
class Plan:
    loop: Loop
    sums: list[Sum]
    blockers: list[tuple[str, JaxprEqn]]


def plan_sums(loop: Loop, uniformity: Uniformity) -> Plan:
    routes = _routes(loop)
    found: dict[tuple[Route, Hashable], list[int]] = {}
    blockers = []
    for index, eqn in enumerate(loop.body.eqns):
        if not reductions.is_reduction(eqn):
            continue
        route, operand = routes.get(eqn.outvars[0], _USED_OTHERWISE), eqn.invars[0].aval
        axes = frozenset(purity.axes_of(eqn))
        if eqn.primitive.name not in reductions.SUMS:
            blockers.append(("it is not a sum", eqn))
        elif not _jax.is_plain(eqn):
            blockers.append((reductions.NOT_PLAIN, eqn))
        elif isinstance(route, str):
            blockers.append((route, eqn))
        elif not _only_grows(loop, route.carry, routes):
            blockers.append((_TOTAL_IS_READ, eqn))
        elif not _same_trips(loop, axes, operand, uniformity):
            blockers.append((_UNEVEN_TRIPS, eqn))
        else:
            layout = eqn.params.get("scatter_dimension"), eqn.params.get("tiled")
            found.setdefault((route, (reductions.kind_of(eqn), operand, layout)), []).append(index)
    sums = []
    for (route, _), members in found.items():
        if _may_cancel(loop, members, route):
            blockers += [(_MAY_CANCEL, loop.body.eqns[index]) for index in members]
        else:
            sums.append(_sum(loop, members, route))
    return Plan(loop, sums, blockers)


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


def scale_of(loop: Loop, step: Step) -> Atom | None:
    eqn = loop.body.eqns[step.eqn]
    return eqn.invars[1 - step.operand] if eqn.primitive.name in ("mul", "div") else None


def is_unary_linear(eqn: JaxprEqn) -> bool:
    return len(eqn.invars) == len(eqn.outvars) == 1 and is_linear(eqn)


def count_uses(graph: Graph) -> Counter[Atom]:
    """How often each variable is read or returned. An equation may read one twice."""
    atoms = [*graph.outvars, *(atom for eqn in graph.eqns for atom in eqn.invars)]
    return Counter(atom for atom in atoms if isinstance(atom, Var))


def wider(first: Any, second: Any) -> Any:
    """A dtype that holds both. Two that differ are floats."""
    if first == second:
        return first
    return jnp.dtype("float64" if 8 in (first.itemsize, second.itemsize) else "float32")


def _sum(loop: Loop, members: list[int], route: Route) -> Sum:
    operand, carry = loop.body.eqns[members[0]].invars[0], loop.carry[route.carry]
    dtype = wider(operand.aval.dtype, carry.aval.dtype)
    # So short a range could overflow before the total is scaled, or meets those of other devices.
    if _is_narrow(dtype) and dtype != jnp.bfloat16:
        dtype = jnp.dtype("float32")
    return Sum(members, route, dtype, max(size(operand) * dtype.itemsize - nbytes(carry), 0))


def _is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _may_cancel(loop: Loop, members: list[int], route: Route) -> bool:
    """In `total + (pmean(x) - shift)`, two separate totals may be far larger than the one."""
    body, own = loop.body, set[Var]()
    for var in (loop.carry[route.carry], *(body.eqns[index].outvars[0] for index in members)):
        while var not in own:
            own.add(var)
            var = next((body.eqns[index].outvars[0] for index in body.consumers(var)), var)
    return any(
        eqn.primitive.name in ADDITIONS
        and _is_narrow(eqn.outvars[0].aval.dtype)
        and not all(isinstance(atom, Var) and atom in own for atom in eqn.invars)
        for eqn in (body.eqns[index] for index in body.producers(own))
    )


def _only_grows(loop: Loop, position: int, routes: dict[Var, Route | str]) -> bool:
    """Whether the old total goes into the new one unchanged, and nowhere else."""
    if loop.test is not None and loop.test.consumers(
        loop.test.invars[position - loop.view.carried]
    ):
        return False
    return routes.get(loop.carry[position]) == Route(position)


def _routes(loop: Loop) -> dict[Var, Route | str]:
    """For each value that has a single use, its route into the carry or why it has none."""
    body, invariant = loop.body, _invariants(loop)
    uses = count_uses(body)
    routes: dict[Var, Route | str] = {
        var: Route(position) if uses[var] == 1 else _TOTAL_IS_READ
        for position, var in enumerate(body.outvars[: loop.view.carried])
        if isinstance(var, Var)
    }
    for index, eqn in reversed(list(enumerate(body.eqns))):
        name = eqn.primitive.name
        on_a_route = name in ADDITIONS | CASTS or name in ("div", "mul") or is_unary_linear(eqn)
        if not on_a_route or eqn.outvars[0] not in routes:
            continue
        for position, var in enumerate(eqn.invars):
            if isinstance(var, Var) and uses[var] == 1:
                routes[var] = _through(
                    eqn, Step(index, position), routes[eqn.outvars[0]], invariant
                )
    return routes


def _through(eqn: JaxprEqn, step: Step, onward: Route | str, invariant: set[Var]) -> Route | str:
    """The route of an operand, given that of the result."""
    if not _jax.is_plain(eqn):
        return _USED_OTHERWISE
    if isinstance(onward, str):
        return onward
    name, before, after = eqn.primitive.name, eqn.invars[step.operand].aval, eqn.outvars[0].aval
    stepped = Route(onward.carry, (step, *onward.steps))
    if before.dtype != after.dtype:
        rounds = name == "convert_element_type" and {before.dtype, after.dtype} <= _FLOATS
        return onward if rounds else _USED_OTHERWISE
    if name in CASTS:
        return onward
    if name in ADDITIONS and before.shape == after.shape:
        return stepped if name == "sub" and step.operand == 1 else onward
    if is_unary_linear(eqn):
        return stepped
    divides = name == "div" and step.operand == 0 and jnp.issubdtype(after.dtype, jnp.inexact)
    if name == "mul" or divides:
        if not invariant.issuperset(variables([eqn.invars[1 - step.operand]])):
            return _CHANGING_SCALE
        # Of two invariant factors only one may leave, or their product would count twice.
        both = step.operand == 1 and isinstance(eqn.invars[0], Var) and eqn.invars[1] in invariant
        return _USED_OTHERWISE if both else stepped
    return _USED_OTHERWISE


def _invariants(loop: Loop) -> set[Var]:
    """The values of the body that are the same on every trip."""
    invariant = set(loop.invariants)
    for eqn in loop.body.eqns:
        if invariant.issuperset(variables(eqn.invars)) and _may_run_outside(eqn):
            invariant.update(eqn.outvars)
    return invariant


def _may_run_outside(eqn: JaxprEqn) -> bool:
    # A custom VJP may clip, so it must see the cotangent of each trip and not their sum.
    return not purity.impurity(eqn, rules=True) and not holds(eqn, primitives.CUSTOM_VJPS)
