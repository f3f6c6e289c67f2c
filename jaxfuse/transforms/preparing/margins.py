"""Cutting a margin off before a large value is made, as `logits[:, :-1]` does after.

y = slice (dot_general x w)             y = dot_general (slice x) w
dx = dot_general (pad dy) w.T     ->    dx = concatenate (dot_general dy w.T) (dot_general zeros w.T)

The margin of zeros still goes through each product, so a NaN that it would make is made.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.context import Context
from jaxfuse.ir import Graph, Scope, descend, primitives, size
from jaxfuse.ir.axis_rules import AxisRule, Partial
from jaxfuse.transforms.actions import Forced
from jaxfuse.transforms.preparing.twins import with_twins_merged
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.tiles import widen_sum

# A margin is at most this part of its axis, of a value with at least so many elements.
_NARROW, _LARGE = 1 / 8, 1 << 16
# A cut moves past so many equations at most.
_FARTHEST = 6
# These have no shape among their parameters.
_ANY_SHAPE = frozenset({*primitives.ELEMENTWISE, "dot_general", "reduce_sum", "transpose"})


@dataclasses.dataclass(frozen=True)
class CutMarginsFirst(Forced):
    resort = 1

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        merged = descend(jaxpr, with_twins_merged)
        if (cut := descend(merged, with_margins_cut_first)) is merged:
            return jaxpr
        context.applied("a slice is taken before a product, which can then be tiled")
        return cut


def with_margins_cut_first(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """The same program, in which no margin keeps the rows of a product from being tiled."""
    for _ in range(_FARTHEST):
        found = {i: margin for i, eqn in enumerate(jaxpr.eqns) if (margin := _margin_of(eqn))}
        if not found:
            break
        edit, taken = Edit(graph := Graph(jaxpr)), set[int]()
        for index, margin in found.items():
            if graph.eqns[index].primitive.name == "slice":
                _slice_earlier(edit, index, margin)
            else:
                _pad_later(edit, index, margin, taken)
        if (jaxpr := edit.finish()) is graph.jaxpr:
            break
    return jaxpr


@dataclasses.dataclass(frozen=True)
class _Margin:
    """The rows from `start` to `stop` of `length` are those that count."""

    axis: int
    start: int
    stop: int
    length: int


def _margin_of(eqn: JaxprEqn) -> _Margin | None:
    params = eqn.params
    if eqn.primitive.name == "slice" and {*(params["strides"] or ())} <= {1}:
        whole, bounds = eqn.invars[0], [*zip(params["start_indices"], params["limit_indices"])]
    elif eqn.primitive.name == "pad" and not any(gap for *_, gap in params["padding_config"]):
        whole, config = eqn.outvars[0], params["padding_config"]
        bounds = [(low, n - high) for (low, high, _), n in zip(config, whole.aval.shape)]
    else:
        return None
    margins = (_Margin(axis, *bounds[axis], n) for axis, n in enumerate(whole.aval.shape))
    cut = [each for each in margins if (each.start, each.stop) != (0, each.length)]
    if size(whole) < _LARGE or len(cut) != 1 or not _jax.is_plain(eqn):
        return None
    sides = cut[0].start, cut[0].length - cut[0].stop
    return cut[0] if min(sides) >= 0 and sum(sides) <= _NARROW * cut[0].length else None


def _rules(eqn: JaxprEqn) -> list[AxisRule]:
    """Those along axes that no type shards, which might not divide any more."""
    if eqn.primitive.name not in _ANY_SHAPE or not _jax.is_plain(eqn):
        return []

    def is_whole(rule: AxisRule) -> bool:
        pairs = zip((*eqn.invars, *eqn.outvars), (*rule.operands, *rule.results))
        return not any(x.aval.sharding.spec[at] for x, at in pairs if type(at) is int)

    return list(filter(is_whole, axis_rules_of(eqn)))


def _on_rows(eqn: JaxprEqn, rule: AxisRule, start: int, stop: int, *operands: Any) -> list[Any]:
    """Operands that have only these rows stay as they are."""
    with _jax.context_of(eqn):
        rows = [
            x
            if not isinstance(at, int) or x.shape[at] == stop - start
            else lax.slice_in_dim(x, start, stop, 1, at)
            for x, at in zip(operands, rule.operands)
        ]
        params: dict[str, Any] = {}
        if rule.results == (Partial.SUM,):
            widen_sum(eqn, rows, params)
        return _jax.bind(eqn, rows, **params)


def _slice_earlier(edit: Edit, index: int, margin: _Margin) -> None:
    graph, [whole] = edit.graph, edit.graph.eqns[index].invars
    if (maker := graph.producer_of(whole)) is None or whole in graph.returned:
        return
    eqn = graph.eqns[maker]
    rule = next((each for each in _rules(eqn) if each.results == (margin.axis,)), None)
    if rule and [*graph.consumers(whole)] == [index] and _leads_to_a_product(graph, maker, -1):
        fun = functools.partial(_on_rows, eqn, rule, margin.start, margin.stop)
        edit.replace([index], fun, eqn.invars, graph.eqns[index].outvars, at=maker)


def _pad_later(edit: Edit, index: int, margin: _Margin, taken: set[int]) -> None:
    graph = edit.graph
    [whole], (inner, filling) = graph.eqns[index].outvars, graph.eqns[index].invars
    plans = {i: _rule_from(graph.eqns[i], whole, margin.axis) for i in graph.consumers(whole)}
    if whole in graph.returned or None in plans.values() or not taken.isdisjoint(plans):
        return
    if not _leads_to_a_product(graph, index, 1):
        return
    taken.update(plans)
    for reader, rule in plans.items():
        eqn = graph.eqns[reader]
        inputs = [inner if atom is whole else atom for atom in eqn.invars]
        fun = functools.partial(_in_pieces, eqn, rule, whole, margin)
        edit.replace([reader], fun, [filling, *inputs], eqn.outvars)


def _rule_from(eqn: JaxprEqn, var: Var, axis: int) -> AxisRule | None:
    """One that a margin can pass: through a product or a sum, or as one number that it stays."""
    if eqn.primitive.name != "dot_general" and sum(bool(x.aval.shape) for x in eqn.invars) > 1:
        return None
    for rule in _rules(eqn):
        reads = {part for atom, part in zip(eqn.invars, rule.operands) if atom is var}
        if reads == {axis}:
            return rule
    return None


def _in_pieces(
    eqn: JaxprEqn, rule: Any, whole: Var, margin: _Margin, filling: Any, *operands: Any
) -> list[Any]:
    def with_blank(blank: Callable[[Any], Any]) -> list[Any]:
        return [blank(x) if atom is whole else x for atom, x in zip(eqn.invars, operands)]

    def piece(start: int, stop: int) -> Any:
        own: Sequence[Any] = operands
        if (start, stop) != (margin.start, margin.stop):
            rows = lambda x: lax.slice_in_dim(x, 0, stop - start, 1, margin.axis)
            own = with_blank(lambda x: lax.full_like(rows(x), filling))
        return _on_rows(eqn, rule, start, stop, *own)[0]

    edges = dict.fromkeys([0, margin.start, margin.stop, margin.length])
    pieces, [axis] = itertools.starmap(piece, itertools.pairwise(edges)), rule.results
    with _jax.context_of(eqn):
        if axis is Partial.SUM:
            return [functools.reduce(operator.add, pieces).astype(eqn.outvars[0].aval.dtype)]
        if eqn.primitive.name == "dot_general":
            return [lax.concatenate([*pieces], axis)]
        # What the filling becomes is read off an unsharded row, which can be indexed.
        row = [1 if at == margin.axis else n for at, n in enumerate(whole.aval.shape)]
        unsharded = dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
        [edge] = _jax.bind(eqn, with_blank(lambda _: lax.broadcast(filling, row)), **unsharded)
        config = [(0, 0, 0)] * edge.ndim
        config[axis] = margin.start, margin.length - margin.stop, 0
        return [lax.pad(piece(margin.start, margin.stop), edge[(0,) * edge.ndim], config)]


def _leads_to_a_product(graph: Graph, index: int, direction: int) -> bool:
    """Whether the value is made by, or goes into, a product whose other arrays are smaller."""
    neighbours = graph.successors if direction > 0 else graph.predecessors
    elements, front = size(graph.eqns[index].outvars[0]), {index}
    for _ in range(_FARTHEST):
        for eqn in (graph.eqns[each] for each in front):
            if eqn.primitive.name == "dot_general":
                far = eqn.outvars if direction > 0 else eqn.invars
                if min(map(size, far)) < elements:
                    return True
        light = (
            each
            for each in front
            if each == index or graph.eqns[each].primitive.name in _ANY_SHAPE - {"dot_general"}
        )
        front = {near for each in light for near in neighbours[each]}
    return False
