"""No NaN gradient from the side that an elementwise `where` did not pick.

The unpicked side gets a zero cotangent, and zero times an infinite derivative is NaN. The cure is
to select once more after that product. In a program that is already differentiated the product is
there to be found. In one that isn't, the side is rebuilt on inputs whose derivative is a select.
"""

import dataclasses
import heapq
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.context import Context
from jaxfuse.graph import (
    Edit,
    Graph,
    Scope,
    bodies,
    descend,
    inline_calls,
    is_array,
    primitives,
    variables,
)
from jaxfuse.graph.folding import find_constants, value_of
from jaxfuse.graph.splicing import cast_like

# Each `where` gets its own copy of its sides, so this keeps the pass linear.
_MAX_SIDE_EQUATIONS = 64

_SINGULAR = primitives.TRANSCENDENTAL | {"custom_jvp_call", "integer_pow", "mul", "square"}
_KEEPS_ZEROS = frozenset({"conj", "convert_element_type", "copy", "imag", "neg", "real"})
_REARRANGES = primitives.RESHAPES | {"broadcast_in_dim", "reduce_sum"}
_SUMS = frozenset({"add", "add_any", "sub"})


@dataclasses.dataclass(frozen=True)
class SafeWhere:
    """Keeps the side that a `where` did not pick out of the gradient.

    The gradient of `jnp.where(x > 0, jnp.sqrt(x), 0)` is then 0 for `x <= 0`, not NaN, whether it
    is taken inside the fused function or outside it. Values and finite gradients don't change.
    """

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        def visit(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            graph = Graph(body)
            planned = plan(graph, scope)
            for index in planned.products:
                context.applied("masked a derivative that a where discards", graph.eqns[index])
            for side in planned.sides:
                context.applied("guarded the inputs of a where", graph.eqns[side[-1]])
            for reason, index in planned.declined:
                context.declined(reason, graph.eqns[index], "apply the where to the inputs too")
            return rewrite(graph, planned)

        return descend(jaxpr, visit)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to change in one jaxpr.

    Attributes:
        masked: For each backward equation whose result a `where` zeroes in part, the positions of
            the operands that carry the cotangent.
        products: Those among them that may turn the zeros into NaNs.
        sides: For each forward `where`, the elementwise equations that lead to it, and itself.
        declined: Reasons, each with the equation to blame.
    """

    masked: Mapping[int, tuple[int, ...]]
    products: tuple[int, ...]
    sides: tuple[tuple[int, ...], ...]
    declined: tuple[tuple[str, int], ...]


def plan(graph: Graph, scope: Scope) -> Plan:
    if not any(map(_is_where, graph.eqns)):
        return Plan({}, (), (), ())
    in_backward_body = any(map(compat.is_backward, scope.parents))
    backward = [in_backward_body or compat.is_backward(eqn) for eqn in graph.eqns]
    masked, products = _follow_cotangents(graph, backward)

    singular = _with_singular_ancestor(graph)
    sides, declined = [], []
    for index, eqn in enumerate(graph.eqns):
        if _is_where(eqn) and not backward[index]:
            side, stops = _side_of(graph, index, singular)
            declined += stops
            if len(side) > 1:
                sides.append(side)
    return Plan(masked, products, tuple(sides), tuple(declined))


def rewrite(graph: Graph, planned: Plan) -> ClosedJaxpr:
    edit = Edit(graph)
    if planned.products:
        _mask_products(edit, planned)
    for side in planned.sides:
        eqns = [graph.eqns[index] for index in side]
        inputs = variables(atom for eqn in eqns for atom in eqn.invars)
        edit.replace([side[-1]], partial(_guarded, eqns, inputs), inputs, eqns[-1].outvars)
    return edit.finish()


def _is_where(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "select_n" or len(eqn.invars) != 3:
        return False
    return eqn.invars[0].aval.dtype == bool and _is_inexact(eqn.outvars[0])


def _is_inexact(atom: Atom) -> bool:
    return is_array(atom) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _spread(value: Any, aval: Any) -> Any:
    """`value` with the shape and placement of `aval`, and its own dtype."""
    return cast_like(jnp.broadcast_to(value, aval.shape), aval.update(weak_type=False))


# The gradient was taken inside: mask the products.


def _follow_cotangents(
    graph: Graph, backward: Sequence[bool]
) -> tuple[dict[int, tuple[int, ...]], tuple[int, ...]]:
    constants = find_constants(graph.jaxpr, {})
    masked: dict[int, tuple[int, ...]] = {}
    products = []
    for index, eqn in enumerate(graph.eqns):
        if not backward[index]:
            continue
        name = eqn.primitive.name
        carriers = tuple(i for i, x in enumerate(eqn.invars) if graph.producer_of(x) in masked)
        if _is_where(eqn):
            cases = tuple(i for i in (1, 2) if value_of(eqn.invars[i], constants) != 0)
            if len(cases) == 1:
                masked[index] = cases
        elif (name == "mul" and carriers) or (name == "div" and 0 in carriers):
            masked[index] = carriers[:1]
            factor = value_of(eqn.invars[1 - carriers[0]], constants)
            if factor is None or factor == 0 or not np.isfinite(factor):
                products.append(index)
        elif name in _KEEPS_ZEROS | _REARRANGES | _SUMS and len(carriers) == len(eqn.invars):
            masked[index] = carriers
    return masked, tuple(products)


def _mask_products(edit: Edit, planned: Plan) -> None:
    graph, products = edit.graph, set(planned.products)
    picked: dict[int | None, Atom] = {}  # Where each cotangent may be other than zero.
    for index, carriers in planned.masked.items():
        eqn = graph.eqns[index]
        sources = [graph.producer_of(eqn.invars[position]) for position in carriers]
        masks = [picked[source] for source in sources if source in picked]
        if _is_where(eqn):
            narrow = partial(_narrowed, carriers[0] == 2)
            masks = edit.emit(narrow, [eqn.invars[0], *masks], index)
        elif eqn.primitive.name in _REARRANGES:
            masks = edit.emit(partial(_rearranged, eqn), masks, index)
        elif masks[0] is not masks[-1]:
            masks = edit.emit(lambda first, second: [first | second], masks, index)
        picked[index] = masks[0]
        if index in products:
            edit.replace([index], partial(_masked, eqn), [masks[0], *eqn.invars], eqn.outvars)


def _narrowed(picked_if: bool, which: Any, *outer: Any) -> list[Any]:
    mask = jnp.asarray(which if picked_if else ~which)
    return [mask & outer[0] if outer else mask]


def _rearranged(eqn: JaxprEqn, mask: Any) -> list[Any]:
    mask = _spread(mask, eqn.invars[0].aval)
    if eqn.primitive.name == "reduce_sum":
        return [mask.any(eqn.params["axes"])]
    return compat.bind(eqn, [mask])


def _masked(eqn: JaxprEqn, mask: Any, *operands: Any) -> list[Any]:
    with compat.context_of(eqn):
        [product] = compat.bind(eqn, operands)
        return [jnp.where(mask, product, 0)]


# The gradient may be taken outside: guard the inputs.


def _with_singular_ancestor(graph: Graph) -> set[int]:
    """The elementwise equations whose derivative, or an earlier one's, may not be finite."""
    found: set[int] = set()
    for index, eqn in enumerate(graph.eqns):
        name = eqn.primitive.name
        if name in ("pvary", "stop_gradient") or not all(map(_is_inexact, eqn.outvars)):
            continue
        if _is_pointwise(eqn) or name in primitives.CUSTOM_DERIVATIVES:
            scales = name == "mul" and not all(isinstance(atom, Var) for atom in eqn.invars)
            singular = name == "custom_vjp_call" or (name in _SINGULAR and not scales)
            if singular or not found.isdisjoint(graph.producers(eqn.invars)):
                found.add(index)
    return found


def _side_of(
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
        for earlier in graph.producers(filter(_is_inexact, eqn.invars)):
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
    fits = all(_is_inexact(var) and var.aval.shape == shape for var in (*arrays, *eqn.outvars))
    if not (fits and len(eqn.outvars) == 1 and _is_pointwise(eqn)):
        return False

    def call(*args: Any) -> list[Any]:
        given = dict(zip(arrays, args))
        return compat.bind(eqn, [given[x] if isinstance(x, Var) else x.val for x in eqn.invars])

    rule = compat.trace(lambda *args: jax.jvp(call, args, args)[1], [var.aval for var in arrays])
    return all(map(_is_pointwise, inline_calls(rule).eqns))


def _guarded(eqns: Sequence[JaxprEqn], inputs: Sequence[Var], *args: Any) -> list[Any]:
    """Runs a `where` and its sides, with no derivative for the elements that it doesn't use."""
    originals = dict(zip(inputs, args, strict=True))
    [result] = eqns[-1].outvars
    spread = partial(_spread, aval=result.aval)
    rebuilt: dict[Var, Any] = {}

    def original(atom: Atom) -> Any:
        return originals[atom] if isinstance(atom, Var) else atom.val

    def operand(atom: Atom, used: Any) -> Any:
        if not isinstance(atom, Var):
            return atom.val
        if atom in rebuilt:
            return rebuilt[atom]
        # Broadcast first, or the NaNs are summed before they can be masked.
        value = spread(originals[atom])
        if not _is_inexact(atom):
            return value
        return lax.select(spread(used), value, lax.stop_gradient(value))

    used: dict[Var, Any] = {result: jnp.bool(True)}
    for eqn in reversed(eqns):
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, Var) and _is_inexact(atom):
                mask = used[eqn.outvars[0]]
                if _is_where(eqn):
                    [mask] = _narrowed(position == 2, original(eqn.invars[0]), mask)
                used[atom] = used[atom] | mask if atom in used else mask
    for eqn in eqns:
        [out] = eqn.outvars
        with compat.context_of(eqn):
            operands = [operand(atom, used[out]) for atom in eqn.invars]
            if eqn.primitive.name == "select_n":
                operands = list(map(spread, operands))
            broadcasts = eqn.primitive.name == "broadcast_in_dim"
            [value] = operands if broadcasts else compat.bind(eqn, operands)
            rebuilt[out] = spread(value)
    return [rebuilt[result]]
