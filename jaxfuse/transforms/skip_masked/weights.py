"""`vmap` of `cond` copies a branch's weights for each row. This has the rows share them again.

ws:f32[N,D,F] = broadcast w
vs = select_n pred (stop_gradient ws) ws       ->    h:f32[N,F] = dot_general x w
h:f32[N,F] = dot_general[batch=0] x vs
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.inflation import inflated_values
from jaxfuse.analysis.rows import rule_along
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.analysis.zeros import is_zero
from jaxfuse.context import Context
from jaxfuse.ir import Graph, Scope, bodies, descend, size, walk
from jaxfuse.ir.axis_rules import AxisRule
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.preparing.masks import with_masks_inside
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.tiles import Tile


@dataclasses.dataclass(frozen=True)
class ShareWeights(Action):
    name = "sharing a branch's weights"

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if context.nested or not (copies := list(copied_for_each_row(jaxpr))):
            return jaxpr
        plain = with_masks_inside(descend(jaxpr, _without_idle_selects), min(map(size, copies)))
        shared = descend(plain, functools.partial(_with_shared_factors, context))
        return jaxpr if shared is plain else descend(shared, _with_rows_contracted)


def copied_for_each_row(jaxpr: ClosedJaxpr) -> Iterator[Var]:
    names = [(eqn.primitive.name, scope) for eqn, scope in walk(jaxpr)]
    if {"select_n", "stop_gradient"} <= {name for name, _ in names}:
        for graph in map(Graph, [jaxpr, *(body for eqn, _ in walk(jaxpr) for body in bodies(eqn))]):
            if idle := [eqn.outvars[0] for eqn in graph.eqns if _only_case(graph, eqn)]:
                yield from filter(inflated_values(graph)[0].__contains__, idle)


def _only_case(graph: Graph, eqn: JaxprEqn) -> Atom | None:
    """Of a select whose cases differ only in their gradients."""
    if eqn.primitive.name != "select_n":
        return None
    stops = lambda each: each.primitive.name == "stop_gradient"
    first, *others = (graph.origin(case, stops) for case in eqn.invars[1:])
    return (
        first
        if all(each is first for each in others) and first.aval == eqn.outvars[0].aval
        else None
    )


def _without_idle_selects(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    edit = Edit(graph := Graph(jaxpr))
    for index, eqn in enumerate(graph.eqns):
        if case := _only_case(graph, eqn):
            edit.remove([index])
            edit.substitute({eqn.outvars[0]: case})
    return edit.finish()


def _with_shared_factors(context: Context, jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    edit = Edit(graph := Graph(jaxpr))
    for index, eqn in enumerate(graph.eqns):
        if eqn.primitive.name != "dot_general" or not _has_plain_types(eqn):
            continue
        batch = eqn.params["dimension_numbers"][1]
        for side, at in ((side, at) for at in range(len(batch[0])) for side in (1, 0)):
            factor, axis = eqn.invars[side], batch[side][at]
            rules: dict[int, AxisRule] = {}
            if factor.aval.shape[axis] > 1 and _is_repeated(graph, factor, axis, rules):
                loop = TileLoop.of(graph, factor.aval.shape[axis], rules, outputs=[factor])
                inputs = [eqn.invars[1 - side], *(var for var, _ in loop.inputs)]
                fun = functools.partial(_with_one_copy, eqn, loop, side, at)
                edit.replace([index], fun, inputs, eqn.outvars)
                context.applied("the rows of a batched branch share its weights", eqn)
                break
    return edit.finish()


def _has_plain_types(eqn: JaxprEqn) -> bool:
    return _jax.is_plain(eqn) and eqn.params["out_sharding"] is None


def _is_repeated(graph: Graph, atom: Atom, axis: int, rules: dict[int, AxisRule]) -> bool:
    """Whether it is the same all along the axis. If so, `rules` make one entry of that."""
    if (index := graph.producer_of(atom)) is None or len((eqn := graph.eqns[index]).outvars) > 1:
        return False
    if index in rules:
        return rules[index].results == (axis,)
    if bodies(eqn) or not (rule := rule_along(eqn, len(eqn.invars), axis)):
        return False
    along = ((x, part) for x, part in zip(eqn.invars, rule.operands) if part is not None)
    if all(isinstance(part, int) and _is_repeated(graph, x, part, rules) for x, part in along):
        rules[index] = rule
    return index in rules


def _with_one_copy(
    eqn: JaxprEqn, loop: TileLoop, side: int, at: int, other: Any, *sources: Any
) -> list[Any]:
    """The other factor's batch axis becomes a free one."""
    contracted, batch = ([[*axes] for axes in pair] for pair in eqn.params["dimension_numbers"])
    gone, freed = batch[side].pop(at), batch[1 - side].pop(at)
    [one] = Tile(loop.rows, 1, 0).run(loop, sources)
    for axes in contracted, batch:
        axes[side] = [axis - (axis > gone) for axis in axes[side]]
    with _jax.context_of(eqn):
        factors = [other, lax.squeeze(one, [gone])][:: 1 if side else -1]
        numbers = tuple(tuple(map(tuple, pair)) for pair in (contracted, batch))
        [product] = _jax.bind(eqn, factors, dimension_numbers=numbers)
        free = [
            (own, axis)
            for own, factor in enumerate(factors)
            for axis in range(factor.ndim)
            if axis not in (*contracted[own], *batch[own])
        ]
        return [jnp.moveaxis(product, len(batch[0]) + free.index((1 - side, freed)), at)]


