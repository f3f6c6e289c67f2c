"""Rewriting a loop so that each device keeps its own totals, which are reduced once after it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse._jax.casts import cast_like, vary
from jaxfuse.analysis.numbers import wider
from jaxfuse.analysis.purity import axes_of
from jaxfuse.analysis.zeros import is_zero, uniform_value
from jaxfuse.ir import Graph, variables
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.coalesce_collectives.compensation import (
    coarse_and_fine,
    compensated_add,
    joined,
)
from jaxfuse.transforms.coalesce_collectives.routes import ADDITIONS, Step, scale_of
from jaxfuse.transforms.coalesce_collectives.sums import Sum
from jaxfuse.transforms.splicing import Edit, as_function


def hoist(edit: Edit, index: int, loop: Loop, sums: Sequence[Sum]) -> None:
    body = _without_reductions(loop, sums)
    # A carry that held nothing but these sums leaves the loop with them.
    emptied = {
        position
        for position in (each.route.carry for each in sums)
        if body.jaxpr.outvars[position] is loop.carry[position]
    }
    starts = loop.init
    from_zero = {position for position in emptied if is_zero(edit.graph, starts[position])}

    def hoisted(*operands: Any) -> list[Any]:
        consts, init, xs = loop.split_inputs(loop.view.inputs(operands))

        def whole(carry: list[Any]) -> list[Any]:
            return [start if value is None else value for value, start in zip(carry, init)]

        def kept(carry: list[Any]) -> list[Any]:
            return [None if position in emptied else x for position, x in enumerate(carry)]

        def step(state: tuple[list[Any], list[Any], Any], rows: list[Any]) -> tuple[Any, list[Any]]:
            results = jaxpr_as_fun(body)(*consts, *whole(state[0]), *rows)
            terms = iter(results[len(loop.body.outvars) :])
            totals = [
                _grown(each, total, _own(loop, each, terms)) for total, each in zip(state[1], sums)
            ]
            carry, ys = loop.split_results(results[: len(loop.body.outvars)])
            return (kept(carry), totals, None if loop.test is None else True), ys

        goes_on = lambda state: loop.view.goes_on(operands[: loop.view.steering], whole(state[0]))
        zeros = [_zeros(loop, each) for each in sums]
        ran = None if loop.test is None else False
        (carry, totals, ran), ys = loop.run(step, (kept(init), zeros, ran), xs, goes_on)
        read_scale = _scales(loop, sums, consts, ran)
        final: list[Any] = [None if at in from_zero else x for at, x in enumerate(whole(carry))]
        for each, total in zip(sums, totals):
            term, start = _reduced(loop, each, total, read_scale), final[each.route.carry]
            final[each.route.carry] = term if start is None else _add(start, term)
        for position in sorted({each.route.carry for each in sums}):
            final[position] = final[position].astype(loop.carry[position].aval.dtype)
        return [*final, *ys]

    edit.replace([index], hoisted, loop.eqn.invars, loop.eqn.outvars)


def _without_reductions(loop: Loop, sums: Sequence[Sum]) -> ClosedJaxpr:
    """The body without the sums' terms. It returns each of these as well, before any reduction."""
    body = loop.body
    members = [body.eqns[index] for each in sums for index in each.members]
    terms = [term for each in sums for term in each.terms]
    whole = {(term.eqn, term.operand) for term in terms if term.is_whole}
    outvars = [*body.outvars, *(term.atom(loop) for term in terms)]
    edit = Edit(Graph(_jax.rebuild(body.jaxpr, body.eqns, outvars)))
    gone = {eqn.outvars[0] for eqn in members}
    for index, eqn in enumerate(body.eqns):
        left = [
            not (isinstance(atom, Var) and atom in gone) and (index, at) not in whole
            for at, atom in enumerate(eqn.invars)
        ]
        if all(left):
            continue
        if eqn.primitive.name not in ADDITIONS or not any(left):
            gone.update(eqn.outvars)
            continue
        other, [result] = eqn.invars[left.index(True)], eqn.outvars
        negated = eqn.primitive.name == "sub" and left[1]

        def rest(value: Any, negated: bool = negated, result: Var = result) -> list[Any]:
            return [jnp.broadcast_to(lax.neg(value) if negated else value, result.aval.shape)]

        if negated or other.aval != result.aval:
            edit.replace([index], rest, [other], [result])
        else:
            edit.remove([index])
            edit.substitute({result: other})
    return edit.finish()


