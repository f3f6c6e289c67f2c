"""Bringing all of one attention into one body: `grad` spreads a `scan`'s over two loops and their inputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.attention import score_products
from jaxfuse.analysis.attention.scores import Scores
from jaxfuse.analysis.attention.views import Identities, moved_axes
from jaxfuse.analysis.inflation import inflated_values
from jaxfuse.analysis.zeros import uniform_value
from jaxfuse.cost import Target
from jaxfuse.ir import Graph, Scope, bodies, descend, size, walk
from jaxfuse.transforms.preparing.calls import opened
from jaxfuse.transforms.preparing.masks import with_masks_inside
from jaxfuse.transforms.scan_residuals import ScanResiduals, rewrite_scan_residuals
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.stacked_residuals import plan_stacked, recompute_stacked

# Any byte is worth making again.
_FLOPS_PER_BYTE = 1e6


def with_forward_beside_backward(
    jaxpr: ClosedJaxpr, target: Target, matters: Callable[[Sequence[int]], bool]
) -> ClosedJaxpr | None:
    """`None` if there are no scores that matter."""
    if not any(_takes_maxima(eqn, matters) for eqn, _ in walk(jaxpr)):
        return None
    jaxpr = descend(jaxpr, functools.partial(_with_softmaxes_opened, matters))
    inner = [body for eqn, _ in walk(jaxpr) for body in bodies(eqn)]
    top, *nested = (_shapes(body, matters) for body in (jaxpr, *inner))
    if not (shapes := [shape for each in nested for shape in each]):
        return descend(jaxpr, _without_products_by_one) if top else None
    least = min(math.prod(sorted(shape)[-2:]) for shape in shapes)
    moved = with_masks_inside(jaxpr, least, and_constants=True)
    moved = descend(moved, _without_products_by_one)
    redone = rewrite_scan_residuals(moved, functools.partial(_redone, target, matters))
    if redone is not moved:  # What is made again may bring its ones along.
        redone = descend(
            with_masks_inside(redone, least, and_constants=True), _without_products_by_one
        )
    return jaxpr if redone is jaxpr else _jax.without_dead_code(redone)


def _takes_maxima(eqn: JaxprEqn, matters: Callable[[Sequence[int]], bool]) -> bool:
    return eqn.primitive.name == "reduce_max" and matters(eqn.invars[0].aval.shape)


def _with_softmaxes_opened(
    matters: Callable[[Sequence[int]], bool], jaxpr: ClosedJaxpr, scope: Scope
) -> ClosedJaxpr:
    """Their custom rules have run. Nothing is replaced in a step that may be differentiated again."""
    calls = (at for at, eqn in enumerate(jaxpr.eqns) if eqn.primitive.name == "custom_jvp_call")
    kept = (
        at
        for at in calls
        if size(jaxpr.eqns[at].outvars[0]) == max(map(size, jaxpr.eqns[at].invars), default=0)
    )
    inner = lambda at: bodies(jaxpr.eqns[at])[0].eqns
    if not (found := [at for at in kept if any(_takes_maxima(e, matters) for e in inner(at))]):
        return jaxpr
    graph = Graph(jaxpr)
    return opened(jaxpr, [at for at in found if _weighs(graph, at)])


def _weighs(graph: Graph, index: int, is_changed: bool = False, depth: int = 8) -> bool:
    """Whether probabilities go into a product as they are, or in the forward pass. A loss's don't."""
    for at in graph.successors[index] if depth else ():
        name, moves = (eqn := graph.eqns[at]).primitive.name, moved_axes(eqn) is not None
        if name == "dot_general" and not (is_changed and _jax.is_backward(eqn)):
            return True
        passes = moves or name in ("div", "mul", "select_n")
        if passes and _weighs(graph, at, is_changed or not moves, depth - 1):
            return True
    return False


def _without_products_by_one(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """An `einsum` with ones that sums nothing, as with a mask that keeps all heads, only transposes."""
    products = (at for at, eqn in enumerate(jaxpr.eqns) if eqn.primitive.name == "dot_general")
    if not (
        found := [at for at in products if not jaxpr.eqns[at].params["dimension_numbers"][0][0]]
    ):
        return jaxpr
    edit = Edit(graph := Graph(jaxpr))
    for at in found:
        eqn, batch = graph.eqns[at], graph.eqns[at].params["dimension_numbers"][1]
        for side, ones in enumerate(eqn.invars):
            if ones.aval.ndim == len(batch[side]) and uniform_value(graph, ones) == 1:
                edit.replace(
                    [at],
                    functools.partial(_turned, eqn, batch[1 - side]),
                    [eqn.invars[1 - side]],
                    eqn.outvars,
                )
                break
    return edit.finish()


def _turned(eqn: JaxprEqn, first: Sequence[int], value: Any) -> list[Any]:
    with _jax.context_of(eqn):
        return [jnp.moveaxis(value, first, range(len(first))).astype(eqn.outvars[0].aval.dtype)]


def _shapes(jaxpr: ClosedJaxpr, matters: Callable[[Sequence[int]], bool]) -> list[Sequence[int]]:
    if not any(eqn.primitive.name == "reduce_max" for eqn in jaxpr.eqns):
        return []
    return [jaxpr.eqns[at].outvars[0].aval.shape for at in score_products(Graph(jaxpr), matters)]


def _redone(
    target: Target, matters: Callable[[Sequence[int]], bool], scans: ScanResiduals, scope: Scope
) -> ClosedJaxpr | None:
    """The backward loop makes the scores again, and so has a forward pass to go with its gradient."""
    body = scans.loops[0].body
    found = (Scores(body, Identities(body, {}), first) for first in score_products(body, matters))
    members = {index for each in found if each.logits and each.products for index in each.members}
    if members.isdisjoint(body.producers(scans.residuals.values())):
        return None
    members.update(body.producers(inflated_values(body)[0] - inflated_values(body)[1]))
    plan = plan_stacked(scans, target, _FLOPS_PER_BYTE, members)
    return plan and recompute_stacked(scans.graph, plan)
