"""`SinkIntoLoops`: a stack that a `scan` reads a slice at a time is not cast, gathered or copied whole.

half = convert_element_type ws                 y = scan over ws:
y, again = scan over half:               ->        ... (convert_element_type w)
    ... w; yield w                             again = half
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context
from jaxfuse.ir import (
    Form,
    Graph,
    Scope,
    bodies,
    descend,
    form_of,
    is_array,
    is_inexact,
    nbytes,
    primitives,
    variables,
    walk,
)
from jaxfuse.ir.axis_rules import AxisRule
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.sink_into_loops.gathers import with_gathers_inside
from jaxfuse.transforms.splicing import Edit

_FORCE = 'policy="always" moves it anyway'


def has_stacks(jaxpr: ClosedJaxpr, least_bytes: int) -> bool:
    scans = (Loop(eqn) for eqn, _ in walk(jaxpr) if form_of(eqn) is Form.SCAN)
    return any(sum(map(nbytes, loop.xs + loop.ys)) > least_bytes for loop in scans)


@dataclasses.dataclass(frozen=True)
class Sink(Action):
    """With `widens`, it also moves a cast that makes a loop's stacked results larger."""

    widens: bool = False
    only_copies: bool = False

    name, hint = "moving work on stacks into their loops", _FORCE

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        def rewrite(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not any(map(_is_scan, body.eqns)):
                return body
            body = _without_copies(Graph(body), context)
            if self.only_copies:
                return body
            graph = Graph(_with_work_inside(Graph(body), self.widens, context))
            return with_gathers_inside(graph, _scans(graph), context)

        rewritten = descend(jaxpr, rewrite)
        return jaxpr if rewritten is jaxpr else _jax.without_dead_code(rewritten)


def _is_scan(eqn: JaxprEqn) -> bool:
    return form_of(eqn) is Form.SCAN and Loop(eqn).length > 1


def _scans(graph: Graph) -> dict[int, Loop]:
    """Those whose stacks are variables. A constant may be written out in the equation."""
    loops = {index: Loop(eqn) for index, eqn in enumerate(graph.eqns) if _is_scan(eqn)}
    return {at: loop for at, loop in loops.items() if all(isinstance(x, Var) for x in loop.xs)}


def _without_copies(graph: Graph, context: Context) -> ClosedJaxpr:
    edit = Edit(graph)
    for loop in (Loop(eqn) for eqn in graph.eqns if _is_scan(eqn)):
        stacks = dict(zip(loop.split_inputs(loop.body.invars)[2], loop.xs))
        for y, row in zip(loop.ys, loop.split_results(loop.body.outvars)[1]):
            source = _original(loop.body, row)
            is_used = graph.consumers(y) or y in graph.returned
            if (
                is_used
                and isinstance(source, Var)
                and source in stacks
                and stacks[source].aval == y.aval
            ):
                edit.substitute({y: stacks[source]})
                context.applied("an output that only restacks an input is that input", loop.eqn)
    return edit.finish()


def _original(graph: Graph, atom: Atom) -> Atom:
    """The first value of the jaxpr that this one is a copy of, with the same derivative."""
    while (index := graph.producer_of(atom)) is not None:
        eqn = graph.eqns[index]
        place: int | None = None
        if form_of(eqn) is Form.CHECKPOINT:
            inner = Graph(bodies(eqn)[0])
            source = _original(inner, inner.outvars[eqn.outvars.index(atom)])
            place = next((at for at, var in enumerate(inner.invars) if var is source), None)
        elif eqn.primitive.name == "copy" or _rounds_nothing(eqn):
            place = 0
        if place is None:
            break
        atom = eqn.invars[place]
    return atom


def _is_ieee(dtype: Any) -> bool:
    """`reduce_precision` takes every type for one, and so spoils some values of narrower floats."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _rounds_nothing(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "reduce_precision" or not _is_ieee(eqn.outvars[0].aval.dtype):
        return False
    own = jnp.finfo(eqn.outvars[0].aval.dtype)
    return eqn.params["exponent_bits"] >= own.nexp and eqn.params["mantissa_bits"] >= own.nmant


def _by_slice(eqn: JaxprEqn) -> AxisRule | None:
    """The rule of an elementwise equation's leading axis."""
    if eqn.primitive.name not in primitives.ELEMENTWISE or not _jax.is_plain(eqn):
        return None
    if not all(map(is_array, (*eqn.invars, *eqn.outvars))):
        return None
    return next(
        (rule for rule in axis_rules_of(eqn) if rule.results == (0,) and 0 in rule.operands), None
    )


def _sinking(graph: Graph, loops: dict[int, Loop], nested: bool) -> dict[int, AxisRule]:
    """The equations whose results only loops read, slice by slice, or others of these do."""
    found: dict[int, AxisRule] = {}

    def slices(reader: int, var: Var) -> bool:
        if reader in loops:
            return var not in variables([*loops[reader].consts, *loops[reader].init])
        parts = (
            zip(graph.eqns[reader].invars, found[reader].operands)
            if reader in found
            else [(var, None)]
        )
        return all(part == 0 for atom, part in parts if atom is var)

    for index in reversed(range(max(loops))):
        if (rule := _by_slice(eqn := graph.eqns[index])) and (
            var := eqn.outvars[0]
        ) not in graph.returned:
            readers = graph.consumers(var)
            if nested and _sums_narrow_cotangents(eqn, rule):
                continue
            if readers and all(slices(reader, var) for reader in readers):
                found[index] = rule
    return found


def _sums_narrow_cotangents(eqn: JaxprEqn, rule: AxisRule) -> bool:
    """An outer gradient adds up that of a loop's constant trip by trip, in the constant's own type."""
    wholes = variables(x for x, part in zip(eqn.invars, rule.operands) if part is None)
    return any(is_inexact(var) and var.aval.dtype.itemsize < 4 for var in wholes)


def _with_work_inside(graph: Graph, widens: bool, context: Context) -> ClosedJaxpr:
    loops = _scans(graph)
    sinking, edit = _sinking(graph, loops, context.nested) if loops else {}, Edit(graph)
    for index, loop in loops.items():
        before, pending = set[int](), graph.producers(loop.xs)
        while pending:
            if (each := pending.pop()) in sinking and each not in before:
                before.add(each)
                pending += graph.producers(graph.eqns[each].invars)
        after = {
            y: cast for y in loop.ys if (cast := _cast_of(graph, y, widens)) and cast not in sinking
        }
        if before or after:
            _rebuild(edit, index, {each: sinking[each] for each in sorted(before)}, after)
            stacks = [x for x in variables(loop.xs) if graph.producer.get(x) in before]
            moved = format_bytes(sum(map(nbytes, [*stacks, *after])))
            context.applied(
                f"work on {moved} of stacks is done a slice at a time",
                loop.eqn,
            )
    return edit.finish()


def _cast_of(graph: Graph, stack: Var, widens: bool) -> int | None:
    """A cast that is the stack's only reader. A wider stack pays only if it is never stored."""
    if len(readers := graph.consumers(stack)) != 1 or stack in graph.returned:
        return None
    eqn = graph.eqns[readers[0]]
    if eqn.primitive.name != "convert_element_type" or not _by_slice(eqn):
        return None
    return readers[0] if widens or nbytes(eqn.outvars[0]) < nbytes(stack) else None


def _rebuild(edit: Edit, index: int, before: dict[int, AxisRule], after: dict[Var, int]) -> None:
    graph, loop = edit.graph, Loop(edit.graph.eqns[index])
    made = {graph.eqns[each].outvars[0] for each in before}
    read = [
        pair
        for each, rule in before.items()
        for pair in zip(graph.eqns[each].invars, rule.operands)
    ]
    stacks = [
        var
        for var in variables([*loop.xs, *(x for x, part in read if part == 0)])
        if var not in made
    ]
    wholes = variables(x for x, part in read if part is None)
    fixed = [*loop.consts, *loop.init]

    def looped(*args: Any) -> list[Any]:
        consts, init, rest = loop.split_inputs(args)
        shared = {var: x[0] if jnp.ndim(x) else x for var, x in zip(wholes, rest)}

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            sliced = dict(zip(stacks, row))

            def operand(atom: Atom, part: Any) -> Any:
                if not isinstance(atom, Var):
                    return atom.val
                if part is None:
                    return shared[atom]
                return sliced[atom] if atom in made else _pinned(sliced[atom])

            for each, rule in before.items():
                eqn = graph.eqns[each]
                operands = list(map(operand, eqn.invars, rule.operands))
                sliced[eqn.outvars[0]] = _on_a_slice(eqn, operands)
            results = jaxpr_as_fun(loop.view.body)(
                *consts, *carry, *map(sliced.__getitem__, loop.xs)
            )
            carry, ys = loop.split_results(results)
            return carry, [
                _on_a_slice(graph.eqns[after[y]], [x]) if y in after else x
                for y, x in zip(loop.ys, ys)
            ]

        final, ys = loop.run(step, init, rest[len(wholes) :])
        return [*final, *ys]

    outputs = [graph.eqns[after[y]].outvars[0] if y in after else y for y in loop.eqn.outvars]
    edit.replace([index, *after.values()], looped, [*fixed, *wholes, *stacks], outputs, at=index)


def _on_a_slice(eqn: JaxprEqn, operands: Collection[Any]) -> Any:
    stated = {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    with _jax.context_of(eqn):
        return _jax.bind(eqn, [*operands], **stated)[0]


def _pinned(row: Any) -> Any:
    """XLA would swap a slice and a cast, and hoist the cast. Unlike a barrier, this stops it and fuses."""
    if not _is_ieee(row.dtype) or jax.typeof(row).weak_type:
        return row
    own = jnp.finfo(row.dtype)
    return lax.reduce_precision(row, own.nexp, own.nmant)