def _zeros(loop: Loop, each: Sum) -> Any:
    aval, operand = each.terms[0].aval(loop), each.terms[0].atom(loop).aval
    zeros = cast_like(jnp.zeros(aval.shape, each.dtype), aval.update(weak_type=False))
    zeros = vary(zeros, _jax.varying_axes(operand))
    return (zeros, zeros) if each.is_compensated else zeros


def _grown(each: Sum, total: Any, term: Any) -> Any:
    if not each.is_compensated:
        return _add(total, term)
    return compensated_add(total, vary(term, _jax.varying_axes(jax.typeof(total[0]))))


def _own(loop: Loop, each: Sum, values: Iterator[Any]) -> Any:
    """What one trip adds on this device. Its terms meet before they meet the total."""
    reduction, parts = loop.body.eqns[each.members[0]], []

    def read_scale(atom: Atom) -> Any:
        return jnp.asarray(uniform_value(loop.body, atom))

    for term in each.terms:
        value = lax.convert_element_type(next(values), each.dtype)
        if term.is_whole:
            with _jax.context_of(reduction):
                value = value / lax.axis_size(axes_of(reduction))
        parts.append(_along(loop, term.steps, value, read_scale))
    return functools.reduce(_add, parts)


def _scales(loop: Loop, sums: Sequence[Sum], consts: list[Any], ran: Any) -> Callable[[Atom], Any]:
    """Computes the sums' scales outside the loop, and returns how to look one up."""
    found = (scale_of(loop, step) for each in sums for step in each.route.steps)
    needed = variables(atom for atom in found if atom is not None)
    sources = loop.body.ancestors(loop.body.producers(needed))
    values = dict(zip(needed, as_function(loop.body, sources, loop.invariants, needed)(*consts)))

    def read(atom: Atom) -> Any:
        value = values[atom] if isinstance(atom, Var) else jnp.asarray(atom.val, atom.aval.dtype)
        harmless = isinstance(atom, Literal) and np.all(np.isfinite(atom.val) & (atom.val != 0))
        # A mean over no trips would divide zero by zero, which the loop never did.
        return value if ran is None or harmless else jnp.where(ran, value, jnp.ones_like(value))

    return read


def _reduced(loop: Loop, each: Sum, total: Any, read_scale: Callable[[Atom], Any]) -> Any:
    """Scales follow the reduction, as they did in the loop: each device may have its own."""
    reduction = loop.body.eqns[each.members[0]]
    with _jax.context_of(reduction):
        [value] = _jax.bind(reduction, [coarse_and_fine(total) if each.is_compensated else total])
        value = joined(value) if each.is_compensated else value
    return _along(loop, each.route.steps, value, read_scale)


def _along(loop: Loop, steps: Sequence[Step], value: Any, read_scale: Callable[[Atom], Any]) -> Any:
    for step in steps:
        eqn = loop.body.eqns[step.eqn]
        with _jax.context_of(eqn):
            if (scale := scale_of(loop, step)) is not None:
                operation = lax.mul if eqn.primitive.name == "mul" else lax.div
                value = _apply(operation, value, read_scale(scale))
            elif eqn.primitive.name == "sub":
                value = lax.neg(value)
            else:
                [value] = _jax.bind(eqn, [value])
    return value


def _add(first: Any, second: Any) -> Any:
    return _apply(lax.add, first, second)


def _apply(operation: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    dtype = wider(first.dtype, second.dtype)
    axes = _jax.varying_axes(jax.typeof(first)) | _jax.varying_axes(jax.typeof(second))
    return operation(*(vary(lax.convert_element_type(x, dtype), axes) for x in (first, second)))
