"""`SafeWhere`: no NaN gradient from the side that an elementwise `where` did not pick.

    c = select_n picked 0 ct                c = select_n picked 0 ct
    dx = mul c slope                  ->    dx = select_n picked 0 (mul c slope)

The unpicked side gets a zero cotangent, and zero times an infinite derivative is NaN. The cure is
to select once more after that product. In a program that is already differentiated the product is
there to be found. In one that isn't, the side is rebuilt on inputs whose derivative is a select.
"""

import dataclasses
from functools import partial

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.context import Context
from jaxfuse.ir import Graph, Scope, descend, variables
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.safe_where.masks import is_where
from jaxfuse.transforms.safe_where.products import follow_cotangents, mask_products
from jaxfuse.transforms.safe_where.sides import guarded, side_of, with_singular_ancestor
from jaxfuse.transforms.splicing import Edit


@dataclasses.dataclass(frozen=True)
class GuardWheres(Action):
    may_reorder = False

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        return descend(jaxpr, partial(_rewrite, context))


def _rewrite(context: Context, body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    if not any(map(is_where, body.eqns)):
        return body
    graph = Graph(body)
    edit = Edit(graph)
    in_backward_body = any(map(_jax.is_backward, scope.parents))
    backward = [in_backward_body or _jax.is_backward(eqn) for eqn in graph.eqns]

    cotangents = follow_cotangents(graph, backward)
    if cotangents.products:
        mask_products(edit, cotangents)
    for index in cotangents.products:
        context.applied("masked a derivative that a where discards", graph.eqns[index])

    singular = with_singular_ancestor(graph)
    for index, where in enumerate(graph.eqns):
        if backward[index] or not is_where(where):
            continue
        side, stops = side_of(graph, index, singular)
        for reason, at in stops:
            context.declined(reason, graph.eqns[at], "apply the where to the inputs too")
        if len(side) > 1:
            eqns = [graph.eqns[each] for each in side]
            inputs = variables(atom for eqn in eqns for atom in eqn.invars)
            edit.replace([index], partial(guarded, eqns, inputs), inputs, where.outvars)
            context.applied("guarded the inputs of a where", where)
    return edit.finish()
