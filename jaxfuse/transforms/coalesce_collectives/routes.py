"""How a value of a loop's body reaches the carry through linear equations."""

from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis import purity
from jaxfuse.analysis.numbers import is_exact_cast, keeps_range
from jaxfuse.ir import Graph, holds, is_linear, primitives, variables
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.coalesce_collectives import digits

ADDITIONS = frozenset({"add", "add_any", "sub"})
CASTS = frozenset({"convert_element_type", "copy", "pvary"})
_FLOATS = frozenset(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))

USED_OTHERWISE = "its result is not only added into the carry"
TOTAL_IS_READ = "the loop reads, rescales or overwrites the running total"
_CHANGING_SCALE = "its result is scaled by a value that may change from trip to trip"


class Step(NamedTuple):
    """An equation of the body that is linear in one operand. A `sub` stands for its sign."""

    eqn: int
    operand: int


class Route(NamedTuple):
    """How a value reaches a position of the carry, additions and casts aside."""

    carry: int
    steps: tuple[Step, ...] = ()


def scale_of(loop: Loop, step: Step) -> Atom | None:
    eqn = loop.body.eqns[step.eqn]
    return eqn.invars[1 - step.operand] if eqn.primitive.name in ("mul", "div") else None


def is_in_gradient(loop: Loop, eqn: JaxprEqn) -> bool:
    return _jax.is_backward(eqn) or _jax.is_backward(loop.eqn)


def is_unary_linear(eqn: JaxprEqn) -> bool:
    return len(eqn.invars) == len(eqn.outvars) == 1 and is_linear(eqn)


def count_uses(graph: Graph) -> Counter[Atom]:
    """How often each variable is read or returned. An equation may read one twice."""
    atoms = [*graph.outvars, *(atom for eqn in graph.eqns for atom in eqn.invars)]
    return Counter(atom for atom in atoms if isinstance(atom, Var))


def find_routes(loop: Loop) -> dict[Var, Route | str]:
    """For each value that has a single use, its route into the carry or why it has none."""
    body, invariant = loop.body, _invariants(loop)
    uses = count_uses(body)
    routes: dict[Var, Route | str] = {
        var: Route(position) if uses[var] == 1 else TOTAL_IS_READ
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
                    loop, Step(index, position), routes[eqn.outvars[0]], invariant
                )
    return routes


def _through(loop: Loop, step: Step, onward: Route | str, invariant: set[Var]) -> Route | str:
    """The route of an operand, given that of the result."""
    eqn = loop.body.eqns[step.eqn]
    if not _jax.is_plain(eqn):
        return USED_OTHERWISE
    if isinstance(onward, str):
        return onward
    name, before, after = eqn.primitive.name, eqn.invars[step.operand].aval, eqn.outvars[0].aval
    stepped = Route(onward.carry, (step, *onward.steps))
    if before.dtype != after.dtype:
        if name != "convert_element_type" or not {before.dtype, after.dtype} <= _FLOATS:
            return USED_OTHERWISE
        # Autodiff's cast of a cotangent is left out, which only adds precision.
        may_go = is_exact_cast(eqn) or (keeps_range(eqn) and is_in_gradient(loop, eqn))
        return onward if may_go else digits.ROUNDED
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
        return USED_OTHERWISE if both else stepped
    return USED_OTHERWISE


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
