"""The gradient may be taken outside the fused function: guard the inputs of each side."""

import heapq
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import Graph, bodies, inline_calls, is_inexact, primitives, variables
from jaxfuse.transforms.safe_where.masks import is_where, narrowed, spread

# Each `where` gets its own copy of its sides, so this keeps the pass linear.
_MAX_SIDE_EQUATIONS = 64

_SINGULAR = primitives.TRANSCENDENTAL | {"custom_jvp_call", "integer_pow", "mul", "square"}


def with_singular_ancestor(graph: Graph) -> set[int]:
    """The elementwise equations whose derivative, or an earlier one's, may not be finite."""
    found: set[int] = set()
    for index, eqn in enumerate(graph.eqns):
        name = eqn.primitive.name
        if name in ("pvary", "stop_gradient") or not all(map(is_inexact, eqn.outvars)):
            continue
        if _is_pointwise(eqn) or name in primitives.CUSTOM_DERIVATIVES:
            scales = name == "mul" and not all(isinstance(atom, Var) for atom in eqn.invars)
            singular = name == "custom_vjp_call" or (name in _SINGULAR and not scales)
            if singular or not found.isdisjoint(graph.producers(eqn.invars)):
                found.add(index)
    return found


def side_of(
    graph: Graph, where: int, singular: set[int]
) -> tuple[tuple[int, ...], list[tuple[str, int]]]:
    """The equations to rebuild for one `where`, and why any that may be singular are left out."""
    shape = graph.eqns[where].outvars[0].aval.shape
    side: list[int] = []
    stops = []
    pending, queued = [-where], {where}
    while pending:
        eqn = graph.eqns[index := -heapq.heappop(pending)]
        if len(side) == _MAX_SIDE_EQUATIONS:
            stops.append((f"only the last {len(side)} steps before a where are guarded", where))
            break
        if eqn.primitive.name in primitives.CUSTOM_DERIVATIVES and not _has_pointwise_rule(
            eqn, shape
        ):
            stops.append(("a custom derivative before a where may mix elements", index))
            continue
        side.append(index)
        for earlier in graph.producers(filter(is_inexact, eqn.invars)):
            if earlier in singular and earlier not in queued:
                queued.add(earlier)
                heapq.heappush(pending, -earlier)
    return tuple(reversed(side)), stops


def _is_pointwise(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "broadcast_in_dim":
        in_place = tuple(range(eqn.outvars[0].aval.ndim))
        return tuple(eqn.params["broadcast_dimensions"]) in ((), in_place)
    if eqn.primitive.name == "custom_jvp_call":
        return not eqn.effects and all(map(_is_pointwise, bodies(eqn)[0].eqns))
    return eqn.primitive.name in primitives.ELEMENTWISE


def _has_pointwise_rule(eqn: JaxprEqn, shape: tuple[int, ...]) -> bool:
    """Whether a custom JVP keeps elements apart. A custom VJP needn't even be linear."""
    arrays = variables(eqn.invars)
    fits = all(is_inexact(var) and var.aval.shape == shape for var in (*arrays, *eqn.outvars))
    if not (fits and len(eqn.outvars) == 1 and _is_pointwise(eqn)):
        return False

    def call(*args: Any) -> list[Any]:
        given = dict(zip(arrays, args))
        return _jax.bind(eqn, [given[x] if isinstance(x, Var) else x.val for x in eqn.invars])

    rule = _jax.trace(lambda *args: jax.jvp(call, args, args)[1], [var.aval for var in arrays])
    return all(map(_is_pointwise, inline_calls(rule).eqns))


def guarded(eqns: Sequence[JaxprEqn], inputs: Sequence[Var], *args: Any) -> list[Any]:
    """Runs a `where` and its sides, with no derivative for the elements that it doesn't use."""
    originals = dict(zip(inputs, args, strict=True))
    [result] = eqns[-1].outvars
    widened = partial(spread, aval=result.aval)
    rebuilt: dict[Var, Any] = {}

    def original(atom: Atom) -> Any:
        return originals[atom] if isinstance(atom, Var) else atom.val

    def operand(atom: Atom, used: Any) -> Any:
        if not isinstance(atom, Var):
            return atom.val
        if atom in rebuilt:
            return rebuilt[atom]
        # Broadcast first, or the NaNs are summed before they can be masked.
        value = widened(originals[atom])
        if not is_inexact(atom):
            return value
        return lax.select(widened(used), value, lax.stop_gradient(value))

    used: dict[Var, Any] = {result: jnp.bool(True)}
    for eqn in reversed(eqns):
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, Var) and is_inexact(atom):
                mask = used[eqn.outvars[0]]
                if is_where(eqn):
                    [mask] = narrowed(position == 2, original(eqn.invars[0]), mask)
                used[atom] = used[atom] | mask if atom in used else mask
    for eqn in eqns:
        [out] = eqn.outvars
        with _jax.context_of(eqn):
            operands = [operand(atom, used[out]) for atom in eqn.invars]
            if eqn.primitive.name == "select_n":
                operands = list(map(widened, operands))
            broadcasts = eqn.primitive.name == "broadcast_in_dim"
            [value] = operands if broadcasts else _jax.bind(eqn, operands)
            rebuilt[out] = widened(value)
    return [rebuilt[result]]