def _with_rows_contracted(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """The gradient of such weights is a product for each row, a select, and a sum over the rows."""
    edit = Edit(graph := Graph(jaxpr))
    for index, eqn in enumerate(graph.eqns):
        if eqn.primitive.name != "reduce_sum" or len(axes := eqn.params["axes"]) != 1:
            continue
        terms = [*_terms(graph, eqn.invars[0], [*range(eqn.invars[0].aval.ndim)], axes[0])]
        if len(own := [each for each in terms if each and each.pred]) == len(terms):
            inputs = [atom for each in own for atom in (each.pred, *each.product.invars) if atom]
            edit.replace([index], functools.partial(_summed, own), inputs, eqn.outvars)
    return edit.finish()


class _Term(NamedTuple):
    """A product that has the rows on a batch axis, and the order in which its other axes are wanted."""

    product: JaxprEqn
    row: int
    order: list[int]
    pred: Atom | None


def _terms(
    graph: Graph, atom: Atom, order: list[int], axis: int, pred: Atom | None = None
) -> Iterator[_Term | None]:
    """Of a sum of products that are transposed and selected. `None` stands for any other term."""
    if not (eqn := graph.maker(atom)) or not _jax.is_plain(eqn):
        yield None
    elif eqn.primitive.name == "add_any":
        for operand in eqn.invars:
            yield from _terms(graph, operand, order, axis, pred)
    elif eqn.primitive.name == "transpose":
        own = [eqn.params["permutation"][each] for each in order]
        yield from _terms(graph, eqn.invars[0], own, axis, pred)
    elif not pred and (gate := _row_gate(graph, eqn, order[axis])):
        yield from _terms(graph, eqn.invars[2], order, axis, gate)
    elif eqn.primitive.name == "dot_general" and _has_plain_types(eqn):
        row, others = order[axis], (*order[:axis], *order[axis + 1 :])
        is_batch = row < len(eqn.params["dimension_numbers"][1][0])
        yield _Term(eqn, row, [each - (each > row) for each in others], pred) if is_batch else None
    else:
        yield None


def _row_gate(graph: Graph, eqn: JaxprEqn, axis: int) -> Atom | None:
    """The bool for each row with which a select keeps its last case, or else gives zeros."""
    if eqn.primitive.name != "select_n" or eqn.invars[0].aval.dtype != bool or len(eqn.invars) != 3:
        return None
    spread = graph.maker(eqn.invars[0])
    is_by_row = spread and spread.params.get("broadcast_dimensions") == (axis,)
    return spread.invars[0] if spread and is_by_row and is_zero(graph, eqn.invars[1]) else None


def _summed(terms: list[_Term], *inputs: Any) -> list[Any]:
    def summed(term: _Term, pred: Any, *factors: Any) -> Any:
        numbers = term.product.params["dimension_numbers"]
        contracted, batch = ([[*axes] for axes in each] for each in numbers)
        gated = []
        for factor, own, shared in zip(factors, contracted, batch):
            own.append(shared.pop(term.row))
            keep = lax.broadcast_in_dim(pred, factor.shape, own[-1:])
            gated.append(jnp.where(keep, factor, jnp.zeros_like(factor)))
        with _jax.context_of(term.product):
            numbers = tuple(tuple(map(tuple, each)) for each in (contracted, batch))
            [product] = _jax.bind(term.product, gated, dimension_numbers=numbers)
            return lax.transpose(product, term.order)

    return [functools.reduce(lax.add, map(summed, terms, inputs[::3], inputs[1::3], inputs[2::3]))]
